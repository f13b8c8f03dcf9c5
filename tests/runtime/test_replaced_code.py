"""Only known code is fused. Each change here comes after the first-call check, which would otherwise catch it."""

import copy
import functools
import sys

import pytest
import torch
import torch.nn.functional as F
from diffusers.hooks import HookRegistry, ModelHook
from diffusers.models import activations, attention_dispatch
from peft import LoraConfig
from peft.tuners import lora
from torch import nn

import sd_npu
from sd_npu.interop.attention import BACKEND_REGISTRY, NATIVE_BACKEND
from sd_npu.interop.hooks import Wrapping, wrapping
from sd_npu.interop.known_code import is_unmodified
from tests import models, other_models, saved_pipelines
from tests.models import accelerate, assert_differs, assert_same, make_model, make_vae, round_trip, run, summary

runs_stock_for_torchs_functions = pytest.mark.filterwarnings("ignore:.*running stock, because it calls torch.nn.func")


def doubled(function):
    @functools.wraps(function)
    def changed(*args, **kwargs):
        return 2 * function(*args, **kwargs)

    return changed


def double(patch, owner, name):
    patch.setattr(owner, name, doubled(getattr(owner, name)))


def each(model, cls):
    return [x for x in model.modules() if isinstance(x, cls)]


def on_instances(model, cls, name):
    for module in each(model, cls):
        setattr(module, name, doubled(getattr(module, name)))


def home_of_processor(model):
    return sys.modules[type(next(x.processor for x in model.modules() if hasattr(x, "processor"))).__module__]


# Changes to a class or a module of Python's are made once, and reach both models.
SHARED = {
    "the attention dispatch": lambda model, patch: double(patch, home_of_processor(model), "dispatch_attention_fn"),
    "the native backend": lambda _, patch: patch.setitem(
        BACKEND_REGISTRY._backends, NATIVE_BACKEND, doubled(attention_dispatch._native_attention)
    ),
    "torch's attention": lambda _, patch: double(patch, F, "scaled_dot_product_attention"),
    "torch's GELU": lambda _, patch: patch.setattr(F, "gelu", lambda x, **_: x.relu()),
    "torch's layer norm": lambda _, patch: double(patch, F, "layer_norm"),
    "a method of a class": lambda _, patch: double(patch, activations.GELU, "gelu"),
    "the call of a class": lambda _, patch: patch.setattr(
        nn.LayerNorm, "__call__", doubled(nn.Module.__call__), raising=False
    ),
}


def make(name):
    if name in models.MODELS:
        return make_model(name, num_layers=1, **({"num_single_layers": 0} if name == "flux" else {})), run
    model = other_models.today(name, num_layers=1, num_single_layers=0)
    inputs = other_models.todays_inputs(name, model)
    return model, lambda x: other_models.output(x, inputs)


@pytest.mark.usefixtures("no_inductor")
@runs_stock_for_torchs_functions
@pytest.mark.parametrize("name", ["flux", "chroma"])
@pytest.mark.parametrize("change", [*SHARED, "a method of an instance"])
def test_a_replacement_takes_effect_in_a_family_and_in_a_pattern_model(name, change, monkeypatch):
    stock, call = make(name)
    before = call(model := sd_npu.accelerate(copy.deepcopy(stock)))
    if change in SHARED:
        SHARED[change](stock, monkeypatch)
    else:
        on_instances(model, activations.GELU, "gelu")
        on_instances(stock, activations.GELU, "gelu")
    assert_differs(want := call(stock), before)
    assert_same(call(model), want)


@pytest.mark.usefixtures("no_inductor")
@runs_stock_for_torchs_functions
@pytest.mark.parametrize(
    ("family", "change", "options"),
    [
        ("wan", "the attention dispatch", {}),
        ("qwen-image", "the attention dispatch", {}),
        ("sd3.5", "torch's attention", {}),
        ("flux", "the attention dispatch", {"compile": "model"}),
    ],
)
def test_in_each_family_and_in_one_graph(family, change, options, monkeypatch):
    stock = make_model(family, num_layers=2)
    before = run(model := accelerate(copy.deepcopy(stock), **options))
    SHARED[change](stock, monkeypatch)
    assert_differs(want := run(stock), before)
    assert_same(run(model), want)
    assert "which other code has replaced" in str(sd_npu.report(model))


def test_a_block_is_fused_again_once_the_replacement_is_gone(monkeypatch):
    model = accelerate(make_model("flux", num_layers=1, num_single_layers=0))
    before = run(model)
    with monkeypatch.context() as patch:
        double(patch, F, "scaled_dot_product_attention")
        with pytest.warns(sd_npu.FallbackWarning, match="scaled_dot_product_attention, which other code has replaced"):
            run(model)
    assert torch.equal(run(model), before)
    assert [x["kind"] for x in summary(model)["blocks"]] == ["Flux double"]


@pytest.mark.parametrize("option", [{"quantize": "int8"}, {"offload_modulation": True}], ids=str)
def test_a_replaced_linear_layer_reaches_weights_that_wait_on_the_host(option, monkeypatch):
    stock = make_model("flux", num_layers=1, num_single_layers=0)
    before = run(model := accelerate(copy.deepcopy(stock), **option))
    monkeypatch.setattr(nn.Linear, "forward", lambda self, x: F.linear(x, self.weight.flip(0), self.bias))
    assert_differs(want := run(stock), before)
    assert_same(run(model), want)


