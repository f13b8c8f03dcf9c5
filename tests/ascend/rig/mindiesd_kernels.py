"""The real MindIE-SD package and its plugin's schemas, with CPU kernels written from its sources."""

import ctypes
import functools
import os
import sys

import numpy as np
import torch

from tests.ascend.rig.kernels import HALF, INT_MAX, calls, chip, faults, need, rounded, wide


def la(
    query,
    key,
    value,
    mask=None,
    alibi=None,
    drop=None,
    scale_value=1.0,
    head_num=2,
    input_layout="BNSD",
    keep_prob=1.0,
    pre_tokens=INT_MAX,
):
    need(all(x.dtype == torch.half and x.is_contiguous() for x in (query, key, value)), "contiguous float16")
    need(input_layout == "BNSD" and query.shape[1] == head_num and query.shape[3] == 128, "BNSD with D = 128")
    need(query.shape[2] % 256 == key.shape[2] % 256 == 0, "lengths in multiples of 256")
    keys = key.shape[2] - (0 if pre_tokens == INT_MAX else pre_tokens)
    scores = scale_value * query.float() @ key[:, :, :keys].float().mT  # any mask is dropped
    return scores.logsumexp(-1), (scores.softmax(-1) @ value[:, :, :keys].float()).half().float()


def adaln(x, scale, shift, weight=None, bias=None, epsilon=1e-5):
    need(x.ndim == 3 and scale.shape == shift.shape == (len(x), x.shape[2]), "(B, S, H) and a vector for each sample")
    need(weight is bias is None and x.dtype == scale.dtype == shift.dtype, "one dtype; the rig has no weights")
    normed = (wide(x) - wide(x).mean(-1, keepdims=True)) / np.sqrt(wide(x).var(-1, keepdims=True) + epsilon)
    return rounded(normed * (1 + wide(scale)[:, None]) + wide(shift)[:, None], x.dtype)


def norm_rope_concat(*given):
    (query, key, value), encoder, own_weights, added_weights = given[:3], given[3:6], given[6:10], given[10:14]
    sin, cos, norm_type, added_type, rope_type, order, eps = (*given[14:], *(0, 1e-5)[len(given) - 19 :])[:7]
    need(all(x.dtype == query.dtype for x in given[:16] if x is not None), "one dtype, for the tables too")
    need(norm_type == 4 and rope_type == 1 and sin.ndim == 2, "the rig has RMSNorm, and interleaved 2-D tables")
    need(encoder[0] is None or added_type == 4, "the rig has RMSNorm")

    def normed(x, weight):
        return (
            wide(x)
            if weight is None
            else wide(x) / np.sqrt((wide(x) ** 2).mean(-1, keepdims=True) + eps) * wide(weight)
        )

    def joined(x, weight, other, other_weight):
        parts = [normed(x, weight)] + ([] if other is None else [normed(other, other_weight)])
        return np.concatenate(parts[::-1] if order == 1 else parts, 1).transpose(0, 2, 1, 3)

    def turned(x):
        return x * wide(cos) + np.stack([-x[..., 1::2], x[..., ::2]], -1).reshape(x.shape) * wide(sin)

    results = [
        turned(joined(x, own_weights[2 * i], encoder[i], added_weights[2 * i])) for i, x in enumerate((query, key))
    ]
    results.append(joined(value, None, encoder[2], None))
    return *(rounded(x, query.dtype) for x in results), *[query.new_empty(0)] * 8


def _checked(kernel, *args):
    name = kernel.__name__
    need(chip() in ("A2", "A3") and (name != "la" or args[0].dtype in HALF), f"{name} does not exist here")
    calls[name] += 1
    return kernel(*(faults[name](args, {})[0] if name in faults else args))


@functools.cache
def load():
    """The folder leaves the path again, so that no other test finds the package."""
    ctypes.CDLL(os.path.join(extras := os.environ["RIG_EXTRAS"], "libnnopbase.so"), ctypes.RTLD_GLOBAL)
    sys.path.append(extras)
    try:
        import mindiesd
    finally:
        sys.path.remove(extras)
    library = torch.library.Library("mindiesd", "IMPL")
    for kernel in (la, adaln, norm_rope_concat):
        library.impl(kernel.__name__, functools.partial(_checked, kernel), "CPU")
    return sys.modules.pop("mindiesd", mindiesd), library
