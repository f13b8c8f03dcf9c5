"""The kernels that run only where they are autotuned or pinned: other layouts, and MindIE-SD's."""

import importlib
import os
import sys

import pytest
import torch

import sd_npu
from sd_npu.autotune import kernels as autotune
from sd_npu.devices import ascend
from sd_npu.devices.stack import torch_before
from sd_npu.ops.selection import select_kernels
from tests import models
from tests.ascend.rig import engine, mindiesd_kernels
from tests.ascend.rig import kernels as rig
from tests.calls import python_calls
from tests.models import accelerate, denoise, error, make_model, make_pipeline, summary
from tests.operators import noise
from tests.sparse.inputs import dense

pytestmark = pytest.mark.cpu_only
OURS = {"joined_qkv": "mindiesd norm_rope_concat", "ada_layer_norm": "mindiesd adaln"}


@pytest.fixture
def mindiesd(monkeypatch):
    if torch_before("2.10"):
        pytest.skip("in the rig, MindIE-SD's plugin for this torch aborts as it loads")
    monkeypatch.setenv("ASCEND_CUSTOM_OPP_PATH", os.environ.get("ASCEND_CUSTOM_OPP_PATH", ""))  # which it adds to
    monkeypatch.setitem(sys.modules, "mindiesd", mindiesd_kernels.load()[0])
    ascend.load_mindiesd.cache_clear()
    yield
    ascend.load_mindiesd.cache_clear()


@pytest.mark.parametrize(
    ("soc", "operator"),
    [("A2", "npu_fused_infer_attention_score"), ("A2", "npu_fusion_attention"), ("310P", "npu_prompt_flash_attention")],
)
def test_attention_with_its_heads_first(become, soc, operator):
    become(soc)
    layouts, stock = [], make_model("flux").half()
    rig.faults[operator] = lambda args, kwargs: layouts.append(kwargs.get("input_layout") or args[4]) or (args, kwargs)
    model = accelerate(make_model("flux").half(), kernels="ascend", pin={"attention": f"{operator}, BNSD"})
    models.assert_as_accurate_as_stock(model, stock, batch=2)
    assert set(layouts) == {"BNSD"}


@pytest.mark.parametrize("family", ["flux", "qwen-image"])
def test_norm_rope_concat_and_adaln(mindiesd, family):
    model = accelerate(make_model(family).bfloat16(), kernels="ascend", pin=OURS)
    models.assert_as_accurate_as_stock(model, make_model(family).bfloat16(), batch=2)
    assert (rig.calls["npu_rotary_mul"], summary(model)["kernel_choices"]) == (0, OURS)
    assert min(rig.calls["norm_rope_concat"], rig.calls["adaln"]) >= 2


def test_laser_attention_takes_what_float16_cannot_hold_and_no_mask(mindiesd):
    kernels = select_kernels("ascend", torch.device("cpu"), torch.bfloat16).choosing({"attention": "mindiesd la"})
    query, key, value = (noise(1, 4100, 1, 64, scale=x).bfloat16() for x in (1e5, 1e-3, 1e7))
    want = dense(query / 100, key, value)
    assert error(kernels.attention(query, key, value, None, 64**-0.5 / 100), want) < 1e-2
    mask = kernels.prepare_mask(noise(1, 4100) > 0, query, 4100, 4100)
    kernels.attention(query, key, value, mask, 1e-3)
    assert rig.calls == {"la": 1, "npu_fused_infer_attention_score": 1}


def test_a_pin_that_cannot_run_is_refused():
    with pytest.raises(sd_npu.OptionError, match="'mindiesd norm_rope_concat' cannot run joined_qkv on the ascend A2"):
        models.run(accelerate(make_model("flux").bfloat16(), kernels="ascend", pin=OURS))


def test_a_fastest_kernel_with_no_converter_runs_on_fused_operators_and_is_left_out_of_a_named_graph(
    mindiesd, monkeypatch, tmp_path
):
    def clock(run, _):
        before = rig.calls["adaln"]
        run()
        return 1.0 if rig.calls["adaln"] > before else 2.0

    monkeypatch.setenv("SD_NPU_CACHE", str(tmp_path))
    monkeypatch.setattr(autotune, "LEAST_SIZE", 0)
    monkeypatch.setattr(autotune, "seconds_of", clock)
    pipe = make_pipeline("flux", transformer=make_model("flux", num_layers=0)).to(torch.bfloat16)
    with sd_npu.compiler.static.warming():
        denoise(accelerate(pipe, compile=True, kernels="ascend"))
    report = summary(pipe)
    assert set(report["kernel_choices"].values()) == {"mindiesd adaln"}
    assert (report["blocks"][0]["graph"], report["fallbacks"], engine.loaded) == ("none", [], [])
    denoise(accelerate(pipe, compile=True, graph="ge"))
    assert (summary(pipe)["kernel_choices"], summary(pipe)["blocks"][0]["graph"]) == ({}, "ge")


@pytest.mark.skipif(bool(torch_before("2.10")), reason="the bounds are for the newer torch and its operators")
@pytest.mark.parametrize(("family", "path"), [("flux", "single_transformer_blocks.1"), ("wan", "blocks.1")])
def test_python_calls(family, path):
    def calls(model):
        return python_calls(model.bfloat16(), model.get_submodule(path)).total()

    stock, ours = calls(make_model(family)), calls(accelerate(make_model(family).bfloat16(), kernels="ascend"))
    int8 = calls(accelerate(make_model(family, num_attention_heads=4).bfloat16(), kernels="ascend", quantize="int8"))
    print(f"counted: stock {stock}, fused {ours}, int8 {int8}")
    assert ours <= stock
    assert int8 <= 1.5 * stock


@pytest.mark.parametrize(
    ("soc", "before", "after"),
    [("A2", None, False), ("310P", None, True), ("A2", False, False), ("A2", True, True), ("A2", "it fails", False)],
)
def test_importing_mindiesd_leaves_the_private_formats_as_they_were(become, monkeypatch, soc, before, after):
    def real_import(name):
        """Its line that sets the switch runs again."""
        if name == "mindiesd":
            importlib.reload(sys.modules["mindiesd.layers.moe.moe_mlp"])
            assert ascend.private_formats()
            return importlib.import_module("no_such_plugin" if before == "it fails" else "os")
        return importlib.import_module(name)

    if torch_before("2.10"):
        pytest.skip("in the rig, MindIE-SD's plugin for this torch aborts as it loads")
    become(soc)
    options = {}
    monkeypatch.setattr("torch_npu._C._npu_setOption", options.update)
    monkeypatch.setattr("torch_npu._C._npu_getOption", lambda name: options[name].encode() if name in options else None)
    monkeypatch.setitem(sys.modules, "mindiesd", mindiesd_kernels.load()[0])
    options.clear()
    if isinstance(before, bool):
        torch.npu.config.allow_internal_format = before
    monkeypatch.setattr(ascend, "import_module", real_import)
    ascend.load_mindiesd.__wrapped__()
    assert ascend.private_formats() is after
