"""CUDA's kernels with no GPU. On meta tensors torch checks their shapes and strides, and a CPU runs `_scaled_mm`."""

import pytest
import torch

import sd_npu
from sd_npu.devices.stack import torch_before
from sd_npu.ops import cuda
from sd_npu.ops.formats import FORMATS, EncodedWeight
from sd_npu.ops.reference import TORCH, Kernels, Mask
from sd_npu.ops.registry import REGISTRY
from sd_npu.ops.selection import select_kernels
from sd_npu.runtime.session import Session
from tests import models
from tests.models import accelerate, error, make_model, run
from tests.operators import noise

pytestmark = pytest.mark.cpu_only
KERNELS = Kernels.registered("cuda")
ATTENTIONS = [x for x in KERNELS if x.operator.startswith("attention")]


def table(dtype, **choices):
    return Kernels("torch", "cuda", dtype, available=tuple(KERNELS), choices=choices)


def test_every_kernel_has_a_test():
    """Here, or among those of sparse attention and of the spatial operators."""
    tested = {"attention", "attention_with_lse", "fp8_linear", "block_attention", "arrange"}
    assert {x.operator for x in REGISTRY if x.device == "cuda"} == tested


@pytest.mark.parametrize("kernel", ATTENTIONS, ids=lambda x: f"{x.operator}, {x.name}")
@pytest.mark.parametrize(("batch", "queries", "keys", "size"), [(1, 4608, 4608, 128), (2, 77, 512, 64)])
def test_attention_has_the_references_shapes(kernel, batch, queries, keys, size):
    query, key, value = (torch.empty(batch, x, 3, size, dtype=torch.half, device="meta") for x in (queries, keys, keys))
    got = kernel.run(table(torch.half), query, key, value, None, 0.1)
    want = getattr(TORCH, kernel.operator)(query, key, value, None, 0.1)
    pairs = zip(got, want, strict=True) if isinstance(want, tuple) else [(got, want)]
    assert all((x.shape, x.dtype) == (y.shape, y.dtype) for x, y in pairs)
    assert kernel.run(table(torch.half), query, key, value, Mask(query), 0.1) is None
    assert kernel.run(table(torch.bfloat16), query, key, value, None, 0.1) is None


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.half, torch.float32], ids=str)
@pytest.mark.parametrize("mode", ["int8", "fp8", "int8-weights", "int4-weights"])
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), [(4608, 3072, 12288), (1, 200, 40)])
def test_a_quantised_layer_passes_torchs_checks(mode, dtype, tokens, inputs, outputs):
    x, weight = (torch.empty(count, inputs, dtype=dtype, device="meta") for count in (tokens, outputs))
    layer = EncodedWeight(FORMATS[mode], FORMATS[mode].encode(weight, weight), weight[:, 0].contiguous(), outputs)
    out = layer.linear(table(dtype), x[None])
    assert (out.shape, out.dtype) == ((1, tokens, outputs), dtype)


@pytest.mark.skipif(bool(torch_before("2.13")), reason="an older torch has no scales for each row on a CPU")
@pytest.mark.parametrize("gelu", [None, "tanh"])
def test_the_fp8_product_equals_the_reference(gelu, monkeypatch):
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # so that every CPU takes torch's own code
    encoded, x = FORMATS["fp8"].encode(weight := noise(48, 64), weight), TORCH.quantize_fp8(noise(5, 64) * noise(5, 1))
    operands = x, encoded["values"], encoded["scales"], noise(48).bfloat16(), gelu, torch.bfloat16
    assert error(cuda._fp8_linear(TORCH, *operands), TORCH.fp8_linear(*operands)) < 5e-3


@pytest.mark.parametrize("family", ["flux", "wan"])
@pytest.mark.parametrize("attention", ["flash attention", "cuDNN attention"])
def test_a_model_runs_on_them(family, attention, monkeypatch):
    model = make_model(family).bfloat16()
    inputs, called, scaled_mm = models.make_inputs(model), [], torch._scaled_mm
    inputs = {name: x.to("meta") if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
    monkeypatch.setattr(Session, "kernels", lambda *_: table(torch.bfloat16, attention=attention))
    monkeypatch.setattr(torch, "_scaled_mm", lambda *args, **kwargs: called.append(1) or scaled_mm(*args, **kwargs))
    assert run(accelerate(model.to("meta"), quantize="fp8"), inputs).is_meta
    assert len(called) == sd_npu.report(model).quantize["layers"]


@pytest.mark.parametrize(
    ("capability", "mode", "advice"), [((8, 6), "fp8", "int8"), ((8, 6), "mxfp8", "int8"), ((9, 0), "mxfp8", "fp8")]
)
def test_a_gpu_without_the_format_says_what_to_use(capability, mode, advice, monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda: capability)
    monkeypatch.setattr(torch.backends.cudnn, "version", lambda: 91000)
    kernels = select_kernels("auto", torch.device("cuda"), torch.bfloat16)
    FORMATS[advice].require(kernels, torch.bfloat16)
    with pytest.raises(sd_npu.UnsupportedError, match=f"quantize='{mode}' .*; use quantize='{advice}'"):
        FORMATS[mode].require(kernels, torch.bfloat16)
