"""GE converters: ours, the user's, and finding an operator that has none before TorchAir trips over it."""

import functools
import inspect
import re
import textwrap
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from importlib import import_module
from typing import Any

import torch
from torch import Tensor
from torch._decomp import core_aten_decompositions
from torch._ops import OpOverload, OpOverloadPacket
from torch.fx import GraphModule

from ....devices.wheel import is_stub
from ....errors import OptionError, UnsupportedError, one_line
from ...aten import aten, innermost_line, source_line
from ..vendor import load_vendor


@torch.library.custom_op("sd_npu::interleaved_rotary", mutates_args=())
def interleaved_rotary(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Applies interleaved RoPE.

    It is an operator of our own, so that its converter replaces none of the vendor's, and cannot be replaced by one.
    """
    return torch.ops.npu.npu_rotary_mul(x, cos, sin, "interleave")


interleaved_rotary.register_fake(lambda x, cos, sin: x.new_empty(x.shape))


@functools.cache
def _registry() -> Any:
    """TorchAir's converter registry, with all of the vendor's converters loaded.

    Loaded later, they would overwrite anyone else's.
    """
    load_vendor("torchair")
    import_module("torchair._ge_concrete_graph.ge_converter.custom")
    return import_module("torchair._ge_concrete_graph.fx2ge_converter")


@functools.cache
def register_ours() -> None:
    @register_converter(torch.ops.sd_npu.interleaved_rotary.default)
    def convert(x: Any, cos: Any, sin: Any) -> Any:
        return _registry().ge.RotaryPositionEmbedding(x, cos, sin, mode=1)


def register_converter(operator: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorates a TorchAir GE converter for `operator`, such as `torch.ops.aten.cumsum.default`.

    Unlike `torchair.register_fx_node_ge_converter` it also wins over the vendor's converters that load late.
    """
    if isinstance(operator, OpOverloadPacket) and operator.overloads() == ["default"]:
        operator = operator.default
    if not isinstance(operator, OpOverload):
        raise OptionError(f"register_converter takes one overload, such as torch.ops.aten.add.Tensor, not {operator}")

    def register(converter: Callable[..., Any]) -> Callable[..., Any]:
        _registry().register_fx_node_ge_converter(operator)(converter)
        return converter

    return register


def _converter(operator: Any) -> Any:
    _registry()
    return inspect.unwrap(operator._ge_converter) if hasattr(operator, "_ge_converter") else None


def is_users(operator: Any) -> bool:
    converter = _converter(operator)
    return converter is not None and "torchair" not in converter.__module__.split(".")


@functools.cache
def _source(converter: Any) -> str:
    with suppress(OSError, TypeError):
        return textwrap.dedent(inspect.getsource(converter))
    code = getattr(converter, "__code__", None)
    return f"# {code and (code.co_code, code.co_consts, code.co_names)!r}"


def has_converter(operator: OpOverload) -> bool:
    """Whether GE has a working converter for the operator. Most of the vendor's converters only raise."""
    converter = _converter(operator)
    if converter is None and operator.namespace not in ("aten", "prims"):
        with suppress(RuntimeError):  # TorchAir writes one if CANN has an operator of the same name
            return _registry().get_or_auto_gen_converter(operator) is not None
    return converter is not None and not is_stub(_source(converter))


def sources(graph: GraphModule) -> list[str]:
    return sorted({_source(converter) for node in graph.graph.nodes if (converter := _converter(node.target))})


def decompositions() -> dict[OpOverload, Callable[..., Any]]:
    """torch's own decompositions, for the operators that have no converter."""
    table = {op: rule for op, rule in core_aten_decompositions().items() if isinstance(op, OpOverload)}
    return {op: rule for op, rule in table.items() if not has_converter(op)}


# TorchAir handles these itself.
_BUILT_IN = (aten.sym_stride.int, aten.sym_storage_offset.default)


def require_all(graph: GraphModule) -> None:
    missing: dict[OpOverload, str] = {}
    for node in graph.graph.nodes:
        operator = node.target
        needs_one = isinstance(operator, OpOverload) and operator.namespace != "air" and operator not in _BUILT_IN
        if needs_one and operator not in missing and not has_converter(operator):
            missing[operator] = source_line(node)
    if missing:
        listing = "; ".join(f"{operator} (from {line})" for operator, line in missing.items())
        raise UnsupportedError(f"GE has no converter for {listing}. See sd_npu.register_converter")


@contextmanager
def naming_the_line() -> Iterator[None]:
    """Turns a converter's error into an `UnsupportedError` that names the operator and its source line.

    A converter that exists may still refuse its arguments. FX appends the node and its origin to the error, lines
    below.
    """
    try:
        yield
    except Exception as error:
        if found := re.search(r"While executing .*target=(?:torch\.ops\.)?([\w.]+)", str(error)):
            line = innermost_line(str(error).partition("Original traceback")[2])
            raise UnsupportedError(f"GE cannot convert {found[1]} (from {line}): {one_line(error)}") from error
        raise
