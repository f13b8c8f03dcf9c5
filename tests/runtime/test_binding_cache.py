"""A block's binding is kept from call to call. Each change below comes after it has been."""

import copy
import cProfile
import gc
import pstats
import weakref

import pytest
import torch
from diffusers.models import activations
from diffusers.models.transformers import transformer_flux
from torch import nn

from sd_npu.runtime.fused_block import FusedBlockPatch
from sd_npu.runtime.traced import TracedPatch
from tests import models
from tests.calls import python_calls
from tests.models import accelerate, assert_differs, assert_same, make_inputs, make_model, run


class Doubling(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def replace_rope(block, patch):
    patch.setattr(transformer_flux, "apply_rotary_emb", lambda x, *_, **__: x)


CHANGES = {
    "a new weight": lambda block, _: setattr(block.attn.to_v, "weight", nn.Parameter(-block.attn.to_v.weight)),
    "a new bias": lambda block, _: setattr(block.attn.to_v, "bias", nn.Parameter(block.attn.to_v.bias + 1)),
    "a new norm scale": lambda block, _: setattr(block.attn.norm_q, "weight", nn.Parameter(-block.attn.norm_q.weight)),
    "an epsilon": lambda block, _: setattr(block.norm2, "eps", 10.0),
    "a class": lambda block, _: setattr(block.attn.to_v, "__class__", Doubling),
    "a layer": lambda block, _: block.ff.net.__setitem__(2, copy.deepcopy(block.ff_context.net[2])),
    "a further layer": lambda block, _: block.ff.net.append(nn.Tanh()),
    "a hook": lambda block, _: block.ff.net[2].register_forward_hook(lambda _, __, y: -y),
    "a forward": lambda block, _: setattr(block.attn.norm_k, "forward", lambda x: -x),
    "a class's method": lambda _, patch: patch.setattr(activations.GELU, "gelu", lambda _, x: x),
    "a helper": replace_rope,
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_shows_at_once(change, monkeypatch):
    model, stock = models.make_pair("flux")
    before = [run(model) for _ in range(2)][-1]
    for each in (model, stock):
        CHANGES[change](each.transformer_blocks[1], monkeypatch)
    assert_differs(want := run(stock), before)
    assert_same(run(model), want)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_it_keeps_nothing_alive_that_was_replaced(quantize):
    run(model := accelerate(make_model("flux"), quantize=quantize))
    block, name = model.transformer_blocks[0], "values" if quantize else "weight"
    replaced = [weakref.ref(getattr(layer, name)) for layer in (block.attn.to_q, block.ff.net[2])]
    setattr(block.attn.to_q, name, nn.Parameter(getattr(block.attn.to_q, name).clone(), False))
    assert replaced[0]() is None
    block.ff.net[2] = nn.Identity()
    gc.collect()
    assert replaced[1]() is None


def test_a_copy_lets_go_of_its_original():
    run(model := accelerate(make_model("flux")))
    copied, weight = copy.deepcopy(model), weakref.ref(model.transformer_blocks[0].attn.to_q.weight)
    del model
    gc.collect()
    assert weight() is None
    assert_same(run(copied), run(make_model("flux")))


@pytest.mark.parametrize(
    ("family", "path"),
    [
        ("flux", "transformer_blocks.1"),
        ("flux", "single_transformer_blocks.1"),
        ("sd3.5", "transformer_blocks.1"),
        ("qwen-image", "transformer_blocks.1"),
        ("wan", "blocks.1"),
    ],
)
def test_a_block_makes_no_more_python_calls_than_stock(family, path):
    def calls(model):
        with torch.no_grad():
            return python_calls(model, model.get_submodule(path)).total()

    stock = calls(make_model(family))
    ours, int8 = (calls(accelerate(make_model(family), kernels="torch", quantize=x)) for x in (None, "int8"))
    print(f"counted: stock {stock}, fused {ours}, int8 {int8}")
    assert ours <= stock
    assert int8 <= 1.5 * stock


def test_one_more_int8_block_costs_few_calls_with_those_of_c_included():
    def added(**options):
        totals = []
        for layers in (2, 3):
            model = make_model("flux", num_layers=layers)
            model, inputs = accelerate(model, **options) if options else model, make_inputs(model)
            for _ in range(3):
                (profile := cProfile.Profile()).runcall(run, model, inputs)
            totals.append(pstats.Stats(profile).total_calls)
        return totals[1] - totals[0]

    stock, int8 = added(), added(kernels="torch", quantize="int8")
    print(f"counted: stock {stock}, int8 {int8}")
    assert int8 <= 1.5 * stock


@pytest.mark.graphs
@pytest.mark.parametrize(("path", "most"), [("transformer_blocks.1", 900), ("single_transformer_blocks.1", 550)])
def test_a_block_that_is_fused_by_patterns_makes_no_more_python_calls_than_it_did(path, most, monkeypatch):
    """Uncompiled, it makes several times as many as stock, since each node of its graph is a call."""
    monkeypatch.setattr(FusedBlockPatch, "run", TracedPatch.run)
    model = accelerate(make_model("flux"), kernels="torch")
    with torch.no_grad():
        counted = python_calls(model, model.get_submodule(path))
    print(f"counted: {counted.total()}")
    assert counted.total() <= most
