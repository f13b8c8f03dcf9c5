"""The first-call check. Faults in the vendor's operators are planted in tests/ascend."""

import copy
import itertools
import warnings

import pytest
import torch
from diffusers.models.transformers.transformer_flux import FluxSingleTransformerBlock, FluxTransformerBlock
from torch.utils._pytree import tree_map_only

import sd_npu
from sd_npu.compiler.graph import Graph
from sd_npu.ops import registry
from sd_npu.ops.reference import Kernels
from sd_npu.ops.registry import Kernel
from sd_npu.runtime.fused_block import FusedBlockPatch
from sd_npu.verify import compare
from tests import models
from tests.models import accelerate, assert_same, make_inputs, make_model, make_pair, run, summary
from tests.operators import noise


@pytest.fixture
def checked(monkeypatch):
    """The blocks that have been checked."""
    blocks, original = [], FusedBlockPatch._stock_copy
    monkeypatch.setattr(
        FusedBlockPatch, "_stock_copy", lambda self, block, *rest: blocks.append(block) or original(self, block, *rest)
    )
    return blocks


@pytest.fixture
def broken_gate(monkeypatch):
    monkeypatch.setattr(Kernels, "gated_residual", lambda self, residual, gate, x: residual + 0.8 * gate[:, None] * x)


def test_two_blocks_of_each_kind_are_checked_once_for_each_device_config(checked, device):
    model = accelerate(make_model("flux", num_layers=3, num_single_layers=4))
    first = run(model)
    assert checked == [*model.transformer_blocks[:2], *model.single_transformer_blocks[:2]]
    assert torch.equal(run(model), first)
    run(model, make_inputs(model, rows=3))
    assert len(checked) == 4
    run(model, joint_attention_kwargs={"attention_mask": torch.ones(1, 31, dtype=torch.bool, device=device)})
    run(model, make_inputs(model, batch=2))
    run(model.half())
    checked[:] = [block for block, _ in itertools.groupby(checked)]  # measuring the noise runs stock again
    assert len(checked) == 16
    run(accelerate(model, verify=False))
    assert len(checked) == 16


@pytest.mark.usefixtures("broken_gate")
class TestWrongOperators:
    def test_fall_back_to_stock_with_one_warning(self):
        model, stock = make_pair("flux")
        with pytest.warns(sd_npu.FallbackWarning, match="first-call check") as caught:
            got = run(model)
        assert len(caught) == 1
        assert torch.equal(got, run(stock))
        assert torch.equal(run(model), got)
        assert len(summary(model)["fallbacks"]) == 2

    def test_a_server_that_makes_the_warning_an_error_gets_it_on_every_call(self):
        model = accelerate(make_model("flux"))
        with warnings.catch_warnings():
            warnings.simplefilter("error", sd_npu.FallbackWarning)
            for _ in range(2):
                with pytest.raises(sd_npu.FallbackWarning):
                    run(model)

    def test_a_choice_by_name_raises(self):
        with pytest.raises(sd_npu.VerificationError, match="Flux double"):
            run(accelerate(make_model("flux"), kernels="torch"))

    @torch.no_grad()
    def test_a_large_residual_stream_does_not_hide_it(self):
        block = accelerate(models.randomise(FluxSingleTransformerBlock(64, 2, 32)).half(), kernels="torch")
        image, text = (noise(1, 9, 64, dtype=torch.half, scale=30) for _ in range(2))
        with pytest.raises(sd_npu.VerificationError):
            block(image, text, noise(1, 64, dtype=torch.half))


@pytest.mark.parametrize("route", ["fused blocks", "graph patterns"])
class TestBlindSpots:
    @pytest.fixture
    def attention_fails_above(self, monkeypatch):
        def plant(tokens):
            def attend(kernels, query, *_):
                return torch.zeros_like(query) if query.shape[1] > tokens else None

            wrong = Kernel("attention", models.DEVICE.type, "planted", attend, lambda _: True)
            monkeypatch.setattr(registry, "REGISTRY", [wrong, *registry.REGISTRY])

        return plant

    @staticmethod
    def pair():
        model = make_model("flux", num_layers=4, num_single_layers=0)
        return copy.deepcopy(model), model

    def test_a_kernel_that_is_wrong_only_at_a_larger_size(self, route, attention_fails_above):
        attention_fails_above(40)
        model, stock = self.pair()
        assert_same(run(fused(model, route)), run(stock))
        with pytest.warns(sd_npu.FallbackWarning, match="running without planted"):
            assert_same(run(model, larger := make_inputs(model, rows=6)), run(stock, larger))

    def test_blocks_that_add_nothing_prove_nothing(self, route, attention_fails_above):
        attention_fails_above(0)
        model, stock = self.pair()
        for block in (*model.transformer_blocks[:2], *stock.transformer_blocks[:2]):
            for weight in (*block.norm1.parameters(), *block.norm1_context.parameters()):
                weight.data.zero_()
        with pytest.warns(sd_npu.FallbackWarning, match="running without planted"):
            assert_same(run(fused(model, route)), run(stock))


