"""Int8, offloaded modulation and the cache on the vendor's operators, eagerly and through GE."""

import copy

import pytest
import torch
import torch_npu
from torch._subclasses import FakeTensorMode

import sd_npu
from sd_npu.compiler import static
from sd_npu.compiler.backends import ge
from sd_npu.features.quantize.layer import _as_buffers
from sd_npu.ops.formats import FORMATS
from sd_npu.options import Options
from sd_npu.runtime.session import Session
from tests import models, other_models
from tests.ascend.rig import engine
from tests.ascend.rig import kernels as rig
from tests.loras import make_lora
from tests.models import STEADY, accelerate, denoise, error, make_model, make_pipeline, run, summary

OPERATORS = {"int8": "npu_quant_matmul", "int8-weights": "npu_weight_quant_batchmatmul"}
NODES = {"int8": "QuantBatchMatmulV3", "int8-weights": "WeightQuantBatchMatmulV2"}
ONE_OF_EACH = {"num_layers": 1, "num_single_layers": 1}


@pytest.mark.cpu_only
@pytest.mark.parametrize("mode", OPERATORS)
def test_each_chip_runs_it_or_refuses_by_name(chip, dtype, mode):
    stock = make_model("flux", **ONE_OF_EACH).to(dtype)
    model = copy.deepcopy(stock)
    if (chip, mode) == ("310P", "int8") or dtype == torch.float32:
        with pytest.raises(sd_npu.UnsupportedError, match=f"Ascend {chip} .*quantize='{mode}'"):
            accelerate(model, kernels="ascend", quantize=mode)
        assert torch.equal(run(model), run(stock))
        return
    run(accelerate(model, kernels="ascend", quantize=mode))
    rig.calls.clear()
    assert 1e-3 < error(run(model), run(stock)) < 0.04
    # Only the feed-forward's inner width is enough for the fused rotation.
    fused = {"npu_quant_matmul": 14, "npu_quant_matmul_gelu": 3, "npu_dynamic_quant": 7, "npu_rotate_quant": 3}
    if not hasattr(torch_npu, "npu_rotate_quant"):
        fused["npu_dynamic_quant"] += fused.pop("npu_rotate_quant")
    expected = {"npu_quant_matmul": 17, "npu_dynamic_quant": 10} if chip == "950" else fused
    assert {name: x for name, x in rig.calls.items() if "quant" in name} == (
        expected if mode == "int8" else {OPERATORS[mode]: 17}
    )


@pytest.mark.cpu_only
def test_int4_runs_on_the_chips_that_document_it_and_equals_plain_torch(chip, dtype):
    model = make_model("flux", **ONE_OF_EACH).to(dtype)
    if chip == "310P" or dtype == torch.float32:
        with pytest.raises(sd_npu.UnsupportedError, match=f"Ascend {chip} .*quantize='int4-weights'"):
            accelerate(model, kernels="ascend", quantize="int4-weights")
        return
    want = run(accelerate(model, kernels="torch", quantize="int4-weights"))
    run(accelerate(model, kernels="ascend", quantize="int4-weights"))
    rig.calls.clear()
    assert error(run(model), want) < 3 * torch.finfo(dtype).eps
    assert rig.calls["npu_weight_quant_batchmatmul"] == 17


@pytest.mark.cpu_only
def test_a_t5_in_float16_keeps_its_float32_layers(tmp_path):
    encoder, inputs = other_models.make("T5")
    encoder.save_pretrained(tmp_path)
    encoder = type(encoder).from_pretrained(tmp_path, dtype=torch.half)
    want = other_models.output(encoder, inputs)
    got = other_models.output(accelerate(encoder, kernels="ascend", quantize_text_encoder=True), inputs)
    assert 1e-3 < error(got, want) < 0.05
    assert summary(encoder)["quantize"]["layers"] == 6 <= rig.calls["npu_weight_quant_batchmatmul"]


@pytest.mark.cpu_only
@pytest.mark.parametrize("operator", ["npu_rotate_quant", "npu_quant_matmul_gelu"])
def test_a_cann_that_lacks_a_fused_operator_costs_that_operator(operator, monkeypatch):
    rig.require(operator)
    monkeypatch.setattr(Session, "kernel_choice", "ascend")  # as on a card, where none is named
    rig.faults[operator] = lambda *_: rig.need(False, "aclnn has no such operator")
    stock = make_model("flux", **ONE_OF_EACH).bfloat16()
    with pytest.warns(sd_npu.FallbackWarning, match=f"running without {operator}, because"):
        assert error(run(accelerate(copy.deepcopy(stock), quantize="int8")), run(stock)) < 0.04


@pytest.mark.cpu_only
def test_gelu_is_the_models_own_where_the_product_has_it_for_free():
    run(
        model := accelerate(
            make_model("flux", **ONE_OF_EACH).bfloat16(), kernels="ascend", quantize="int8", gelu="auto"
        )
    )
    assert ({x["gelu"] for x in summary(model)["blocks"]}, rig.calls["npu_fast_gelu"]) == ({"exact"}, 0)


@pytest.mark.parametrize("family", ["sd3.5", "qwen-image", "wan"])
def test_the_other_families(family):
    stock = make_model(family).bfloat16()
    inputs = models.make_inputs(stock, batch=2)
    model = accelerate(copy.deepcopy(stock), kernels="ascend", quantize="int8")
    assert 1e-3 < error(run(model, inputs), run(stock, inputs)) < 0.04


