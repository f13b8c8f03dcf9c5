"""How accelerate and diffusers chain wrappers around `forward`.

Both keep the forward they found and assign a wrapper on the instance. Ours goes beneath them all: it takes the
place of the class's forward wherever that is kept, so wrappers may come and go in any order.
"""

import types
import weakref
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

# The homes of the hooks without which a module's weights are elsewhere, or in a storage dtype.
_WEIGHT_HOOKS = ("accelerate.", "diffusers.hooks.group_offloading", "diffusers.hooks.layerwise_casting")
_LIBRARIES = ("torch.", "diffusers.", "accelerate.", "peft.", "sd_npu.")
our_forwards: "weakref.WeakSet[Callable[..., Any]]" = weakref.WeakSet()


def is_our_forward(forward: Any) -> bool:
    return isinstance(forward, types.MethodType) and forward.__func__ in our_forwards


def is_class_forward(forward: Any, module: nn.Module) -> bool:
    return getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module


def has_torch_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def has_global_hooks() -> bool:
    return bool(nn.modules.module._global_forward_hooks or nn.modules.module._global_forward_pre_hooks)


def is_hooked(module: nn.Module) -> bool:
    """Whether calling the module runs more than its class's forward. One of our patches counts."""
    forward = module.__dict__.get("forward")
    return (forward is not None and not is_class_forward(forward, module)) or has_torch_hooks(module)


def is_hooked_by_others(module: nn.Module) -> bool:
    return is_hooked(module) and (has_torch_hooks(module) or not is_our_forward(module.forward))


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
    return bool(slots) or any(is_our_forward(owner.get(name)) for owner, name in _slots(module))


def slide_out(module: nn.Module) -> None:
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


def has_only_weight_hooks(module: nn.Module) -> bool:
    # Each library's wrapper is a partial of its own function. Any other callable is the user's.
    is_wrapped_by_user = is_hooked(module) and not hasattr(module.forward, "func")
    count = len(weight_hooks(module))
    return count > 0 and count == len(_library_hooks(module)) and not (is_wrapped_by_user or has_torch_hooks(module))


def runs_users_code(module: nn.Module) -> bool:
    """Whether a hook, a wrapper, a processor or the class itself is from elsewhere than the libraries that we know."""
    processor = vars(module).get("processor", module._modules.get("processor"))
    parts = (module, *_library_hooks(module), *([] if processor is None else [processor]))
    is_wrapped = is_hooked_by_others(module) and not hasattr(module.forward, "func")
    return is_wrapped or has_torch_hooks(module) or not all(type(x).__module__.startswith(_LIBRARIES) for x in parts)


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
    for module in modules:
        if needs_values and is_offloaded_sequentially(module):
            return "sequential offloading"
        if needs_values and compute_dtype(module):
            return "layerwise casting"
        for group in (getattr(hook, "group", None) for hook in _library_hooks(module)):
            if getattr(group, "stream", None) is not None or getattr(group, "offload_to_disk_path", None):
                return "group offloading with streams or to disk"
    return None
