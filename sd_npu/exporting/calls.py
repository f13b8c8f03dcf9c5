"""One call of a module as a function of tensors alone, weights included, and the facts that such a function fixes."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.fx import GraphModule
from torch.utils import _pytree as pytree

from ..compiler import aten
from ..devices.choice import dtype_name
from ..errors import ExportError
from ..interop.copies import hookless_copy
from ..interop.lazy import materialize

Facts = dict[str, str]
_PLAIN = (bool, int, float, str, type(None), torch.dtype)
_ARGUMENT = "argument "


def _described(x: Tensor) -> str:
    return f"{dtype_name(x.dtype)} {list(x.shape)} on {x.device.type}"


def _is_plain(value: Any) -> bool:
    return isinstance(value, _PLAIN) or (isinstance(value, (tuple, list)) and all(map(_is_plain, value)))


def read_module(module: nn.Module) -> tuple[dict[str, Tensor], Facts]:
    """A module's tensors, and all else that its forward may depend on."""
    tensors, facts = {}, {}
    for path, inner in module.named_modules(remove_duplicate=False):
        prefix, cls = f"{path}." if path else "", type(inner)
        facts[path or "the class"] = f"a {cls.__module__.partition('.')[0]} {cls.__name__}"
        for name, value in (inner._parameters | inner._buffers | vars(inner)).items():
            if isinstance(value, Tensor):
                tensors[prefix + name], facts[prefix + name] = value, _described(value)
            elif name == "processor":
                facts[prefix + name] = type(value).__name__
            elif name == "training":
                if value and isinstance(inner, nn.Dropout) and inner.p > 0:
                    facts[prefix + name] = "True"
            elif not name.startswith("_") and value is not None and _is_plain(value):
                facts[prefix + name] = repr(value)
    return tensors, facts


def of_the_module(facts: Facts) -> Facts:
    return {name: fact for name, fact in facts.items() if not name.startswith(_ARGUMENT)}


def nearest_difference(facts: Facts, known: Sequence[Facts]) -> str:
    def differences(other: Facts) -> list[str]:
        return [name for name in facts | other if facts.get(name) != other.get(name)]

    nearest = min(known, key=lambda other: len(differences(other)))
    name = differences(nearest)[0]
    return f"{name} is {facts.get(name, 'absent')} here, and was {nearest.get(name, 'absent')}"


class Call:
    def __init__(self, module: nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> None:
        self.module = module
        self.weights, self.facts = read_module(module)
        signature = inspect.signature(type(module).forward)
        try:  # by name, so that it does not matter how the caller spells them
            self._bound = signature.bind(module, *materialize(args), **materialize(kwargs))
        except TypeError as error:
            raise ExportError(f"these arguments do not fit {type(module).__name__}.forward: {error}") from error
        self._bound.apply_defaults()
        named = dict(list(self._bound.arguments.items())[1:])
        leaves, self._spec = pytree.tree_flatten_with_path(named)
        self._leaves = [leaf for _, leaf in leaves]
        self.arguments: dict[str, Tensor] = {}
        for (first, *rest), leaf in leaves:
            name = f"{first.key}{pytree.keystr(tuple(rest))}"  # type: ignore[attr-defined]
            if isinstance(leaf, Tensor):
                self.arguments[name], self.facts[_ARGUMENT + name] = leaf, _described(leaf)
            elif not _is_plain(leaf):
                raise ExportError(f"an export takes tensors and plain values, but {name} is a {type(leaf).__name__}")
            elif leaf is not None:
                self.facts[_ARGUMENT + name] = repr(leaf)
        # Compiled code assumes its inputs' strides, and does not look.
        self.inputs = [x.contiguous() for x in (*self.arguments.values(), *self.weights.values())]
        self.input_names = [*self.arguments, *self.weights]
        if torch.is_autocast_enabled(self.like.device.type if self.like.device.type != "meta" else "cpu"):
            raise ExportError("an export does not follow autocast: cast the model to that dtype instead")
        self.output_layout: dict[str, Any] = {}

    @property
    def like(self) -> Tensor:
        """A tensor with the device and the dtype of the matrix products."""
        floats = [x for x in (*self.weights.values(), *self.arguments.values()) if x.is_floating_point()]
        if not floats:
            raise ExportError(f"{type(self.module).__name__} has no weights and was given no floating-point tensor")
        return max(floats[: len(self.weights)] or floats, key=Tensor.numel)

    def stock(self, *inputs: Tensor) -> list[Tensor]:
        """Runs the module's own code, with no hook, patch or compile, and returns the output's tensors."""
        given = iter(inputs)
        leaves = [next(given) if isinstance(leaf, Tensor) else leaf for leaf in self._leaves]
        first = next(iter(self._bound.arguments))
        bound = inspect.BoundArguments(self._bound.signature, {first: None} | self._spec.unflatten(leaves))
        weights = dict(zip(self.weights, given, strict=True))
        with torch.compiler.set_stance("force_eager"):
            copied = hookless_copy(self.module)
            output = torch.func.functional_call(copied, weights, bound.args[1:], bound.kwargs, tie_weights=False)
        results, spec = pytree.tree_flatten(output)
        if strange := [type(x).__name__ for x in results if x is not None and not isinstance(x, Tensor)]:
            raise ExportError(f"an export returns tensors, but {type(self.module).__name__} returns a {strange[0]}")
        self.output_layout = {"tree": pytree.treespec_dumps(spec), "tensors": [x is not None for x in results]}
        return [x for x in results if x is not None]

    def trace(self) -> GraphModule:
        return aten.trace(self.stock, [x.detach() for x in self.inputs])


def output_from(tensors: Sequence[Tensor], layout: dict[str, Any]) -> Any:
    given = iter(tensors)
    return pytree.treespec_loads(layout["tree"]).unflatten([next(given) if x else None for x in layout["tensors"]])
