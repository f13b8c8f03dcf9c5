"""Wan 2.1 and 2.2: text to video, image to video, TI2V, VACE and Animate."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from types import ModuleType
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from diffusers.models.transformers import transformer_wan, transformer_wan_animate, transformer_wan_vace
from torch import Tensor, nn

from ..blocks.base import Arguments, FusedBlock, Splitter
from ..blocks.binding import Binder
from ..blocks.context import BlockContext
from ..blocks.parts import AnyLinear
from ..interop.copies import descendants
from ..interop.known_code import is_unmodified, untrusted_code
from ..interop.lazy import LazyTensor, Rows, compact_form
from .family import Family, InputEmbedder

_TEXT_TOKENS = 512  # stock takes whatever precedes these for the image's tokens


def _distinct(timestep: Tensor) -> tuple[Tensor, Tensor]:
    """The distinct timesteps, and which of them each token has. It syncs once a forward."""
    if timestep.is_meta or isinstance(timestep, torch._subclasses.FakeTensor):  # nothing to read: TI2V's two
        return torch.stack([timestep.min(), timestep.max()]), (timestep != timestep.min()).long()
    values, index = timestep.cpu().unique(return_inverse=True)
    return values.to(timestep.device), index.to(timestep.device)


def _embed(module: Any, distinct: tuple[Tensor, Tensor], _: Tensor, *context: Any, timestep_seq_len: int) -> Any:
    values, index = distinct
    temb, projected, *embedded = type(module).forward(module, values, *context, timestep_seq_len=len(values))
    index = index.reshape(-1, timestep_seq_len)
    return F.embedding(index, temb[0]), Rows(projected[0], index), *embedded


def _is_stock(embedder: nn.Module) -> bool:
    """Whether it treats each timestep on its own, as the code that we have read does."""
    return not untrusted_code(embedder) and is_unmodified(*descendants(embedder)[1:])


class DistinctTimesteps(InputEmbedder):
    """Embeds only the two timesteps that TI2V's tokens have. Stock embeds each token's: tokens x 6 x width."""

    name = "condition_embedder"

    def run(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        is_per_token = args and kwargs.get("timestep_seq_len") is not None
        if not is_per_token or not _is_stock(module):
            return type(module).forward(module, *args, **kwargs)
        temb, rows, *embedded = _embed(module, _distinct(args[0]), *args, **kwargs)
        return temb, LazyTensor.of_rows(rows), *embedded

    def inline(self, module: Any, given: Arguments) -> Callable[..., Any]:
        if given["timestep"].ndim == 2 and _is_stock(module):
            return functools.partial(_embed, module, _distinct(given["timestep"].flatten()))
        return functools.partial(type(module).forward, module)


@dataclass
class _Attention:
    """Wan's attention, which normalises q and k across all heads.

    Image to video attends to the text and to the image, and adds the results.
    """

    heads: int
    query: AnyLinear | None  # None where one layer gives all three
    query_norm: Any
    contexts: list[tuple[list[AnyLinear], Any]]  # for each, the key and value layers and the key's norm
    output: AnyLinear

    def __call__(self, ctx: BlockContext, x: Tensor, context: Tensor | None = None) -> Tensor:
        def heads(y: Tensor, rotated: bool = False) -> Tensor:
            y = torch.unflatten(y, 2, (self.heads, -1))
            return ctx.kernels.rope(y, ctx.rope, "interleaved") if rotated and ctx.rope is not None else y

        is_self = context is None
        sources = [x if context is None else context]
        if len(self.contexts) == 2:
            sources = [sources[0][:, -_TEXT_TOKENS:], sources[0][:, :-_TEXT_TOKENS]]
        query = None if self.query is None else self.query(ctx, x)
        results: list[Tensor] = []
        for (layers, key_norm), source in zip(self.contexts, sources, strict=True):
            parts = [layer(ctx, source) for layer in layers]
            *merged, key, value = parts if len(parts) == 2 else parts[0].chunk(3 if self.query is None else 2, -1)
            if not results:
                query = heads(self.query_norm(ctx, merged[0] if merged else query), is_self).to(value.dtype)
            key, value = heads(key_norm(ctx, key), is_self).to(value.dtype), heads(value)
            del parts, merged  # a lower peak
            results.append(ctx.attend(query, key, value, "joint" if is_self else "cross"))  # type: ignore[arg-type]
        return self.output(ctx, functools.reduce(torch.add, results).flatten(2))


@dataclass
class _CalledAttention:
    module: nn.Module

    def __call__(self, ctx: BlockContext, x: Tensor, context: Tensor | None = None) -> Tensor:
        return self.module(x, context, None, ctx.attention_kwargs["rotary_emb"] if context is None else None)


def _bind_attention(attn: Any, bind: Binder, home: ModuleType, is_self: bool) -> _Attention | _CalledAttention:
    why = bind.unsupported_reason(attn, home.WanAttention) or bind.why_processor_is_unfused(
        attn, home.WanAttnProcessor, ()
    )
    if why := why or bind.why_dropout_is_unfused(attn.to_out[1]):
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
    home: ClassVar[ModuleType] = transformer_wan  # of its attention
    stock, processor = home.WanTransformerBlock, home.WanAttnProcessor
    kind = "Wan"
    parameters: ClassVar[tuple[str, ...]] = ("hidden_states", "encoder_hidden_states", "temb", "rotary_emb")
    latent, embedding = "hidden_states", "temb"
    streams: ClassVar[tuple[str, ...]] = ("hidden_states",)
    contexts = ("encoder_hidden_states",)
    rope_tables = "rotary_emb"
    passed_to_attention = ("rotary_emb",)
    activates_embedding = False

    @staticmethod
    def real_rope(*given: Tensor) -> tuple[Tensor, Tensor]:
        cos, sin = (table.squeeze(2) for table in given)
        return cos, sin

    @classmethod
    def conditioning(cls, arguments: Arguments) -> tuple[Tensor, Tensor | None]:
        temb = compact_form(arguments["temb"])
        if not isinstance(temb, Rows):
            return temb, None
        return temb.rows, temb.index if len(temb.rows) > 1 else None

    @classmethod
    def split_arguments(cls, arguments: Arguments, split: Splitter, lengths: Sequence[int]) -> Arguments:
        if isinstance(temb := compact_form(arguments["temb"]), Rows):
            temb = LazyTensor.of_rows(Rows(temb.rows, split.tokens(split.batch(temb.index), 1)))
        else:
            temb = split.batch(temb) if temb.ndim == 3 else split.tokens(split.batch(temb), 1)
        shards = {
            "temb": temb,
            "encoder_hidden_states": split.batch(arguments["encoder_hidden_states"]),
        }  # all its tokens
        tables = arguments.get("rotary_emb")
        return shards | {"rotary_emb": tables and tuple(split.tokens(table, 1) for table in tables)}

    def __init__(self, block: Any, bind: Binder) -> None:
        self.scale_shift = block.scale_shift_table
        self.first_norm, self.attend = (
            bind.ada_norm(block.norm1),
            _bind_attention(block.attn1, bind, self.home, is_self=True),
        )
        self.cross_norm, self.cross = (
            bind.layer_norm(block.norm2),
            _bind_attention(block.attn2, bind, self.home, is_self=False),
        )
        self.last_norm, self.feed_forward = bind.ada_norm(block.norm3), bind.feed_forward(block.ffn)
        bind.gates(2)

    def forward(self, ctx: BlockContext, *streams: Tensor) -> Tensor:
        x, context = streams
        wide = ctx.kernels.modulation_dtype(x.dtype)  # stock's float32 islands, where the device affords them
        vectors = (self.scale_shift + ctx.embedding.float()).to(wide) if ctx.embedding.ndim == 3 else None

        def vector(number: int) -> Tensor:
            if vectors is None:  # the caller's own per-token table: widen a sixth at a time
                return (self.scale_shift[0, number] + ctx.embedding[:, :, number].float()).to(wide)
            return vectors[:, number] if ctx.rows is None else F.embedding(ctx.rows, vectors[:, number])

        update = self.attend(ctx, self.first_norm(ctx, x, vector(0), vector(1), wide=wide))
        x = ctx.kernels.gated_residual(x, vector(2), update).type_as(x)
        x = x + self.cross(ctx, self.cross_norm(ctx, x.to(wide)).type_as(x), context)
        update = self.feed_forward(ctx, self.last_norm(ctx, x, vector(3), vector(4), wide=wide))
        return ctx.kernels.gated_residual(x, vector(5), update).type_as(x)


class AnimateBlock(Block):
    """Wan's block for Animate, of which diffusers has a separate copy."""

    home = transformer_wan_animate
    stock, processor = home.WanTransformerBlock, home.WanAttnProcessor


class VaceBlock(Block):
    """Wan's block on the control's tokens, between two projections. The first block adds the video's tokens."""

    stock, kind = transformer_wan_vace.WanVACETransformerBlock, "Wan VACE"
    parameters = ("hidden_states", "encoder_hidden_states", "control_hidden_states", "temb", "rotary_emb")
    latent, streams = "control_hidden_states", ("hidden_states", "control_hidden_states")  # the hint comes first

    @classmethod
    def attended(cls) -> tuple[str, ...]:
        return (cls.latent,)

    def __init__(self, block: Any, bind: Binder) -> None:
        super().__init__(block, bind)
        self.project_in, self.project_out = (x and bind.linear(x) for x in (block.proj_in, block.proj_out))

    def forward(self, ctx: BlockContext, *streams: Tensor) -> Any:
        video, x, context = streams
        x = super().forward(ctx, x if self.project_in is None else self.project_in(ctx, x) + video, context)
        return None if self.project_out is None else self.project_out(ctx, x), x


FAMILY = Family("Wan", (Block, AnimateBlock, VaceBlock), DistinctTimesteps)