def fused(model, route):
    if route == "fused blocks":
        return accelerate(model)
    shared = sd_npu.compile(FluxTransformerBlock.forward, graph="none", gelu="exact")
    for block in model.transformer_blocks:
        block.forward = shared.__get__(block)
    return model


def test_a_result_of_another_dtype_fails():
    reference = compare.Reference(lambda given: given["x"].sin(), {"x": noise(3, 4)}, torch.float32)
    assert "dtype" in reference.mismatch(reference.output.double())


def test_one_wrong_token_among_thousands_is_noticed():
    x = noise(1, 3000, 64, dtype=torch.half)
    reference = compare.Reference(lambda given: given["x"] + given["x"].sin(), {"x": x}, x.dtype, ["x"])
    wrong = reference.output.clone()
    assert reference.mismatch(wrong) is None
    wrong[0, -1] = x[0, -1]
    assert "off" in reference.mismatch(wrong)


@pytest.mark.cpu_only
@pytest.mark.parametrize("family", ["flux", "sd3.5"])
def test_rounding_alone_never_trips_it(family):
    for seed in range(12):
        stock = models.make_harsh(models.randomise(make_model(family), seed)).to([torch.bfloat16, torch.half][seed % 2])
        model = accelerate(stock)
        run(model, make_inputs(model, seed=seed))
        assert all(group["checked"] for group in summary(model)["blocks"])


@pytest.mark.inductor
class TestWrongGraph:
    @pytest.fixture(autouse=True)
    def _frozen_weights(self, monkeypatch):
        """A graph that keeps the first block it saw: right on that block, and wrong on every other."""

        def frozen(self, block, *rest):
            return self._function(self.__dict__.setdefault("first", block), *rest)

        monkeypatch.setattr(Graph, "__call__", frozen)

    def test_falls_back_to_the_fused_operators(self):
        model, stock = make_pair("flux", compile="blocks")
        with pytest.warns(sd_npu.FallbackWarning, match="graph failed the first-call check"):
            assert_same(run(model), run(stock))
        assert {group["graph"] for group in summary(model)["blocks"]} == {"none"}
        assert summary(model)["fusions"]["attention"] == 4

    def test_raises_if_it_was_chosen_by_name(self):
        with pytest.raises(sd_npu.VerificationError, match="graph='inductor'"):
            run(accelerate(make_model("flux"), compile="blocks", graph="inductor"))

    def test_a_whole_model_graph_is_checked_too(self, monkeypatch):
        monkeypatch.setattr(Graph, "__call__", lambda self, *args: (1.01 * self._function(*args)[0],))
        model, stock = make_pair("flux", compile="model")
        with pytest.warns(sd_npu.FallbackWarning, match="FluxTransformer2DModel: running uncompiled"):
            assert_same(run(model), run(stock))
        assert_same(run(model), run(stock))

    @pytest.mark.parametrize("compile", ["blocks", "model"])
    def test_a_graph_compiled_later_is_checked_before_its_result_is_used(self, monkeypatch, compile):
        def wrong_once_recompiled(self, *arguments):
            self.compiles = compiles
            return tree_map_only(torch.Tensor, lambda x: x if compiles == 1 else 1.1 * x, self._function(*arguments))

        monkeypatch.setattr(Graph, "__call__", wrong_once_recompiled)
        model, stock = make_pair("flux", compile=compile)
        compiles = 1
        assert_same(run(model), run(stock))
        compiles = 2
        with pytest.warns(sd_npu.FallbackWarning, match="graph failed the first-call check"):
            assert_same(run(model), run(stock))


def test_non_finite_output_is_named_and_passes_no_check(checked):
    model = accelerate(make_model("flux").half())
    inputs = make_inputs(model)
    with pytest.warns(sd_npu.FallbackWarning, match="non-finite.*float16 overflow"):
        run(model, inputs | {"hidden_states": inputs["hidden_states"] * 60000})
    checked.clear()
    run(model, inputs)
    assert len(set(checked)) == 4


def test_overflow_beyond_the_checked_blocks_is_named():
    model = make_model("sd3", num_layers=5).half()
    torch.nn.init.constant_(model.proj_out.weight, 60000)
    with pytest.warns(sd_npu.FallbackWarning, match="SD3Transformer2DModel gave non-finite"):
        run(accelerate(model))


@torch.no_grad()
def test_bad_input_raises_stocks_error_and_costs_no_fall_back():
    stock = make_model("flux").single_transformer_blocks[0]
    block, x = accelerate(copy.deepcopy(stock)), noise(1, 9, 64)
    with pytest.raises(RuntimeError):
        block(x, x, noise(1, 63))
    assert_same(block(x, x, x[:, 0])[1], stock(x, x, x[:, 0])[1])
    assert summary(block)["blocks"][0]["checked"]
