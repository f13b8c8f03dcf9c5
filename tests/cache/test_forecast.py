"""The plan and the forecast, on numbers whose right answer is known."""

import math
from itertools import pairwise

import pytest
import torch

import sd_npu
from sd_npu.features.cache.budget import StepBudget
from sd_npu.features.cache.forecast import Forecaster
from sd_npu.options.cache import PRESETS


def computed(settings, steps, error_at=lambda step: 0.0):
    plan = StepBudget(settings, steps)
    plan.computed.append(0)
    while plan.computed[-1] < steps - 1:
        plan.computed.append(plan.next_step(error_at(plan.computed[-1])))
    return plan.computed


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_meets_its_aim_with_a_dense_start_and_even_gaps(preset):
    settings = PRESETS[preset]
    for steps in range(18, 120):
        chosen, dense = computed(settings, steps), max(2, round(settings.dense * steps))
        gaps = [end - start for start, end in pairwise(chosen[dense - 1 :])]
        assert (chosen[:dense], chosen[-1]) == (list(range(dense)), steps - 1)
        assert len(chosen) == int(steps / settings.speedup)
        assert max(gaps) - min(gaps) <= 1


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


@pytest.mark.parametrize(("curvature", "pays_back", "exact"), [(0, False, True), (3, True, True), (3, False, False)])
def test_a_line_is_forecast_exactly_and_a_parabola_is_paid_back_exactly(curvature, pays_back, exact):
    sigmas = (torch.linspace(1, 0, 13, dtype=torch.float64) ** 0.7).tolist()
    a, b, c = torch.randn(3, 2, 5, dtype=torch.float64)
    branch, ours, stock = Forecaster(), 0, 0
    for step, (sigma, end) in enumerate(pairwise(sigmas)):
        velocity, stride = 1e3 + a + b * sigma + curvature * c * sigma**2, end - sigma
        told = stride if pays_back else 0  # a step of no length can pay nothing back
        given = branch.record(velocity, sigma, told)[0] if step in (0, 1, 4, 6, 11) else branch.forecast(sigma, told)
        ours, stock = ours + stride * given, stock + stride * velocity
        velocity.zero_()  # as a graph that reuses its buffer would
    assert torch.allclose(ours, stock, rtol=0, atol=1e-6) == exact


def test_a_wild_miss_is_hardly_paid_back():
    branch, flat = Forecaster(), torch.ones(2, 4)
    for sigma in (1.0, 0.9):
        branch.record(flat, sigma, -0.1)
    branch.forecast(0.8, -0.1)
    mild, wild = branch.record(flat * torch.tensor([[1.03], [-1.0]]), 0.7, -0.1)[0][:, 0].tolist()
    assert (mild, wild) == pytest.approx((1.04, -1.0), abs=2e-3)


def test_the_error_is_the_worst_samples():
    branch, flat = Forecaster(), torch.ones(2, 4)
    assert [branch.record(flat, sigma, -0.1)[1] for sigma in (1.0, 0.9)] == [None, 0]
    assert branch.record(flat * torch.tensor([[1.0], [2.0]]), 0.8, -0.1)[1] == pytest.approx(0.5)


@pytest.mark.parametrize("given", [{"speedup": 0.5}, {"speedup": "2"}, {"dense": 3}, {"tolerance": math.nan}], ids=str)
def test_a_bad_setting_is_named(given):
    with pytest.raises(sd_npu.OptionError, match=next(iter(given))):
        sd_npu.Cache(**given)
