"""A VAE's operators on whichever kernels this machine gets, and on each of the CPU's own, against float64."""

import random

import pytest
import torch
import torch.nn.functional as F

from sd_npu.devices import cpu
from sd_npu.ops.selection import select_spatial_kernels
from tests import models
from tests.operators import noise

TOLERANCE = {torch.float32: 5e-6, torch.bfloat16: 6e-3, torch.float16: 8e-4}
pytestmark = pytest.mark.parametrize("dtype", TOLERANCE, ids=str)


@pytest.fixture(params=["torch", "auto", "emulated halves", "native halves"])
def kernels(request, dtype, monkeypatch):
    if "halves" not in request.param:
        return select_spatial_kernels(request.param, models.DEVICE, dtype)
    if models.DEVICE.type != "cpu" or not (cpu.has_avx2_alone() or cpu.has_avx512()):
        pytest.skip("needs a CPU with AVX2")
    monkeypatch.setattr(cpu, "multiplies_natively", lambda _: request.param == "native halves")
    return select_spatial_kernels("auto", models.DEVICE, dtype)


def assert_close(got, want, dtype):
    assert got.dtype == dtype
    assert models.error(got, want) <= TOLERANCE[dtype]


def wide(*tensors):
    return [None if x is None else x.cpu().double() for x in tensors]


@pytest.mark.parametrize("seed", range(6))
def test_convolutions_of_any_size(kernels, dtype, seed):
    pick = random.Random(seed)
    batch, inputs, outputs = pick.randint(1, 2), pick.choice([3, 16, 48, 80]), pick.choice([3, 16, 40, 112])
    x = noise(batch, inputs, 3, pick.randint(1, 23), pick.randint(1, 23) + 30 * (seed == 0), dtype=dtype)
    weight = noise(outputs, inputs, 3, 3, 3, dtype=dtype, scale=0.1)
    bias = noise(outputs, dtype=dtype) if seed % 3 else None

    image, flat = x[:, :, 0], weight[:, :, 0]
    assert_close(kernels.convolve(image, flat, bias, (1, 1), (1, 1)), F.conv2d(*wide(image, flat, bias), 1, 1), dtype)
    assert_close(kernels.convolve(image, flat, bias, (2, 2), (1, 1)), F.conv2d(*wide(image, flat, bias), 2, 1), dtype)
    doubled = image.repeat_interleave(2, 2).repeat_interleave(2, 3)
    assert_close(kernels.convolve_doubled(image, flat, bias), F.conv2d(*wide(doubled, flat, bias), 1, 1), dtype)

    video = F.conv3d(*wide(F.pad(x, (1, 1, 1, 1, 2, 0)), weight, bias))
    for start, end in ((0, 1), (0, 3), (1, 2), (1, 3), (2, 3)):
        got = kernels.convolve_causally(x[:, :, :start] if start else None, x[:, :, start:end], weight, bias, (1, 1))
        assert_close(got, video[:, :, start:end], dtype)


@pytest.mark.parametrize("shape", [(1, 64, 130, 127), (2, 208, 5, 6), (3, 144, 27, 29)], ids=str)
def test_a_large_image_or_many_channels(kernels, dtype, shape):
    x, weight = noise(*shape, dtype=dtype), noise(shape[1], shape[1], 3, 3, dtype=dtype, scale=0.1)
    assert_close(kernels.convolve(x, weight, None, (1, 1), (1, 1)), F.conv2d(*wide(x, weight), None, 1, 1), dtype)


@pytest.mark.parametrize(("channels", "groups"), [(16, 4), (96, 32), (128, 32), (12, 3)])
def test_group_norm_with_a_large_mean(kernels, dtype, channels, groups):
    x, weight, bias = noise(2, channels, 33, 21, dtype=dtype) + 20, *noise(2, channels, dtype=dtype)
    want = F.silu(F.group_norm(*wide(x), groups, *wide(weight, bias), 1e-6))
    assert_close(kernels.group_norm_silu(kernels.arrange(x), groups, weight, bias, 1e-6), want, dtype)


@pytest.mark.parametrize("channels", [12, 96])
def test_pixel_norm_with_blank_and_huge_pixels(kernels, dtype, channels):
    x, weight = noise(2, channels, 2, 7, 5, dtype=dtype), noise(channels, 1, 1, 1, dtype=dtype)
    x[:, :, 0, 0], x[:, :, 0, 1] = 0, 9000 * x[:, :, 0, 1]
    want = F.silu(F.normalize(*wide(x), dim=1) * channels**0.5 * wide(weight)[0])
    assert_close(kernels.pixel_norm_silu(kernels.arrange(x), weight), want, dtype)
