"""Wan 2.1 and 2.2: text to video, image to video, and TI2V."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from diffusers import WanTransformer3DModel
from diffusers.models.transformers import transformer_wan as stock
from torch import Tensor, nn

from .base import Arguments, Cutter, Family, FusedBlock, Preamble
from .binding import UNVETTED, Binder, dispatch_obstacle, is_hooked, obstacle, processor_obstacle
from .deferred import Deferred, Rows, cheapest
from .parts import AnyLinear, Step
from .vetted import is_vetted

_TEXT_TOKENS = 512  # stock takes whatever precedes these for the picture's tokens


def _distinct(timestep: Tensor) -> tuple[Tensor, Tensor]:
    """The values, and which of them each token has. This reads the timesteps, once a forward."""
    if timestep.is_meta or isinstance(timestep, torch._subclasses.FakeTensor):  # nothing to read: TI2V's two
        return torch.stack([timestep.min(), timestep.max()]), (timestep != timestep.min()).long()
    values, index = timestep.cpu().unique(return_inverse=True)
    return values.to(timestep.device), index.to(timestep.device)


def _embed(module: Any, distinct: tuple[Tensor, Tensor], _: Tensor, *context: Any, timestep_seq_len: int) -> Any:
    values, index = distinct
    temb, projected, *embedded = type(module).forward(module, values, *context, timestep_seq_len=len(values))
    index = index.reshape(-1, timestep_seq_len)
    return F.embedding(index, temb[0]), Rows(projected[0], index), *embedded


class DistinctTimesteps(Preamble):
    """TI2V gives every token a timestep, of which two differ. Stock embeds each: a tokens x 6 x width table."""

    name = "condition_embedder"

    @classmethod
    def run(cls, module: Any, *args: Any, **kwargs: Any) -> Any:
        is_per_token = args and kwargs.get("timestep_seq_len") is not None
        if not is_per_token or not is_vetted(type(module).forward) or any(map(is_hooked, list(module.modules())[1:])):
            return type(module).forward(module, *args, **kwargs)
        temb, rows, *embedded = _embed(module, _distinct(args[0]), *args, **kwargs)
        return temb, Deferred.of_rows(rows), *embedded

    @classmethod
    def inline(cls, module: Any, given: Arguments) -> Callable[..., Any]:
        if given["timestep"].ndim == 2 and is_vetted(type(module).forward):
            return functools.partial(_embed, module, _distinct(given["timestep"].flatten()))
        return functools.partial(type(module).forward, module)


@dataclass
class _Attention:
    """Wan normalises q and k across all heads. Image to video attends to the text and to the picture, and adds."""

    heads: int
    query: AnyLinear | None  # None where one layer gives all three
    query_norm: Any
    contexts: list[tuple[list[AnyLinear], Any]]  # for each, the key and value layers and the key's norm
    output: AnyLinear

    def __call__(self, step: Step, x: Tensor, context: Tensor | None = None) -> Tensor:
        def heads(y: Tensor, rotated: bool = False) -> Tensor:
            y = y.unflatten(2, (self.heads, -1))
            return step.kernels.rope(y, step.rope, "interleaved") if rotated and step.rope is not None else y

        is_self = context is None
        sources = [x if context is None else context]
        if len(self.contexts) == 2:
            sources = [sources[0][:, -_TEXT_TOKENS:], sources[0][:, :-_TEXT_TOKENS]]
        query = None if self.query is None else self.query(step, x)
        results: list[Tensor] = []
        scale = int(x.shape[-1] // self.heads) ** -0.5
        for (layers, key_norm), source in zip(self.contexts, sources, strict=True):
            parts = [layer(step, source) for layer in layers]
            *merged, key, value = parts if len(parts) == 2 else parts[0].chunk(3 if self.query is None else 2, -1)
            if not results:
                query = heads(self.query_norm(step, merged[0] if merged else query), is_self).to(value.dtype)
            key, value = heads(key_norm(step, key), is_self).to(value.dtype), heads(value)
            del parts, merged  # a lower peak
            attend = step.attend if is_self else functools.partial(step.kernels.attention, mask=None, scale=scale)
            results.append(attend(query, key, value))  # type: ignore[arg-type]
        return self.output(step, functools.reduce(torch.add, results).flatten(2))


@dataclass
class _CalledAttention:
    module: nn.Module

    def __call__(self, step: Step, x: Tensor, context: Tensor | None = None) -> Tensor:
        return self.module(x, context, None, step.attention_kwargs["rotary_emb"] if context is None else None)


def _bind_attention(attn: Any, bind: Binder, is_self: bool) -> _Attention | _CalledAttention:
    why = obstacle(attn, stock.WanAttention) or processor_obstacle(attn, stock.WanAttnProcessor, ())
    vetted = is_vetted(stock._get_qkv_projections) and is_vetted(stock._get_added_kv_projections)
    if why := why or dispatch_obstacle(attn) or bind.dropout_obstacle(attn.to_out[1]) or (None if vetted else UNVETTED):
        bind.leave(attn, why)
        return _CalledAttention(attn)
    merged = attn.fused_projections
    query = None if merged and is_self else bind.linear(attn.to_q)
    contexts = [(["to_qkv" if is_self else "to_kv"] if merged else ["to_k", "to_v"], attn.norm_k)]
    if attn.add_k_proj is not None:
        contexts.append((["to_added_kv"] if merged else ["add_k_proj", "add_v_proj"], attn.norm_added_k))
    bind.fusions.update(attention=len(contexts), rope=2 * (is_self and bind.rotates))
    bound = [([bind.linear(attn._modules[name]) for name in names], bind.rms_norm(norm)) for names, norm in contexts]
    return _Attention(attn.heads, query, bind.rms_norm(attn.norm_q), bound, bind.linear(attn.to_out[0]))


class Block(FusedBlock):
    processor = stock.WanAttnProcessor
    stock = stock.WanTransformerBlock
    kind = "Wan"
    parameters = ("hidden_states", "encoder_hidden_states", "temb", "rotary_emb")
    streams = ("hidden_states",)
    rope_argument = "rotary_emb"
    passed_to_attention = ("rotary_emb",)
    activates_temb = False

    @staticmethod
    def tables(*given: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = (table.squeeze(2) for table in given)
        return cos, sin

    @staticmethod
    def conditioning(arguments: Arguments) -> tuple[Tensor, Tensor | None]:
        temb = cheapest(arguments["temb"])
        if not isinstance(temb, Rows):
            return temb, None
        return temb.rows, temb.index if len(temb.rows) > 1 else None

    @staticmethod
    def cut(arguments: Arguments, split: Cutter, lengths: Sequence[int]) -> Arguments:
        """The context stays whole."""
        if isinstance(temb := cheapest(arguments["temb"]), Rows):
            temb = Deferred.of_rows(Rows(temb.rows, split.tokens(split.batch(temb.index), 1)))
        else:
            temb = split.batch(temb) if temb.ndim == 3 else split.tokens(split.batch(temb), 1)
        cut = {"temb": temb, "encoder_hidden_states": split.batch(arguments["encoder_hidden_states"])}
        tables = arguments.get("rotary_emb")
        return cut | {"rotary_emb": tables and tuple(split.tokens(table, 1) for table in tables)}

    def __init__(self, block: Any, bind: Binder) -> None:
        self.table = block.scale_shift_table
        self.first_norm, self.attend = bind.ada_norm(block.norm1), _bind_attention(block.attn1, bind, is_self=True)
        self.cross_norm, self.cross = bind.layer_norm(block.norm2), _bind_attention(block.attn2, bind, is_self=False)
        self.last_norm, self.feed_forward = bind.ada_norm(block.norm3), bind.feed_forward(block.ffn)
        bind.gates(2)

    def enter(self, arguments: Arguments) -> tuple[Tensor, ...]:
        return arguments["hidden_states"].contiguous(), arguments["encoder_hidden_states"].contiguous()

    def forward(self, step: Step, *streams: Tensor) -> Tensor:
        x, context = streams
        wide = step.kernels.modulation_dtype(x.dtype)  # stock's float32 islands, where the device affords them
        vectors = (self.table + step.temb.float()).to(wide) if step.temb.ndim == 3 else None

        def vector(number: int) -> Tensor:
            if vectors is None:  # the caller's own per-token table: widen a sixth at a time
                return (self.table[0, number] + step.temb[:, :, number].float()).to(wide)
            return vectors[:, number] if step.rows is None else F.embedding(step.rows, vectors[:, number])

        update = self.attend(step, self.first_norm(step, x.to(wide), vector(0), vector(1)).type_as(x))
        x = step.kernels.gated_residual(x, vector(2), update).type_as(x)
        x = x + self.cross(step, self.cross_norm(step, x.to(wide)).type_as(x), context)
        update = self.feed_forward(step, self.last_norm(step, x.to(wide), vector(3), vector(4)).type_as(x))
        return step.kernels.gated_residual(x, vector(5), update).type_as(x)


FAMILY = Family("Wan", (WanTransformer3DModel,), (Block,), DistinctTimesteps)
