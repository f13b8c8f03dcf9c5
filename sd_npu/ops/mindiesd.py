"""The kernels of MindIE-SD, an optional package for A2 and A3. Each runs only where it is autotuned or pinned."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..devices import ascend
from .reference import Mask, RopeTables
from .registry import is_traced, register

_HALF = (torch.float16, torch.bfloat16)
_LASER_HEAD, _LASER_MULTIPLE, _LASER_LEAST_TOKENS = 128, 256, 4000
_LASER_SHRINK, _LASER_LARGEST_VALUE = 16, 256
_RMS_NORM_AFFINE, _INTERLEAVE, _AFTER_ENCODER = 4, 1, 1


def _is_usable(dtype: torch.dtype) -> bool:
    return ascend.current_chip() in (ascend.A2, ascend.A3) and ascend.load_mindiesd()


_on_trial = partial(register, device="npu", suits=_is_usable, is_default=False, has_converter=False)


@_on_trial("attention", name="mindiesd la")
def _laser(k: Any, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float) -> Tensor | None:
    """Attends with MindIE-SD's laser attention.

    It computes in float16, so the inputs are first brought well within that range. It would drop a mask.
    """
    _, tokens, heads, size = query.shape
    if mask is not None or query.dtype not in _HALF or size > _LASER_HEAD:
        return None
    if tokens != key.shape[1] or tokens < _LASER_LEAST_TOKENS:
        return None
    lowest, highest = value.aminmax()
    shrink = (torch.maximum(-lowest, highest).float() / _LASER_LARGEST_VALUE).clamp_min(1).log2().ceil().exp2()
    padding = -tokens % _LASER_MULTIPLE
    scaled = query / _LASER_SHRINK, key / _LASER_SHRINK, value / shrink.to(value.dtype)
    qkv = (F.pad(x.transpose(1, 2).half(), (0, _LASER_HEAD - size, 0, padding)).contiguous() for x in scaled)
    # The operator reads `pre_tokens` as the number of keys that are padding.
    settings = {"scale_value": scale * _LASER_SHRINK**2, "head_num": heads, "pre_tokens": padding or 2**31 - 1}
    out = torch.ops.mindiesd.la(*qkv, input_layout="BNSD", **settings)[1]
    return out[:, :, :tokens, :size].transpose(1, 2).to(query.dtype) * shrink.to(query.dtype)


@_on_trial("ada_layer_norm", name="mindiesd adaln")
def _adaln(k: Any, x: Tensor, shift: Tensor, scale: Tensor, eps: float) -> Tensor | None:
    each_sample = (x.shape[0], x.shape[-1]), (x.shape[0], 1, x.shape[-1])
    if x.ndim != 3 or not all(part.shape in each_sample and part.dtype == x.dtype for part in (shift, scale)):
        return None
    scale, shift = (part.flatten(1).contiguous() for part in (scale, shift))
    return torch.ops.mindiesd.adaln(x.contiguous(), scale, shift, None, None, eps)


@_on_trial("joined_qkv", name="mindiesd norm_rope_concat")
def _norm_rope_concat(
    k: Any, qkv: Sequence[Sequence[Tensor]], weights: Sequence[Sequence[Any]], eps: float, tables: RopeTables | None
) -> tuple[Tensor, ...] | None:
    """Normalises, rotates and joins the streams in one MindIE-SD operator.

    Its encoder is the first of two streams. Its results are laid out heads first, which attention takes as it is.
    """
    like, scales = qkv[0][-1], [x for own in weights for x in own]
    if is_traced() or type(like) is not Tensor or like.is_meta:  # it has no shape function
        return None
    if tables is None or tables.cos.shape[0] != 1 or not all(x is not None and x.dtype == like.dtype for x in scales):
        return None
    given: dict[str, Any] = {"norm_query_weight": weights[0][-1], "norm_key_weight": weights[1][-1]}
    if len(qkv[0]) == 2:
        given |= {f"encoder_{name}": x[0].contiguous() for name, x in zip(("query", "key", "value"), qkv, strict=True)}
        given |= {"norm_added_query_weight": weights[0][0], "norm_added_key_weight": weights[1][0]}
        given |= {"norm_added_type": _RMS_NORM_AFFINE, "concat_order": _AFTER_ENCODER}
    given |= {"rope_cos": tables.cos[0, :, 0].to(like.dtype), "rope_sin": tables.sin[0, :, 0].to(like.dtype)}
    given |= {"norm_type": _RMS_NORM_AFFINE, "rope_type": _INTERLEAVE, "eps": eps}
    joined = torch.ops.mindiesd.norm_rope_concat(*(streams[-1].contiguous() for streams in qkv), **given)
    return tuple(x.transpose(1, 2) for x in joined[:3])
