"""Every feature on each row of `other_models.DENOISERS`, none of which has any code of its own."""

import pytest
import torch

import sd_npu
from sd_npu.models.declarations import DECLARATIONS
from sd_npu.models.spec import spec_of
from tests import other_models
from tests.marks import slow
from tests.models import STEADY, accelerate, assert_same, error, summary
from tests.other_models import DENOISERS, output

IN_CI = ("Flux2", "PixArt", "Wan VACE", "SDXL", "DDPM")


def test_the_table_has_25_classes_with_no_family():
    classes = {cls for cls, _, _ in DENOISERS.values()}
    assert len([x for x in classes if "family" not in DECLARATIONS.get(x, {})]) >= 25


@pytest.mark.parametrize("name", [*IN_CI, *slow(*(x for x in DENOISERS if x not in IN_CI))])
def test_it_is_fused_quantised_cached_and_restored(name):
    model, inputs = other_models.make(name, batch=2)
    want, state = output(model, inputs), {key: x.clone() for key, x in model.state_dict().items()}

    assert_same(output(accelerate(model), inputs), want)
    result = summary(model)
    assert sum(result["fusions"].values()) > 0
    assert (result["left_stock"], {group["checked"] for group in result["blocks"]}) == ([], {True})

    accelerate(model, quantize="int8", cache=STEADY)
    with sd_npu.cached_steps(torch.linspace(1, 0, 13)) as steps:
        errors = [error(output(model, inputs), want) for _ in steps]
    assert 1e-5 < min(errors) <= max(errors) < 0.04
    assert summary(model)["cache"] == {"computed": 6, "skipped": 6}

    assert torch.equal(output(sd_npu.restore(model), inputs), want)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("name", "latents", "timestep", "prompts"),
    [
        ("Z-Image", ("x",), "t", ("cap_feats",)),
        ("DDPM", ("sample",), "timestep", ("class_labels",)),
        ("LTX-2", ("hidden_states", "audio_hidden_states"), "timestep", ("encoder_hidden_states",)),
    ],
)
def test_the_roles_of_arguments_are_inferred(name, latents, timestep, prompts):
    spec = spec_of(type(other_models.make(name)[0]))
    assert (spec.latents, spec.timestep, spec.prompts[:1]) == (latents, timestep, prompts)


def test_a_fused_block_is_found_by_its_class_in_whatever_model():
    model, inputs = other_models.make("Wan VACE")
    output(accelerate(model), inputs)
    assert {group["kind"] for group in summary(model)["blocks"]} == {"Wan", "Wan VACE"}


def test_a_declaration_overrides_what_is_inferred(monkeypatch):
    def int8_layers():
        return summary(accelerate(other_models.make("PixArt")[0], quantize="int8"))["quantize"]["layers"]

    assert int8_layers() == 10
    monkeypatch.setitem(DECLARATIONS, "PixArtTransformer2DModel", {"keep_dense": "attn2"})
    assert int8_layers() == 6
