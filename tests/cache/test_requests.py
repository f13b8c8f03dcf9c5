"""The cache inside real pipelines. Random weights are rough, so most tests turn the guard off."""

import copy
import json
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import torch

import sd_npu
from sd_npu.diagnostics.metrics import psnr
from sd_npu.features.cache.noise_schedule import NoiseSchedule
from sd_npu.interop.schedulers import current_loop
from tests import models, pipelines
from tests.ascend.rig.trace import Trace
from tests.loras import make_lora
from tests.models import accelerate, assert_differs, denoise, make_inputs, make_model, make_pipeline, run, summary

HALF = sd_npu.Cache(tolerance=math.inf)
STEPS = {"num_inference_steps": 16}
EVERY_OTHER = {"computed": 8, "skipped": 8}


def cached(family="flux", **options):
    return accelerate(make_pipeline(family, transformer=make_model(family, num_layers=1)), cache=HALF, **options)


def stock_like(family="flux"):
    return sd_npu.restore(cached(family))


def flux_request(value=1.0):
    shapes = {"prompt_embeds": (1, 7, models.TEXT), "pooled_prompt_embeds": (1, models.TEXT), "latents": (1, 24, 16)}
    tensors = {name: torch.full(shape, value, device=models.DEVICE) for name, shape in shapes.items()}
    return tensors | {"height": 32, "width": 48, "output_type": "latent"} | STEPS


def steps_computed_by(model, pipe):
    steps = []
    model.proj_out.register_forward_hook(lambda *_: steps.append(pipe.scheduler.step_index or 0))
    return steps


def assert_near(got, want):
    """Much closer than another prompt or branch would be, and not equal."""
    assert 1e-5 < models.error(got[-1], want[-1]) < 0.2


@pytest.mark.parametrize(
    ("case", "branches"),
    [
        ("dev", 1),
        ("true CFG", 2),
        ("Kontext", 1),
        ("SD3", 1),
        ("Qwen-Image, padded and guided", 2),
        ("Qwen-Image Edit 2511", 1),
        ("Wan", 2),
        ("Wan TI2V from an image", 2),
    ],
)
def test_every_family_skips_half_and_with_nothing_skipped_equals_stock(case, branches):
    pipe, request = pipelines.make_case(case, num_layers=1)
    want, calls = denoise(pipe, **request, **STEPS), steps_computed_by(pipe.transformer, pipe)
    got = denoise(accelerate(pipe, cache=HALF), **request, **STEPS)
    assert (len(calls), summary(pipe)["cache"]) == (8 * branches, EVERY_OTHER)
    assert_near(got, want)
    models.assert_same_at_every_step(denoise(accelerate(pipe, cache=sd_npu.Cache(speedup=1)), **request, **STEPS), want)


@pytest.mark.parametrize(
    ("family", "options", "scale"),
    [
        ("flux", {"guidance_scale": 3.5}, None),
        ("flux", {"negative": True, "true_cfg_scale": 3}, 3),
        ("sd3", {"guidance_scale": 6.0}, 6),
        ("wan", {"guidance_scale": 1.0}, None),
        ("wan", {}, 5),
    ],
    ids=str,
)
def test_the_scale_of_true_guidance_is_read_from_the_pipeline(family, options, scale):
    pipe, seen = stock_like(family), set()
    pipe.transformer.register_forward_hook(lambda *_: seen.add(current_loop().guidance))
    denoise(pipe, **options)
    assert seen == {scale}


def test_each_of_wans_experts_is_corrected_with_its_own_scale(monkeypatch):
    pipe, seen, pull = stock_like("wan"), {}, NoiseSchedule.pull
    pipe.register_modules(transformer_2=copy.deepcopy(pipe.transformer))
    pipe.register_to_config(boundary_ratio=0.5)
    monkeypatch.setattr(
        NoiseSchedule, "pull", lambda self, step: seen.update({step: self.guidance}) or pull(self, step)
    )
    denoise(accelerate(pipe, cache="balanced"), guidance_scale=4.0, guidance_scale_2=1.5, num_inference_steps=20)
    assert seen == {step: 4 if pipe.scheduler.timesteps[step] >= 500 else 1.5 for step in seen}
    assert set(seen.values()) == {4, 1.5}


