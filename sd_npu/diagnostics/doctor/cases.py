"""What the self-test runs: Flux's head size, at a width and a length that a CPU's float64 gets through in a moment."""

from collections.abc import Callable
from typing import Any

import torch
from diffusers import AutoencoderKL, AutoencoderKLWan
from diffusers.models.attention import JointTransformerBlock
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from diffusers.models.transformers.transformer_qwenimage import QwenImageTransformerBlock
from diffusers.models.transformers.transformer_sd3 import SD3SingleTransformerBlock
from diffusers.models.transformers.transformer_wan import WanTransformerBlock
from diffusers.models.transformers.transformer_wan_vace import WanVACETransformerBlock
from torch import Tensor, nn

from ...ops.formats import EncodedWeight, WeightFormat
from ...ops.sparse.kernels import BLOCK, Blocks
from ..workloads import random_weights

_HEADS, _HEAD_SIZE, _IMAGE, _TEXT = 4, 128, 512, 64
_WIDTH, _TOKENS = _HEADS * _HEAD_SIZE, _IMAGE + _TEXT
SCALE = _HEAD_SIZE**-0.5


def _rope(k: Any, mode: str, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return k.rope(x, k.rope_tables(cos, sin, x, mode), mode)


def _norm_rope(k: Any, x: Tensor, weight: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    return k.norm_rope([x], [weight], 1e-6, k.rope_tables(cos, sin, x, "interleaved"), "interleaved")


def _masked(k: Any, query: Tensor, key: Tensor, value: Tensor, mask: Tensor) -> Tensor:
    return k.attention(query, key, value, k.prepare_mask(mask, query, _TOKENS, _TOKENS), SCALE)


def _with_lse(k: Any, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    output, lse = k.attention_with_lse(query, key, value, None, SCALE)
    return torch.cat([output, lse.to(output.dtype)], -1)


# Each takes the kernels, then the named inputs.
OPERATORS: dict[str, tuple[Callable[..., Tensor], str]] = {
    "rms_norm": (lambda k, x, weight: k.rms_norm(x, weight, 1e-6), "heads scale"),
    "ada_layer_norm": (lambda k, *x: k.ada_layer_norm(*x, 1e-6), "stream vector vector"),
    "gated_residual": (lambda k, *x: k.gated_residual(*x), "stream vector stream"),
    "rope, interleaved": (lambda k, *x: _rope(k, "interleaved", *x), "heads table table"),
    "rope, half": (lambda k, *x: _rope(k, "half", *x), "heads table table"),
    "rope, part of a head": (lambda k, x, *y: _rope(k, "half", x, *(z[:, :96] for z in y)), "heads table table"),
    "rms_norm_rope": (_norm_rope, "heads scale table table"),
    "gelu, erf": (lambda k, x: k.gelu(x, "none"), "negative"),
    "gelu, tanh": (lambda k, x: k.gelu(x, "tanh"), "negative"),
    "fast_gelu": (lambda k, x: k.gelu(x, "fast"), "negative"),
    "swiglu": (lambda k, x: k.swiglu(x), "stream"),
    "swiglu of two layers": (lambda k, x, *y: k.swiglu_linear(x, y, [None, None]), "stream weight weight"),
    "attention": (lambda k, *x: k.attention(*x, None, SCALE), "heads heads heads"),
    "attention with its log-sum-exp": (_with_lse, "heads heads heads"),
    "attention, bool mask": (_masked, "heads heads heads mask"),
    "attention, additive mask": (_masked, "heads heads heads bias"),
}
_SD3 = _WIDTH, 2 * _HEADS, _HEAD_SIZE // 2
_JOINT = "image text vector"
BLOCKS: dict[str, tuple[Callable[[], nn.Module], str]] = {
    "Flux double block": (lambda: FluxTransformerBlock(_WIDTH, _HEADS, _HEAD_SIZE), f"{_JOINT} tables"),
    "Flux single block": (lambda: FluxSingleTransformerBlock(_WIDTH, _HEADS, _HEAD_SIZE), f"{_JOINT} tables"),
    "SD3 block": (lambda: JointTransformerBlock(*_SD3), _JOINT),
    "SD3 last block": (lambda: JointTransformerBlock(*_SD3, context_pre_only=True), _JOINT),
    "SD3.5 block": (lambda: JointTransformerBlock(*_SD3, qk_norm="rms_norm", use_dual_attention=True), _JOINT),
    "SD3.5 ControlNet block": (lambda: SD3SingleTransformerBlock(*_SD3), "image vector"),
    "Qwen-Image block": (
        lambda: QwenImageTransformerBlock(_WIDTH, _HEADS, _HEAD_SIZE),
        "image text padding vector complex",
    ),
    "Wan block": (
        lambda: WanTransformerBlock(_WIDTH, 4 * _WIDTH, _HEADS, cross_attn_norm=True),
        "video text six planes",
    ),
    "Wan VACE block": (
        lambda: WanVACETransformerBlock(_WIDTH, 4 * _WIDTH, _HEADS, apply_input_projection=True),
        "video text video six planes",
    ),
}
VAES: dict[str, Callable[[], nn.Module]] = {
    "AutoencoderKL decoder": lambda: AutoencoderKL(block_out_channels=(64,)),
    "Wan VAE decoder": lambda: AutoencoderKLWan(base_dim=32, dim_mult=[1, 1], temperal_downsample=[True]),
}


def autotunes(device: torch.device) -> dict[str, tuple[int, int]]:
    """The tokens and heads for autotuning attention. A card gets Flux's at 1024 px, and Wan 1.3B's at 480p."""
    shapes = [(1024, _HEADS)] if device.type == "cpu" else [(4608, 24), (32760, 12)]
    return {f"race: attention over {tokens:,} tokens": (tokens, heads) for tokens, heads in shapes}


def _inputs(names: str, device: torch.device, dtype: torch.dtype) -> list[Any]:
    generator = torch.Generator().manual_seed(0)

    def noise(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator).to(dtype)

    def table() -> Tensor:
        return noise(_TOKENS, _HEAD_SIZE).float().sin().to(device)

    makers: dict[str, Callable[[], Any]] = {
        "heads": lambda: noise(1, _TOKENS, _HEADS, _HEAD_SIZE),
        "stream": lambda: noise(1, _TOKENS, _WIDTH),
        "negative": lambda: -2 - noise(1, _TOKENS, _WIDTH).abs() / 4,  # where the forms of GELU differ most
        # Small, so that a block's output is mostly what the block adds.
        "image": lambda: noise(1, _IMAGE, _WIDTH) / 8,
        "text": lambda: noise(1, _TEXT, _WIDTH) / 8,
        "weight": lambda: noise(_WIDTH, _WIDTH) / 16,
        "vector": lambda: noise(1, _WIDTH),
        "scale": lambda: noise(_HEAD_SIZE),
        "mask": lambda: noise(1, _TOKENS) > 0,
        "bias": lambda: noise(1, _TOKENS),
        "padding": lambda: noise(1, _TEXT) > -1,
        "video": lambda: noise(1, _TOKENS, _WIDTH) / 8,
        "six": lambda: noise(1, 6, _WIDTH),
        "complex": lambda: tuple(torch.complex(*(table()[:x, ::2] for _ in "ri")) for x in (_IMAGE, _TEXT)),
        "planes": lambda: tuple(table()[None, :, None, ::2].repeat_interleave(2, -1) for _ in "cs"),
        "table": table,
        "tables": lambda: (table(), table()),
    }
    return [x.to(device) if isinstance(x := makers[name](), Tensor) else x for name in names.split()]


def operator(name: str, device: torch.device, dtype: torch.dtype) -> tuple[Callable[..., Any], list[Any]]:
    function, inputs = OPERATORS[name]
    return function, _inputs(inputs, device, dtype)


def block(name: str, device: torch.device, dtype: torch.dtype) -> tuple[nn.Module, list[Any]]:
    build, inputs = BLOCKS[name]
    return random_weights(build, device, dtype), _inputs(inputs, device, dtype)


def quantized(format: WeightFormat, device: torch.device, dtype: torch.dtype) -> tuple[Tensor, EncodedWeight, Tensor]:
    """An input, a layer quantised in that format, and the layer's dequantised weight in float64."""
    x, weight, bias = _inputs("stream weight vector", device, dtype)
    encoded = format.encode(weight, x)
    decoded = format.decode({name: y.cpu() for name, y in encoded.items()}).double()
    return x, EncodedWeight(format, format.laid_out(encoded, stays=True), bias[0], len(weight)), decoded


def sparse_blocks(device: torch.device, dtype: torch.dtype) -> Blocks:
    """Inputs for sparse attention, with rows of queries that keep no block, some, and all."""
    qkv = [x[0].transpose(0, 1) for x in _inputs("heads heads heads", device, dtype)]
    image, summaries = [x[:, :_IMAGE].contiguous() for x in qkv], [x[:, _IMAGE:].contiguous() for x in qkv[1:]]
    kept = torch.arange(_IMAGE // BLOCK) < torch.tensor([0, 1, 3, 4])[:, None]
    bias = 16 * qkv[0][:, : len(kept), :_TEXT]
    return Blocks._make([*image, kept.repeat(_HEADS, 1, 1).to(device), *summaries, bias])
