import copy
import json
import os
import subprocess
import sys

import pytest
import torch

import sd_npu
from sd_npu.devices.choice import pick_dtype
from sd_npu.ops import cpu
from tests import models
from tests.marks import slow
from tests.models import accelerate, assert_differs, assert_same, make_inputs, make_model, make_pair, run, summary

pytestmark = pytest.mark.inductor


def test_57_blocks_cost_two_compiles_and_keep_their_own_weights():
    stock = make_model("flux", num_layers=19, num_single_layers=38)
    model = accelerate(copy.deepcopy(stock), compile=True)
    for _ in range(2):
        assert_same(run(model), run(stock))
    assert summary(model)["compiles"] == 2
    assert {(group["graph"], group["checked"]) for group in summary(model)["blocks"]} == {("inductor", True)}


@pytest.mark.slow
def test_many_shapes_cost_few_compiles_and_a_shape_seen_before_costs_none(device):
    stock = models.make_harsh(make_model("flux")).to(pick_dtype(device))
    model = accelerate(copy.deepcopy(stock), compile=True)
    shapes = [
        {"rows": rows, "text_tokens": text, "batch": batch}
        for batch in (1, 2, 3)
        for text in (17, 19, 24)
        for rows in (4, 5, 8)
    ]
    for shape in shapes:
        models.assert_as_accurate_as_stock(model, stock, **shape)
    compiles = summary(model)["compiles"]
    assert compiles <= 7
    for shape in shapes:
        run(model, make_inputs(model, **shape))
    assert summary(model)["compiles"] == compiles


@pytest.mark.codegen
@pytest.mark.slow
@pytest.mark.parametrize("family", ["flux", "sd3.5", "qwen-image", "wan"])
def test_compiled_blocks_in_a_half_type(family):
    fewer = {"num_layers": 2} if family == "sd3.5" else {}  # its first and its last block hold all that the rest do
    stock = models.make_harsh(make_model(family, **fewer)).bfloat16()
    model = accelerate(copy.deepcopy(stock), compile=True)
    models.assert_as_accurate_as_stock(model, stock, batch=2)
    assert summary(model)["compiles"] == len(summary(model)["blocks"])


@pytest.mark.codegen
def test_generated_kernels_for_a_size_that_changes():
    stock = make_model("flux", num_layers=0, num_single_layers=1)
    model = accelerate(copy.deepcopy(stock), compile=True)
    for rows, text_tokens in ((4, 7), (5, 7), (9, 3), (4, 7)):
        models.assert_as_accurate_as_stock(model, stock, rows=rows, text_tokens=text_tokens)
    assert summary(model)["compiles"] == 2


def test_hitting_the_limit_is_reported_and_results_stay_right():
    model, stock = make_pair("flux", compile=True)
    other = make_inputs(stock, rows=5)
    with torch._dynamo.config.patch(recompile_limit=1):
        run(model)
        with pytest.warns(sd_npu.FallbackWarning, match="recompile limit"):
            assert_same(run(model, other), run(stock, other))
        assert_same(run(model), run(stock))
    assert summary(model)["compiles"] == 2


def test_a_hook_added_after_compiling_is_noticed_and_so_is_its_removal():
    model, stock = make_pair("flux", compile=True)
    plain = run(model)
    layers = [x.single_transformer_blocks[1].proj_mlp for x in (model, stock)]
    handles = [layer.register_forward_hook(lambda module, args, output: -output) for layer in layers]
    assert_differs(run(stock), plain)
    assert_same(run(model), run(stock))
    handles[0].remove()
    assert torch.equal(run(model), plain)
    assert summary(model)["compiles"] == 2


def test_outputs_are_not_overwritten_by_later_calls():
    model = accelerate(make_model("flux"), compile=True)
    kept = []
    model.single_transformer_blocks[0].register_forward_hook(lambda m, args, out: kept.append((out[1], out[1].clone())))
    for seed in range(3):
        run(model, make_inputs(model, seed=seed))
    assert [torch.equal(*pair) for pair in kept] == [True] * 3


@pytest.mark.parametrize("family", ["flux", *slow("sd3.5")])
def test_the_whole_model_is_one_graph(family, no_inductor):
    pipe = models.make_pipeline(family)
    want = models.denoise(pipe)
    models.assert_same_at_every_step(models.denoise(accelerate(pipe, compile="model")), want)
    assert summary(pipe)["compiles"] == 1
    assert {(group["graph"], group["checked"]) for group in summary(pipe)["blocks"]} == {("inductor", True)}