def test_a_later_request_equals_that_request_on_a_fresh_pipeline():
    def fail(pipe, index, *_):
        return {} if index < 6 else 1 / 0

    def interrupt(pipe, index, *_):
        pipe._interrupt = index >= 6
        return {}

    pipe = cached()
    for request in (STEPS, STEPS | {"height": 48}, {"num_inference_steps": 12}, STEPS | {"text_tokens": 9}):
        with pytest.raises(ZeroDivisionError):
            pipe(**flux_request(), callback_on_step_end=fail)
        pipe(**flux_request(), callback_on_step_end=interrupt)
        assert torch.equal(denoise(pipe, **request), denoise(cached(), **request))


def test_img2img_starts_mid_schedule_in_a_pipeline_that_shares_the_transformer():
    pipe, request = cached(), {"image": pipelines.IMAGE, "strength": 0.5, "num_inference_steps": 32}
    denoise(pipe, num_inference_steps=12)
    redraw, stock = (diffusers.FluxImg2ImgPipeline(**x.components) for x in (pipe, stock_like()))
    redraw.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    assert_near(denoise(redraw, **request), denoise(stock, **request))
    assert summary(pipe)["cache"] == EVERY_OTHER


def test_a_copy_caches_for_itself_and_restore_ends_it():
    want = denoise(pipe := cached(), **STEPS)
    copied = copy.deepcopy(pipe)
    assert torch.equal(denoise(sd_npu.restore(pipe), **STEPS), denoise(stock_like(), **STEPS))
    assert torch.equal(denoise(copied, **STEPS), want)


def test_a_controlnet_still_steers():
    controlnet = models.randomise(diffusers.FluxControlNetModel(**models.FLUX), seed=5)
    pipe = make_pipeline("flux", diffusers.FluxControlNetPipeline, controlnet=controlnet)
    request = {"control_image": pipelines.IMAGE, **STEPS}
    want, unsteered = denoise(pipe, **request), denoise(pipe, **request, controlnet_conditioning_scale=0.0)
    got = denoise(accelerate(pipe, cache=HALF), **request)
    assert summary(pipe)["cache"] == EVERY_OTHER
    assert models.error(got[-1], want[-1]) < 0.5 * models.error(unsteered[-1], want[-1])


def test_wans_second_transformer_computes_its_own_first_steps_under_unipc():
    second = models.randomise(make_model("wan"), seed=5)
    pipe = make_pipeline("wan", transformer_2=second, boundary_ratio=0.8)
    flow = {"prediction_type": "flow_prediction", "use_flow_sigmas": True, "flow_shift": 3.0}
    pipe.scheduler, steps = diffusers.UniPCMultistepScheduler(**flow), steps_computed_by(second, pipe)
    denoise(accelerate(pipe, cache=HALF), **STEPS)
    switch = int((pipe.scheduler.timesteps >= 800).sum())
    assert steps[:4] == [switch, switch, switch + 1, switch + 1]
    assert summary(pipe)["cache"]["skipped"] >= 6


def test_a_prompt_that_a_callback_swaps_is_computed_at_once():
    def swap(pipe, index, timestep, tensors):
        return {"prompt_embeds": -tensors["prompt_embeds"]} if index == 7 else {}

    steps = steps_computed_by((pipe := cached()).transformer, pipe)
    pipe(**flux_request(), callback_on_step_end=swap, callback_on_step_end_tensor_inputs=["prompt_embeds"])
    assert {8, 9} < set(steps)


def test_the_guard_computes_more_of_a_rough_model():
    pipe = accelerate(stock_like(), cache=sd_npu.Cache(tolerance=1e-3))
    models.assert_same_at_every_step(denoise(pipe, **STEPS), denoise(stock_like(), **STEPS))
    assert summary(pipe)["cache"] == {"computed": 16, "skipped": 0}


def test_four_steps_are_all_computed_and_the_report_says_so():
    pipe = accelerate(stock_like(), cache="fast")
    denoise(pipe, num_inference_steps=4)
    assert "4 steps computed, 0 skipped" in str(sd_npu.report(pipe))
    assert json.loads(json.dumps(summary(pipe)))["options"]["cache"] == "fast"


