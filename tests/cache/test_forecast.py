"""The plan and the forecast, on numbers whose right answer is known."""

import math
from itertools import pairwise

import pytest
import torch

import sd_npu
from sd_npu.features.cache.budget import StepBudget
from sd_npu.features.cache.forecast import Forecaster
from sd_npu.features.cache.noise_schedule import NoiseSchedule
from sd_npu.options.cache import PRESETS


def computed(settings, steps, error_at=lambda step: 0.0, guidance=1):
    plan = StepBudget(settings, steps)
    plan.allow_for(guidance)
    plan.computed.append(0)
    while (step := plan.next_step(error_at(plan.computed[-1]))) < steps:
        plan.computed.append(step)
    return plan.computed


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_meets_its_aim_with_a_dense_start_and_gaps_that_never_shrink(preset):
    settings = PRESETS[preset]
    for steps in range(18, 120):
        chosen, dense = computed(settings, steps), max(1, round(settings.dense * steps))
        gaps = [end - start for start, end in pairwise(chosen[dense - 1 :])]
        assert chosen[:dense] == list(range(dense))
        assert len(chosen) == int(steps / settings.speedup)
        assert gaps == sorted(gaps)
        assert max(*gaps, steps - chosen[-1]) - min(gaps) <= 1


def test_strong_guidance_moves_steps_to_where_the_layout_is_decided():
    assert computed(PRESETS["fast"], 28, lambda step: 0.7, guidance=4) == [0, 3, 5, 7, 9, 11, 14, 17, 20, 23, 26]
    assert len(computed(PRESETS["fast"], 28, lambda step: 9.0, guidance=4)) > 20
    for settings in (PRESETS["quality"], PRESETS["balanced"], sd_npu.Cache(speedup=3, schedule=[0, 4, 9], steps=15)):
        assert computed(settings, 28, guidance=4) == computed(settings, 28)
    for steps in range(10, 120):
        plain, guided = (len(computed(PRESETS["fast"], steps, guidance=x)) for x in (1.5, 7))
        assert plain <= guided <= plain + 2


def test_a_schedule_is_followed_stretched_and_still_guarded():
    settings = sd_npu.Cache(schedule=[7, 0, 1, 3, 12], steps=15)
    assert computed(settings, 15) == [0, 1, 3, 7, 12]
    assert computed(settings, 30) == [0, 1, 2, 6, 14, 24]
    assert computed(settings, 15, lambda step: 9.0 * (step == 7)) == [0, 1, 3, 7, 8, 12]
    assert eval(f"sd_npu.{settings!r}") == settings


@pytest.mark.parametrize("steps", [1, 2, 4, 8, 9])
def test_a_distilled_model_skips_nothing(steps):
    assert computed(PRESETS["fast"], steps) == list(range(steps))


def test_a_large_error_shortens_the_gap_and_the_aim_gives_way():
    calm = computed(PRESETS["fast"], 50)
    rough = computed(PRESETS["fast"], 50, lambda step: 4.0 * (15 <= step < 30))
    first = next(step for step in calm if step >= 15)
    assert set(range(first, 31)) < set(rough)
    assert len(rough) > len(calm)
    assert computed(PRESETS["fast"], 50, lambda step: math.nan) == list(range(50))


SIGMAS = (torch.linspace(1, 0, 13, dtype=torch.float64) ** 0.7).tolist()


def integrate(velocity, steps=(0, 1, 4, 6, 11), levels=SIGMAS):
    """Where Euler's steps end, if only these are computed."""
    schedule = NoiseSchedule(SIGMAS, levels)
    forecaster, x = Forecaster(schedule), torch.ones(2, 5, dtype=torch.float64)
    for step, sigma in enumerate(SIGMAS[:-1]):
        exact = velocity(x, sigma)
        x = x + schedule.stride(step) * (
            forecaster.record(exact, step)[0] if step in steps else forecaster.forecast(step)
        )
        exact.zero_()  # as a graph that reuses its buffer would
    return x


@pytest.mark.parametrize("curvature", [0, 3])
def test_a_line_is_forecast_exactly_and_a_parabola_is_paid_back_exactly(curvature):
    a, b, c = torch.randn(3, 2, 5, dtype=torch.float64)
    rising = [1 - x for x in SIGMAS]  # for which the output is not taken to answer to the latent
    ends = (
        integrate(lambda _, x: 1e3 + a + b * x + curvature * c * x**2, steps, rising)
        for steps in ((0, 1, 4, 6, 11), range(12))
    )
    assert torch.allclose(*ends, rtol=0, atol=1e-6)


def test_what_the_model_takes_out_itself_is_not_paid_back_twice(monkeypatch):
    def miss():
        ends = (
            integrate(lambda x, sigma: 100 + 0.75 * (x - 100 * sigma + 99) / sigma + sigma**2, steps)
            for steps in ((0, 1, 4, 8, 11), range(12))
        )
        return torch.dist(*ends)

    allowing_for_it = miss()
    monkeypatch.setattr("sd_npu.features.cache.noise_schedule._PULL", 0)
    assert allowing_for_it < 0.5 * miss()


def test_a_wild_miss_is_hardly_paid_back():
    levels, flat = [0.0, 0.1, 0.2, 0.3, 0.4], torch.ones(2, 4)
    forecaster = Forecaster(NoiseSchedule(levels, levels))
    for step in (0, 1):
        forecaster.record(flat, step)
    forecaster.forecast(2)
    mild, wild = forecaster.record(flat * torch.tensor([[1.03], [-1.0]]), 3)[0][:, 0].tolist()
    assert (mild, wild) == pytest.approx((1.04, -1.0), abs=2e-3)


def test_the_error_is_the_worst_samples():
    forecaster, flat = Forecaster(NoiseSchedule(SIGMAS, SIGMAS)), torch.ones(2, 4)
    assert (forecaster.record(flat, 0)[1], forecaster.record(flat, 1)[1][0]) == (None, 0)
    assert forecaster.record(flat * torch.tensor([[1.0], [2.0]]), 2)[1][0] == pytest.approx(0.5)


@pytest.mark.parametrize("rule", range(3))
def test_the_rule_that_would_have_been_right_is_chosen(rule):
    schedule = NoiseSchedule(SIGMAS, SIGMAS)
    forecaster, steps, direction = Forecaster(schedule), (0, 5, 10), torch.randn(2, 4, dtype=torch.float64)
    outputs = [direction * (sigma, step, math.log(sigma))[rule] for step, sigma in enumerate(SIGMAS[:-1])]
    figures = [forecaster.record(outputs[step], step)[1] for step in steps][-1]
    schedule.choose(schedule.losses(steps, *figures[1:].tolist()))
    assert torch.allclose(forecaster.forecast(11), outputs[11])


@pytest.mark.parametrize(
    "given",
    [
        {"speedup": 0.5},
        {"speedup": "2"},
        {"dense": 3},
        {"tolerance": math.nan},
        {"schedule": [0, 2]},
        {"schedule": [1], "steps": 4},
        {"schedule": [0, 4], "steps": 4},
    ],
    ids=str,
)
def test_a_bad_setting_is_named(given):
    with pytest.raises(sd_npu.OptionError, match=next(iter(given))):
        sd_npu.Cache(**given)
