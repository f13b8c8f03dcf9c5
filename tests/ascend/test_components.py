"""VAEs and text encoders on the vendor's operators."""

import copy

import pytest
import torch
import transformers
from torch._subclasses import FakeTensorMode

import sd_npu
from tests import models, saved_pipelines
from tests.ascend.rig import kernels as rig
from tests.ascend.rig.trace import Trace
from tests.models import accelerate, make_vae, round_trip, summary


def test_autoencoder_kl_is_as_accurate_as_stock(chip, dtype):
    stock = make_vae("kl").to(dtype)
    vae, exact = accelerate(copy.deepcopy(stock), kernels="ascend"), copy.deepcopy(stock).cpu().double()
    for got, theirs, want in zip(*(round_trip(x, size=(16, 24)) for x in (vae, stock, exact)), strict=True):
        assert models.error(got, want) <= (1e-5 if dtype == torch.float32 else 1.5 * models.error(theirs, want))
    lacks_it = "has no npu_group_norm_silu" in summary(vae)["components"]["AutoencoderKL.decoder"]
    assert lacks_it == (chip not in ("A2", "310P"))


@pytest.mark.cpu_only
def test_every_norm_before_a_silu_is_the_vendors_and_a_wrong_one_is_caught():
    vae = accelerate(make_vae("kl"), kernels="ascend", verify=False)
    round_trip(vae)
    norms = [name for name, x in vae.named_modules() if isinstance(x, torch.nn.GroupNorm) and "attentions" not in name]
    assert rig.calls["npu_group_norm_silu"] == len(norms)
    rig.faults["npu_group_norm_silu"] = lambda args, kwargs: ((*args[:3], 1, *args[4:]), kwargs)
    with pytest.raises(
        sd_npu.VerificationError, match=r"GroupNorm layers: the ascend A2 kernels failed.*npu_group_norm_silu"
    ):
        round_trip(accelerate(vae, kernels="ascend"))


@pytest.mark.cpu_only
@pytest.mark.parametrize("kind", models.VAES)
@torch.no_grad()
def test_after_moving_to_an_npu_with_channels_last_weights_none_is_asked_for(kind):
    vae = accelerate(models.to_channels_last(make_vae(kind)))
    round_trip(vae, frames=1, size=(16, 16))  # on the CPU, where it is channels-last
    with FakeTensorMode():
        for module in vae.modules():  # as .to() would, which needs a card
            for name, x in module.named_parameters(recurse=False):
                module._parameters[name] = torch.empty_strided(x.shape, x.stride(), device="npu:0")
        pixels = torch.empty(1, 3, *{"kl": (), "qwen-image": (1,)}.get(kind, (5,)), 32, 32, device="npu:0")
        with Trace() as trace:
            vae.decode(vae.encode(pixels).latent_dist.mean)
    assert trace.offences() == set()
    assert all("ascend A2" in line for line in summary(vae)["components"].values())


@pytest.mark.parametrize("build", [saved_pipelines.umt5, lambda: saved_pipelines.qwen_vl().model], ids=["UMT5", "Qwen"])
@torch.no_grad()
def test_text_encoders_are_as_accurate_as_stock_in_fewer_kernels(chip, dtype, build):
    stock, tokens = build().to(dtype), torch.arange(20, device=models.DEVICE)[None]
    encoder, exact = accelerate(copy.deepcopy(stock), kernels="ascend"), copy.deepcopy(stock).cpu().double()
    errors = [models.error(x(tokens)[0], exact(tokens.cpu())[0]) for x in (encoder, stock)]
    assert errors[0] <= (1e-5 if dtype == torch.float32 else 1.5 * errors[1])
    assert f"3 x RMSNorm on ascend {chip} kernels, checked" in str(sd_npu.report(encoder))
    with Trace() as ours:
        encoder(tokens)
    with Trace() as theirs:
        stock(tokens)
    print(f"counted: {len(ours.kernels)} kernels, {len(theirs.kernels)} in stock")
    assert len(ours.kernels) <= len(theirs.kernels) - 3 * 5


@pytest.mark.parametrize("chip", ["A2", "310P"], indirect=True)
def test_a_float16_t5_that_keeps_some_layers_in_float32(chip):
    stock = transformers.T5EncoderModel.from_pretrained(sd_npu.tiny_flux_path() / "text_encoder_2", dtype=torch.half)
    assert {x.dtype for x in stock.parameters()} == {torch.half, torch.float32}
    encoder, ids = models.accelerate(copy.deepcopy(stock), kernels="ascend"), torch.arange(3, 19)[None]
    with torch.no_grad():
        assert models.error(encoder(ids)[0], stock(ids)[0]) < 2e-3
    assert "RMSNorm on ascend" in str(sd_npu.report(encoder))