@pytest.mark.parametrize(
    ("scheduler", "why"),
    [
        (lambda: diffusers.FlowMatchEulerDiscreteScheduler(stochastic_sampling=True), "adds fresh noise"),
        (diffusers.FlowMatchHeunDiscreteScheduler, "FlowMatchHeunDiscreteScheduler is neither"),
    ],
    ids=["stochastic", "unknown"],
)
def test_a_scheduler_that_cannot_be_forecast_runs_uncached_and_says_so(scheduler, why):
    pipe, stock = cached("sd3"), stock_like("sd3")
    denoise(pipe, **STEPS)
    pipe.scheduler, stock.scheduler = scheduler(), scheduler()
    with pytest.warns(sd_npu.FallbackWarning, match=why) as caught:
        models.assert_same_at_every_step(denoise(pipe, **STEPS), denoise(stock, **STEPS))
    assert (len(caught), summary(pipe)["cache"]["skipped"]) == (1, 0)


def test_non_finite_output_is_named_and_never_forecast():
    def overflow(module, args, output):
        return output * math.nan if (pipe.scheduler.step_index or 0) >= 2 else output

    pipe = cached(verify=False)
    pipe.transformer.proj_out.register_forward_hook(overflow)
    steps = steps_computed_by(pipe.transformer, pipe)
    with pytest.warns(sd_npu.FallbackWarning, match="non-finite"):
        denoise(pipe, **STEPS)
    assert steps[2:] == list(range(steps[2], 16))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("case", ["true CFG", "Wan TI2V from an image", "Qwen-Image, padded and guided"])
def test_at_most_one_host_sync_a_step(case, mode, monkeypatch):
    def reads_and_syncs(**options):
        reads.clear()
        with mode(), Trace() as trace:
            denoise(accelerate(pipe, verify=False, **options), **request, **STEPS)
        return list(reads), trace.kernels.count("_local_scalar_dense")

    (pipe, request), reads, stock = pipelines.make_case(case, num_layers=1), [], torch.Tensor.numpy
    monkeypatch.setattr(torch.Tensor, "numpy", lambda x, **k: reads.append(pipe.scheduler.step_index) or stock(x, **k))
    (_, uncached), (steps, cached) = reads_and_syncs(), reads_and_syncs(cache=HALF)
    assert [x or 0 for x in steps if x is not None] == list(range(1, 16))
    assert cached <= uncached


@pytest.mark.inductor
def test_with_a_lora_and_a_graph_nothing_recompiles():
    pipe, plain = (make_pipeline("flux", transformer=make_model("flux", num_layers=0)) for _ in range(2))
    without = denoise(accelerate(plain, cache=HALF), **STEPS)
    for target in (pipe, plain):
        target.load_lora_weights(make_lora(make_model("flux", num_layers=0), 1))
    want = denoise(plain, **STEPS)
    assert_differs(want, without)
    models.assert_same_at_every_step(denoise(accelerate(pipe, cache=HALF, compile="blocks"), **STEPS), want)
    assert (summary(pipe)["compiles"], summary(pipe)["cache"]) == (1, EVERY_OTHER)


class TestThreads:
    @staticmethod
    def in_step(pipes):
        barrier = threading.Barrier(2, timeout=60)

        def wait(*_):
            barrier.wait()
            return {}

        def work(index):
            try:
                return pipes[index](**flux_request(index + 0.5), callback_on_step_end=wait).images
            except Exception:
                barrier.abort()
                raise

        with ThreadPoolExecutor(2) as pool:
            return [pool.submit(work, index) for index in range(2)]

    def test_with_a_scheduler_each_they_share_no_state(self):
        pipe = cached(verify=False)
        other = type(pipe)(**pipe.components | {"scheduler": copy.deepcopy(pipe.scheduler)})
        for index, future in enumerate(self.in_step([pipe, other])):
            models.assert_same(future.result(), pipe(**flux_request(index + 0.5)).images)

    def test_on_one_scheduler_they_get_a_clear_error(self):
        errors = [str(future.exception()) for future in self.in_step([cached(verify=False)] * 2)]
        assert any("two threads are stepping one scheduler" in error for error in errors)


