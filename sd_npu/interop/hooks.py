"""How accelerate and diffusers chain wrappers around `forward`.

Both keep the forward they found and assign a wrapper on the instance. Ours goes beneath them all: it takes the
place of the class's forward wherever that is kept, so wrappers may come and go in any order.
"""

import enum
import functools
import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

# The homes of the hooks without which a module's weights are elsewhere, or in a storage dtype.
_WEIGHT_HOOKS = ("accelerate.", "diffusers.hooks.group_offloading", "diffusers.hooks.layerwise_casting")
_HOOK_HOMES = ("accelerate.", "diffusers.hooks.", "sd_npu.")
DEVICE_MAP = "device_map"
our_forwards: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()


class Wrapping(enum.IntEnum):
    """What runs around a module's own `forward`. Each kind may include those before it."""

    NONE = enum.auto()
    OUR_PATCH = enum.auto()
    WEIGHT_HOOKS = enum.auto()  # accelerate's and diffusers' hooks that fetch or cast the weights
    LIBRARY_HOOKS = enum.auto()  # their other hooks, such as a cache's
    OTHER = enum.auto()  # anything else, which may do anything


def is_our_forward(forward: Any) -> bool:
    return isinstance(forward, types.MethodType) and forward.__func__ in our_forwards


def is_class_forward(forward: Any, module: nn.Module) -> bool:
    return getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def _slots(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Every place where a forward of `module` may be kept."""
    slots = [(module.__dict__, "forward"), (module.__dict__, "_old_forward")]
    for reference in getattr(module.__dict__.get("_diffusers_hook"), "_fn_refs", ()):
        slots += [(reference.__dict__, "forward"), (reference.__dict__, "original_forward")]
    return slots


def install_forward(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Puts `forward` where the class's forward is. False if a foreign wrapper hides that place."""
    if "forward" not in module.__dict__:
        module.__dict__["forward"] = forward
        return True
    slots = [(owner, name) for owner, name in _slots(module) if is_class_forward(owner.get(name), module)]
    for owner, name in slots:
        owner[name] = forward
    return bool(slots) or any(is_our_forward(owner.get(name)) for owner, name in _slots(module))


def uninstall_forward(module: nn.Module) -> None:
    """Puts the class's forward back wherever ours is."""
    for owner, name in _slots(module):
        if not is_our_forward(owner.get(name)):
            continue
        if owner is module.__dict__ and name == "forward":
            del owner[name]
        else:
            owner[name] = type(module).forward.__get__(module)


def follow_class(module: nn.Module, earlier: Iterable[type[nn.Module]]) -> None:
    """Updates a module's hooks after its class has changed from one of `earlier`, and its tensors with it."""
    stale = [cls.forward for cls in earlier]
    for owner, name in _slots(module):
        if getattr(owner.get(name), "__func__", None) in stale:
            owner[name] = type(module).forward.__get__(module)
    for hook in _sequential_hooks(module):  # it knows the tensors by name, to put them back when it is removed
        tensors = {name: x for name, x in (module._parameters | module._buffers).items() if x is not None}
        hook.original_devices = {name: hook.original_devices.get(name, x.device) for name, x in tensors.items()}


def _library_hooks(module: nn.Module) -> list[Any]:
    """The module's hooks from accelerate and diffusers, outermost first."""
    registry, outer = module.__dict__.get("_diffusers_hook"), module.__dict__.get("_hf_hook")
    return [*reversed(getattr(registry, "hooks", {}).values()), *getattr(outer, "hooks", [outer] if outer else ())]


def weight_hooks(module: nn.Module) -> list[Any]:
    """The hooks that fetch or cast the module's weights for each call."""
    return [hook for hook in _library_hooks(module) if type(hook).__module__.startswith(_WEIGHT_HOOKS)]


def _is_known_forward(forward: Any, module: nn.Module) -> bool:
    """Whether it is the class's, ours, or a library's wrapper, which is a partial of that library's own function."""
    if isinstance(forward, functools.partial):
        return getattr(forward.func, "__globals__", {}).get("__name__", "").startswith(_HOOK_HOMES)
    return forward is None or is_class_forward(forward, module) or is_our_forward(forward)


def wrapping(module: nn.Module) -> Wrapping:
    if module._forward_hooks or module._forward_pre_hooks:
        return Wrapping.OTHER
    if (forward := module.__dict__.get("forward")) is None or is_class_forward(forward, module):
        return Wrapping.NONE
    if is_our_forward(forward):
        return Wrapping.OUR_PATCH
    homes = [type(hook).__module__ for hook in _library_hooks(module)]
    is_known = all(_is_known_forward(owner.get(name), module) for owner, name in _slots(module))
    if not (is_known and homes and all(home.startswith(_HOOK_HOMES) for home in homes)):
        return Wrapping.OTHER
    return Wrapping.WEIGHT_HOOKS if all(home.startswith(_WEIGHT_HOOKS) for home in homes) else Wrapping.LIBRARY_HOOKS


@contextmanager
def weights_loaded(modules: Iterable[nn.Module]) -> Iterator[None]:
    """Has each module's weight hooks fetch its weights, as for a call, and put them away afterwards."""
    with ExitStack() as stack:
        for module in modules:
            for hook in weight_hooks(module):
                hook.pre_forward(module)
                stack.callback(hook.post_forward, module, None)
        yield


def _sequential_hooks(module: nn.Module) -> list[Any]:
    return [hook for hook in _library_hooks(module) if getattr(hook, "offload", None) is True]


def is_offloaded_sequentially(module: nn.Module) -> bool:
    return bool(_sequential_hooks(module))


def compute_dtype(module: nn.Module) -> Any:
    """The dtype to which layerwise casting brings the module's weights, or None."""
    return next((hook.compute_dtype for hook in _library_hooks(module) if hasattr(hook, "storage_dtype")), None)


def owner_of_weights(modules: Iterable[nn.Module], needs_values: bool) -> str | None:
    """The kind of hook, if any, that would not follow if a layer's tensors were replaced.

    With `needs_values`, one that hides their values counts too.
    """
    modules = list(modules)
    for module in modules:
        if needs_values and is_offloaded_sequentially(module):  # `device_map` spills by the same hook
            is_spilled = any(getattr(x, "hf_device_map", None) for x in modules)
            return DEVICE_MAP if is_spilled else "sequential offloading"
        if needs_values and compute_dtype(module):
            return "layerwise casting"
        for group in (getattr(hook, "group", None) for hook in _library_hooks(module)):
            if getattr(group, "stream", None) is not None or getattr(group, "offload_to_disk_path", None):
                return "group offloading with streams or to disk"
    return None
