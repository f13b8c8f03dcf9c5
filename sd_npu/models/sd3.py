"""Stable Diffusion 3 and 3.5, and their ControlNets."""

from typing import Any

from diffusers.models.attention import JointTransformerBlock
from diffusers.models.attention_processor import Attention, JointAttnProcessor2_0
from diffusers.models.transformers.transformer_sd3 import SD3SingleTransformerBlock
from torch import Tensor

from ..blocks.base import Arguments, FusedBlock
from ..blocks.binding import Binder
from ..blocks.context import BlockContext
from .family import Family


def _why_attention_is_unfused(attn: Any, bind: Binder) -> str | None:
    # The stock processor takes a mask and ignores it, so we do too.
    unknown = set(bind.attention_kwargs) - {"attention_mask"}
    return bind.unsupported_reason(attn, Attention) or bind.why_processor_is_unfused(
        attn, JointAttnProcessor2_0, unknown
    )


class JointBlock(FusedBlock):
    stock = JointTransformerBlock
    processor = JointAttnProcessor2_0
    parameters = ("hidden_states", "encoder_hidden_states", "temb", "joint_attention_kwargs")
    latent, embedding, extras = "hidden_states", "temb", "joint_attention_kwargs"
    streams = ("encoder_hidden_states", "hidden_states")
    modulations = ("norm1", "norm1_context")
    read_by_model = ("context_pre_only",)

    @staticmethod
    def unsupported_reason(block: Any) -> str | None:
        return None if block._chunk_size is None else "has feed-forward chunking on"

    @classmethod
    def attended(cls) -> tuple[str, ...]:
        return cls.streams[::-1]

    def __init__(self, block: Any, bind: Binder) -> None:
        last, dual = block.context_pre_only, block.use_dual_attention
        self.kind = "SD3 joint" + ", dual attention" * dual + ", no text output" * last
        self.modulate_image = bind.modulation(block.norm1)
        self.modulate_text = bind.modulation(block.norm1_context, keyword=None if last else "emb")
        self.attend = bind.attention(block.attn, _why_attention_is_unfused, text_first=False)
        self.attend_again = (
            bind.attention(block.attn2, _why_attention_is_unfused, text_first=False, role="latent") if dual else None
        )
        bind.gates(dual)
        self.update_image = bind.stream_update(block.norm2, block.ff)
        self.update_text = None if last else bind.stream_update(block.norm2_context, block.ff_context)

    def forward(self, ctx: BlockContext, *streams: Tensor) -> tuple[Tensor | None, Tensor]:
        text, image = streams
        image_update, *image_modulation = self.modulate_image(ctx, image)
        text_update = self.modulate_text(ctx, text)
        if self.update_text is not None:
            text_update, *text_modulation = text_update
        image_update, text_update = self.attend(ctx, image_update, text_update)
        if self.attend_again is not None:
            *image_modulation, normed, gate = image_modulation
            image = ctx.kernels.gated_residual(image, gate, self.attend_again(ctx, normed))
        image = self.update_image(ctx, image, image_modulation, image_update)
        if self.update_text is None:
            return None, image
        return self.update_text(ctx, text, text_modulation, text_update), image


class SingleBlock(FusedBlock):
    """The image-only block of the SD3.5 ControlNets."""

    stock = SD3SingleTransformerBlock
    processor = JointAttnProcessor2_0
    parameters = ("hidden_states", "temb")
    latent, embedding, streams = "hidden_states", "temb", ("hidden_states",)
    kind = "SD3 single"
    modulations = ("norm1",)

    def __init__(self, block: Any, bind: Binder) -> None:
        self.modulate = bind.modulation(block.norm1)
        self.attend = bind.attention(block.attn, _why_attention_is_unfused, text_first=False)
        self.update = bind.stream_update(block.norm2, block.ff)

    def forward(self, ctx: BlockContext, *streams: Tensor) -> Tensor:
        (image,) = streams
        normed, *modulation = self.modulate(ctx, image)
        return self.update(ctx, image, modulation, self.attend(ctx, normed))


def _embed(model: Any, embedder: Any, given: Arguments, timestep: Tensor) -> Tensor:
    return embedder(timestep, given["pooled_projections"])


FAMILY = Family("SD3", (JointBlock, SingleBlock), timestep_embedder=("time_text_embed", _embed))