class TestAHandWrittenLoop:
    SIGMAS = torch.linspace(1, 0, 17)

    @staticmethod
    def guided(model, fresh=lambda x: x):
        """The starting noise, and the velocity under guidance."""
        inputs = make_inputs(model)
        prompts = inputs["encoder_hidden_states"], -inputs["encoder_hidden_states"]

        def velocity(x, sigma):
            now = inputs | {"hidden_states": x, "timestep": torch.full((1,), float(sigma), device=x.device)}
            cond, uncond = (run(model, now | {"encoder_hidden_states": fresh(prompt)}) for prompt in prompts)
            return uncond + 2 * (cond - uncond)

        return inputs["hidden_states"], velocity

    def euler(self, model, steps, **options):
        x, velocity = self.guided(model, **options)
        for sigma, end in steps:
            x = x + (end - sigma) * velocity(x, sigma)
        return x

    def test_with_sigmas_or_a_scheduler(self):
        model, stock = cached().transformer, stock_like().transformer
        with sd_npu.cached_steps(self.SIGMAS) as steps:
            got = self.euler(model, steps)
            assert torch.equal(self.euler(model, steps), got)
            assert_near([got], [self.euler(stock, steps)])
        assert summary(model)["cache"] == EVERY_OTHER

        scheduler, (x, velocity) = diffusers.FlowMatchEulerDiscreteScheduler(), self.guided(model)
        scheduler.set_timesteps(sigmas=self.SIGMAS[:-1].tolist(), device=model.device)
        with sd_npu.cached_steps(scheduler):
            for timestep in scheduler.timesteps:
                x = scheduler.step(velocity(x, timestep / 1000), timestep, x).prev_sample
        assert models.error(x, got) < 1e-4

    def test_a_prompt_that_is_rebuilt_at_each_step_is_known_by_its_values(self):
        model = cached().transformer
        with sd_npu.cached_steps(self.SIGMAS) as steps:
            assert torch.equal(self.euler(model, steps, fresh=torch.clone), self.euler(model, steps))
        assert summary(model)["cache"] == EVERY_OTHER

    def test_a_prompt_that_keeps_changing_is_computed_and_reported(self):
        model, stock = cached().transformer, stock_like().transformer
        with sd_npu.cached_steps(self.SIGMAS) as steps:
            got, want = (self.euler(x, steps, fresh=lambda y: y + steps.step_index / 8) for x in (model, stock))
        assert models.error(got, want) < 1e-4
        assert "they keep changing" in str(sd_npu.report(model))

    def test_outside_the_context_a_call_is_computed_and_says_so(self):
        model, stock = models.make_pair("flux", cache=HALF)
        with pytest.warns(sd_npu.FallbackWarning, match="cached_steps"):
            models.assert_same(run(model), run(stock))


def test_what_has_no_steps_refuses_a_cache():
    for target in (make_model("flux").transformer_blocks[0], models.make_vae("kl")):
        with pytest.raises(sd_npu.UnsupportedError, match="cache needs a pipeline or a transformer"):
            sd_npu.accelerate(target, cache="fast")
    with pytest.raises(sd_npu.OptionError, match="unknown option 'cache'"):
        sd_npu.Backend(cache="fast")


def test_on_trained_weights_it_beats_fewer_steps():
    pipe = diffusers.FluxPipeline.from_pretrained(sd_npu.tiny_flux_path()).to(models.DEVICE)

    def generate(steps):
        request = {"height": 64, "width": 64, "max_sequence_length": 32, "output_type": "pt"}
        prompts = ["a red circle", "a blue square left of a yellow triangle", "a white triangle above a green circle"]
        return pipe(prompts, num_inference_steps=steps, generator=torch.Generator().manual_seed(0), **request).images

    want, fewer = generate(28), generate(14)
    accelerate(pipe, cache="balanced")
    assert psnr(generate(28), want) > psnr(fewer, want) + 6
    assert summary(pipe)["cache"] == {"computed": 14, "skipped": 14}
