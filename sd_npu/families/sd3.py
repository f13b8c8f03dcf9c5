"""Stable Diffusion 3 and 3.5, and their ControlNets."""

from collections.abc import Collection
from typing import Any

from diffusers import SD3ControlNetModel, SD3Transformer2DModel
from diffusers.models.attention import JointTransformerBlock
from diffusers.models.attention_processor import Attention, JointAttnProcessor2_0
from diffusers.models.transformers.transformer_sd3 import SD3SingleTransformerBlock
from torch import Tensor

from .base import Arguments, Family, FusedBlock
from .binding import Binder, obstacle, processor_obstacle
from .parts import Step


def _attention_obstacle(attn: Any, kwargs: Collection[str]) -> str | None:
    # The stock processor takes a mask and ignores it, so we do too.
    unknown = set(kwargs) - {"attention_mask"}
    return obstacle(attn, Attention) or processor_obstacle(attn, JointAttnProcessor2_0, unknown)


class JointBlock(FusedBlock):
    stock = JointTransformerBlock
    processor = JointAttnProcessor2_0
    parameters = ("hidden_states", "encoder_hidden_states", "temb", "joint_attention_kwargs")
    modulations = ("norm1", "norm1_context")

    @staticmethod
    def obstacle(block: Any) -> str | None:
        return None if block._chunk_size is None else "has feed-forward chunking on"

    @classmethod
    def attended(cls) -> tuple[str, ...]:
        return cls.streams[::-1]

    def __init__(self, block: Any, bind: Binder) -> None:
        last, dual = block.context_pre_only, block.use_dual_attention
        self.kind = "SD3 joint" + ", dual attention" * dual + ", no text output" * last
        self.modulate_image = bind.modulation(block.norm1)
        self.modulate_text = bind.modulation(block.norm1_context, keyword=None if last else "emb")
        self.attend = bind.attention(block.attn, _attention_obstacle, text_first=False)
        self.attend_again = (
            bind.attention(block.attn2, _attention_obstacle, text_first=False, image_only=True) if dual else None
        )
        bind.gates(dual)
        self.update_image = bind.stream_update(block.norm2, block.ff)
        self.update_text = None if last else bind.stream_update(block.norm2_context, block.ff_context)

    def forward(self, step: Step, *streams: Tensor) -> tuple[Tensor | None, Tensor]:
        text, image = streams
        image_update, *image_modulation = self.modulate_image(step, image)
        text_update = self.modulate_text(step, text)
        if self.update_text is not None:
            text_update, *text_modulation = text_update
        image_update, text_update = self.attend(step, image_update, text_update)
        if self.attend_again is not None:
            *image_modulation, normed, gate = image_modulation
            image = step.kernels.gated_residual(image, gate, self.attend_again(step, normed))
        image = self.update_image(step, image, image_modulation, image_update)
        if self.update_text is None:
            return None, image
        return self.update_text(step, text, text_modulation, text_update), image


class SingleBlock(FusedBlock):
    """The image-only block of the SD3.5 ControlNets."""

    stock = SD3SingleTransformerBlock
    processor = JointAttnProcessor2_0
    parameters = ("hidden_states", "temb")
    streams = ("hidden_states",)
    kind = "SD3 single"
    modulations = ("norm1",)

    def __init__(self, block: Any, bind: Binder) -> None:
        self.modulate = bind.modulation(block.norm1)
        self.attend = bind.attention(block.attn, _attention_obstacle, text_first=False)
        self.update = bind.stream_update(block.norm2, block.ff)

    def forward(self, step: Step, *streams: Tensor) -> Tensor:
        (image,) = streams
        normed, *modulation = self.modulate(step, image)
        return self.update(step, image, modulation, self.attend(step, normed))


def _embed(model: Any, embedder: Any, given: Arguments, timestep: Tensor) -> Tensor:
    return embedder(timestep, given["pooled_projections"])


FAMILY = Family("SD3", (SD3Transformer2DModel, SD3ControlNetModel), (JointBlock, SingleBlock), embed=_embed)
