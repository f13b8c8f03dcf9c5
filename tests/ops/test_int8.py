"""The int8 operators against float64, on every kernel that this host has."""

from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from sd_npu.devices import cpu
from sd_npu.ops.formats import FORMATS, EncodedWeight
from sd_npu.ops.native import int8
from sd_npu.ops.reference import Kernels, NormInputs
from sd_npu.ops.selection import select_kernels
from tests import models
from tests.models import error
from tests.operators import noise


def encoded(weight):
    tensors = FORMATS["int8"].encode(weight, weight)
    return tensors["rotation"], tensors["values"], tensors["scales"]


@pytest.fixture(params=["auto", "auto, as with AMX", "auto, as without VNNI", "torch, in int8", "torch, in float32"])
def choice(request, monkeypatch):
    if "AMX" in request.param:  # without it that product is slow, but the same
        monkeypatch.setattr(int8, "cpu", SimpleNamespace(has_amx=lambda: True, has_vnni=cpu.has_vnni))
        monkeypatch.setattr(int8, "_TILE_ROWS", 40)
        monkeypatch.setattr(int8, "_TILE_COLUMNS", 64)
    elif "VNNI" in request.param:
        monkeypatch.setattr(cpu, "has_vnni", lambda: False)
    elif "torch" in request.param:
        monkeypatch.setattr("sd_npu.ops.reference._MULTIPLIES_INT8", ("cuda", *["cpu"] * ("int8" in request.param)))
    return request.param.partition(",")[0]


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize(
    ("tokens", "widths", "outputs"),
    [(1, [32], 32), (29, [64], 96), (13, [96, 32], 288), (61, [1024, 1152], 64), (1700, [32], 32), (7, [48], 48)],
)
def test_the_product_is_exact_and_near_the_unquantised_one(choice, dtype, tokens, widths, outputs):
    kernels = select_kernels(choice, models.DEVICE, dtype)
    inputs = [noise(1, tokens, width, dtype=dtype) for width in widths]
    weight, bias = noise(outputs, sum(widths), dtype=dtype) / sum(widths) ** 0.5, noise(outputs, dtype=dtype)
    rotation, values, scales = encoded(weight)
    x = kernels.quantize(inputs, rotation)
    assert (x.values.abs().amax(1) == kernels.activation_levels).all()
    exact = F.linear(x.values.double() * x.scales[:, None], values.double() * scales[:, None], bias.double())
    for gelu in (None, "tanh", "none", "fast"):
        want = exact if gelu is None else Kernels().gelu(exact, gelu)
        assert error(kernels.int8_linear(x, values, scales, bias, gelu, dtype), want) < max(
            torch.finfo(dtype).eps, 1e-6
        )
    plain = F.linear(torch.cat(inputs, -1)[0].double(), weight.double())
    assert error(kernels.int8_linear(x, values, scales, None, None, dtype), plain) < 0.025
    assert (
        error(kernels.int8_weight_linear(kernels.rotate(inputs, rotation), values, scales, None, None), plain) < 0.012
    )


def test_the_largest_values_do_not_saturate(choice):
    kernels = select_kernels(choice, models.DEVICE, torch.float32)
    signs = torch.tensor([1, -1], device=models.DEVICE).repeat(16)[:, None].expand(32, 256)
    x = kernels.quantize([noise(32, 256)], encoded(noise(32, 256))[0])
    x = x._replace(values=(signs * kernels.activation_levels).to(torch.int8), scales=torch.ones_like(x.scales))
    got = kernels.int8_linear(x, (signs * 127).to(torch.int8), x.scales, None, None, torch.float32)
    assert torch.equal(got, (signs[:, :1] * signs[:, 0]).float() * 256 * 127 * kernels.activation_levels)


@pytest.mark.parametrize("poison", [float("nan"), float("inf")])
def test_a_non_finite_token_stays_so_and_a_zero_one_gives_the_bias(choice, poison):
    kernels, x, bias = select_kernels(choice, models.DEVICE, torch.float32), noise(3, 256), noise(32)
    x[0, 200], x[1] = poison, 0
    rotation, values, scales = encoded(noise(32, 256))
    out = kernels.int8_linear(kernels.quantize([x], rotation), values, scales, bias, None, torch.float32)
    assert not out[0].isfinite().any()
    assert torch.equal(out[1], bias)
    assert out[2].isfinite().all()


@pytest.mark.parametrize("planted", ["activations", "weights", "a common mean"])
def test_outliers_do_not_drown_the_other_channels(planted):
    """The outliers meet zeros, so that all of the result comes from the ordinary channels."""
    kernels, x, weight = Kernels(), noise(16, 1024), noise(64, 1024)
    if planted == "a common mean":
        x += 3
    else:
        large, met = (x, weight) if planted == "activations" else (weight, x)
        large[:, 77], met[:, 77] = 100, 0
    rotation, values, scales = encoded(weight)
    got = kernels.int8_linear(kernels.quantize([x], rotation), values, scales, None, None, torch.float32)
    assert error(got, x @ weight.T) < (0.015 if planted == "a common mean" else 0.045)  # unrotated, outliers give 0.22


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("size", [1e-6, 1e-3, 1, 300])
def test_weights_of_any_size_come_back(dtype, size):
    weight = (size * noise(48, 384)).to(dtype)
    weight[5] = 0
    rotation, values, scales = encoded(weight)
    assert torch.equal(scales, scales.to(dtype).float()) or dtype == torch.float32
    assert error(FORMATS["int8"].decode({"rotation": rotation, "values": values, "scales": scales}), weight) < (
        0.03 if size < 1e-5 else 0.01
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.half], ids=str)
@pytest.mark.parametrize(("batch", "modulations", "width"), [(1, 1, 32), (3, 3, 384), (2, 1, 192)])
def test_a_norm_is_quantised_in_the_same_pass(dtype, batch, modulations, width):
    kernels, rotation = select_kernels("auto", models.DEVICE, dtype), encoded(noise(32, width, dtype=dtype))[0]
    x, (shift, scale) = noise(batch, 7, width, dtype=dtype) + 5, noise(modulations, 2 * width).chunk(2, 1)
    normed = kernels.ada_layer_norm(x.float(), shift, scale, 1e-6)
    got = kernels.norm_quantize(normed.to(dtype), NormInputs(x, shift, scale, 1e-6), rotation)
    want = Kernels().rotate([normed], rotation.float())
    assert ((got.values - want / got.scales[:, None]).abs().max() < (0.51 if kernels.uses("cpu int8") else 1.5)).item()
    assert (got.values.abs().amax(1) == kernels.activation_levels).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.half], ids=str)
@pytest.mark.parametrize("mode", ["int8-weights", "int4-weights"])
@pytest.mark.parametrize("shape", [(16, 64), (144, 576), (272, 1100)])
def test_a_widened_weight_is_the_decoded_one(mode, dtype, shape):
    kernels, format = select_kernels("auto", models.DEVICE, dtype), FORMATS[mode]
    x, tensors = noise(5, shape[1], dtype=dtype), format.encode(weight := noise(*shape, dtype=dtype), weight)
    got = EncodedWeight(format, tensors, None, shape[0]).linear(kernels, x)
    want = x.float() @ format.decode(tensors)[:, : shape[1]].T
    assert ((got - want).norm(dim=0) / want.norm(dim=0).mean()).max() < max(4 * torch.finfo(dtype).eps, 1e-5)
