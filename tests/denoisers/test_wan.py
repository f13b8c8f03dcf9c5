import copy

import pytest
import torch

from tests import models
from tests.ascend.rig.trace import Trace
from tests.marks import slow
from tests.models import accelerate, assert_differs, assert_same, denoise, make_inputs, make_model, run, summary


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("merged", [False, True], ids=["", "merged"])
@pytest.mark.parametrize(
    ("config", "per_token"),
    [(models.WAN_I2V, False), ({}, True), ({"cross_attn_norm": False}, False)],
    ids=["image to video", "TI2V", "no cross norm"],
)
def test_variants_are_as_accurate_as_stock(config, per_token, merged, dtype):
    stock = models.make_harsh(make_model("wan", **config)).to(dtype)
    if merged:
        stock.fuse_qkv_projections()
    model = accelerate(copy.deepcopy(stock))
    models.assert_as_accurate_as_stock(model, stock, batch=2, per_token=per_token)
    assert not summary(model)["left_stock"]


def test_weights_that_diffusers_keeps_in_float32(tmp_path):
    models.make_harsh(make_model("wan")).save_pretrained(tmp_path)
    stock = models.MODELS["wan"][0].from_pretrained(tmp_path, torch_dtype=torch.bfloat16).to(models.DEVICE)
    assert (stock.blocks[0].scale_shift_table.dtype, stock.blocks[0].norm2.weight.dtype) == (torch.float32,) * 2
    for per_token in (False, True):
        models.assert_as_accurate_as_stock(accelerate(copy.deepcopy(stock)), stock, per_token=per_token)


@pytest.mark.parametrize("values", [1, 2, 48])
def test_any_timestep_for_each_token(values):
    model, stock = models.make_pair("wan")
    inputs = make_inputs(stock, batch=2)
    inputs["timestep"] = 20.0 * torch.randint(1, values + 1, (2, 48), device=stock.device)
    assert_same(run(model, inputs), run(stock, inputs))


def test_ti2v_builds_no_table_of_six_vectors_a_token():
    def largest_tensor(model):
        with Trace() as trace:
            run(model, inputs)
        return max(x.numel() for call in trace.calls if call.is_kernel for x in call.outputs)

    model, stock = models.make_pair("wan", kernels="torch", verify=False)
    inputs, table = make_inputs(stock, rows=8, columns=8, per_token=True), 128 * 6 * models.WIDTH
    assert largest_tensor(model) < table <= largest_tensor(stock)


@pytest.mark.parametrize("in_place", [False, True])
def test_a_hook_sees_the_whole_table_and_may_edit_it(in_place):
    def halve(module, args):
        assert args[2].shape == (1, 48, 6, models.WIDTH)
        return (*args[:2], args[2].mul_(0.5) if in_place else args[2] / 2, *args[3:])

    model, stock = models.make_pair("wan")
    plain = run(stock, inputs := make_inputs(stock, per_token=True))
    for target in (model, stock):
        target.blocks[0].register_forward_pre_hook(halve)
    assert_differs(run(stock, inputs), plain)
    assert_same(run(model, inputs), run(stock, inputs))


@pytest.mark.inductor
@pytest.mark.parametrize("compile", ["blocks", *slow("model")])
def test_ti2v_compiled(compile):
    stock = make_model("wan", num_layers=1)
    model = accelerate(copy.deepcopy(stock), compile=compile)
    models.assert_as_accurate_as_stock(model, stock, per_token=True)
    assert [(group["graph"], group["checked"]) for group in summary(model)["blocks"]] == [("inductor", True)]


@pytest.mark.inductor
def test_two_offloaded_transformers_share_one_compile_however_often_they_swap():
    second = models.randomise(make_model("wan"), seed=5)
    pipe = models.make_pipeline("wan", transformer_2=second, boundary_ratio=0.7)
    want = denoise(pipe)
    accelerate(pipe, compile="blocks").enable_model_cpu_offload(device=models.DEVICE)
    for _ in range(3):
        models.assert_same_at_every_step(denoise(pipe), want)
        for weight in (*pipe.transformer.parameters(), *second.parameters()):
            weight.data = weight.data.clone()  # a swap gives every weight a new address
    result = summary(pipe)
    assert (result["compiles"], [(x["count"], x["graph"]) for x in result["blocks"]]) == (1, [(4, "inductor")])
