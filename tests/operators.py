"""Each operator's definition in float64, spelt out independently of sd_npu, and inputs that are hard on it."""

import math

import pytest
import torch

from sd_npu import ops
from tests import models

# About two roundings of the output; attention's weights are rounded too.
TOLERANCE = {torch.float32: 2e-6, torch.float16: 1e-3, torch.bfloat16: 8e-3}
MASKS = ("padding", "padding 4-D", "square", "per sample", "per head", "empty row", "-inf", "-10000", "soft")


def noise(*shape, dtype=torch.float32, scale=1):
    return (scale * torch.randn(*shape)).to(models.DEVICE, dtype)


def wide(x):
    return x.cpu().double()


def assert_close(got, want, dtype):
    assert got.dtype == dtype
    assert models.error(got, want) <= TOLERANCE[dtype] * (5 if dtype == torch.float32 and got.ndim == 4 else 1)


def rms_norm(x, weight, eps):
    normed = wide(x) / (wide(x).square().mean(-1, keepdim=True) + eps).sqrt()
    return normed if weight is None else normed * wide(weight)


def gelu(x, form):
    x = wide(x)
    if form == "fast":
        return x / (1 + torch.exp(-1.702 * x))
    if form == "tanh":
        return x / 2 * (1 + torch.tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))
    return x * torch.special.ndtr(x)


def tables(mode, *shape):
    """cos and sin at full width, and the angles that they come from."""
    angles = 6 * torch.rand(*shape[:-1], shape[-1] // 2, dtype=torch.float64)
    full = angles.repeat_interleave(2, -1) if mode == "interleaved" else torch.cat([angles, angles], -1)
    return full.cos(), full.sin(), angles


def rope(x, angles, mode):
    x = wide(x)
    pairs = (x[..., 0::2], x[..., 1::2]) if mode == "interleaved" else x.chunk(2, -1)
    turned = torch.complex(*pairs) * torch.exp(1j * angles.unsqueeze(-2))
    return (
        torch.view_as_real(turned).flatten(-2) if mode == "interleaved" else torch.cat([turned.real, turned.imag], -1)
    )


def mask(kind, batch, heads, queries, keys, dtype):
    shape = {
        "padding": (batch, keys),
        "square": (queries, keys),
        "per sample": (batch, 1, queries, keys),
        "per head": (1, heads, queries, keys),
        "empty row": (batch, 1, queries, keys),
    }.get(kind, (batch, 1, 1, keys))
    keep = torch.rand(shape) > 0.4
    keep[..., -1] = True  # the last key, which a causal window would drop
    if kind == "empty row":
        keep[0, 0, 1] = False
    if kind == "soft":
        return noise(*shape, dtype=dtype, scale=2)
    if kind in ("-inf", "-10000"):
        return torch.zeros(shape).masked_fill(~keep, float(kind)).to(models.DEVICE, dtype)
    return keep.to(models.DEVICE)


def attention(query, key, value, mask=None, scale=None):
    scores = torch.einsum("bqnd,bknd->bnqk", wide(query), wide(key)) * (scale or query.shape[-1] ** -0.5)
    if mask is not None:
        mask = mask.cpu()[:, None, None] if mask.shape == (len(key), key.shape[1]) else mask.cpu()
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    return torch.einsum("bnqk,bknd->bqnd", scores.softmax(-1).nan_to_num(), wide(value))


class OperatorContract:
    """What every set of kernels must compute. A test class inherits it, and provides `kernels` and `dtype`."""

    def test_rms_norm(self, kernels, dtype):
        x = noise(2, 5, 3, 32, dtype=dtype, scale=0.1)
        for weight in (None, noise(32, dtype=dtype), noise(32), noise(32, dtype=torch.float16)):
            assert_close(ops.rms_norm(x, weight, 0.01, kernels=kernels), rms_norm(x, weight, 0.01), dtype)

    def test_rms_norm_of_short_rows_and_vectors(self, kernels, dtype):
        for x in (noise(3, 4, dtype=dtype), noise(64, dtype=dtype)):
            assert_close(ops.rms_norm(x, kernels=kernels), rms_norm(x, None, 1e-6), dtype)

    @pytest.mark.parametrize(("batch", "shape"), [(1, (1,)), (3, (3,)), (3, (1,)), (3, (3, 1)), (3, (3, 3))])
    def test_modulation(self, kernels, dtype, batch, shape):
        x, y = (noise(batch, 3, 48, dtype=dtype) + 2 for _ in range(2))
        shift, scale = (noise(*shape, 48, dtype=dtype) for _ in range(2))
        a, b = (wide(t).reshape(shape[0], -1, 48) for t in (shift, scale))
        centred = wide(x) - wide(x).mean(-1, keepdim=True)
        normed = rms_norm(centred, None, 0.1)
        assert_close(ops.ada_layer_norm(x, shift, scale, 0.1, kernels=kernels), normed * (1 + b) + a, dtype)
        assert_close(ops.gated_residual(x, scale, y, kernels=kernels), wide(x) + b * wide(y), dtype)

    @pytest.mark.parametrize("mode", ["interleaved", "half"])
    @pytest.mark.parametrize("per_sample", [False, True])
    @pytest.mark.parametrize("shape", [(2, 5, 3, 128), (2, 5, 3, 6), (40, 2, 25, 32), (1, 2, 1, 896)])
    def test_rope(self, kernels, dtype, mode, per_sample, shape):
        batch, tokens, _, size = shape
        x, weight = noise(*shape, dtype=dtype), noise(size, dtype=dtype)
        cos, sin, angles = tables(mode, *[batch] * per_sample, tokens, size)
        assert_close(ops.rope(x, cos, sin, mode, kernels=kernels), rope(x, angles, mode), dtype)
        both = ops.rms_norm_rope(x, weight, cos, sin, 0.1, mode, kernels=kernels)
        assert_close(both, rope(rms_norm(x, weight, 0.1), angles, mode), dtype)

    def test_gelu(self, kernels, dtype):
        x = noise(7, 99, dtype=dtype, scale=2)
        assert_close(ops.gelu(x, kernels=kernels), gelu(x, "none"), dtype)
        assert_close(ops.gelu(x, "tanh", kernels=kernels), gelu(x, "tanh"), dtype)
        assert_close(ops.fast_gelu(x, kernels=kernels), gelu(x, "fast"), dtype)

    @pytest.mark.parametrize("head_size", [32, 24])
    @pytest.mark.parametrize("scale", [None, 1.3])
    def test_attention(self, kernels, dtype, head_size, scale):
        """A scale of 1.3 gives logits of +-30. The inputs are strided, as after a merged projection."""
        query = noise(2, 3, 11, head_size, dtype=dtype).transpose(1, 2)
        key, value = noise(2, 70, 3, 2 * head_size, dtype=dtype).chunk(2, -1)
        got = ops.attention(query, key, value, scale=scale, kernels=kernels)
        assert_close(got, attention(query, key, value, scale=scale), dtype)

    @pytest.mark.parametrize("kind", MASKS)
    def test_masked_attention(self, kernels, dtype, kind):
        query = noise(2, 5, 3, 32, dtype=dtype)
        key, value = (noise(2, 530, 3, 32, dtype=dtype) for _ in range(2))
        given = mask(kind, 2, 3, 5, 530, dtype)
        want = attention(query, key, value, given)
        models.assert_differs(want, attention(query, key, value))
        assert_close(ops.attention(query, key, value, given, kernels=kernels), want, dtype)
