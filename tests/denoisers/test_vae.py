import copy

import pytest
import torch
from peft import LoraConfig, inject_adapter_in_model

import sd_npu
from sd_npu.ops import registry
from sd_npu.ops.registry import Kernel
from sd_npu.ops.spatial import SpatialKernels
from tests import models
from tests.models import accelerate, assert_differs, assert_same, make_vae, round_trip, summary

KINDS = pytest.mark.parametrize("kind", models.VAES)


def assert_fused_and_checked(vae):
    lines = summary(vae)["components"].values()
    assert [("norms with SiLU" in line, ", checked" in line) for line in lines] == [(True, True)] * 2


@KINDS
@pytest.mark.parametrize(
    ("kernels", "mode"), [("torch", "whole"), *(("auto", x) for x in ("whole", "tiled", "sliced"))]
)
def test_encode_and_decode_equal_stock(kind, kernels, mode):
    stock = make_vae(kind)
    whole = round_trip(stock, batch=2)
    if mode == "sliced":
        stock.enable_slicing()
    elif mode == "tiled" and kind == "kl":
        stock.enable_tiling()
        stock.tile_sample_min_size, stock.tile_latent_min_size = 32, 8
    elif mode == "tiled":
        stock.enable_tiling(32, 32, 16, 16)
    vae, wants = accelerate(copy.deepcopy(stock), kernels=kernels), round_trip(stock, batch=2)
    if mode == "tiled":
        assert_differs(wants[1], whole[1])
    for got, want in zip(round_trip(vae, batch=2), wants, strict=True):
        assert_same(got, want)
    assert_fused_and_checked(vae)


@KINDS
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_types_are_as_accurate_as_stock(kind, dtype):
    stock = make_vae(kind).to(dtype)
    vae, exact = accelerate(copy.deepcopy(stock)), copy.deepcopy(stock).cpu().double()
    for got, theirs, want in zip(*(round_trip(x, frames=1) for x in (vae, stock, exact)), strict=True):
        assert got.dtype == dtype
        assert models.error(got, want) <= 1.5 * models.error(theirs, want)
    assert_fused_and_checked(vae)


@pytest.mark.parametrize("kind", ["wan", "wan 2.2"])
def test_the_causal_cache_carries_nothing_to_the_next_video_even_after_an_error(kind):
    def interrupt(module, args):
        if len(seen := calls.setdefault(module, [])) == 1:
            raise KeyboardInterrupt
        seen.append(1)

    want, calls = round_trip(vae := accelerate(make_vae(kind))), {}
    round_trip(vae, frames=9, batch=2, seed=7)
    for coder in (vae.encoder, vae.decoder):
        with coder.mid_block.register_forward_pre_hook(interrupt), pytest.raises(KeyboardInterrupt):
            round_trip(vae, seed=8)
    assert all(map(torch.equal, round_trip(vae), want))


@KINDS
def test_weights_keep_their_format_and_restore_and_saving_hold(kind, tmp_path):
    want = round_trip(vae := make_vae(kind))
    layouts = [(x.data_ptr(), x.stride()) for x in vae.parameters()]
    round_trip(accelerate(vae))
    assert [(x.data_ptr(), x.stride()) for x in vae.parameters()] == layouts
    vae.save_pretrained(tmp_path)
    for stock in (type(vae).from_pretrained(tmp_path).to(vae.device), sd_npu.restore(vae)):
        assert all(map(torch.equal, round_trip(stock), want))


@KINDS
def test_weights_that_arrive_channels_last(kind):
    vae = make_vae(kind)
    for got, want in zip(
        round_trip(accelerate(models.to_channels_last(copy.deepcopy(vae)))), round_trip(vae), strict=True
    ):
        assert_same(got, want)


@pytest.mark.parametrize("kind", ["kl", "wan"])
def test_a_hook_on_any_layer_takes_effect_and_fires_as_often_as_in_stock(kind):
    vae, stock = accelerate(make_vae(kind)), make_vae(kind)
    latent = round_trip(stock, size=(16, 16))[0]
    for name, _ in stock.decoder.named_modules():
        if ".resnets.1" in name or "up_blocks.1" in name or "up_blocks.2" in name:
            continue  # more of the same
        seen, outputs = ([], []), []
        for target, calls in zip((vae, stock), seen, strict=True):
            layer = target.decoder.get_submodule(name)
            with layer.register_forward_hook(lambda m, x, y, to=calls: (to.append(y.shape), y / 2)[1]), torch.no_grad():
                outputs.append(target.decode(latent).sample)
        assert seen[0] == seen[1], name
        assert models.error(*outputs) <= 1e-5, name


def test_a_lora_on_its_convolutions():
    vae, stock = accelerate(make_vae("kl")), make_vae("kl")
    plain = round_trip(vae)[1]
    for target in (vae, stock):
        models.randomise(inject_adapter_in_model(LoraConfig(r=2, target_modules=["conv1", "conv"]), target))
    assert_differs(round_trip(stock)[1], plain)
    assert_same(round_trip(vae)[1], round_trip(stock)[1])


def test_a_residual_block_that_scales_its_output():
    vae, stock = accelerate(make_vae("kl")), make_vae("kl")
    plain = round_trip(vae)[1]
    for target in (vae, stock):
        target.decoder.mid_block.resnets[0].output_scale_factor = 2.0
    assert_differs(round_trip(stock)[1], plain)
    assert_same(round_trip(vae)[1], round_trip(stock)[1])


def test_gradients_flow_as_in_stock():
    gradients = []
    for vae in (accelerate(make_vae("kl")), make_vae("kl")):
        latent = torch.ones(1, 4, 4, 4, device=vae.device, requires_grad=True)
        gradients += torch.autograd.grad(vae.decode(latent).sample.square().sum(), latent)
    assert torch.equal(*gradients)


@pytest.mark.cpu_only
@pytest.mark.graphs
def test_a_wrong_kernel_is_dropped_alone_or_raises_if_it_was_named(monkeypatch):
    """The fault shows only from a video's second frame on."""
    forgetful = lambda k, past, *rest: SpatialKernels().convolve_causally(None, *rest)  # noqa: E731
    monkeypatch.setattr(
        registry, "REGISTRY", [Kernel("convolve_causally", "cpu", "forgetful", forgetful, bool), *registry.REGISTRY]
    )
    with pytest.raises(sd_npu.VerificationError, match=r"WanCausalConv3d.*failed the first-call check"):
        round_trip(accelerate(make_vae("wan"), compile=True, graph="inductor"))
    with pytest.warns(sd_npu.FallbackWarning, match="running without forgetful"):
        got = round_trip(vae := accelerate(make_vae("wan")))
    assert_same(got[1], round_trip(make_vae("wan"))[1])
    assert_fused_and_checked(vae)
    assert all("(without forgetful)" in line for line in summary(vae)["components"].values())
