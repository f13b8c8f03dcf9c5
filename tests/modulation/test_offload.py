"""`offload_modulation`: the same result, from one pass over the weights."""

import diffusers
import pytest
import torch

import sd_npu
from sd_npu.blocks.host_linear import HostLinear
from tests import models
from tests.loras import make_lora
from tests.models import accelerate, assert_differs, assert_same_at_every_step, denoise, make_pipeline, run, summary
from tests.pipelines import CASES, make_case


@pytest.fixture
def fetches(monkeypatch):
    """One entry whenever a weight goes to the device."""
    calls, whole = [], HostLinear.dense_weight
    monkeypatch.setattr(HostLinear, "dense_weight", lambda layer: calls.append(layer) or whole(layer))
    return calls


def make_pipelines(family="flux", **options):
    return accelerate(make_pipeline(family), offload_modulation=True, **options), make_pipeline(family)


@pytest.mark.parametrize("case", [case for case in CASES if "Wan" not in case])
def test_every_pipeline_equals_stock_with_one_pass_for_each_conditioning(case, fetches):
    (pipe, request), (stock, _) = make_case(case), make_case(case)
    accelerate(pipe, offload_modulation=True, verify=False)
    assert_same_at_every_step(denoise(pipe, **request), denoise(stock, **request))
    result = summary(pipe)
    passes = 2 if case in ("true CFG", "SD3.5 skip-layer guidance") else 1
    assert result["modulation"]["passes"] == passes
    assert result["modulation"]["layers"] <= len(fetches) <= passes * result["modulation"]["layers"]
    assert not result["notes"]


@pytest.mark.parametrize("family", ["flux", "sd3.5", "qwen-image"])
def test_the_steps_are_foreseen_in_bfloat16_too(family):
    pipe = accelerate(make_pipeline(family).to(torch.bfloat16), offload_modulation=True)
    got = denoise(pipe, num_inference_steps=7)
    assert summary(pipe)["modulation"]["passes"] <= 2  # the first timestep, 1000, fits two ways of rounding
    assert models.error(got, denoise(accelerate(pipe), num_inference_steps=7)) < 0.02


def test_the_weights_stay_behind_when_the_model_is_moved():
    model = accelerate(models.make_model("flux"), offload_modulation=True)
    model.to("meta", torch.half)
    on_host = {name: x for name, x in model.state_dict().items() if x.is_cpu}
    stock = models.make_model("flux").half().state_dict()
    assert set(on_host) == {name for name in stock if "blocks" in name and name.endswith(".linear.weight")}
    assert all(torch.equal(x, stock[name].cpu()) for name, x in on_host.items())
    assert model.transformer_blocks[0].norm1.linear.weight.is_meta  # so PEFT puts a LoRA beside the model
    assert run(model).is_meta


@pytest.mark.parametrize("family", ["flux", "qwen-image"])
def test_nothing_is_ever_stale(family):
    pipe, stock = make_pipelines(family)
    lora = {name: x for name, x in make_lora(stock.transformer, 1).items() if ".norm" in name or "_mod" in name}
    name = "transformer_blocks.1." + ("norm1.linear" if family == "flux" else "img_mod.1")
    scale = {"joint_attention_kwargs" if family == "flux" else "attention_kwargs": {"scale": 0.2}}
    stages = [
        (lambda x: x.load_lora_weights(dict(lora), adapter_name="a"), {}),
        (lambda x: None, scale),
        (lambda x: (x.fuse_lora(lora_scale=2), x.unload_lora_weights()), {}),
        (lambda x: x.transformer.state_dict()[f"{name}.weight"].neg_(), {}),
        (lambda x: x.transformer.state_dict()[f"{name}.bias"].add_(1), {}),
        (lambda x: x.transformer.get_submodule(name).bias.data.neg_(), {}),
        (lambda x: x.transformer.time_text_embed.timestep_embedder.linear_1.weight.data.neg_(), {}),
        (lambda x: setattr(x, "scheduler", diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0)), {}),
        (lambda x: None, {"text_tokens": 5}),
        (lambda x: x.transformer.get_submodule(name).register_forward_pre_hook(lambda _, x: -x[0]), {}),
    ]
    previous = denoise(stock)
    assert_same_at_every_step(denoise(pipe), previous)
    for stage, request in stages:
        stage(pipe), stage(stock)
        want = denoise(stock, **request)
        assert_differs(want, previous)
        assert_same_at_every_step(denoise(pipe, **request), previous := want)


def test_a_change_in_the_middle_of_a_request_takes_effect():
    results = []
    for pipe in make_pipelines():
        model, steps = pipe.transformer, []

        def change(_, args, kwargs, model=model, steps=steps):
            steps.append(None)
            if len(steps) == 2:
                model.transformer_blocks[0].norm1.linear.weight.data.neg_()
            return args, kwargs | ({"pooled_projections": -kwargs["pooled_projections"]} if len(steps) > 3 else {})

        model.register_forward_pre_hook(change, with_kwargs=True)
        results.append(denoise(pipe, num_inference_steps=6))
    assert_differs(results[1], denoise(make_pipeline("flux"), num_inference_steps=6))
    assert_same_at_every_step(*results)


def test_a_hand_written_loop_is_right_and_is_told_how_to_be_quick():
    model, stock = models.make_pair("flux", offload_modulation=True)
    inputs, sigmas = models.make_inputs(stock), [0.9, 0.7, 0.3, 0.0]

    def step(sigma):
        given = inputs | {"timestep": torch.tensor([sigma], device=models.DEVICE)}
        models.assert_same(run(model, given), run(stock, given))

    with sd_npu.cached_steps(sigmas) as steps:
        for sigma, _ in steps:
            step(sigma)
    assert (summary(model)["modulation"]["passes"], summary(model)["notes"]) == (1, [])
    step(0.123)
    assert "cached_steps" in summary(model)["notes"][0]


@pytest.mark.inductor
def test_one_graph_is_asked_for_and_blocks_are_compiled():
    def build():
        return make_pipeline("flux", transformer=models.make_model("flux", num_layers=0))

    pipe = accelerate(build(), offload_modulation=True, compile="model")
    assert_same_at_every_step(denoise(pipe), denoise(build()))
    assert summary(pipe)["compiles"] == 1
    assert "it ran as with compile='blocks'" in summary(pipe)["notes"][0]


@pytest.mark.parametrize(
    "build", [lambda: make_pipeline("wan"), lambda: models.make_model("flux").transformer_blocks[0]]
)
def test_what_it_does_not_apply_to_is_refused(build):
    with pytest.raises(sd_npu.UnsupportedError, match="offload_modulation needs"):
        accelerate(build(), offload_modulation=True)


@pytest.mark.cpu_only
def test_no_table_outlives_its_request_so_a_narrow_edit_that_nothing_counts_takes_effect():
    pipe, stock = make_pipeline("flux"), make_pipeline("flux")
    held = [x.transformer.transformer_blocks[0].norm1.linear.weight for x in (pipe, stock)]
    before = denoise(accelerate(pipe, offload_modulation=True))
    for weight in held:
        weight.data[1:2, 3:9] += 5
    models.assert_differs(want := denoise(stock), before)
    models.assert_same_at_every_step(denoise(pipe), want)
