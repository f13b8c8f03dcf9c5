"""The one module that knows how accelerate and diffusers chain wrappers around `forward`.

Both keep the forward they found and assign a wrapper on the instance. Ours goes beneath them all: it takes the
place of the class's forward wherever that is kept, so wrappers may come and go in any order.
"""

from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from ..families.binding import is_class_forward, shallow_copy

# Without these a module's weights are elsewhere, or in a storage dtype.
_WEIGHT_HOOKS = ("accelerate.", "diffusers.hooks.group_offloading", "diffusers.hooks.layerwise_casting")


def _slots(module: nn.Module) -> list[tuple[dict[str, Any], str]]:
    """Every place where a forward of `module` may be kept."""
    slots = [(module.__dict__, "forward"), (module.__dict__, "_old_forward")]
    for reference in getattr(module.__dict__.get("_diffusers_hook"), "_fn_refs", ()):
        slots += [(reference.__dict__, "forward"), (reference.__dict__, "original_forward")]
    return slots


def slide_beneath(module: nn.Module, forward: Callable[..., Any]) -> bool:
    """Puts `forward` where the class's forward is. False if a foreign wrapper hides that place."""
    if "forward" not in module.__dict__:
        module.__dict__["forward"] = forward
        return True
    slots = [(owner, name) for owner, name in _slots(module) if is_class_forward(owner.get(name), module)]
    for owner, name in slots:
        owner[name] = forward
    return bool(slots)


def slide_out(module: nn.Module, is_ours: Callable[[Any], bool]) -> None:
    """Puts the class's forward back wherever ours is."""
    slots = [(owner, name) for owner, name in _slots(module) if is_ours(owner.get(name))]
    for owner, name in slots:
        if owner is module.__dict__ and name == "forward":
            del owner[name]
        else:
            owner[name] = type(module).forward.__get__(module)


def change_class(module: nn.Module, cls: type[nn.Module]) -> None:
    """Wrappers that hold the old class's forward get the new one's."""
    slots = [(owner, name) for owner, name in _slots(module) if is_class_forward(owner.get(name), module)]
    module.__class__ = cls
    for owner, name in slots:
        owner[name] = cls.forward.__get__(module)


def _sequential_hooks(module: nn.Module) -> list[Any]:
    outer = module.__dict__.get("_hf_hook")
    return [hook for hook in getattr(outer, "hooks", [outer]) if getattr(hook, "offload", None) is True]


def is_offloaded_sequentially(module: nn.Module) -> bool:
    return bool(_sequential_hooks(module))


def relist_tensors(module: nn.Module) -> None:
    """Sequential offloading knows a layer's tensors by name, to put them back when it is removed."""
    for hook in _sequential_hooks(module):
        tensors = {name: x for name, x in (module._parameters | module._buffers).items() if x is not None}
        hook.original_devices = {name: hook.original_devices.get(name, x.device) for name, x in tensors.items()}


def owner_of_weights(modules: Iterable[nn.Module], needs_values: bool) -> str | None:
    """A hook that would not follow if a layer's tensors were replaced. `needs_values`: also one that hides them."""
    for module in modules:
        if needs_values and is_offloaded_sequentially(module):
            return "sequential offloading"
        for hook in getattr(module.__dict__.get("_diffusers_hook"), "hooks", {}).values():
            group = getattr(hook, "group", None)
            if getattr(group, "stream", None) is not None or getattr(group, "offload_to_disk_path", None):
                return "group offloading with streams or to disk"
            if needs_values and hasattr(hook, "storage_dtype"):
                return "layerwise casting"
    return None


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def _fetches_weights(module: nn.Module) -> bool:
    hooks = [module.__dict__.get("_hf_hook"), *getattr(module.__dict__.get("_diffusers_hook"), "hooks", {}).values()]
    has_weights = bool(module._parameters or module._buffers)
    return has_weights and any(type(hook).__module__.startswith(_WEIGHT_HOOKS) for hook in hooks)


def hookless_twin(module: nn.Module) -> nn.Module:
    """The same tree and weights, in eval mode and without users' hooks: it can be run again and again unnoticed."""
    twin = shallow_copy(module)
    twin.__dict__.update(training=False, _forward_hooks={}, _forward_pre_hooks={})
    for name in ("_old_forward", "_hf_hook", "_diffusers_hook", "_sd_npu"):
        twin.__dict__.pop(name, None)
    if not _fetches_weights(module):
        twin.__dict__.pop("forward", None)
    for name, child in module._modules.items():
        twin._modules[name] = None if child is None else hookless_twin(child)
    return twin