def test_a_replaced_lora_layer(monkeypatch):
    stock = make_model("flux", num_layers=1, num_single_layers=0)
    stock.add_adapter(LoraConfig(r=4, target_modules=["to_v"], init_lora_weights=False))
    before = run(model := accelerate(copy.deepcopy(stock)))
    double(monkeypatch, lora.Linear, "forward")
    assert_differs(want := run(stock), before)
    assert_same(run(model), want)


@torch.no_grad()
def test_a_text_encoders_activation(monkeypatch):
    stock, tokens = saved_pipelines.umt5(), torch.arange(20, device=models.DEVICE)[None]
    before = (encoder := accelerate(copy.deepcopy(stock)))(tokens)[0]
    double(monkeypatch, sys.modules["transformers.activations"].NewGELUActivation, "forward")
    assert_differs(want := stock(tokens)[0], before)
    assert_same(encoder(tokens)[0], want)


def wrap_around(conv, x, weight, bias):
    """Seamless tiling."""
    padded = F.pad(x, conv._reversed_padding_repeated_twice, mode="circular")
    return F.conv2d(padded, weight, bias, conv.stride, 0, conv.dilation, conv.groups)


def write_through_view(module, args, output):
    output.view(len(output), -1).mul_(0.5).add_(1)


def with_late_write(resnet, x, temb=None):
    """The norm has read x by the time that x is written to."""
    normed = resnet.norm1(x := x.clone())
    x.mul_(x)
    return resnet.conv1(F.silu(normed))


def in_each_vae(change):
    return lambda vaes, _: [change(vae) for vae in vaes]


def tile_seamlessly(vae):
    for conv in each(vae, nn.Conv2d):
        conv._conv_forward = wrap_around.__get__(conv)


def replace_a_resnet(vae):
    resnet = vae.decoder.mid_block.resnets[0]
    resnet.forward = functools.partial(with_late_write, resnet)


VAE_CHANGES = {
    "_conv_forward of each layer": in_each_vae(tile_seamlessly),
    "_conv_forward of the class": lambda _, patch: patch.setattr(nn.Conv2d, "_conv_forward", wrap_around),
    "torch's convolution": lambda _, patch: double(patch, F, "conv2d"),
    "torch's SiLU": lambda _, patch: double(patch, F, "silu"),
    "torch's interpolation": lambda _, patch: double(patch, F, "interpolate"),
    "a hook that writes through a view": in_each_vae(
        lambda vae: vae.decoder.mid_block.resnets[0].register_forward_hook(write_through_view)
    ),
    "such a hook on a convolution": in_each_vae(
        lambda vae: vae.decoder.conv_in.register_forward_hook(write_through_view)
    ),
    "a forward that writes to a norm's input": in_each_vae(replace_a_resnet),
}


@pytest.mark.parametrize("change", VAE_CHANGES)
def test_a_change_to_a_vae_takes_effect(change, monkeypatch):
    stock = make_vae("kl")
    _, before = round_trip(vae := accelerate(copy.deepcopy(stock)))
    VAE_CHANGES[change]((vae, stock), monkeypatch)
    assert_differs(want := round_trip(stock)[1], before)
    assert_same(round_trip(vae)[1], want)


def test_a_causal_convolution_calls_its_base_class(monkeypatch):
    stock = make_vae("wan")
    _, before = round_trip(vae := accelerate(copy.deepcopy(stock)))
    double(monkeypatch, nn.Conv3d, "_conv_forward")
    assert_differs(want := round_trip(stock)[1], before)
    assert_same(round_trip(vae)[1], want)


def test_seamless_tiling_in_a_unet():
    stock, inputs = other_models.make("DDPM")
    before = other_models.output(unet := accelerate(copy.deepcopy(stock)), inputs)
    tile_seamlessly(unet)
    tile_seamlessly(stock)
    assert_differs(want := other_models.output(stock, inputs), before)
    assert_same(other_models.output(unet, inputs), want)


@pytest.mark.parametrize("name", other_models.DENOISERS)
def test_no_stock_model_is_taken_for_a_changed_one(name):
    cls, config, _ = other_models.DENOISERS[name]
    with torch.device("meta"):
        assert is_unmodified(*getattr(sys.modules["diffusers"], cls)(**config).modules())


def test_a_wrapper_is_a_librarys_only_if_every_layer_of_it_is():
    def hooked(hook, beneath=None):
        layer = nn.Linear(2, 2)
        layer.forward = beneath(layer.forward) if beneath else layer.forward
        HookRegistry.check_if_exists_or_initialize(layer).register_hook(hook, "test")
        return wrapping(layer)

    assert hooked(ModelHook()) is Wrapping.LIBRARY_HOOKS
    assert hooked(type("Mine", (ModelHook,), {"__module__": __name__})()) is Wrapping.OTHER
    assert hooked(ModelHook(), beneath=doubled) is Wrapping.OTHER
    assert hooked(ModelHook(), beneath=lambda x: functools.partial(doubled(x))) is Wrapping.OTHER
