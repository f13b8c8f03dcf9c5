"""Warns a user who lists a model's parameters that those kept on the host are not among them."""

import inspect
import types
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from ..blocks.host_linear import HostLinear

_LIBRARIES = ("torch", "diffusers", "accelerate", "peft", "transformers", "sd_npu")


def named_parameters(model: nn.Module, *args: Any, **kwargs: Any) -> Iterator[tuple[str, nn.Parameter]]:
    """Yields what the stock method does, then warns a user who reads to its end of what it has left out.

    Weights on the host cannot be among a model's parameters, or offloading would move them to the device.
    """
    frame: Any = inspect.currentframe()
    while frame.f_globals.get("__name__") in (__name__, nn.Module.__module__) and frame.f_back is not None:
        frame = frame.f_back
    is_user = frame.f_globals.get("__name__", "").partition(".")[0] not in _LIBRARIES
    del frame
    yield from type(model).named_parameters(model, *args, **kwargs)
    if is_user and (count := sum(isinstance(x, HostLinear) for x in model.modules())):
        warnings.warn(
            f"sd_npu: named_parameters() and parameters() leave out the weights of {count} layers that quantize or "
            "offload_modulation keeps on the host. Read and write them through state_dict() or layer.weight",
            stacklevel=2,
        )


def tell_of_host_weights(modules: Iterable[nn.Module]) -> None:
    """Gives each of these modules our `named_parameters` if it has weights on the host, and its own if not."""
    for module in modules:
        if getattr(vars(module).get("named_parameters"), "__func__", None) is named_parameters:
            del vars(module)["named_parameters"]
        if any(isinstance(x, HostLinear) for x in module.modules()):
            vars(module).setdefault("named_parameters", types.MethodType(named_parameters, module))
