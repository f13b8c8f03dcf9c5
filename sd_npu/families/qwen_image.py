"""Qwen-Image: text to image, Edit, Layered and the ControlNets."""

import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

import torch
from diffusers import QwenImageControlNetModel, QwenImageTransformer2DModel
from diffusers.models.attention_processor import Attention
from diffusers.models.transformers import transformer_qwenimage as stock
from torch import Tensor

from .base import Arguments, Cutter, Family, FusedBlock, Preamble
from .binding import UNVETTED, Binder, dispatch_obstacle, obstacle, processor_obstacle
from .deferred import Deferred, cheapest
from .parts import Step, clamp_fp16
from .vetted import is_vetted

_SIZES_KEPT = 8


def _real(table: Tensor) -> Tensor:
    """(2, tokens, head size): the cosines and the sines of a complex table."""
    if not table.is_complex():
        return table
    parts = torch.view_as_real(table.resolve_conj()).permute(2, 0, 1)
    return torch.stack([parts, parts], -1).flatten(-2)


class RealRope(Preamble):
    """Builds the complex tables on the host, and sends only their real form to the device."""

    name = "pos_embed"
    _recent: "weakref.WeakKeyDictionary[Any, dict[str, Any]]" = weakref.WeakKeyDictionary()  # noqa: RUF012

    @classmethod
    def _tables(cls, module: Any, shapes: Any, text_tokens: int, device: torch.device) -> list[tuple[Tensor, Tensor]]:
        recent, key = cls._recent.setdefault(module, {}), repr((shapes, text_tokens, device))
        if (tables := recent.get(key)) is None:
            on_host = type(module).forward(module, shapes, max_txt_seq_len=text_tokens, device=module.pos_freqs.device)
            if len(recent) >= _SIZES_KEPT:
                recent.clear()
            tables = recent[key] = [(table, _real(table).to(device)) for table in on_host]
        return tables

    @classmethod
    def run(cls, module: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) != 1 or set(kwargs) != {"max_txt_seq_len", "device"}:
            return type(module).forward(module, *args, **kwargs)
        tables = cls._tables(module, args[0], kwargs["max_txt_seq_len"], device := kwargs["device"])
        return tuple(Deferred.of(real, table, device, lambda x=table: x.to(device)) for table, real in tables)  # type: ignore[misc]

    @classmethod
    def inline(cls, module: Any, given: Arguments) -> Callable[..., Any]:
        text, device = given["encoder_hidden_states"], given["hidden_states"].device
        tables = tuple(real for _, real in cls._tables(module, given["img_shapes"], text.shape[1], device))
        return lambda *_, **__: tables


def _attention_obstacle(attn: Any, kwargs: Collection[str]) -> str | None:
    why = obstacle(attn, Attention) or processor_obstacle(attn, stock.QwenDoubleStreamAttnProcessor2_0, kwargs)
    return why or (dispatch_obstacle(attn) if is_vetted(stock.apply_rotary_emb_qwen) else UNVETTED)


class Block(FusedBlock):
    processor = stock.QwenDoubleStreamAttnProcessor2_0
    stock = stock.QwenImageTransformerBlock

    kind = "Qwen-Image"
    modulations = ("img_mod", "txt_mod")
    parameters = (
        *("hidden_states", "encoder_hidden_states", "encoder_hidden_states_mask", "temb"),
        *("image_rotary_emb", "joint_attention_kwargs", "modulate_index"),
    )
    rope_argument = "image_rotary_emb"
    passed_to_attention = ("image_rotary_emb", "encoder_hidden_states_mask")

    @staticmethod
    def obstacle(block: Any) -> str | None:
        return None if is_vetted(getattr(block._modulate, "__func__", None)) else UNVETTED

    @staticmethod
    def tables(*given: Tensor) -> tuple[Tensor, Tensor]:
        image, text = given
        cos, sin = torch.cat([_real(text), _real(image)], 1).unbind()
        return cos, sin

    @staticmethod
    def mask(arguments: Arguments) -> Tensor | None:
        return arguments.get("encoder_hidden_states_mask")

    @staticmethod
    def joint_mask(mask: Tensor, *streams: Tensor) -> Tensor:
        return torch.cat([mask, mask.new_ones(streams[1].shape[:2])], 1)[:, None, None]

    @staticmethod
    def conditioning(arguments: Arguments) -> tuple[Tensor, Tensor | None]:
        return arguments["temb"], arguments.get("modulate_index")

    @staticmethod
    def cut(arguments: Arguments, split: Cutter, lengths: Sequence[int]) -> Arguments:
        def piece_of(table: Tensor) -> Tensor:
            if not isinstance(table, Deferred) or (real := cheapest(table)).is_complex():
                return split.tokens(cheapest(table), 0)
            real = split.tokens(real, 1)
            like = torch.empty(real.shape[1], table.shape[1], dtype=table.dtype, device="meta")
            return Deferred.of(real, like, table.device, lambda: split.tokens(table.whole, 0))

        cut: Arguments = {"temb": split.batch(arguments["temb"])}
        if (tables := arguments.get("image_rotary_emb")) is not None:
            cut["image_rotary_emb"] = tuple(map(piece_of, tables))
        for name in ("encoder_hidden_states_mask", "modulate_index"):
            if arguments.get(name) is not None:
                cut[name] = split.tokens(split.batch(arguments[name]), 1)
        return cut

    def __init__(self, block: Any, bind: Binder) -> None:
        self.edits = block.zero_cond_t
        self.project_image, self.project_text = bind.projection(block.img_mod), bind.projection(block.txt_mod)
        self.norm_image, self.norm_text = bind.ada_norm(block.img_norm1), bind.ada_norm(block.txt_norm1)
        self.attend = bind.attention(block.attn, _attention_obstacle, text_first=True)
        self.update_image = bind.stream_update(block.img_norm2, block.img_mlp)
        self.update_text = bind.stream_update(block.txt_norm2, block.txt_mlp)

    def forward(self, step: Step, *streams: Tensor) -> tuple[Tensor, Tensor]:
        text, image = streams
        image_vectors = self.project_image(step).chunk(6, 1)
        # When editing, the second half of the batch is timestep 0, for the tokens of the given pictures.
        text_vectors = self.project_text(step, len(step.temb) // 2 if self.edits else None).chunk(6, 1)
        if step.rows is not None:
            is_noise = step.rows[..., None] == 0
            halves = (vector[:, None].chunk(2) for vector in image_vectors)
            image_vectors = tuple(torch.where(is_noise, noisy, clean) for noisy, clean in halves)
        normed = self.norm_image(step, image, *image_vectors[:2]), self.norm_text(step, text, *text_vectors[:2])
        image_update, text_update = self.attend(step, *normed)
        image = self.update_image(step, image, image_vectors[2:], image_update)
        return clamp_fp16(self.update_text(step, text, text_vectors[2:], text_update)), clamp_fp16(image)


def _embed(model: Any, embedder: Any, given: Arguments, timestep: Tensor) -> Tensor:
    like = given["hidden_states"]
    if isinstance(model, QwenImageTransformer2DModel):  # the ControlNet embeds it as it comes
        timestep = timestep.to(like.dtype)
        timestep = torch.cat([timestep, timestep * 0]) if model.zero_cond_t else timestep
    return embedder(timestep, like, given.get("additional_t_cond"))


_MODELS = (QwenImageTransformer2DModel, QwenImageControlNetModel)
FAMILY = Family("Qwen-Image", _MODELS, (Block,), RealRope, overflows_in_fp16=True, embed=_embed)
