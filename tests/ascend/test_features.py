"""Each family with each feature, on the vendor's operators."""

import pytest

from sd_npu import Parallel
from tests import models
from tests.loras import make_lora
from tests.models import STEADY, accelerate, denoise, make_pipeline, summary
from tests.ranks import on_ranks

pytestmark = pytest.mark.parametrize("family", ["flux", "sd3.5", "qwen-image", "wan"])


def test_a_lora_the_cache_and_offloaded_modulation(family):
    def generate(**options):
        pipe = make_pipeline(family)
        pipe.load_lora_weights(make_lora(pipe.transformer, 1))
        latents = denoise(accelerate(pipe, cache=STEADY, **options), num_inference_steps=10)
        assert summary(pipe)["cache"]["skipped"] > 0
        return latents

    models.assert_same_at_every_step(
        generate(kernels="ascend", offload_modulation=family != "wan"), generate(kernels="torch")
    )


@pytest.mark.cpu_only
def test_two_ranks(family, monkeypatch):
    monkeypatch.setattr("sd_npu.devices.choice.has_npu", lambda: False)
    pipe = make_pipeline(family)
    want = denoise(pipe)

    def work(rank):
        models.assert_same_at_every_step(denoise(accelerate(pipe, kernels="ascend", parallel=Parallel(2))), want)
        return {(group["kernels"], group["checked"]) for group in summary(pipe)["blocks"]}

    assert on_ranks(2, work) == [{("ascend A2", True)}] * 2
