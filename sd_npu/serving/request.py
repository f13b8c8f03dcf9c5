"""Turns what a user has asked for into a call of whichever pipeline the model has, by that pipeline's signature."""

import inspect
import math
from typing import Any

from PIL import Image, ImageOps

from ..errors import OptionError, UnsupportedError
from ..sizes import require_frames, require_multiple
from .source import ModelSource

_FLAGS = {"prompt": "prompt", "negative_prompt": "--negative-prompt", "guidance_scale": "--guidance"}
_FLAGS |= {"strength": "--strength", "num_inference_steps": "--steps"}


def size_like(picture: Image.Image, area: int, multiple: int) -> tuple[int, int]:
    """The picture's proportions at the model's own area, no longer than 4 to 1."""
    ratio = min(max(picture.width / picture.height, 1 / 4), 4)
    width, height = (max(1, round(math.sqrt(area * x) / multiple)) * multiple for x in (ratio, 1 / ratio))
    return width, height


def _refuse_what_no_flag_can_drive(source: ModelSource) -> None:
    own = source.arguments
    lacking = [
        x
        for x, default in own.items()
        if default is inspect.Parameter.empty and x not in (*_FLAGS, source.picture_argument)
    ]
    lacking += [name for name in ("mask_image", "layers", "control_video", "conditioning_frames") if name in own]
    lacking += ["control_image"] * ("control_image" in own and "image" in own)
    lacking += ["video"] * ("VideoToVideo" in source.pipeline.__name__)
    makes_sound = source.has_fixed_size and any(name.startswith("audio") for name in own)
    if lacking or makes_sound:
        why = f"needs `{lacking[0]}`, which has no flag" if lacking else "makes no picture"
        raise UnsupportedError(f"{source.pipeline.__name__} {why}: call it from Python, with sd_npu.accelerate")


def _sized(source: ModelSource, size: tuple[int, int] | None, picture: Image.Image | None) -> dict[str, Any]:
    """The arguments for the size and the picture."""
    request: dict[str, Any] = {}
    if source.has_fixed_size and size not in (None, source.default_size):
        raise OptionError("this {} draws only at {}x{}".format(source.pipeline.__name__, *source.default_size))
    if picture is not None:
        size = size or size_like(picture, math.prod(source.default_size), source.pixels_per_token)
        # An editing pipeline sizes its reference itself; the others would stretch the picture.
        request[str(source.picture_argument)] = picture if source.edits else ImageOps.fit(picture, size)
    if size := size or (source.default_size if source.is_toy else None):
        require_multiple(size, source.pixels_per_token)
        sizes = {
            "width": size[0],
            "height": size[1],
            "max_area": math.prod(size),
        }  # Kontext would scale to its own area
        sizes["use_resolution_binning"] = False  # PixArt and Sana would draw at another size, and crop
        request |= {name: value for name, value in sizes.items() if name in source.arguments}
    return request


def _with_guidance(source: ModelSource, request: dict[str, Any]) -> dict[str, Any]:
    """Where guidance in two passes has a scale of its own, --guidance means that once there is a negative prompt."""
    own_scale = source.arguments.get("true_cfg_scale")
    if own_scale is None:
        return request
    if own_scale > 1:  # it is on by default, but only with a negative prompt
        request = {"negative_prompt": " "} | request
    elif "negative_prompt" in request and request.get("guidance_scale", 1) <= 1:
        raise OptionError("this model reads --negative-prompt only in two-pass guidance: also give --guidance above 1")
    if "guidance_scale" in request and "negative_prompt" in request:
        request["true_cfg_scale"] = request.pop("guidance_scale")
    return request


def build_request(
    source: ModelSource, size: tuple[int, int] | None, picture: Image.Image | None, **given: Any
) -> dict[str, Any]:
    """The arguments of the call. `given` has diffusers' usual names, and None leaves a default."""
    name = source.pipeline.__name__
    _refuse_what_no_flag_can_drive(source)
    if source.needs_picture and picture is None:
        raise OptionError(f"this {name} starts from a picture: give --image")
    if "prompt" in source.arguments and given.get("prompt", "") is None:
        raise OptionError(f"this {name} needs a prompt: say what to draw")
    request = {argument: value for argument, value in given.items() if value is not None} | _sized(
        source, size, picture
    )
    if (frames := request.pop("num_frames", None)) is not None:
        require_frames(frames, source.frames_per_token)
        request[str(source.frames_argument)] = frames
    asked = {**source.arguments, **request}
    if (
        source.spec.is_convolutional
        and asked.get("strength")
        and (asked.get("num_inference_steps") or 1000) * asked["strength"] < 1
    ):
        raise OptionError("at this strength no step is left: raise --strength or --steps")
    request = _with_guidance(source, request)
    for argument, flag in _FLAGS.items():
        if argument in request and argument not in source.arguments:
            raise OptionError(f"{name} takes no {flag}")
    return request
