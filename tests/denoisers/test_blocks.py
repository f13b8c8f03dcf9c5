import copy

import pytest
import torch

import sd_npu
from sd_npu.devices.choice import pick_dtype
from tests import models, operators
from tests.models import accelerate, assert_differs, assert_same, make_inputs, make_model, make_pair, run, summary
from tests.operators import noise


@models.fp16_warning_expected
@pytest.mark.parametrize("family", models.MODELS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("kernels", ["auto", "torch"])
@pytest.mark.parametrize(("harsh", "batch"), [(False, 1), (True, 1), (True, 3)])
def test_a_model_is_as_accurate_as_stock(device, family, dtype, kernels, harsh, batch):
    if dtype == torch.bfloat16 and device.type != "cpu" and pick_dtype(device) != dtype:
        pytest.skip("this card has no bfloat16")
    stock = (models.make_harsh(make_model(family)) if harsh else make_model(family)).to(dtype)
    model = accelerate(copy.deepcopy(stock), kernels=kernels)
    models.assert_as_accurate_as_stock(model, stock, batch=batch)
    assert not summary(model)["left_stock"]


@pytest.mark.parametrize(
    ("family", "name", "fusions"),
    [
        ("flux", "transformer_blocks.0", (4, 2, 4, 4, 2, 1)),
        ("flux", "single_transformer_blocks.0", (2, 2, 1, 1, 1, 1)),
        ("sd3", "transformer_blocks.0", (0, 0, 4, 4, 2, 1)),
        ("sd3.5", "transformer_blocks.0", (6, 0, 5, 5, 2, 2)),
        ("sd3.5", "transformer_blocks.2", (4, 0, 3, 2, 1, 1)),
    ],
)
@torch.no_grad()
def test_one_block_adds_what_stock_adds(family, name, fusions):
    stock = make_model(family).get_submodule(name)
    block = accelerate(copy.deepcopy(stock))
    image, text, temb = noise(2, 9, models.WIDTH), noise(2, 5, models.WIDTH), noise(2, models.WIDTH)
    inputs = [image, text, temb]
    if family == "flux":
        inputs.append([x.float().to(image.device) for x in operators.tables("interleaved", 14, models.HEAD_SIZE)[:2]])
    for got, want, start in zip(block(*inputs), stock(*inputs), (text, image), strict=True):
        if want is None:
            assert got is None
        else:
            assert_same(got - start, want - start)
    keys = ("rms_norm", "rope", "adaln", "gated_residual", "gelu", "attention")
    assert summary(block)["fusions"] == dict(zip(keys, fusions, strict=True), swiglu=0)


@pytest.mark.parametrize("family", models.MODELS)
def test_fast_gelu_is_that_formula_and_is_reported(family):
    model, stock = make_pair(family, gelu="fast")
    assert models.error(run(model), run(stock)) > 3e-4
    assert_same(run(model), run(models.with_fast_gelu(stock)))
    assert "an approximation" in str(sd_npu.report(model))


@pytest.mark.parametrize("kind", operators.MASKS)
def test_flux_masks(kind):
    model, stock = make_pair("flux")
    inputs = make_inputs(stock, batch=2)
    mask = {"attention_mask": operators.mask(kind, 2, models.HEADS, 31, 31, torch.float32)}
    want = run(stock, inputs, joint_attention_kwargs=mask)
    assert_differs(want, run(stock, inputs))
    assert_same(run(model, inputs, joint_attention_kwargs=mask), want)


def test_position_ids_may_change_at_the_same_shape_and_address():
    model, stock = make_pair("flux")
    inputs = make_inputs(stock)
    before = run(model, inputs)
    inputs["img_ids"].data.mul_(3)
    assert_differs(run(stock, inputs), before)
    assert_same(run(model, inputs), run(stock, inputs))


def test_a_mask_that_a_hook_edits_between_blocks_is_seen():
    def open_mask(module, args, kwargs):
        kwargs["joint_attention_kwargs"]["attention_mask"].fill_(0)

    outputs = []
    for model in make_pair("flux"):
        model.single_transformer_blocks[0].register_forward_pre_hook(open_mask, with_kwargs=True)
        mask = torch.linspace(-9, 0, 31, device=model.device).half()[None]
        outputs.append(
            run(model, joint_attention_kwargs={"attention_mask": mask if len(outputs) == 0 else mask.float()})
        )
    assert_same(*outputs)


@torch.no_grad()
def test_streams_cut_from_one_tensor_in_another_order_are_not_mistaken_for_joined():
    stock = make_model("flux").single_transformer_blocks[0]
    whole, temb = noise(1, 10, models.WIDTH), noise(1, models.WIDTH)
    block = accelerate(copy.deepcopy(stock))
    for got, want in zip(block(whole[:, :5], whole[:, 5:], temb), stock(whole[:, :5], whole[:, 5:], temb), strict=True):
        assert_same(got, want)


@pytest.mark.parametrize(
    ("name", "gate"), [("transformer_blocks.0", "norm1_context"), ("single_transformer_blocks.0", "norm")]
)
@torch.no_grad()
def test_stocks_fp16_clamps_are_kept(name, gate):
    stock = make_model("flux").get_submodule(name)
    stock.get_submodule(gate).linear.bias[-models.WIDTH :] = 60000
    stock.half()
    inputs = [noise(1, *shape, models.WIDTH, dtype=torch.half) for shape in ((9,), (5,), ())]
    text, _ = accelerate(copy.deepcopy(stock))(*inputs)
    assert text.abs().max() == stock(*inputs)[0].abs().max() == 65504
