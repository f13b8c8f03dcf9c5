"""fp8 and MXFP8 on the 950's operators, eagerly and through GE."""

import copy

import pytest
import torch

import sd_npu
from tests import models
from tests.ascend.rig import engine
from tests.ascend.rig import kernels as rig
from tests.marks import slow
from tests.models import accelerate, error, make_model, run, summary

QUANTISERS = {"fp8": ("npu_dynamic_quant", "DynamicQuant"), "mxfp8": ("npu_dynamic_mx_quant", "DynamicMxQuant")}
pytestmark = pytest.mark.parametrize("mode", QUANTISERS)


@pytest.mark.cpu_only
def test_the_950_runs_it_and_the_others_say_what_to_use(chip, dtype, mode):
    rig.require("npu_dynamic_mx_quant")
    stock = make_model("flux", num_layers=1, num_single_layers=1).to(dtype)
    model = copy.deepcopy(stock)
    if chip != "950" or dtype == torch.float32:
        advice = "load the model in" if chip == "950" else "use quantize='int8"
        with pytest.raises(sd_npu.UnsupportedError, match=f"Ascend {chip} .*quantize='{mode}'.*; {advice}"):
            accelerate(model, kernels="ascend", quantize=mode)
        assert torch.equal(run(model), run(stock))
        return
    run(accelerate(model, kernels="ascend", quantize=mode))
    rig.calls.clear()
    assert 1e-3 < error(run(model), run(stock)) < 0.1
    assert {name: x for name, x in rig.calls.items() if "quant" in name} == {
        "npu_quant_matmul": 17,
        QUANTISERS[mode][0]: 10,
    }


@pytest.mark.parametrize("chip", ["950"], indirect=True)
@pytest.mark.parametrize("family", ["flux", *slow("wan")])
def test_under_ge(chip, family, mode):
    rig.require("npu_dynamic_mx_quant")
    stock = make_model(family, **{"num_layers": 0} if family == "flux" else {}).bfloat16()
    model = accelerate(copy.deepcopy(stock), compile="blocks", graph="ge", quantize=mode)
    assert 1e-3 < error(run(model), run(stock)) < 0.1
    assert [(x["graph"], x["checked"]) for x in summary(model)["blocks"]] == [("ge", True)]
    if models.DEVICE.type != "npu":
        (graph,) = engine.loaded
        counts = graph.types["QuantBatchMatmulV4"], graph.types[QUANTISERS[mode][1]]
        assert counts == {"flux": (5, 2), "wan": (10, 7)}[family]


@pytest.mark.cpu_only
@pytest.mark.parametrize("chip", ["950"], indirect=True)
def test_a_faulty_kernel_is_caught(chip, mode):
    rig.require("npu_dynamic_mx_quant")
    rig.faults["npu_quant_matmul"] = lambda args, kwargs: (
        args,
        kwargs | {"pertoken_scale": kwargs["pertoken_scale"] + 1},
    )
    with pytest.raises(sd_npu.VerificationError, match=f"{mode} kernels failed the first-call check"):
        run(accelerate(make_model("flux").half(), kernels="ascend", quantize=mode))
