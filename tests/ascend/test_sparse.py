"""Sparse attention on the vendor's operators."""

import pytest
import torch

import sd_npu
from sd_npu import ops
from sd_npu.ops.sparse import devices
from tests import models
from tests.ascend.rig import kernels as rig
from tests.models import accelerate, denoise, error, make_inputs, make_model, make_pipeline, run, summary
from tests.sparse.inputs import clustered, dense
from tests.sparse.test_feature import FIXED, GUARDED, LARGE, VIDEO
from tests.sparse.test_operator import by_definition, random_blocks

OPERATOR = "npu_block_sparse_attention"


@pytest.mark.parametrize("chip", ["A2", "A3"], indirect=True)
@pytest.mark.parametrize(("precision", "limit"), [(torch.bfloat16, 1e-2), (torch.half, 2e-3)], ids=str)
@pytest.mark.parametrize(("head_size", "others"), [(40, 0), (128, 5)])
def test_the_kernel(chip, device, precision, limit, head_size, others, monkeypatch):
    monkeypatch.setattr(devices, "_ASCEND_HEADS", 2)  # so that the blocks of queries take two calls
    blocks = random_blocks(precision, head_size, others)
    got = devices.select_sparse_kernels("ascend", device, precision).block_attention(blocks, 0.2)
    assert error(got, by_definition(blocks, 0.2)) < limit


@pytest.mark.cpu_only
def test_the_operator_takes_one_call_of_each_kernel_for_all_heads():
    qkv = [x.bfloat16() for x in clustered(1030, clusters=8, head_size=64)]
    assert error(ops.sparse_attention(*qkv, grid=(1, 32, 32), kernels="ascend"), dense(*qkv)) < 0.1
    assert rig.calls == {OPERATOR: 1, "npu_fusion_attention": 1, "npu_fused_infer_attention_score": 1}


@pytest.mark.parametrize("family", ["wan", "qwen-image"])
def test_with_every_block_kept_a_model_is_as_accurate_as_stock(family):
    model = accelerate(make_model(family).bfloat16(), kernels="ascend", attention=GUARDED)
    models.assert_as_accurate_as_stock(model, make_model(family).bfloat16(), batch=2, **LARGE)
    assert summary(model)["attention"]["sparse_calls"] == 2


@pytest.mark.cpu_only
def test_wan_with_the_cache_and_int8_on_its_default_path():
    def generate(**options):
        pipe = make_pipeline("wan").to(dtype=torch.bfloat16)
        sd_npu.accelerate(pipe, kernels="ascend", cache=models.STEADY, quantize="int8", **options)
        return denoise(pipe, **VIDEO, num_inference_steps=10, guidance_scale=1), summary(pipe)

    (got, report), (want, _) = generate(attention=FIXED), generate()
    assert 0 < error(got, want) < 0.2
    assert (report["attention"]["density"], report["cache"]["skipped"], report["fallbacks"]) == (0.25, 4, [])
    assert rig.calls[OPERATOR] >= report["attention"]["sparse_calls"] > 0
    assert "Nothing is compiled, because GE cannot hold sparse attention" in report["notes"]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("operator", "change"),
    [(OPERATOR, {"scale_value": 0.0}), (OPERATOR, {"softmax_lse_flag": 0}), ("npu_fusion_attention", None)],
    ids=str,
)
def test_the_check_catches_a_planted_fault(operator, change):
    def without_bias(args, kwargs):
        return (*args[:5], None, *args[6:]), kwargs

    rig.faults[operator] = (lambda args, kwargs: (args, kwargs | change)) if change else without_bias
    model = accelerate(make_model("wan").bfloat16(), kernels="ascend", attention=FIXED)
    with pytest.raises(sd_npu.VerificationError, match="Sparse attention"):
        run(model, make_inputs(model, **LARGE))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("soc", "precision", "cann", "cause"),
    [
        ("950", torch.bfloat16, None, "not documented for Ascend 950"),
        ("310P", torch.half, None, "not documented for Ascend 310P"),
        ("A2", torch.float32, None, "float16 or bfloat16"),
        ("A2", torch.bfloat16, "8.5.0", "CANN 9.0, and this is 8.5.0"),
    ],
)
def test_a_stack_without_the_operator_is_refused_by_name(become, monkeypatch, soc, precision, cann, cause):
    become(soc)
    monkeypatch.setattr("sd_npu.devices.ascend.cann_version", lambda: cann)
    with pytest.raises(sd_npu.UnsupportedError, match=f"{OPERATOR}, which .*{cause}"):
        accelerate(model := make_model("wan").to(precision), kernels="ascend", attention="sparse")
    assert not summary(model)["accelerated"]
