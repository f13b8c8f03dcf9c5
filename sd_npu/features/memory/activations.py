"""The room that a request needs beside the weights: modelled for a block, and counted on meta tensors for a VAE."""

import weakref
from collections import Counter
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from ...interop.copies import hookless_copy
from ...interop.lora import is_adapter_weight
from ...options import Options

# Copies of the stream that are alive at once: in its own dtype, and in float32. The check runs stock beside our block.
_STREAM_COPIES = {False: (8, 1), True: (10, 5)}
_UNET_COPIES = 24  # of its top level's features, with the skip connections that wait
_CHECKED_LAYER_COPIES = {False: 1, True: 3}  # of a VAE's largest tensor: a convolution's workspace, and the check's


class BlockShape(NamedTuple):
    """What a block's linear layers tell of the tensors that it makes."""

    width: int
    inner: int  # of its feed-forward

    @classmethod
    def of(cls, block: nn.Module) -> "BlockShape":
        layers = [x for name, x in block.named_modules() if isinstance(x, nn.Linear) and not is_adapter_weight(name)]
        widths = Counter(x.in_features for x in layers) or Counter([1])
        inner = max([*widths, *(x.out_features for x in layers if _takes_tokens(x, layers))])
        return cls(widths.most_common(1)[0][0], inner)

    def activations(self, values: int, itemsize: int, options: Options, in_denoiser: bool) -> int:
        """The bytes of a block's activations, for streams that have `values` values in all, on all ranks.

        They include a quantised weight, which is widened for a product.
        """
        parts = options.parallel.ulysses * options.parallel.ring if options.parallel and in_denoiser else 1
        own, wide = _STREAM_COPIES[options.verify]
        for_each_value = (own + 2.5 * self.inner / self.width) * itemsize + wide * 4
        is_quantised = bool(options.quantize if in_denoiser else options.quantize_text_encoder)
        widened = is_quantised * self.width * self.inner * (12 if options.verify else 8)
        return int(values * (for_each_value / parts + itemsize * (parts > 1))) + widened


def _takes_tokens(layer: nn.Linear, layers: list[nn.Linear]) -> bool:
    """Whether a layer works on tokens: another reads its output, or the half that a gate leaves.

    No layer reads a modulation's output.
    """
    return any(layer.out_features in (x.in_features, 2 * x.in_features) for x in layers)


def unet_activations(config: Any, pixels: int, itemsize: int) -> int:
    """The bytes of a UNet's activations, for that many of the latent's pixels in all samples."""
    return _UNET_COPIES * pixels * (config.get("block_out_channels") or [0])[0] * itemsize


class _LiveBytes(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.live = self.peak = self.largest = 0
        self._known: weakref.WeakSet[Any] = weakref.WeakSet()
        self._results: dict[Any, Any] = {}

    def _free(self, nbytes: int) -> None:
        self.live -= nbytes

    def _result(self, func: Any, args: Any, kwargs: Any) -> Any:
        """Runs an operator, or makes an empty result like that of an earlier call with the same shapes.

        Meta kernels are slow Python, and a video's decode repeats the same calls for each frame.
        """
        leaves = tree_leaves((args, kwargs))
        key = func, *((x.shape, x.stride(), x.dtype) if isinstance(x, Tensor) else repr(x) for x in leaves)
        if key in self._results:
            shape, strides, dtype = self._results[key]
            return torch.empty_strided(shape, strides, dtype=dtype, device="meta")
        out, given = func(*args, **kwargs), [x for x in leaves if isinstance(x, Tensor)]
        is_new = isinstance(out, Tensor) and all(x.untyped_storage() is not out.untyped_storage() for x in given)
        if is_new and out.is_meta and all(x.is_meta for x in given):
            self._results[key] = out.shape, out.stride(), out.dtype
        return out

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        out = self._result(func, args, kwargs or {})
        self._known.update(x.untyped_storage() for x in tree_leaves(args) if isinstance(x, Tensor))
        for storage in (x.untyped_storage() for x in tree_leaves(out) if isinstance(x, Tensor)):
            if storage not in self._known:
                self._known.add(storage)
                self.live, self.largest = self.live + storage.nbytes(), max(self.largest, storage.nbytes())
                weakref.finalize(storage, self._free, storage.nbytes())
        self.peak = max(self.peak, self.live)
        return out


def _on_meta(x: Tensor) -> Tensor:
    return torch.empty(x.shape, dtype=x.dtype, device="meta")


def counted(vae: nn.Module, method: str, args: Any, kwargs: Any, is_checked: bool) -> tuple[int, int]:
    """The peak bytes of a VAE's untiled call, and those of its output, counted on meta tensors."""
    copied = hookless_copy(vae)
    for module in copied.modules():
        vars(module).update({x: tree_map_only(Tensor, _on_meta, vars(module)[x]) for x in ("_parameters", "_buffers")})
    vars(copied).update(use_tiling=False)
    for name in ("encode", "decode"):
        vars(copied).pop(name, None)
    args, kwargs = tree_map_only(Tensor, _on_meta, (args, {x: kwargs[x] for x in kwargs.keys() - {"generator"}}))
    with torch.inference_mode(), _LiveBytes() as count:  # without autograd, attention is one operator
        output = getattr(copied, method)(*args, **kwargs)
    output_bytes = sum(x.nbytes for x in tree_leaves(output) if isinstance(x, Tensor))
    return count.peak + _CHECKED_LAYER_COPIES[is_checked] * count.largest, output_bytes
