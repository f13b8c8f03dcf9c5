"""Shallow copies of modules, which cost no memory.

A shallow copy shares its original's parameters and buffers, and sees when they are replaced. Its children and its other
attributes are its own, so they can be swapped without touching the user's model.
"""

import copy
import operator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from .hooks import compute_dtype, weight_hooks, weights_loaded

PATCH_ATTRIBUTE = "_fused_patch"  # where a module keeps its patch
PLAIN_TENSORS = (nn.Parameter, Tensor, torch._subclasses.FakeTensor)
PLAIN_VALUES = (bool, int, float, str, type(None), torch.dtype, torch.device)
_is_not_none = partial(operator.is_not, None)


def descendants(module: nn.Module) -> list[nn.Module]:
    """`module.modules()` by depth, without the names and the memo, which take most of its time."""
    found = [module]
    for parent in found:
        found += filter(_is_not_none, parent._modules.values())  # type: ignore[arg-type]
    return found


def shallow_copy(module: nn.Module) -> nn.Module:
    """A shallow copy with the same children."""
    copied = object.__new__(type(module))
    copied.__dict__.update(module.__dict__, _modules=copy.copy(module._modules), _compiled_call_impl=None)
    return copied


def without_hooks(module: nn.Module) -> nn.Module:
    """A shallow copy with the same children, that runs its class's forward and nothing else."""
    copied = shallow_copy(module)
    copied.__dict__.update(_forward_hooks={}, _forward_pre_hooks={})
    for name in ("forward", "_old_forward", "_hf_hook", "_diffusers_hook", PATCH_ATTRIBUTE):
        copied.__dict__.pop(name, None)
    return copied


def _forward_with_weights(module: nn.Module, bare: nn.Module, *args: Any, **kwargs: Any) -> Any:
    with weights_loaded([module]):
        return type(bare).forward(bare, *args, **kwargs)


def hookless_copy(module: nn.Module) -> nn.Module:
    """A shallow copy of the whole tree for dry runs: in eval mode, and with no patch or user's hook.

    Offloaded layers inside still fetch their weights. The module's own must be there, as they are beneath its hooks.
    """
    copied = without_hooks(module)
    copied.training = False
    if "base_layer" in module._modules and compute_dtype(module.get_submodule("base_layer")):
        copied.__dict__["cast_input_dtype_enabled"] = False  # or PEFT would cast the input to the storage dtype
    for name, child in module._modules.items():
        if child is not None:
            bare = copied._modules[name] = hookless_copy(child)
            if weight_hooks(child):
                copied._modules[name] = hooked = copy.copy(bare)
                hooked.__dict__["forward"] = partial(_forward_with_weights, child, bare)
    return copied


def holds_objects(tree: Any) -> bool:
    """Whether the tree has more than tensors and plain values: a key-value cache, say, which a call may write to."""
    return not all(isinstance(leaf, (Tensor, *PLAIN_VALUES)) for leaf in tree_leaves(tree))


def is_repeatable(module: nn.Module, arguments: Any) -> bool:
    """Whether the module's hookless copy can take this call without anyone noticing."""
    processors = (getattr(x, "processor", None) for x in descendants(module))
    is_stock = all(x is None or type(x).__module__.startswith("diffusers.") for x in processors)
    return is_stock and not holds_objects(arguments)