@pytest.mark.cpu_only
def test_a_model_that_is_cast_or_moved_later_is_refused_at_its_first_call(become):
    model = accelerate(make_model("flux").half(), kernels="ascend", quantize="int8")
    become("310P")
    with pytest.raises(sd_npu.UnsupportedError, match=r"310P .* use quantize='int8-weights'"):
        run(model)


@pytest.mark.cpu_only
def test_a_faulty_kernel_is_not_taken_for_a_sensitive_layer():
    rig.faults["npu_quant_matmul"] = lambda args, kwargs: ((*args[:2], args[2].flip(0)), kwargs)
    with pytest.raises(sd_npu.VerificationError, match="int8 kernels failed the first-call check"):
        run(accelerate(make_model("flux").half(), kernels="ascend", quantize="int8"))


@pytest.mark.parametrize("mode", OPERATORS)
def test_everything_at_once_under_ge(mode):
    """The block's graph is compiled once, for every step, with the modulation as an input."""

    def build():
        pipe = make_pipeline("flux", transformer=make_model("flux", num_layers=0)).to(torch.bfloat16)
        if mode == "int8":
            pipe.load_lora_weights(make_lora(pipe.transformer, 1))
        return pipe

    pipe = build()
    accelerate(pipe.transformer, compile="blocks", graph="ge", quantize=mode, cache=STEADY, offload_modulation=True)
    cached = accelerate(build(), cache=STEADY)
    assert 1e-3 < error(denoise(pipe, num_inference_steps=12), denoise(cached, num_inference_steps=12)) < 0.04
    result = summary(pipe)
    assert [(x["graph"], x["checked"]) for x in result["blocks"]] == [("ge", True)]
    assert result["compiles"] == 1
    assert result["cache"]["skipped"] > 0
    if models.DEVICE.type != "npu":
        (graph,) = engine.loaded
        assert (graph.types[NODES[mode]], graph.types["DynamicQuant"] + graph.types["RotateQuant"]) == (
            5,
            2 if mode == "int8" else 0,
        )


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("soc", "switch", "options", "layouts"),
    [
        ("A2", b"enable", {}, [29]),
        ("A2", b"enable", {"memory": "auto"}, [2]),
        ("A2", b"enable", {"parallel": sd_npu.Parallel(2, shard_weights=True)}, [2]),
        ("A2", b"disable", {}, []),
        ("950", b"enable", {}, []),
    ],
    ids=str,
)
def test_weights_are_nz_where_the_user_allows_it_and_they_stay(become, monkeypatch, soc, switch, options, layouts):
    become(soc)
    monkeypatch.setattr(torch_npu._C, "_npu_getOption", lambda name: {"ALLOW_INTERNAL_FORMAT": switch}[name])
    monkeypatch.setattr(torch_npu, "npu_format_cast", lambda x, format: asked.append(format) or x)
    asked, session = [], Session(Options(**options))
    with FakeTensorMode():
        values = torch.empty(64, 32, dtype=torch.int8, device="npu:0")
        for format in FORMATS.values():
            _as_buffers({"values": values}, format, session)
    assert asked == layouts


@pytest.mark.cpu_only
def test_a_ge_graph_serves_only_the_layouts_that_it_was_built_for(monkeypatch):
    """The rig's tensors have no layouts, so a weight's is told by its address."""

    def key_with(nz_blocks):
        model = make_model("flux", num_layers=0, num_single_layers=3).bfloat16()
        accelerate(model, compile="blocks", graph="auto", kernels="ascend", quantize="int8")
        nz = {x.data_ptr() for block in model.single_transformer_blocks[:nz_blocks] for x in block.buffers()}
        weights = lambda given: (x for x in given if getattr(x, "dtype", None) == torch.int8)  # noqa: E731
        monkeypatch.setattr(ge, "layouts_of", lambda given: [29 if x.data_ptr() in nz else 2 for x in weights(given)])
        with static.warming():
            run(model)
        return engine.loaded[-1].options["ge.graph_key"]

    monkeypatch.setattr("sd_npu.autotune.graphs._keep_the_faster", lambda *_: None)
    assert key_with(3) != key_with(0)
    with pytest.warns(sd_npu.FallbackWarning, match="running uncompiled.*NZ layout"):
        key_with(2)  # the third block is not checked


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("cann", "lacking"),
    [("8.5.0", {"npu_rotate_quant", "npu_quant_matmul_gelu"}), ("9.0.1", {"npu_rotate_quant"}), ("9.1.0", set())],
)
def test_an_operator_that_this_cann_lacks_is_never_called(cann, lacking, monkeypatch):
    rig.require("npu_rotate_quant")
    monkeypatch.setattr("sd_npu.devices.ascend.cann_version", lambda: cann)
    run(model := accelerate(make_model("flux", **ONE_OF_EACH).bfloat16(), kernels="ascend", quantize="int8"))
    assert {"npu_rotate_quant", "npu_quant_matmul_gelu"} - set(rig.calls) == lacking
    assert {x.split()[0] for x in summary(model)["notes"] if f"and this is {cann}" in x} == lacking
