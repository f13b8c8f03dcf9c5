"""Linear layers that a graph cannot follow are called as they are, and the block around them stays fused.

torchao, quanto and bitsandbytes are large, so their cases run only where they are installed.
"""

import gguf
import pytest
import torch
from accelerate import cpu_offload
from diffusers.quantizers.gguf.utils import GGUFLinear, GGUFParameter
from torch import nn

from tests import models, other_models
from tests.models import accelerate, assert_same, summary
from tests.other_models import output


def replace_layers(model, make):
    for name, layer in list(model.named_modules()):
        if "blocks" in name and type(layer) is nn.Linear and layer.in_features % 32 == 0:
            model.set_submodule(name, make(layer).to(models.DEVICE))


def to_gguf(layer):
    kind, new = gguf.GGMLQuantizationType.Q8_0, GGUFLinear(layer.in_features, layer.out_features, False, torch.float32)
    packed = gguf.quants.quantize(layer.weight.detach().cpu().numpy(), kind)
    new.weight, new.bias = GGUFParameter(torch.from_numpy(packed), quant_type=kind), layer.bias
    return new


def to_nf4(layer):
    new = pytest.importorskip("bitsandbytes").nn.Linear4bit(layer.in_features, layer.out_features, quant_type="nf4")
    new.load_state_dict(layer.state_dict())
    return new


def torchao(model):
    library = pytest.importorskip("torchao.quantization")
    library.quantize_(model, library.Int8WeightOnlyConfig())


def quanto(model):
    library = pytest.importorskip("optimum.quanto")
    library.quantize(model, weights=library.qint8)
    library.freeze(model)


CHANGES = {
    "GGUF": lambda model: replace_layers(model, to_gguf),
    "bitsandbytes": lambda model: replace_layers(model, to_nf4),
    "torchao": torchao,
    "quanto": quanto,
    "fp8 storage": lambda model: model.enable_layerwise_casting(torch.float8_e4m3fn, torch.float32),
    "leaf offload": lambda model: model.enable_group_offload(models.DEVICE, offload_type="leaf_level"),
    "sequential offload": lambda model: cpu_offload(model, models.DEVICE),
}


@pytest.mark.parametrize("change", CHANGES)
def test_the_block_is_still_fused(change):
    model, inputs = other_models.make("CogVideoX")
    CHANGES[change](model)
    want = output(model, inputs)
    accelerate(model, compile="blocks")
    for _ in range(2):
        assert_same(output(model, inputs), want)
    result = summary(model)
    assert (result["fusions"]["attention"], result["fusions"]["rope"], result["compiles"]) == (1, 2, 1)
    assert result["blocks"][0]["checked"]
    assert "transformer_blocks.0.attn1.to_q" in str(result["left_stock"])
