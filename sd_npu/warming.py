"""`warm_up`: compile and check before the first request."""

import inspect
from collections.abc import Iterable
from typing import Any

import torch

from .compiler.static import warming
from .errors import OptionError
from .reporting import Report, build_report
from .sizes import Size, to_sizes

WARM_UP_STEPS = 2  # a scheduler may hand the second step another dtype or layout than the first


def request_for(pipe: Any, size: tuple[int, int], request: dict[str, Any]) -> dict[str, Any]:
    """The arguments of a short run that decodes nothing and leaves the global random state alone."""
    if not hasattr(pipe, "components") or not callable(pipe):
        raise OptionError(f"expected a diffusers pipeline, not a {type(pipe).__name__}")
    defaults = {
        "num_inference_steps": WARM_UP_STEPS,
        "output_type": "latent",
        "generator": torch.Generator().manual_seed(0),
    }
    defaults |= {} if "prompt_embeds" in request else {"prompt": ""}
    # A modular pipeline lists its inputs on its blocks. One that takes no size has its own, or that of its image.
    accepted = (
        getattr(getattr(pipe, "blocks", None), "input_names", None) or inspect.signature(pipe.__call__).parameters
    )
    sizes = {"width": size[0], "height": size[1]}
    return {name: value for name, value in (defaults | sizes).items() if name in accepted} | {
        name: value for name, value in request.items() if name not in sizes
    }


def warm_up(pipe: Any, sizes: Iterable[Size] | Size, **request: Any) -> Report:
    """Runs two steps at each size, so that compiling and checking are over before the first request.

    Args:
        sizes: Each is 1024, (width, height) or "1024x768".
        request: Further arguments of the pipeline. Give those that your requests will have and that change a shape,
            such as `num_images_per_prompt`, `max_sequence_length` or `image`.
    """
    requests = [request_for(pipe, size, request) for size in to_sizes(sizes)]
    if not build_report(pipe).accelerated:
        raise OptionError(f"{type(pipe).__name__} is not accelerated: call sd_npu.accelerate first")
    with warming():
        for arguments in requests:
            pipe(**arguments)
    return build_report(pipe)
