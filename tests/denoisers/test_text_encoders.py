import copy

import pytest
import torch

import sd_npu
from tests import models, saved_pipelines
from tests.models import accelerate, summary

STOCK_NORMS = "3 x RMSNorm stock, because our operator is no faster on this device"


@pytest.mark.parametrize(
    ("name", "line"),
    [
        ("wan", f"{STOCK_NORMS}; 1 x activation on torch kernels, checked"),
        ("qwen-image", f"3 x RMSNorm not run yet; {STOCK_NORMS}"),  # the first three are the vision tower's
    ],
    ids=["UMT5", "Qwen2.5-VL"],
)
@pytest.mark.cpu_only
@torch.no_grad()
def test_a_prompt_encodes_as_in_stock_and_the_report_says_what_was_fused(name, line):
    pipe = saved_pipelines.PIPELINES[name]()
    want = pipe.encode_prompt(["a red circle", "a"])[0]
    models.assert_same(accelerate(pipe).encode_prompt(["a red circle", "a"])[0], want)
    assert summary(pipe)["components"]["text_encoder"] == line
    assert torch.equal(sd_npu.restore(pipe).encode_prompt(["a red circle", "a"])[0], want)


@torch.no_grad()
def test_the_activation_is_exact_whatever_gelu_says():
    stock, tokens = saved_pipelines.umt5(), torch.arange(20, device=models.DEVICE)[None]
    encoder = accelerate(copy.deepcopy(stock), gelu="fast")
    assert models.error(encoder(tokens)[0], stock(tokens)[0]) < 1e-6
    assert "1 x activation on" in summary(encoder)["components"]["UMT5EncoderModel"]


@torch.no_grad()
def test_a_users_own_compile_still_gets_one_graph():
    stock, tokens = saved_pipelines.umt5(), torch.arange(20, device=models.DEVICE)[None]
    compiled = torch.compile(accelerate(copy.deepcopy(stock)), backend="eager", fullgraph=True)
    models.assert_same(compiled(tokens)[0], stock(tokens)[0])
