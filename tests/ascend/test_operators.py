import pytest
import torch
import torch_npu

import sd_npu
from sd_npu import ops
from tests import operators
from tests.ascend.rig import kernels as rig
from tests.operators import noise


class TestOperators(operators.OperatorContract):
    @pytest.fixture
    def kernels(self, chip):
        return "ascend"


ATTENTION = {
    "A2": "npu_fused_infer_attention_score",
    "A3": "npu_fused_infer_attention_score",
    "950": "npu_fusion_attention",
    "310P": "npu_prompt_flash_attention",
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", [None, "padding", "square", "empty row"])
def test_each_chip_gets_its_fused_attention(chip, kind):
    x = noise(2, 5, 3, 32, dtype=torch.float16)
    ops.attention(x, x, x, kind and operators.mask(kind, 2, 3, 5, 5, x.dtype), kernels="ascend")
    assert rig.calls == {ATTENTION[chip]: 1}


@pytest.mark.cpu_only
def test_an_operator_that_the_installed_torch_npu_lacks_is_not_called(monkeypatch):
    monkeypatch.delattr(torch_npu, "npu_fused_infer_attention_score")
    monkeypatch.delattr(torch_npu, "npu_rms_norm")
    x = noise(2, 5, 3, 32, dtype=torch.float16)
    operators.assert_close(ops.attention(x, x, x, kernels="ascend"), operators.attention(x, x, x), x.dtype)
    operators.assert_close(ops.rms_norm(x, kernels="ascend"), operators.rms_norm(x, None, 1e-6), x.dtype)
    assert rig.calls == {"npu_fusion_attention": 1}


def test_cpu_tensors_stay_on_the_cpu_kernels_though_the_host_has_an_npu():
    assert torch.npu.is_available()
    x = torch.randn(2, 5, 3, 32)
    ops.attention(ops.rms_norm(x), ops.fast_gelu(x), x)
    assert not rig.calls


def test_ascend_kernels_refuse_to_drop_gradients():
    with pytest.raises(sd_npu.UnsupportedError, match="no_grad"):
        ops.rms_norm(noise(2, 32).requires_grad_(), kernels="ascend")


@pytest.mark.parametrize("chip", ["310P"], indirect=True)
def test_a_public_operator_that_ran_on_plain_torch_is_in_its_report(chip):
    table = torch.ones(3, 32)
    sd_npu.ops.rope(torch.ones(1, 3, 2, 32).half(), table, table, kernels="ascend")
    assert "npu_rotary_mul ran on plain torch: Ascend 310P" in str(sd_npu.report(sd_npu.ops))
