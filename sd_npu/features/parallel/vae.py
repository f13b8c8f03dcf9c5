"""Shares a VAE's tiles among the ranks. Its own `tiled_decode` cuts and blends them, so the result is the same."""

import copy
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from ...interop.copies import shallow_copy
from ...interop.digests import diffusers_name
from ...options.parallel import Parallel
from .mesh import all_reduce_max, mesh_for, require_same

# Those whose `tiled_decode` calls the decoder in the ways that `_TileDistributor` knows.
_VAES = {"AutoencoderKL", "AutoencoderKLWan", "AutoencoderKLQwenImage"}


def _tiled_decode_with(vae: Any, stand_ins: dict[str, Callable[..., Tensor]], *args: Any, **kwargs: Any) -> Any:
    copied = shallow_copy(vae)
    for name, forward in stand_ins.items():
        if (child := copied._modules.get(name)) is not None:  # it keeps its children, which a causal VAE counts
            stand_in = copied._modules[name] = nn.ModuleList(child.children())
            vars(stand_in)["forward"] = forward
    return type(vae).tiled_decode(copied, *args, **kwargs)


class _TileDistributor:
    """Decodes this rank's tiles in the decoder's place, and returns one pixel for every tile."""

    def __init__(self, vae: Any) -> None:
        self._vae, self._loads, self._cache = vae, [0] * dist.get_world_size(), None
        self.calls: list[tuple[int, Tensor | None]] = []  # the owner, and the result if it is here

    def __call__(self, tile: Tensor, **causal: Any) -> Tensor:
        # A video's tile is decoded a frame at a time, through one cache.
        continues = self._cache is not None and causal.get("feat_cache") is self._cache
        owner, self._cache = (
            self.calls[-1][0] if continues else self._loads.index(min(self._loads)),
            causal.get("feat_cache"),
        )
        self._loads[owner] += tile.numel()
        self.calls.append((owner, self._vae.decoder(tile, **causal) if owner == dist.get_rank() else None))
        return tile.new_zeros(len(tile), self._vae.config.get("out_channels", 3), *[1] * (tile.ndim - 2))


def _shared_tiled_decode(vae: Any, settings: Parallel, z: Tensor, *args: Any, **kwargs: Any) -> Any:
    if torch.is_grad_enabled():
        return type(vae).tiled_decode(vae, z, *args, **kwargs)
    with mesh_for(settings).in_step():
        require_same({"latents to decode": z})
        _tiled_decode_with(vae, {"decoder": (distributor := _TileDistributor(vae))}, z, *args, **kwargs)
        sizes = all_reduce_max(
            [size for _, x in distributor.calls for size in ([0] * z.ndim if x is None else x.shape)]
        )
        dtypes = (torch.float16, torch.bfloat16, torch.float32, torch.float64)  # autocast may have had a say
        (dtype,) = all_reduce_max(
            [max((dtypes.index(x.dtype) for _, x in distributor.calls if x is not None), default=0)]
        )
        tiles = []
        for index, (owner, tile) in enumerate(distributor.calls):
            shape = [int(size) for size in sizes[index * z.ndim : (index + 1) * z.ndim]]
            tiles.append(z.new_empty(shape, dtype=dtypes[int(dtype)]) if tile is None else tile.contiguous())
            dist.broadcast(tiles[-1], owner)
    distributor.calls.clear()
    replay = {"decoder": lambda *_, **__: tiles.pop(0), "post_quant_conv": nn.Identity()}
    return _tiled_decode_with(vae, replay, z, *args, **kwargs)  # type: ignore[arg-type]


@dataclass(eq=False)
class _SharedTiledDecode:
    vae: nn.Module
    settings: Parallel

    def __call__(self, z: Tensor, *args: Any, **kwargs: Any) -> Any:
        return _shared_tiled_decode(self.vae, self.settings, z, *args, **kwargs)

    def __deepcopy__(self, memo: dict[int, Any]) -> "_SharedTiledDecode":
        return _SharedTiledDecode(copy.deepcopy(self.vae, memo), self.settings)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickles as the stock method, so that the VAE loads without sd_npu."""
        return getattr, (self.vae, "tiled_decode")


def tile_sharing(module: nn.Module) -> Parallel | None:
    """The layout of the ranks that share this VAE's tiles, if any do."""
    method = vars(module).get("tiled_decode")
    return method.settings if isinstance(method, _SharedTiledDecode) else None


def can_share_tiles(vae: nn.Module) -> bool:
    return not _VAES.isdisjoint(map(diffusers_name, type(vae).__mro__))


def set_tile_sharing(vae: nn.Module, settings: Parallel | None) -> None:
    """Has those ranks share the VAE's tiles. With None, each decodes them all."""
    if tile_sharing(vae):
        del vars(vae)["tiled_decode"]
    if settings is not None and can_share_tiles(vae):
        vars(vae).setdefault("tiled_decode", _SharedTiledDecode(vae, settings))
