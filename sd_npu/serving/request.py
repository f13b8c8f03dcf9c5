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
_INPUT_FLAGS = {"mask_image": "--mask", "last_image": "--last-image"}
Inputs = dict[str, Image.Image | list[Image.Image]]  # further pictures and videos, by the pipeline's names


def size_like(picture: Image.Image, area: int, multiple: int) -> tuple[int, int]:
    """The picture's proportions at the model's own area, no longer than 4 to 1."""
    ratio = min(max(picture.width / picture.height, 1 / 4), 4)
    width, height = (max(1, round(math.sqrt(area * x) / multiple)) * multiple for x in (ratio, 1 / ratio))
    return width, height


def _further_inputs(source: ModelSource, given: Inputs) -> Inputs:
    """`given` by the names that the pipeline knows. It refuses what that lacks, and what it would miss."""
    own, name = source.arguments, source.pipeline.__name__
    inputs = {"mask" if x == "mask_image" and x not in own and "mask" in own else x: y for x, y in given.items()}
    if unknown := [x for x in inputs if x not in own or x in _FLAGS]:
        raise OptionError(f"{name} takes no {_INPUT_FLAGS.get(unknown[0], f'picture or video named {unknown[0]}')}")
    needed = [x for x, default in own.items() if default is inspect.Parameter.empty]
    needed += [x for x in ("mask_image", "control_video", "conditioning_frames") if x in own]
    needed += ["control_image"] * ("control_image" in own and "image" in own)
    needed += ["video"] * ("VideoToVideo" in name)
    needed += ["last_image"] * bool(source.config.get("pos_embed_seq_len"))  # a model of first and last frames
    if lacking := [x for x in needed if x not in (*_FLAGS, source.picture_argument, *inputs)]:
        flag = _INPUT_FLAGS.get(lacking[0], f"--input {lacking[0]}=FILE")
        raise UnsupportedError(f"{name} needs `{lacking[0]}`: give {flag} to generate, or call it from Python")
    if "layers" in own or (source.has_fixed_size and any(x.startswith("audio") for x in own)):
        raise UnsupportedError(f"{name} makes no single picture: call it from Python, with sd_npu.accelerate")
    return inputs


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
    source: ModelSource,
    size: tuple[int, int] | None,
    picture: Image.Image | None,
    inputs: Inputs | None = None,
    **given: Any,
) -> dict[str, Any]:
    """The arguments of the call. `given` has diffusers' usual names, and None leaves a default."""
    name = source.pipeline.__name__
    inputs = _further_inputs(source, inputs or {})
    if picture is not None and source.picture_argument in inputs:
        raise OptionError(f"--image and --input both give `{source.picture_argument}`")
    if source.needs_picture and picture is None and source.picture_argument not in inputs:
        raise OptionError(f"this {name} starts from a picture: give --image")
    if "prompt" in source.arguments and given.get("prompt", "") is None:
        raise OptionError(f"this {name} needs a prompt: say what to draw")
    request = {argument: value for argument, value in given.items() if value is not None} | _sized(
        source, size, picture
    )
    # What goes with the picture is cropped as that is, so that a mask stays in its place.
    fitted = getattr(request.get(source.picture_argument or ""), "size", None) if not source.edits else None
    request |= {x: ImageOps.fit(y, fitted) if fitted and isinstance(y, Image.Image) else y for x, y in inputs.items()}
    if (frames := request.pop("num_frames", None)) is not None:
        require_frames(frames, source.frames_per_token if source.frames_argument else None)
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
