"""The supported model families. A new one is a file in this folder and an entry in `FAMILIES`."""

from . import flux, qwen_image, sd3, wan
from .base import Family

FAMILIES: tuple[Family, ...] = (flux.FAMILY, sd3.FAMILY, qwen_image.FAMILY, wan.FAMILY)