@pytest.mark.parametrize("compile", ["blocks", "model"])
def test_masks_and_controlnet_residuals_reach_the_graph(compile, device):
    stock = make_model("flux", num_layers=1, num_single_layers=1)
    model = accelerate(copy.deepcopy(stock), compile=compile)
    previous = run(stock)
    for keep_every in (2, 3):
        extras = {
            "joint_attention_kwargs": {"attention_mask": (torch.arange(31, device=device) % keep_every == 0)[None]},
            "controlnet_block_samples": [torch.randn(1, 24, models.WIDTH).to(device)],
        }
        want = run(stock, **extras)
        assert_differs(want, previous)
        assert_same(run(model, **extras), want)
        previous = want
    assert summary(model)["compiles"] == (2 if compile == "blocks" else 1)


@pytest.mark.slow
def test_a_hook_inside_a_whole_model_graph_sends_it_back_to_blocks():
    model, stock = make_pair("flux", compile="model")
    plain = run(model)
    for target in (model, stock):
        target.transformer_blocks[0].register_forward_hook(lambda module, args, out: (out[0], -out[1]))
    assert_differs(run(stock), plain)
    assert_same(run(model), run(stock))
    assert "ran as with compile='blocks'" in str(sd_npu.report(model))


def test_graph_none_compiles_nothing():
    model, stock = make_pair("flux", compile=True, graph="none")
    assert_same(run(model), run(stock))
    assert summary(model)["compiles"] == 0


def test_a_users_own_torch_compile_around_it_changes_nothing():
    model, stock = make_pair("flux")
    wrapped = torch.compile(model)
    assert_same(run(wrapped, make_inputs(stock)), run(stock))
    assert all(group["checked"] for group in summary(wrapped)["blocks"])


@pytest.mark.cpu_only
class TestWithoutACompiler:
    @pytest.fixture(autouse=True)
    def _no_compiler(self, monkeypatch, tmp_path):
        monkeypatch.setenv("CXX", "no-such-compiler")
        monkeypatch.setenv("SD_NPU_CACHE", str(tmp_path))
        caches = (cpu.build_fallback, cpu.native.library)
        for cache in caches:
            cache.cache_clear()
        yield
        for cache in caches:
            cache.cache_clear()

    def test_it_runs_uncompiled_and_says_so_once(self):
        stock = make_model("flux").bfloat16()
        model = sd_npu.accelerate(copy.deepcopy(stock))
        with pytest.warns(sd_npu.FallbackWarning, match=r"no C\+\+ compiler") as caught:
            models.assert_as_accurate_as_stock(model, stock)
        assert len(caught) == 1
        assert {group["graph"] for group in summary(model)["blocks"]} == {"none"}

    @pytest.mark.skipif(torch.accelerator.is_available(), reason="the model might yet move to the card")
    def test_inductor_by_name_is_refused_at_once(self):
        with pytest.raises(sd_npu.UnsupportedError, match=r"no C\+\+ compiler"):
            sd_npu.accelerate(make_model("flux"), graph="inductor")


@pytest.mark.slow
def test_a_second_process_reuses_the_cache_and_a_damaged_cache_means_a_recompile(tmp_path):
    script = """
import json, sd_npu, torch
x = torch.arange(64.0)
torch.testing.assert_close(sd_npu.compile(lambda x: x.sin() + 1, graph="inductor")(x), x.sin() + 1)
print(json.dumps(torch._dynamo.utils.counters["inductor"]["fxgraph_cache_hit"]))
"""

    def cache_hits():
        environment = os.environ | {"TORCHINDUCTOR_CACHE_DIR": str(tmp_path), "TORCHINDUCTOR_VEC_ISA_OK": "1"}
        result = subprocess.run(
            [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=False
        )
        assert result.returncode == 0, result.stderr[-3000:]
        return json.loads(result.stdout)

    assert (cache_hits(), cache_hits()) == (0, 1)
    libraries = {file: file.stat().st_size for file in tmp_path.rglob("*.main.so")}
    for file, size in libraries.items():
        os.truncate(file, size // 4)
    assert cache_hits() == 1
    assert libraries == {file: file.stat().st_size for file in tmp_path.rglob("*.main.so")} != {}
    for file in tmp_path.rglob("*"):
        if file.is_file() and (file.suffix != ".so" or file in libraries):
            file.write_text("damaged (")
    assert cache_hits() == 0


@pytest.mark.graphs
def test_a_cache_folder_that_inductor_cannot_use_is_named(monkeypatch, tmp_path, no_inductor):
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(tmp_path / "my cache"))
    with pytest.warns(sd_npu.FallbackWarning, match="compiles anew.*my cache"):
        models.run(sd_npu.accelerate(models.make_model("flux", num_layers=0)))
