"""Calls a bound block on a stock block's arguments, sharing RoPE tables and masks within one forward."""

from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..families.base import Arguments, FusedBlock
from ..families.binding import Binder
from ..families.deferred import cheapest
from ..families.parts import Step
from ..ops.reference import Kernels
from ..parallel.shards import Split

_TENSORS = ("hidden_states", "encoder_hidden_states", "temb")


class Forward:
    """What the blocks share during one forward of a model.

    Nothing outlives it, so new position ids can never meet old tables, even at the same shape and address.
    """

    def __init__(self, compile_blocks: bool = True) -> None:
        self.compile_blocks = compile_blocks
        self.ran_check = False
        self.all_blocks_fused = False
        # Finds the modulations for an embedding of the timestep, where their weights are on the host.
        self.table_for: Callable[[Tensor], Callable[..., Tensor]] | None = None
        self.split: Split | None = None
        self._prepared: dict[str, tuple[tuple[Tensor, ...], list[int], Any]] = {}

    def once(self, key: str, sources: tuple[Tensor, ...], prepare: Callable[[], Any]) -> Any:
        """`prepare()`, run again only if a hook has replaced one of its `sources` or edited it in place."""
        versions = [] if torch.compiler.is_compiling() else [x._version for x in sources if not x.is_inference()]
        known = self._prepared.get(key)
        if known is None or known[1] != versions or not all(a is b for a, b in zip(known[0], sources, strict=True)):
            known = self._prepared[key] = (sources, versions, prepare())
        return known[2]

    def table(self, temb: Tensor) -> Callable[..., Tensor] | None:
        find = self.table_for
        return None if find is None else self.once("modulation", (temb,), lambda: find(temb))

    def forget(self) -> None:
        self._prepared.clear()


current_forward: ContextVar[Forward | None] = ContextVar("sd_npu_forward", default=None)


def bind(
    fused: type[FusedBlock], module: nn.Module, arguments: Arguments, table: Callable[..., Tensor] | None = None
) -> tuple[FusedBlock, Binder]:
    """Arguments without the streams stand for a call to come from the block's own model."""
    known_call = "hidden_states" in arguments
    rotates = fused.rope_argument is not None and (not known_call or arguments.get(fused.rope_argument) is not None)
    binder = Binder(arguments.get("joint_attention_kwargs") or (), rotates, table)
    return fused(module, binder), binder


def by_name(fused: type[FusedBlock], args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
    """A call's arguments; None if they do not fit the stock signature, which then words the error."""
    arguments = dict(zip(fused.parameters, args, strict=False)) | kwargs
    fits = len(arguments) == len(args) + len(kwargs) and all(name in fused.parameters for name in arguments)
    complete = all(isinstance(arguments.get(name), Tensor) for name in fused.parameters if name in _TENSORS)
    return arguments if fits and complete else None


def run_fused(block: FusedBlock, step: Step, streams: tuple[Tensor, ...]) -> Any:
    """The function that is compiled. Weights arrive inside `block`, as inputs of the graph."""
    return block.forward(replace(step), *streams)  # a copy, or the graph would return what the block notes in it


def call_block(
    block: FusedBlock,
    arguments: Arguments,
    kernels: Kernels,
    fast_gelu: bool,
    forward: Forward,
    run: Callable[..., Any] = run_fused,
    exchange: tuple[Any, Any] | None = None,
) -> Any:
    """`exchange` is attention across ranks: for the joined streams, and for the image alone."""
    streams = block.enter(arguments)
    if run is not run_fused:  # a graph would be compiled again for a stream that is a view
        streams = tuple(stream.detach() for stream in streams)
    like, tokens = streams[0], sum(stream.shape[1] for stream in streams)
    attention_kwargs = dict(arguments.get("joint_attention_kwargs") or {})
    attention_kwargs |= {name: arguments.get(name) for name in block.passed_to_attention}
    given_tables, given_mask = arguments.get(block.rope_argument or ""), block.mask(arguments)
    rope, mask, form = None, None, f"{kernels.name} {like.dtype} {like.device}"
    if given_tables is not None:
        tables = tuple(cheapest(table) for table in given_tables)
        rope = forward.once(
            f"rope {form}", tables, lambda: kernels.rope_tables(*block.tables(*tables), like, "interleaved")
        )
    if given_mask is not None:
        mask = forward.once(
            f"mask {form}",
            (given_mask,),
            lambda: kernels.prepare_mask(block.joint_mask(given_mask, *streams), like, tokens, tokens),
        )
    temb, rows = block.conditioning(arguments)
    activated_temb = forward.once("silu", (temb,), lambda: F.silu(temb)) if block.activates_temb else temb
    step = Step(kernels, fast_gelu, temb, activated_temb, rows, rope, mask, attention_kwargs, *(exchange or ()))
    return block.leave(run(block, step, streams), arguments)
