"""The rig is only worth something if it is as unforgiving as the chip."""

import pytest
import torch
import torch_npu
from torch._subclasses import FakeTensorMode

from tests import models, operators
from tests.ascend.rig.kernels import ChipError
from tests.ascend.rig.trace import Trace

pytestmark = pytest.mark.cpu_only
X = torch.randn(2, 5, 3, 32, generator=torch.Generator().manual_seed(0)).half()
TABLE = torch.ones(1, 5, 1, 32)
BSND = {"num_heads": 3, "input_layout": "BSND"}


def infer(x=X, **options):
    return torch_npu.npu_fused_infer_attention_score(x, x, x, **BSND | options)[0]


@pytest.mark.parametrize(
    ("name", "call"),
    [
        ("A2", lambda: torch_npu.npu_rms_norm(X.float(), torch.ones(32).half())),
        ("A2", lambda: torch_npu.npu_rms_norm(X.double(), torch.ones(32).double())),
        ("310P", lambda: torch_npu.npu_rms_norm(X.bfloat16(), torch.ones(32).bfloat16())),
        ("310P", lambda: torch_npu.npu_rotary_mul(X, TABLE, TABLE, "interleave")),
        ("A2", lambda: torch_npu.npu_rotary_mul(X, TABLE[0, :, 0], TABLE[0, :, 0])),
        ("A2", lambda: torch_npu.npu_rotary_mul(X, *[TABLE.expand(2, -1, -1, -1)] * 2, "interleave")),
        ("A2", lambda: infer(X.float())),
        ("A2", lambda: infer(X.transpose(0, 1))),
        ("A2", lambda: infer(num_heads=1)),
        ("A2", lambda: infer(atten_mask=torch.zeros(2, 1, 1, 5).bool())),
        ("A2", lambda: infer(atten_mask=torch.zeros(2, 3, 5, 5).bool())),
        ("A2", lambda: infer(atten_mask=torch.zeros(5, 5).half())),
        ("A2", lambda: infer(atten_mask=torch.ones(5, 5).bool())),
        ("310P", infer),
        ("950", lambda: torch_npu.npu_prompt_flash_attention(X, X, X, **BSND)),
    ],
)
def test_it_refuses_what_the_chip_refuses(become, name, call):
    become(name)
    with pytest.raises(ChipError):
        call()


def test_the_schemas_are_the_vendors():
    with pytest.raises(RuntimeError, match="scale"):
        torch_npu.npu_prompt_flash_attention(X, X, X, scale=1.0, **BSND)


def test_it_keeps_the_odd_defaults():
    assert models.error(infer(), operators.attention(X, X, X, scale=1.0)) < 1e-3
    nothing_masked, causal = torch.zeros(5, 5).bool(), torch.ones(5, 5).bool().tril()
    got = torch_npu.npu_prompt_flash_attention(X, X, X, atten_mask=nothing_masked, scale_value=0.1, **BSND)
    assert models.error(got, operators.attention(X, X, X, causal, scale=0.1)) < 1e-3


@pytest.mark.parametrize(
    ("offend", "offence"),
    [
        (lambda x: x.new_ones(2, dtype=torch.float64), "float64"),
        (lambda x: torch.polar(x, x), "complex"),
        (lambda x: x.clone(memory_format=torch.channels_last), "channels-last"),
        (lambda x: x.cpu(), "host sync"),
    ],
)
def test_the_trace_notices_what_must_not_reach_the_device(offend, offence):
    with FakeTensorMode():
        x = torch.ones(2, 3, 4, 5, device="npu:0")
        with Trace() as trace:
            offend(x)
    assert any(offence in found for found in trace.offences())
