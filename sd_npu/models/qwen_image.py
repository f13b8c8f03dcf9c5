"""Qwen-Image: text to image, Edit, Layered and the ControlNets."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers.transformer_qwenimage import (
    QwenDoubleStreamAttnProcessor2_0,
    QwenImageTransformer2DModel,
    QwenImageTransformerBlock,
)
from torch import Tensor

from ..blocks.base import Arguments, FusedBlock, Splitter
from ..blocks.binding import Binder
from ..blocks.context import BlockContext
from ..blocks.parts import clamp_fp16
from ..interop.hooks import Wrapping
from ..interop.known_code import is_unmodified
from ..interop.lazy import LazyTensor, compact_form
from .family import Family, InputEmbedder

_SIZES_KEPT = 8


def _real(table: Tensor) -> Tensor:
    """The cosines and the sines of a complex table, as (2, tokens, head size)."""
    if not table.is_complex():
        return table
    parts = torch.view_as_real(table.resolve_conj()).permute(2, 0, 1)
    return torch.stack([parts, parts], -1).flatten(-2)


class RealRope(InputEmbedder):
    """Builds the complex tables on the host, and sends only their real form to the device."""

    name = "pos_embed"

    def __init__(self) -> None:
        self._recent: dict[str, list[tuple[Tensor, Tensor]]] = {}

    def _tables(self, module: Any, shapes: Any, text_tokens: int, device: torch.device) -> list[tuple[Tensor, Tensor]]:
        key = repr((shapes, text_tokens, device))
        if (tables := self._recent.get(key)) is None:
            on_host = type(module).forward(module, shapes, max_txt_seq_len=text_tokens, device=module.pos_freqs.device)
            tables = [(table, _real(table).to(device)) for table in on_host]
            self._recent = dict([*self._recent.items(), (key, tables)][-_SIZES_KEPT:])
        return tables

    def run(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        is_known = is_unmodified(module, allowing=Wrapping.OTHER)  # its wrappers run above this
        if len(args) != 1 or set(kwargs) != {"max_txt_seq_len", "device"} or not is_known:
            return type(module).forward(module, *args, **kwargs)
        tables = self._tables(module, args[0], kwargs["max_txt_seq_len"], device := kwargs["device"])
        return tuple(LazyTensor.of(real, table, device, lambda x=table: x.to(device)) for table, real in tables)  # type: ignore[misc]

    def inline(self, module: Any, given: Arguments) -> Callable[..., Any]:
        text, device = given["encoder_hidden_states"], given["hidden_states"].device
        tables = tuple(real for _, real in self._tables(module, given["img_shapes"], text.shape[1], device))
        return lambda *_, **__: tables


def _why_attention_is_unfused(attn: Any, bind: Binder) -> str | None:
    return bind.unsupported_reason(attn, Attention) or bind.why_processor_is_unfused(
        attn, Block.processor, bind.attention_kwargs
    )


class Block(FusedBlock):
    stock = QwenImageTransformerBlock
    processor = QwenDoubleStreamAttnProcessor2_0
    kind = "Qwen-Image"
    modulations = ("img_mod", "txt_mod")
    parameters = (
        *("hidden_states", "encoder_hidden_states", "encoder_hidden_states_mask", "temb"),
        *("image_rotary_emb", "joint_attention_kwargs", "modulate_index"),
    )
    latent, embedding, extras = "hidden_states", "temb", "joint_attention_kwargs"
    streams = ("encoder_hidden_states", "hidden_states")
    rope_tables = "image_rotary_emb"
    passed_to_attention = ("image_rotary_emb", "encoder_hidden_states_mask")

    @staticmethod
    def real_rope(*given: Tensor) -> tuple[Tensor, Tensor]:
        image, text = given
        cos, sin = torch.cat([_real(text), _real(image)], 1).unbind()
        return cos, sin

    @staticmethod
    def mask(arguments: Arguments) -> Tensor | None:
        return arguments.get("encoder_hidden_states_mask")

    @staticmethod
    def joint_mask(mask: Tensor, *streams: Tensor) -> Tensor:
        return torch.cat([mask, mask.new_ones(streams[1].shape[:2])], 1)[:, None, None]

    @classmethod
    def conditioning(cls, arguments: Arguments) -> tuple[Tensor, Tensor | None]:
        return arguments["temb"], arguments.get("modulate_index")

    @classmethod
    def split_arguments(cls, arguments: Arguments, split: Splitter, lengths: Sequence[int]) -> Arguments:
        def shard_of(table: Tensor) -> Tensor:
            if not isinstance(table, LazyTensor) or (real := compact_form(table)).is_complex():
                return split.tokens(compact_form(table), 0)
            real = split.tokens(real, 1)
            like = torch.empty(real.shape[1], table.shape[1], dtype=table.dtype, device="meta")
            return LazyTensor.of(real, like, table.device, lambda: split.tokens(table.materialized, 0))

        shards: Arguments = {"temb": split.batch(arguments["temb"])}
        if (tables := arguments.get("image_rotary_emb")) is not None:
            shards["image_rotary_emb"] = tuple(map(shard_of, tables))
        for name in ("encoder_hidden_states_mask", "modulate_index"):
            if arguments.get(name) is not None:
                shards[name] = split.tokens(split.batch(arguments[name]), 1)
        return shards

    def __init__(self, block: Any, bind: Binder) -> None:
        self.edits = block.zero_cond_t
        self.project_image, self.project_text = bind.projection(block.img_mod), bind.projection(block.txt_mod)
        self.norm_image, self.norm_text = bind.ada_norm(block.img_norm1), bind.ada_norm(block.txt_norm1)
        self.attend = bind.attention(block.attn, _why_attention_is_unfused, text_first=True)
        self.update_image = bind.stream_update(block.img_norm2, block.img_mlp)
        self.update_text = bind.stream_update(block.txt_norm2, block.txt_mlp)

    def forward(self, ctx: BlockContext, *streams: Tensor) -> tuple[Tensor, Tensor]:
        text, image = streams
        image_vectors = self.project_image(ctx).chunk(6, 1)
        # When editing, the second half of the batch is timestep 0, for the tokens of the given images.
        text_vectors = self.project_text(ctx, len(ctx.embedding) // 2 if self.edits else None).chunk(6, 1)
        if ctx.rows is not None:
            is_noise = ctx.rows[..., None] == 0
            halves = (vector[:, None].chunk(2) for vector in image_vectors)
            image_vectors = tuple(torch.where(is_noise, noisy, clean) for noisy, clean in halves)
        normed = self.norm_image(ctx, image, *image_vectors[:2]), self.norm_text(ctx, text, *text_vectors[:2])
        image_update, text_update = self.attend(ctx, *normed)
        image = self.update_image(ctx, image, image_vectors[2:], image_update)
        return clamp_fp16(self.update_text(ctx, text, text_vectors[2:], text_update)), clamp_fp16(image)


def _embed(model: Any, embedder: Any, given: Arguments, timestep: Tensor) -> Tensor:
    like = given["hidden_states"]
    if isinstance(model, QwenImageTransformer2DModel):  # the ControlNet embeds it as it comes
        timestep = timestep.to(like.dtype)
        timestep = torch.cat([timestep, timestep * 0]) if model.zero_cond_t else timestep
    return embedder(timestep, like, given.get("additional_t_cond"))


FAMILY = Family("Qwen-Image", (Block,), RealRope, ("time_text_embed", _embed))
