import functools

import pytest
import torch
from diffusers.models import activations, attention, attention_processor, normalization, resnet, upsampling
from diffusers.models.autoencoders import autoencoder_kl_qwenimage, autoencoder_kl_wan, vae
from diffusers.models.transformers import transformer_flux, transformer_qwenimage, transformer_sd3, transformer_wan

import sd_npu
from sd_npu.families import vetted
from tests.models import accelerate, assert_differs, assert_same, make_model, run, summary

HOMES = (activations, attention, attention_processor, normalization, resnet, upsampling)
HOMES += (transformer_flux, transformer_sd3, transformer_qwenimage, transformer_wan)
HOMES += (vae, autoencoder_kl_wan, autoencoder_kl_qwenimage)


@pytest.mark.parametrize("name", vetted.DIGESTS)
def test_the_installed_diffusers_is_one_that_was_read(name):
    top, *rest = name.split(".")
    functions = [functools.reduce(getattr, rest, getattr(home, top)) for home in HOMES if hasattr(home, top)]
    assert functions
    assert {vetted.digest(function) for function in functions} <= vetted.DIGESTS[name]


def test_the_digest_ignores_wording_but_not_meaning():
    def plain():
        def f(x):
            return x + 1

        return f

    def documented():
        def f(x: int) -> int:
            """Adds one."""
            return x + 1  # that is all

        return f

    def changed():
        def f(x):
            return x - 1

        return f

    assert vetted.digest(plain()) == vetted.digest(documented()) != vetted.digest(changed())


def halved(original):
    @functools.wraps(original)
    def changed(*args, **kwargs):
        out = original(*args, **kwargs)
        return out / 2 if isinstance(out, torch.Tensor) else tuple(x if x is None else x / 2 for x in out)

    return changed


@pytest.mark.parametrize("when", ["before", "after"])
@pytest.mark.parametrize(
    ("family", "owner", "name"),
    [
        ("flux", transformer_flux.FluxTransformerBlock, "forward"),
        ("flux", transformer_flux, "apply_rotary_emb"),
        ("flux", normalization.AdaLayerNormZeroSingle, "forward"),
        ("flux", activations.GELU, "gelu"),
        ("flux", torch.nn.Linear, "forward"),
        ("sd3.5", attention.JointTransformerBlock, "forward"),
        ("sd3.5", attention_processor.JointAttnProcessor2_0, "__call__"),
        ("sd3.5", normalization.RMSNorm, "forward"),
    ],
)
def test_code_that_differs_is_left_stock_and_reported_even_without_the_check(monkeypatch, family, owner, name, when):
    model, stock = make_model(family), make_model(family)
    unchanged = run(stock)
    if when == "after":
        run(accelerate(model, verify=False))
    monkeypatch.setattr(owner, name, halved(getattr(owner, name)))
    if when == "before":
        accelerate(model, verify=False)
    with pytest.warns(sd_npu.FallbackWarning, match="differs from the diffusers releases"):
        got = run(model)
    assert_differs(run(stock), unchanged)
    assert_same(got, run(stock))
    assert any("differs" in entry["reason"] for entry in summary(model)["left_stock"])
