"""Turns what a user has asked for into a call of whichever pipeline the model has."""

import math
from typing import Any

from PIL import Image, ImageOps

from ..errors import OptionError, UnsupportedError
from ..sizes import require_frames, require_multiple
from .source import ModelSource


def size_like(picture: Image.Image, area: int, multiple: int) -> tuple[int, int]:
    """The picture's proportions at the model's own area, no longer than 4 to 1."""
    ratio = min(max(picture.width / picture.height, 1 / 4), 4)
    width, height = (max(1, round(math.sqrt(area * x) / multiple)) * multiple for x in (ratio, 1 / ratio))
    return width, height


def build_request(
    source: ModelSource, size: tuple[int, int] | None, picture: Image.Image | None, **given: Any
) -> dict[str, Any]:
    """`given` has the pipeline's own names. None leaves a default."""
    if "mask_image" in source.arguments or "width" not in source.arguments:
        name = source.pipeline.__name__
        raise UnsupportedError(f"{name} needs a mask or draws layers: call it from Python, with sd_npu.accelerate")
    if source.needs_picture and picture is None:
        raise OptionError(f"this {source.pipeline.__name__} starts from a picture: give --image")
    request = {name: value for name, value in given.items() if value is not None}
    if picture is not None:
        size = size or size_like(picture, math.prod(source.default_size), source.pixels_per_token)
        # An editing pipeline sizes its reference itself; the others would stretch the picture.
        request[source.picture_argument] = picture if source.edits else ImageOps.fit(picture, size)
    if size is None and source.is_toy:
        size = source.default_size
    if size is not None:
        require_multiple(size, source.pixels_per_token)
        request["width"], request["height"] = size
        if "max_area" in source.arguments:  # Kontext would scale the size to a megapixel
            request["max_area"] = math.prod(size)
    if (frames := request.get("num_frames")) is not None:
        require_frames(frames, source.frames_per_token)
    if source.family == "Qwen-Image":  # its guidance is two-pass, and off unless there is a negative prompt
        request.setdefault("negative_prompt", " ")
    if source.family == "Flux" and "negative_prompt" in request and request.get("guidance_scale", 1) <= 1:
        raise OptionError("Flux reads --negative-prompt only in two-pass guidance: also give --guidance above 1")
    if "guidance_scale" in request and "negative_prompt" in request and "true_cfg_scale" in source.arguments:
        request["true_cfg_scale"] = request.pop("guidance_scale")
    for name, flag in {"strength": "--strength", "negative_prompt": "--negative-prompt"}.items():
        if name in request and name not in source.arguments:
            raise OptionError(f"{source.pipeline.__name__} takes no {flag}")
    return request
