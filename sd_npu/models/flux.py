"""FLUX.1: dev, schnell, Fill, Kontext and the ControlNets."""

from collections.abc import Sequence
from typing import Any

import torch
from diffusers.models.transformers.transformer_flux import (
    FluxAttention,
    FluxAttnProcessor,
    FluxSingleTransformerBlock,
    FluxTransformerBlock,
)
from torch import Tensor

from ..blocks.base import Arguments, FusedBlock, Splitter
from ..blocks.binding import Binder
from ..blocks.context import BlockContext
from ..blocks.parts import clamp_fp16
from .family import Family

_KNOWN_KWARGS = {"attention_mask", "ip_adapter_masks", "ip_hidden_states"}


def _why_attention_is_unfused(attn: Any, bind: Binder) -> str | None:
    unknown = set(bind.attention_kwargs) - _KNOWN_KWARGS
    return bind.unsupported_reason(attn, FluxAttention) or bind.why_processor_is_unfused(
        attn, FluxAttnProcessor, unknown
    )


def _rejoin(text: Tensor, image: Tensor) -> Tensor:
    """The two streams joined, which is free when they are the two slices that the previous block returned."""
    whole = None if torch.compiler.is_compiling() else text._base
    if whole is not None and whole is image._base and whole.ndim == 3 and whole.is_contiguous():
        slices = whole[:, : text.shape[1]], whole[:, text.shape[1] :]
        layouts = [(x.shape, x.stride(), x.storage_offset(), x.dtype) for x in (*slices, text, image)]
        if layouts[:2] == layouts[2:]:
            return whole
    return torch.cat([text, image], 1)


class _FluxBlock(FusedBlock):
    processor = FluxAttnProcessor
    parameters = ("hidden_states", "encoder_hidden_states", "temb", "image_rotary_emb", "joint_attention_kwargs")
    latent, embedding, extras = "hidden_states", "temb", "joint_attention_kwargs"
    streams = ("encoder_hidden_states", "hidden_states")
    kept_extras = ("attention_mask",)
    rope_tables = "image_rotary_emb"
    passed_to_attention = ("image_rotary_emb",)

    @staticmethod
    def mask(arguments: Arguments) -> Tensor | None:
        return (arguments.get("joint_attention_kwargs") or {}).get("attention_mask")

    @classmethod
    def split_arguments(cls, arguments: Arguments, split: Splitter, lengths: Sequence[int]) -> Arguments:
        shards: Arguments = {"temb": split.batch(arguments["temb"])}
        if (tables := arguments.get("image_rotary_emb")) is not None:
            shards["image_rotary_emb"] = tuple(split.tokens(table, 0, lengths) for table in tables)
        if (mask := cls.mask(arguments)) is not None:
            mask = split.tokens(split.batch(mask) if mask.ndim in (2, 4) else mask, -1, lengths)
            shards["joint_attention_kwargs"] = arguments["joint_attention_kwargs"] | {"attention_mask": mask}
        return shards


class DoubleBlock(_FluxBlock):
    stock = FluxTransformerBlock
    kind = "Flux double"
    modulations = ("norm1", "norm1_context")

    def __init__(self, block: Any, bind: Binder) -> None:
        self.modulate_image = bind.modulation(block.norm1)
        self.modulate_text = bind.modulation(block.norm1_context)
        self.attend = bind.attention(block.attn, _why_attention_is_unfused, text_first=True, reads_merged=True)
        self.update_image = bind.stream_update(block.norm2, block.ff)
        self.update_text = bind.stream_update(block.norm2_context, block.ff_context)

    def forward(self, ctx: BlockContext, *streams: Tensor) -> tuple[Tensor, Tensor]:
        text, image = streams
        image_update, *image_modulation = self.modulate_image(ctx, image)
        text_update, *text_modulation = self.modulate_text(ctx, text)
        image_update, text_update, *image_prompt = self.attend(ctx, image_update, text_update)
        image = self.update_image(ctx, image, image_modulation, image_update)
        if image_prompt:  # IP-Adapter
            image = image + image_prompt[0]
        return clamp_fp16(self.update_text(ctx, text, text_modulation, text_update)), image


class SingleBlock(_FluxBlock):
    stock = FluxSingleTransformerBlock
    kind = "Flux single"
    modulations = ("norm",)

    def __init__(self, block: Any, bind: Binder) -> None:
        self.modulate = bind.modulation(block.norm)
        self.attend = bind.attention(block.attn, _why_attention_is_unfused, text_first=True, reads_merged=True)
        self.expand = bind.expansion(block.proj_mlp, block.act_mlp)
        self.contract = bind.linear(block.proj_out)
        bind.gates(1)

    def enter(self, arguments: Arguments) -> tuple[Tensor, ...]:
        return (_rejoin(arguments["encoder_hidden_states"], arguments["hidden_states"]),)

    def forward(self, ctx: BlockContext, *streams: Tensor) -> Tensor:
        (x,) = streams
        normed, gate = self.modulate(ctx, x)
        expanded = self.expand(ctx, normed)  # first, as in stock: offload prefetches in the order of calls
        update = self.contract(ctx, self.attend(ctx, normed), expanded)
        return clamp_fp16(ctx.kernels.gated_residual(x, gate, update))

    def leave(self, result: Tensor, arguments: Arguments) -> tuple[Tensor, Tensor]:
        text_tokens = arguments["encoder_hidden_states"].shape[1]
        return result[:, :text_tokens], result[:, text_tokens:]


def _embed(model: Any, embedder: Any, given: Arguments, timestep: Tensor) -> Tensor:
    pooled = given["pooled_projections"]
    guidance = given.get("guidance") if model.config.guidance_embeds else None
    return embedder(*(x.to(given["hidden_states"].dtype) * 1000 for x in (timestep, guidance) if x is not None), pooled)


FAMILY = Family("Flux", (DoubleBlock, SingleBlock), timestep_embedder=("time_text_embed", _embed))
