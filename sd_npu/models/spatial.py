"""The layers of VAEs and UNets that equal one of the spatial operators.

Each layer is fused on its own, so the loops, tiles and causal caches around them stay the model's code, whichever model
it is. A fused layer is a function of the kernels and the stock layer's arguments. It is looked up for each call, so a
hook or a LoRA takes effect at once.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from torch import Tensor, nn

from ..interop.copies import PLAIN_TENSORS
from ..interop.digests import diffusers_name
from ..interop.hooks import Wrapping, wrapping
from ..interop.known_code import untrusted_code
from ..ops.spatial import SpatialKernels

CONVOLUTION, NORM = "convolutions", "norms with SiLU"
_CAUSAL_CONVOLUTIONS = ("WanCausalConv3d", "QwenImageCausalConv3d")
_PIXEL_NORMS = ("WanRMS_norm", "QwenImageRMS_norm", "QwenImage21RMS_norm", "HunyuanVideo15RMS_norm")
_ZOOMS = ("WanUpsample", "QwenImageUpsample", "QwenImage21Upsample")


class FusedLayer(NamedTuple):
    kind: str  # for a norm, `run` includes the SiLU
    run: Callable[..., Tensor]
    stands_in_for: tuple[nn.Module, ...]


def pixels_per_latent(config: Mapping[str, Any]) -> int:
    """How far a VAE shrinks each side of an image. 1 if its config does not tell."""
    if ratio := config.get("spatial_compression_ratio") or config.get("scale_factor_spatial"):
        return ratio
    if factors := config.get("spatial_downsample_factors"):
        return math.prod(factors)
    # Each level but the last halves the image.
    levels = config.get("block_out_channels") or config.get("dim_mult") or config.get("encoder_block_out_channels")
    patch = config.get("patch_size")
    return 2 ** (len(levels or [1]) - 1) * (patch if isinstance(patch, int) else 1)


def frames_per_latent(config: Mapping[str, Any]) -> int:
    """How many frames, after the first, a VAE packs into one. 1 if its config does not tell."""
    if config.get("_class_name") == "AutoencoderKLAllegro":  # it has no first frame apart
        return 1
    if factors := config.get("temporal_downsample_factors"):
        return math.prod(factors)
    halvings = sum(config.get("temperal_downsample") or config.get("spatio_temporal_scaling") or ())  # so it is spelt
    return int(config.get("temporal_compression_ratio") or config.get("scale_factor_temporal") or 2**halvings)


def _is_plain(conv: Any) -> bool:
    if type(conv.weight) not in PLAIN_TENSORS or isinstance(conv.padding, str):
        return False
    return conv.groups == 1 and conv.padding_mode == "zeros" and set(conv.dilation) == {1}


def _convolution(conv: Any, x: Tensor) -> FusedLayer | None:
    def run(kernels: SpatialKernels, x: Tensor) -> Tensor:
        return kernels.convolve(x, conv.weight, conv.bias, conv.stride, conv.padding)

    return FusedLayer(CONVOLUTION, run, (conv,)) if _is_plain(conv) and x.ndim == conv.weight.ndim else None


def _causal_convolution(conv: Any, x: Tensor, cache_x: Tensor | None = None) -> FusedLayer | None:
    width, _, height, _, frames, _ = conv._padding
    if not _is_plain(conv) or set(conv.stride) != {1} or frames != conv.kernel_size[0] - 1:
        return None if any(conv._padding) else _convolution(conv, x)

    def run(kernels: SpatialKernels, x: Tensor) -> Tensor:
        return kernels.convolve_causally(cache_x if frames else None, x, conv.weight, conv.bias, (height, width))

    return FusedLayer(CONVOLUTION, run, (conv,))


def _convolution_of_one_frame(conv: Any, x: Tensor, cache_x: Tensor | None = None) -> FusedLayer | None:
    """The fused form of a causal convolution on a single frame. It spares the padded copy that stock makes."""
    width, _, height, _ = conv._padding

    def run(kernels: SpatialKernels, x: Tensor) -> Tensor:
        return kernels.convolve(x[:, :, 0], conv.weight, conv.bias, conv.stride, (height, width)).unsqueeze(2)

    fits = _is_plain(conv) and not any(conv.padding) and cache_x is None and x.ndim == 5 and x.shape[2] == 1
    return FusedLayer(CONVOLUTION, run, (conv,)) if fits else None


def _doubling(conv: Any, *others: nn.Module) -> FusedLayer | None:
    """A doubling of each pixel, and the 3 x 3 convolution after it."""
    if type(conv) is not nn.Conv2d or wrapping(conv) > Wrapping.OUR_PATCH or not _is_plain(conv):
        return None
    if (conv.kernel_size, conv.stride, conv.padding) != ((3, 3), (1, 1), (1, 1)):
        return None
    return FusedLayer(CONVOLUTION, lambda k, x: k.convolve_doubled(x, conv.weight, conv.bias), (conv, *others))


def _upsample_2d(module: Any, x: Tensor, output_size: Any = None) -> FusedLayer | None:
    doubles = module.interpolate and module.norm is None and output_size is None
    return _doubling(getattr(module, "conv", None), module) if doubles else None


def _zoom_then_convolution(module: Any, x: Tensor) -> FusedLayer | None:
    zoom, conv = module
    doubles = zoom.scale_factor == (2, 2) and zoom.mode == "nearest-exact" and wrapping(zoom) is Wrapping.NONE
    return _doubling(conv, module, zoom) if doubles else None


def _group_norm(norm: Any, x: Tensor) -> FusedLayer | None:
    weight, bias = norm.weight, norm.bias
    if type(weight) not in PLAIN_TENSORS or bias is None:
        return None
    if wrapping(norm) > Wrapping.OUR_PATCH:  # offloading takes them away before the SiLU is reached
        weight, bias = weight.clone(), bias.clone()
    return FusedLayer(NORM, lambda k, x: k.group_norm_silu(x, norm.num_groups, weight, bias, norm.eps), (norm,))


def _pixel_norm(norm: Any, x: Tensor) -> FusedLayer | None:
    is_rms = norm.channel_first and norm.scale == len(norm.gamma) ** 0.5
    if not is_rms or isinstance(norm.bias, Tensor) or norm.bias or wrapping(norm) > Wrapping.OUR_PATCH:
        return None
    return FusedLayer(NORM, lambda k, x: k.pixel_norm_silu(x, norm.gamma), (norm,))


def binder_for(module: Any) -> Callable[..., FusedLayer | None] | None:
    """The function that gives this module's fused form for a call's arguments, if its class has one."""
    cls, name = type(module), diffusers_name(type(module))
    if cls is nn.Sequential and len(module) == 2 and (diffusers_name(type(module[0])) or "") in _ZOOMS:
        return _zoom_then_convolution
    by_name: dict[str, Any] = dict.fromkeys(_CAUSAL_CONVOLUTIONS, _causal_convolution)
    by_name |= dict.fromkeys(_PIXEL_NORMS, _pixel_norm)
    by_class = {nn.Conv2d: _convolution, nn.Conv3d: _convolution, nn.GroupNorm: _group_norm}
    by_name |= {"Upsample2D": _upsample_2d, "QwenImage21CausalConv3d": _convolution_of_one_frame}
    return by_class.get(cls) or by_name.get(name or "")


def is_residual_block(module: nn.Module) -> bool:
    return diffusers_name(type(module)) == "ResnetBlock2D"


def run_residual_block(block: Any, x: Tensor, temb: Tensor | None) -> Tensor | None:
    """`ResnetBlock2D` without its division by 1 and its new tensors of the image's size. None if it does more."""
    is_plain = (block.upsample, block.downsample, block.output_scale_factor) == (None, None, 1)
    is_plain = is_plain and block.time_embedding_norm == "default" and (temb is None) == (block.time_emb_proj is None)
    is_watched = max(wrapping(block.conv1), wrapping(block.conv2)) > Wrapping.OUR_PATCH
    if not is_plain or is_watched or untrusted_code(block):
        return None
    update = block.conv1(block.nonlinearity(block.norm1(x)))
    if temb is not None:
        update.add_(block.time_emb_proj(temb if block.skip_time_act else block.nonlinearity(temb))[:, :, None, None])
    update = block.conv2(block.dropout(block.nonlinearity(block.norm2(update))))
    return update.add_(x if block.conv_shortcut is None else block.conv_shortcut(x))
