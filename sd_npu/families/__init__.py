"""The supported model families. A new one is a file in this folder and an entry in `FAMILIES`."""

from . import flux, sd3
from .base import Family

FAMILIES: tuple[Family, ...] = (flux.FAMILY, sd3.FAMILY)
