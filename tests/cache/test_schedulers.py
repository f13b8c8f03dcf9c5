"""Each solver and each kind of prediction, on a denoiser whose right answer has a closed form."""

import diffusers
import pytest
import torch
from diffusers.modular_pipelines.wan.modular_blocks_wan import WanCoreDenoiseStep

import sd_npu
from tests import models, saved_pipelines
from tests.models import STEADY, accelerate, error, make_model, summary
from tests.operators import noise

SCHEDULE = {"beta_schedule": "scaled_linear", "beta_start": 0.00085, "beta_end": 0.012, "timestep_spacing": "trailing"}
SOLVERS = {
    "DDIM": lambda **x: diffusers.DDIMScheduler(**x, clip_sample=False),
    "Euler": diffusers.EulerDiscreteScheduler,
    "DPM++": diffusers.DPMSolverMultistepScheduler,
}


class TwoPeaks(diffusers.ModelMixin, diffusers.ConfigMixin):
    """The ideal denoiser of numbers that lie about -1 and 1. A second output, as for audio, is the first's negative."""

    def __init__(self, prediction):
        super().__init__()
        self.prediction = prediction
        self.register_buffer("kept", diffusers.DDPMScheduler(**SCHEDULE).alphas_cumprod)

    def forward(self, sample, timestep):
        kept, spread = float(self.kept[int(timestep)]), 0.25
        signal, noisy, variance = kept**0.5, (1 - kept) ** 0.5, kept * spread + 1 - kept
        epsilon = noisy * (sample - signal * torch.tanh(signal * sample / variance)) / variance
        clean = (sample - noisy * epsilon) / signal
        output = {"epsilon": epsilon, "sample": clean, "v_prediction": signal * epsilon - noisy * clean}
        return output[self.prediction], -output[self.prediction]


@torch.no_grad()
def solve(model, scheduler, steps):
    scheduler.set_timesteps(steps)
    x = torch.linspace(-2, 2, 400, device=models.DEVICE).view(1, 1, 20, 20) * scheduler.init_noise_sigma
    with sd_npu.cached_steps(scheduler):
        for timestep in scheduler.timesteps:
            output, negative = model(scheduler.scale_model_input(x, timestep), timestep)
            assert torch.equal(output, -negative)
            x = scheduler.step(output, timestep, x).prev_sample
    return x


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("solver", SOLVERS)
def test_skipping_half_the_steps_beats_taking_half_as_many(solver, prediction):
    model, scheduler = TwoPeaks(prediction), SOLVERS[solver](**SCHEDULE, prediction_type=prediction)
    want, halved = (solve(model, scheduler, steps) for steps in (40, 20))
    got = solve(accelerate(model, cache="balanced"), scheduler, 40)
    assert summary(model)["cache"] == {"computed": 20, "skipped": 20}
    # The clean sample bends the most along the way, and a straight line follows it least well.
    assert error(got, want) < error(halved, want) / (1 if prediction == "sample" else 2)


@pytest.mark.parametrize("solver", SOLVERS)
def test_what_is_paid_back_after_a_long_gap_is_not_taken_for_a_jump(solver):
    model = accelerate(TwoPeaks("epsilon"), cache=sd_npu.Cache(speedup=3, dense=0, tolerance=float("inf")))
    solve(model, SOLVERS[solver](**SCHEDULE), 20)
    assert summary(model)["cache"] == {"computed": 6, "skipped": 14}


@torch.no_grad()
def test_noise_levels_that_turn_back_are_named():
    model, scheduler = accelerate(TwoPeaks("epsilon"), cache="fast"), diffusers.FlowMatchEulerDiscreteScheduler()
    scheduler.set_timesteps(sigmas=[0.9, 0.8, 0.85, *(x / 20 for x in range(14, 0, -1))])
    with sd_npu.cached_steps(scheduler), pytest.warns(sd_npu.FallbackWarning, match="turn back"):
        model(noise(1, 1, 4, 4), scheduler.timesteps[0])
    assert not any("are forecast" in x for x in summary(model)["notes"])


def test_ddim_that_is_told_to_add_noise_runs_uncached():
    pipe = accelerate(diffusers.DDIMPipeline(**saved_pipelines.unconditional().components), cache=STEADY)
    pipe(num_inference_steps=10)
    assert summary(pipe)["cache"]["skipped"] > 0
    with pytest.warns(sd_npu.FallbackWarning, match="DDIMScheduler adds fresh noise"):
        pipe(num_inference_steps=10, eta=0.5)
    assert summary(pipe)["cache"]["skipped"] == 0


def test_a_modular_pipeline_with_a_guider():
    pipe = WanCoreDenoiseStep().init_pipeline()
    pipe.update_components(
        transformer=make_model("wan", in_channels=16, out_channels=16, num_layers=1),
        scheduler=diffusers.UniPCMultistepScheduler(prediction_type="flow_prediction", use_flow_sigmas=True),
        guider=diffusers.ClassifierFreeGuidance(2.0),
    )
    request = {name: noise(1, 7, models.TEXT) for name in ("prompt_embeds", "negative_prompt_embeds")}
    request |= {"height": 32, "width": 32, "num_frames": 5, "num_inference_steps": 16, "output": "latents"}
    want = pipe(**request, generator=torch.Generator().manual_seed(0))
    got = accelerate(pipe, cache=STEADY)(**request, generator=torch.Generator().manual_seed(0))
    assert summary(pipe)["cache"] == {"computed": 8, "skipped": 8}
    assert 1e-5 < error(got, want) < 0.2
