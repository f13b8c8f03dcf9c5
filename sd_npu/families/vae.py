"""The VAEs: `AutoencoderKL`, Wan's and Qwen-Image's.

An encoder or decoder runs its own forward, loops and causal cache included, on a twin whose layers are swapped for
fused ones. The twin is made afresh for each call, so a hook or a LoRA takes effect at once, and nothing is kept.
"""

import functools
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

from diffusers import AutoencoderKL, AutoencoderKLQwenImage, AutoencoderKLWan
from diffusers.models.autoencoders import autoencoder_kl_qwenimage as qwen
from diffusers.models.autoencoders import autoencoder_kl_wan as wan
from diffusers.models.autoencoders.vae import Decoder, Encoder
from diffusers.models.resnet import ResnetBlock2D
from diffusers.models.upsampling import Upsample2D
from torch import Tensor, nn

from ..ops.spatial import SpatialKernels
from .binding import PLAIN_TENSORS, is_hooked, obstacle, shallow_copy
from .vetted import is_vetted

VAES = (AutoencoderKL, AutoencoderKLWan, AutoencoderKLQwenImage)
# For each class: its norms, and the one activation that follows each of them and nothing else.
_NORMS_THEN_ACTIVATION = {
    **dict.fromkeys((Encoder, Decoder), (("conv_norm_out",), "conv_act")),
    **dict.fromkeys(
        (ResnetBlock2D, wan.WanResidualBlock, qwen.QwenImageResidualBlock), (("norm1", "norm2"), "nonlinearity")
    ),
    **dict.fromkeys(
        (wan.WanEncoder3d, wan.WanDecoder3d, qwen.QwenImageEncoder3d, qwen.QwenImageDecoder3d),
        (("norm_out",), "nonlinearity"),
    ),
}
_Layer = Callable[..., Tensor]


def pixels_per_latent(config: Mapping[str, Any]) -> int:
    """Each level but the last halves the picture, and Wan 2.2's also folds patches into channels."""
    levels = config.get("block_out_channels") or config["dim_mult"]
    return 2 ** (len(levels) - 1) * (config.get("patch_size") or 1)


class _Fused(nn.Module):
    def __init__(self, function: _Layer) -> None:
        super().__init__()
        self.forward = function


def _is_plain(conv: Any, *classes: type) -> bool:
    if obstacle(conv, *classes) or type(conv.weight) not in PLAIN_TENSORS or isinstance(conv.padding, str):
        return False
    return conv.groups == 1 and conv.padding_mode == "zeros" and set(conv.dilation) == {1}


def _keeps_size(conv: Any) -> bool:
    return _is_plain(conv, nn.Conv2d) and (conv.kernel_size, conv.stride, conv.padding) == ((3, 3), (1, 1), (1, 1))


def _is_plain_residual(twin: Any) -> bool:
    """Whether the twin's norms and last convolution are ours, and it neither resamples nor scales."""
    if type(twin) is not ResnetBlock2D or not all(isinstance(x, _Fused) for x in (twin.nonlinearity, twin.conv2)):
        return False
    extras = twin.upsample, twin.downsample, twin.output_scale_factor
    return extras == (None, None, 1) and twin.time_embedding_norm in ("default", "group")


def _residual(twin: Any) -> _Layer:
    """Without stock's division by 1, and its two new tensors of the picture's size."""

    def forward(x: Tensor, temb: Tensor | None) -> Tensor:
        if temb is not None:
            return twin(x, temb)
        update = x
        for layer in (twin.norm1, twin.conv1, twin.norm2, twin.dropout, twin.conv2):
            update = layer(update)
        x = x if twin.conv_shortcut is None else twin.conv_shortcut(x)
        return update.add_(x) if x.dtype == update.dtype else update + x  # they differ under autocast

    return forward


class VaeBinder:
    def __init__(self, kernels: SpatialKernels) -> None:
        self.kernels = kernels
        self.fused: Counter[str] = Counter()
        self.hooked = 0

    def _convolution(self, conv: Any) -> _Layer | None:
        kernels = self.kernels
        if _is_plain(conv, nn.Conv2d):
            return lambda x: kernels.convolve(x, conv.weight, conv.bias, conv.stride, conv.padding)
        if _is_plain(conv, wan.WanCausalConv3d, qwen.QwenImageCausalConv3d):
            width, _, height, _, frames, _ = conv._padding
            if set(conv.stride) == {1} and frames == conv.kernel_size[0] - 1:
                return lambda x, cache_x=None: kernels.convolve_causally(
                    cache_x if frames else None, x, conv.weight, conv.bias, (height, width)
                )
            if not any(conv._padding):
                return lambda x: kernels.convolve(x, conv.weight, conv.bias, conv.stride, conv.padding)
        return None

    def _upsampling(self, module: Any) -> _Layer | None:
        conv = None
        if not obstacle(module, Upsample2D) and module.interpolate and module.norm is None:
            conv = getattr(module, "conv", None)
        elif not obstacle(module, nn.Sequential) and len(module) == 2:
            zoom = module[0]
            is_stock = not obstacle(zoom, wan.WanUpsample, qwen.QwenImageUpsample)
            conv = module[1] if is_stock and zoom.scale_factor == (2, 2) and zoom.mode == "nearest-exact" else None
        if conv is None or not _keeps_size(conv):
            return None
        return lambda x: self.kernels.convolve_doubled(x, conv.weight, conv.bias)

    def _norm_silu(self, norm: Any) -> _Layer | None:
        if not obstacle(norm, nn.GroupNorm) and norm.weight is not None and norm.bias is not None:
            return lambda x: self.kernels.group_norm_silu(x, norm.num_groups, norm.weight, norm.bias, norm.eps)
        if obstacle(norm, wan.WanRMS_norm, qwen.QwenImageRMS_norm) or isinstance(norm.bias, Tensor) or norm.bias:
            return None
        is_rms = norm.channel_first and norm.scale == len(norm.gamma) ** 0.5
        return functools.partial(self.kernels.pixel_norm_silu, weight=norm.gamma) if is_rms else None

    def _norms_with_silu(self, module: Any) -> dict[str, nn.Module]:
        names, activation = _NORMS_THEN_ACTIVATION.get(type(module), ((), ""))
        if not names or not is_vetted(type(module).forward) or obstacle(module._modules[activation], nn.SiLU):
            return {}
        norms = {name: self._norm_silu(module._modules[name]) for name in names}
        if getattr(module, "time_emb_proj", None) is not None or not all(norms.values()):
            return {}
        self.fused["norms with SiLU"] += len(norms)
        return {name: _Fused(norm) for name, norm in norms.items() if norm} | {activation: _Fused(lambda x: x)}

    def _bind(self, module: nn.Module | None) -> nn.Module | None:
        if module is None or is_hooked(module):
            self.hooked += module is not None
            return module
        if layer := self._upsampling(module) or self._convolution(module):
            self.fused["convolutions"] += 1
            return _Fused(layer)
        # Other libraries' layers, such as PEFT's, look inside the layers that they wrap.
        is_container = type(module).__module__.startswith(("diffusers.", "torch.nn.")) and module._modules
        return self.twin(module) if is_container else module

    def twin(self, module: nn.Module) -> nn.Module:
        swapped = self._norms_with_silu(module)
        children = {name: swapped.get(name) or self._bind(child) for name, child in module._modules.items()}
        twin = shallow_copy(module)
        twin._modules.update(children)
        twin.__dict__.pop("forward", None)
        return _Fused(_residual(twin)) if _is_plain_residual(twin) else twin
