"""Calls a bound block on a stock block's arguments, sharing RoPE tables and masks within one forward."""

from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..families.base import Arguments, FusedBlock
from ..families.binding import Binder
from ..families.parts import Step
from ..ops.reference import Kernels


class Forward:
    """What the blocks share during one forward of a model.

    Nothing outlives it, so new position ids can never meet old tables, even at the same shape and address.
    """

    def __init__(self, compile_blocks: bool = True) -> None:
        self.compile_blocks = compile_blocks
        self.ran_check = False
        self._prepared: dict[str, tuple[tuple[Tensor, ...], list[int], Any]] = {}

    def once(self, key: str, sources: tuple[Tensor, ...], prepare: Callable[[], Any]) -> Any:
        """`prepare()`, run again only if a hook has replaced one of its `sources` or edited it in place."""
        versions = [] if torch.compiler.is_compiling() else [x._version for x in sources if not x.is_inference()]
        known = self._prepared.get(key)
        if known is None or known[1] != versions or not all(a is b for a, b in zip(known[0], sources, strict=True)):
            known = self._prepared[key] = (sources, versions, prepare())
        return known[2]

    def forget(self) -> None:
        self._prepared.clear()


current_forward: ContextVar[Forward | None] = ContextVar("sd_npu_forward", default=None)


def bind(fused: type[FusedBlock], module: nn.Module, arguments: Arguments) -> tuple[FusedBlock, Binder]:
    """Arguments without the streams stand for a call to come from the block's own model."""
    known_call = "hidden_states" in arguments
    rotates = arguments.get("image_rotary_emb") is not None if known_call else "image_rotary_emb" in fused.parameters
    binder = Binder(arguments.get("joint_attention_kwargs") or (), rotates)
    return fused(module, binder), binder


def by_name(fused: type[FusedBlock], args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
    """A call's arguments; None if they do not fit the stock signature, which then words the error."""
    arguments = dict(zip(fused.parameters, args, strict=False)) | kwargs
    fits = len(arguments) == len(args) + len(kwargs) and all(name in fused.parameters for name in arguments)
    complete = all(isinstance(arguments.get(name), Tensor) for name in (*fused.streams, "temb"))
    return arguments if fits and complete else None


def run_fused(block: FusedBlock, step: Step, streams: tuple[Tensor, ...]) -> Any:
    """The function that is compiled. Weights arrive inside `block`, as inputs of the graph."""
    return block.forward(step, *streams)


def call_block(
    block: FusedBlock,
    arguments: Arguments,
    kernels: Kernels,
    fast_gelu: bool,
    forward: Forward,
    run: Callable[..., Any] = run_fused,
) -> Any:
    streams = block.enter(arguments)
    if run is not run_fused:  # a graph would be compiled again for a stream that is a view
        streams = tuple(stream.detach() for stream in streams)
    like, tokens = streams[0], sum(stream.shape[1] for stream in streams)
    attention_kwargs = dict(arguments.get("joint_attention_kwargs") or {})
    tables, mask = arguments.get("image_rotary_emb"), block.mask(arguments)
    if "image_rotary_emb" in block.parameters:
        attention_kwargs["image_rotary_emb"] = tables
    rope, prepared_mask, form = None, None, f"{kernels.name} {like.dtype} {like.device}"
    if tables is not None:
        cos, sin = tables
        rope = forward.once(f"rope {form}", (cos, sin), lambda: kernels.rope_tables(cos, sin, like, "interleaved"))
    if mask is not None:
        prepared_mask = forward.once(f"mask {form}", (mask,), lambda: kernels.prepare_mask(mask, like, tokens, tokens))
    temb = arguments["temb"]
    activated_temb = forward.once("silu", (temb,), lambda: F.silu(temb))
    step = Step(kernels, fast_gelu, temb, activated_temb, rope, prepared_mask, attention_kwargs)
    return block.leave(run(block, step, streams), arguments)
