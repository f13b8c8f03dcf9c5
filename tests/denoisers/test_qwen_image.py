import copy

import pytest
import torch

import sd_npu
from tests import models
from tests.marks import slow
from tests.models import accelerate, assert_differs, assert_same, make_inputs, make_model, make_pair, run, summary


@pytest.mark.parametrize("dtype", [torch.bool, torch.long, torch.float32], ids=str)
def test_padding_anywhere_in_a_prompt_takes_no_part(dtype):
    model, stock = make_pair("qwen-image")
    inputs = make_inputs(stock, batch=2)
    mask = torch.tensor([[1, 1, 0, 1, 0, 1, 1], [0, 0, 1, 1, 1, 1, 0]], device=stock.device)
    unmasked = run(stock, inputs | {"encoder_hidden_states_mask": None})
    inputs["encoder_hidden_states_mask"] = mask.to(dtype)
    want = run(stock, inputs)
    assert_differs(want, unmasked)
    inputs["encoder_hidden_states"][mask == 0] = 9
    assert_same(run(model, inputs), want)


@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("config", [{"zero_cond_t": True}, {"use_layer3d_rope": True}], ids=["Edit 2511", "Layered"])
def test_variants(config, batch):
    stock = make_model("qwen-image", **config)
    model = accelerate(copy.deepcopy(stock))
    models.assert_as_accurate_as_stock(model, stock, batch=batch)
    assert summary(model)["left_stock"] == []


def test_sizes_with_as_many_tokens_do_not_share_tables():
    model, stock = make_pair("qwen-image")
    for rows, columns in ((4, 6), (6, 4), (2, 12), (4, 6)):
        models.assert_as_accurate_as_stock(model, stock, rows=rows, columns=columns)


@pytest.mark.inductor
@pytest.mark.parametrize("compile", ["blocks", *slow("model")])
def test_prompts_of_any_length_cost_two_compiles(compile):
    stock = make_model("qwen-image", num_layers=1 if compile == "model" else 2)
    model = accelerate(copy.deepcopy(stock), compile=compile)
    for tokens in (7, 9, 3, 24, 600):
        models.assert_as_accurate_as_stock(model, stock, text_tokens=tokens)
    assert (summary(model)["compiles"], summary(model)["blocks"][0]["graph"]) == (2, "inductor")


def test_a_hook_sees_stocks_complex_tables_and_may_edit_them():
    def conjugate(module, args, kwargs):
        image, text = kwargs["image_rotary_emb"]
        return args, kwargs | {"image_rotary_emb": (image.conj(), text)}

    model, stock = make_pair("qwen-image")
    plain = run(stock)
    for target in (model, stock):
        target.transformer_blocks[1].register_forward_pre_hook(conjugate, with_kwargs=True)
    assert_differs(run(stock), plain)
    assert_same(run(model), run(stock))


@pytest.mark.parametrize("order", ["before", "after"])
def test_float16_gets_one_warning(order):
    model = make_model("qwen-image")
    with pytest.warns(sd_npu.FallbackWarning, match="Qwen-Image overflows in float16.*bfloat16") as caught:
        run(accelerate(model.half()) if order == "before" else accelerate(model).half())
    assert len(caught) == 1
    assert "float16" in summary(model)["fallbacks"][0]
