"""Copying, moving, saving and training an accelerated model."""

import copy
import inspect
import pickle
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

import sd_npu
from tests import models
from tests.models import accelerate, assert_differs, assert_same, make_inputs, make_model, make_pair, run, summary


def test_a_copy_uses_its_own_weights_and_is_restored_on_its_own():
    model, stock = make_pair("flux")
    before = run(model)
    copied = models.randomise(copy.deepcopy(model), seed=9)
    assert_differs(run(copied), before)
    assert_same(run(copied), run(models.randomise(stock, seed=9)))
    assert summary(copied)["blocks"] == summary(model)["blocks"]
    sd_npu.restore(copied)
    assert torch.equal(run(copied), run(stock))
    assert torch.equal(run(model), before)
    assert summary(model)["accelerated"]


def test_pipelines_that_share_a_transformer_patch_it_once():
    pipe = models.make_pipeline("flux")
    want = models.denoise(pipe)
    other = diffusers.FluxImg2ImgPipeline.from_pipe(accelerate(pipe))
    assert summary(other)["accelerated"]
    models.assert_same_at_every_step(models.denoise(pipe), want)
    sd_npu.restore(accelerate(other))
    assert torch.equal(models.denoise(pipe), want)
    assert not any("forward" in vars(module) for module in pipe.transformer.modules())


def test_casting_and_moving_afterwards(device):
    model = accelerate(make_model("flux").cpu())
    run(model)
    for dtype in (torch.float32, torch.float16):
        models.assert_as_accurate_as_stock(model.to(device, dtype), make_model("flux").to(dtype))
        assert {group["dtype"] for group in summary(model)["blocks"]} == {str(dtype).removeprefix("torch.")}


def test_weights_that_change_afterwards_are_used():
    model, stock = (x.half() for x in make_pair("flux"))
    run(model)
    stock = models.randomise(stock, seed=7)
    model.load_state_dict(copy.deepcopy(stock.state_dict()), assign=True)
    models.assert_as_accurate_as_stock(model, stock)


def test_what_is_saved_is_what_stock_would_save(tmp_path):
    for name, model in zip(("ours", "stock"), make_pair("flux"), strict=True):
        run(model)
        model.save_pretrained(tmp_path / name)
    ours, stock = ({file.name: file.read_bytes() for file in (tmp_path / name).iterdir()} for name in ("ours", "stock"))
    assert ours == stock


def test_a_pickled_model_is_stock_and_can_be_accelerated_again():
    model, stock = make_pair("flux")
    run(model)
    pickled = pickle.dumps(model)
    assert b"sd_npu." not in pickled
    loaded = pickle.loads(pickled)
    assert torch.equal(run(loaded), run(stock))
    assert not summary(loaded)["accelerated"]
    assert_same(run(accelerate(loaded, gelu="fast")), run(models.with_fast_gelu(stock)))


def test_signatures_stay_as_they_were():
    model, stock = make_pair("flux")
    assert inspect.signature(model.forward) == inspect.signature(stock.forward)
    with pytest.raises(TypeError, match="colour"), torch.no_grad():
        model.transformer_blocks[0](colour="red")


@pytest.mark.parametrize("checkpointing", [False, True])
def test_with_gradients_the_stock_path_runs_and_says_so(checkpointing):
    model, stock = (x.train() for x in make_pair("flux", compile=True))
    if checkpointing:
        model.enable_gradient_checkpointing()
    stock(**make_inputs(stock)).sample.square().sum().backward()
    with pytest.warns(sd_npu.FallbackWarning, match="gradients"):
        loss = model(**make_inputs(model)).sample.square().sum()
    loss.backward()
    for ours, theirs in zip(model.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(ours.grad, theirs.grad)
    assert len(summary(model)["left_stock"]) == 4


def test_dropout_in_training_mode_generates_what_stock_generates():
    outputs = []
    for model in make_pair("flux"):
        model.train().transformer_blocks[0].ff.net[1].p = 0.5
        torch.manual_seed(0)
        outputs.append(run(model))
    assert_same(*outputs)
    assert_differs(outputs[0], run(model.eval()))


def test_inference_mode_and_autocast(device):
    model, stock = make_pair("flux")
    exact = run(stock)
    with torch.inference_mode():
        assert_same(run(model), exact)
    with torch.autocast(device.type, torch.float16):
        assert models.error(run(model), exact) <= 1.5 * models.error(run(stock), exact)


def test_threads_do_not_share_a_forward():
    model, stock = make_pair("flux")
    requests = [make_inputs(stock, rows=rows, columns=24 // rows, seed=rows) for rows in (2, 3, 4, 6)] * 3
    with ThreadPoolExecutor(4) as pool:
        for got, inputs in zip(pool.map(lambda inputs: run(model, inputs), requests), requests, strict=True):
            assert_same(got, run(stock, inputs))
