"""`Parallel(batch=)` on models that have no family, in real processes."""

import copy

import pytest
import torch

import sd_npu
from sd_npu import Parallel
from tests import models, other_models, saved_pipelines
from tests.marks import slow
from tests.models import accelerate, assert_same, summary
from tests.other_models import DENOISERS, output
from tests.ranks import on_ranks

pytestmark = pytest.mark.cpu_only
IN_CI = ("CogVideoX", "SDXL")


def samples_seen_by(layer):
    seen = []
    layer.register_forward_pre_hook(lambda _, args: seen.append(len(args[0])))
    return seen


@pytest.mark.parametrize("name", [*IN_CI, *slow(*(x for x in DENOISERS if x not in IN_CI))])
def test_each_rank_takes_its_share_of_three_samples(name):
    model, inputs = other_models.make(name, batch=3)
    want = output(model, inputs)

    def work(rank):
        assert_same(output(accelerate(model, parallel=Parallel(batch=2)), inputs), want)
        assert summary(model)["fallbacks"] == []

    on_ranks(2, work)


def test_guidance_in_one_batch_is_split():
    pipe = saved_pipelines.stable_diffusion()

    def generate():
        request = {"height": 32, "width": 32, "num_inference_steps": 2, "output_type": "latent"}
        return pipe("a red circle", **request, generator=torch.Generator().manual_seed(0)).images

    want = generate()

    def work(rank):
        seen = samples_seen_by(accelerate(pipe, parallel=Parallel(batch=2)).unet.conv_out)
        assert models.error(generate(), want) < 1e-4
        return set(seen)

    assert on_ranks(2, work) == [{1}, {1}]


class MixesItsSamples(torch.nn.Module):
    def forward(self, x):
        return x - x.mean(0)


def test_a_model_that_mixes_its_samples_runs_whole_on_every_rank():
    stock, inputs = other_models.make("PixArt", batch=2)
    stock.proj_out = torch.nn.Sequential(stock.proj_out, MixesItsSamples())

    def work(rank):
        model = accelerate(copy.deepcopy(stock), parallel=Parallel(batch=2))
        with pytest.warns(sd_npu.FallbackWarning, match="running whole on every rank"):
            assert_same(output(model, inputs), output(stock, inputs))

    on_ranks(2, work)


def test_splitting_its_tokens_is_refused():
    with pytest.raises(sd_npu.UnsupportedError, match=r"PixArtTransformer2DModel, .*: use Parallel\(batch"):
        accelerate(other_models.make("PixArt")[0], parallel=Parallel(ulysses=2))
