"""Which offload groups stay on the device."""

import random
from itertools import pairwise

import pytest

import sd_npu
from sd_npu.features.memory.plan import SLOTS, Size, Stage, plan_for
from sd_npu.options.memory import spelt, to_bytes


def stage(name, sizes, is_denoiser=True, activations=0):
    return Stage(is_denoiser, {(name, i): Size(x, x) for i, x in enumerate(sizes)}, activations)


def staying(plan, name):
    return sorted(index for owner, index in plan.resident if owner == name)


@pytest.mark.parametrize(
    ("given", "count"),
    [
        ("30GB", 30 * 10**9),
        (" 29.5 GiB", 59 * 2**29),
        ("6g", 6 * 10**9),
        ("512MB", 512 * 10**6),
        (4096, 4096),
        (3e9, 3 * 10**9),
    ],
)
def test_amounts(given, count):
    assert to_bytes(given) == count


@pytest.mark.parametrize(
    "given", [30, "30", "-1GB", "0GB", "lots", True, "3 furlongs", float("nan"), float("inf"), [], ""]
)
def test_what_is_no_amount(given):
    with pytest.raises(sd_npu.OptionError, match="no amount of memory"):
        sd_npu.accelerate(None, memory=given)


def test_a_spelt_amount_is_enough_and_at_most_a_hundredth_more():
    pick = random.Random(0)
    for count in (int(10 ** pick.uniform(3, 13)) for _ in range(500)):
        assert count <= to_bytes(spelt(count)) <= 1.0101 * count


def test_as_many_stay_as_fit_evenly_spread_and_more_room_only_adds():
    pick = random.Random(0)
    for _ in range(60):
        sizes = [680] * pick.randint(0, 19) + [283] * pick.randint(4, 38)
        model, before = stage("model", sizes, activations=pick.randint(0, 3000)), []
        least = 100 + model.activations + model.least
        for budget in range(least, least + sum(sizes), 450):
            plan = plan_for(model, [model], {}, 100, budget)
            kept = staying(plan, "model")
            assert plan.peak == 100 + model.activations + sum(sizes[x] for x in kept) + SLOTS * plan.slot <= budget
            assert set(before) <= set(kept)
            assert len(kept) == len(sizes) or budget - plan.peak < max(sizes)
            gaps = [b - a for a, b in pairwise([*kept, len(sizes)])]
            assert not kept or (kept[0] == 0 and max(gaps) <= 2 * len(sizes) / len(kept) + 1)
            before = kept


def test_idle_models_leave_before_a_block_does_and_text_encoders_before_experts():
    high, low, text = stage("high", [10] * 8), stage("low", [10] * 8), stage("text", [10] * 4, is_denoiser=False)
    stages = [text, high, low]
    there = {group: True for x in stages for group in x.sizes}

    def counts(budget):
        plan = plan_for(high, stages, there, 0, budget)
        return [len(staying(plan, name)) for name in ("high", "low", "text")]

    assert list(map(counts, (200, 180, 120, 80, 70))) == [[8, 8, 4], [8, 8, 2], [8, 4, 0], [8, 0, 0], [5, 0, 0]]


def test_a_text_encoder_is_streamed_past_the_blocks_that_stay():
    model, text = stage("model", [10] * 8, activations=30), stage("text", [10] * 6, is_denoiser=False, activations=5)
    there = {group: group in plan_for(model, [model], {}, 0, 100).resident for group in model.sizes}
    plan = plan_for(text, [model, text], there, 0, 100)
    assert (staying(plan, "text"), len(staying(plan, "model"))) == ([], sum(there.values()))
    assert len(staying(plan_for(text, [model, text], there, 0, 170), "text")) == 6
