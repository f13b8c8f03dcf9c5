import pytest
import torch
from peft import LoraConfig

from sd_npu.diagnostics.step_inputs import step_inputs
from tests.loras import make_lora
from tests.models import (
    accelerate,
    assert_differs,
    assert_same,
    assert_same_at_every_step,
    denoise,
    make_model,
    make_pipeline,
    summary,
)
from tests.other_models import output, today

MODES = [False, *(pytest.param(mode, marks=pytest.mark.inductor) for mode in ("blocks", "model"))]


def pipeline_for(family, compile):
    """A LoRA on every layer is slow to trace, so a compiled model has two single blocks and no others."""
    return make_pipeline(family, transformer=make_model(family, **({"num_layers": 0} if compile else {})))


def follow(family, stages, compile, accelerate_after=0):
    """Takes a stock and an accelerated pipeline through the same stages, and yields the latter after each."""
    pipe, stock = pipeline_for(family, compile), pipeline_for(family, compile)
    previous = denoise(stock)
    for index, (stage, request, changes) in enumerate(stages):
        if index == accelerate_after:
            denoise(accelerate(pipe, compile=compile))
        stage(pipe)
        stage(stock)
        want = denoise(stock, **request)
        if changes:
            assert_differs(want, previous)
        assert_same_at_every_step(denoise(pipe, **request), want)
        previous = want
        yield pipe


def single_block(name):
    return (make_model if name == "flux" else today)(name, num_layers=0, num_single_layers=1)


def scale_argument(family):
    return "attention_kwargs" if family in ("qwen-image", "wan") else "joint_attention_kwargs"


def load(seed, name, **options):
    def stage(pipe):
        stock = type(pipe.transformer).from_config(pipe.transformer.config)
        pipe.load_lora_weights(make_lora(stock, seed), adapter_name=name, **options)

    return stage


@pytest.mark.parametrize(
    ("family", "compile", "accelerate_after"),
    [
        *[("flux", False, 1), ("sd3.5", False, 0), ("qwen-image", False, 1), ("wan", False, 0)],
        pytest.param("flux", "blocks", 0, marks=pytest.mark.inductor),
        pytest.param("flux", "blocks", 1, marks=[pytest.mark.inductor, pytest.mark.slow]),
    ],
)
def test_each_stage_of_a_loras_life_equals_stock(family, compile, accelerate_after, no_inductor):
    stages = [
        (load(1, "a"), {}, True),
        (lambda pipe: pipe.set_adapters("a", 0.5), {}, True),
        (lambda pipe: None, {scale_argument(family): {"scale": 0.3}}, True),
        (load(2, "b"), {}, True),
        (lambda pipe: pipe.set_adapters("a"), {}, True),
        (lambda pipe: pipe.fuse_lora(), {}, False),
        (lambda pipe: pipe.unfuse_lora(), {}, False),
        (lambda pipe: pipe.disable_lora(), {}, True),
        (lambda pipe: pipe.enable_lora(), {}, True),
        (lambda pipe: (pipe.fuse_lora(lora_scale=0.4), pipe.unload_lora_weights()), {}, True),
    ]
    for pipe in follow(family, stages, compile, accelerate_after):
        result = summary(pipe)
        assert {group["graph"] for group in result["blocks"]} <= {"inductor" if compile else "none"}
    assert result["fusions"]["attention"] == summary(accelerate(pipeline_for(family, compile)))["fusions"]["attention"]
    assert not result["left_stock"]


@pytest.mark.parametrize("compile", MODES)
def test_a_hot_swap_does_not_recompile(compile, no_inductor):
    stages = [
        (lambda pipe: (pipe.enable_lora_hotswap(target_rank=4), load(1, "a")(pipe)), {}, True),
        (load(2, "a", hotswap=True), {}, True),
        (load(3, "a", hotswap=True), {}, True),
    ]
    compiles = [summary(pipe)["compiles"] for pipe in follow("flux", stages, compile, accelerate_after=1)]
    assert compiles[1:] == [{False: 0, "blocks": 1, "model": 1}[compile]] * 2


@pytest.mark.inductor
@pytest.mark.slow
def test_a_whole_model_graph_follows_a_lora():
    stages = [
        (load(1, "a"), {}, True),
        (lambda pipe: None, {"joint_attention_kwargs": {"scale": 0.3}}, True),
        (lambda pipe: None, {"joint_attention_kwargs": {"scale": 0.0}}, True),
        (lambda pipe: None, {}, True),
        (lambda pipe: pipe.unload_lora_weights(), {}, True),
    ]
    for pipe in follow("flux", stages, "model"):
        assert {group["graph"] for group in summary(pipe)["blocks"]} == {"inductor"}


@pytest.mark.inductor
def test_sweeping_the_scale_does_not_compile_for_each_value():
    sweep = [(lambda pipe: None, {"joint_attention_kwargs": {"scale": n / 7}}, True) for n in range(8, 20)]
    *_, pipe = follow("flux", [(load(1, "a"), {}, True), *sweep], "blocks", accelerate_after=1)
    assert summary(pipe)["compiles"] <= 2


@pytest.mark.inductor
@pytest.mark.parametrize("name", ["flux", "chroma"], ids=["a fused block", "graph patterns"])
def test_loras_of_any_name_rank_and_layers_cost_four_compiles(name, no_inductor):
    model, stock = (single_block(name) for _ in range(2))
    inputs, ranks = step_inputs(model, 2, 6, text=7), (4, 128, 33, 16, 8, 64, 32, 100, 5, 48, 12)
    plain = output(accelerate(model, compile="blocks"), inputs)
    before, layers = summary(model)["compiles"], ("to_[qv]", "(to_k|proj_mlp|proj_out)", "to_k")
    for index, rank in enumerate(ranks):
        config = LoraConfig(r=rank, target_modules=rf".*blocks\..*{layers[index % 3]}", init_lora_weights=False)
        active = [f"style{index}", *["style0"] * (index % 4 == 2)]
        for each in (model, stock):
            torch.manual_seed(index)
            each.add_adapter(config, f"style{index}")
            each.set_adapters(active, [8 / (1 + index), 0.5][: len(active)])
        assert_differs(want := output(stock, inputs), plain)
        assert_same(output(model, inputs), want)
    model.disable_lora()
    assert torch.equal(output(model, inputs), plain)
    result = summary(model)
    assert result["compiles"] - before in (3, 4)  # PEFT freezes the weights, which a newer torch compiles for again
    assert result["left_stock"] == []
    assert [x["graph"] for x in result["blocks"]] == ["inductor"]


@pytest.mark.parametrize("settings", [{"lora_bias": True}, {"use_dora": True}, {"use_rslora": True}], ids=str)
@pytest.mark.parametrize("name", ["flux", "chroma"], ids=["a fused block", "graph patterns"])
def test_other_kinds_of_adapter(name, settings):
    model, stock = (single_block(name) for _ in range(2))
    plain = output(stock, inputs := step_inputs(model, 2, 6, text=7))
    for each in (accelerate(model), stock):
        torch.manual_seed(0)
        each.add_adapter(LoraConfig(r=4, target_modules=["to_v", "proj_mlp"], init_lora_weights=False, **settings))
    assert_differs(want := output(stock, inputs), plain)
    assert_same(output(model, inputs), want)
