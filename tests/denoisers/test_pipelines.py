"""Every kind of pipeline, compared with stock at each denoising step."""

import pytest

from tests import models
from tests.models import accelerate, assert_differs, assert_same_at_every_step, denoise, make_model, make_pipeline
from tests.pipelines import CASES, CONTROLNETS, IMAGE, make_case, with_controlnet


def assert_equal_to_stock(pipe, **request):
    want = denoise(pipe, **request)
    assert_same_at_every_step(denoise(accelerate(pipe), **request), want)
    assert all(group["checked"] for group in models.summary(pipe)["blocks"])
    assert not models.summary(pipe)["left_stock"]


@pytest.mark.parametrize("case", CASES)
def test_pipeline(case):
    pipe, request = make_case(case)
    assert_equal_to_stock(pipe, **request)


def test_wans_two_transformers_each_use_their_own_weights():
    pipe = make_pipeline("wan", transformer_2=models.randomise(make_model("wan"), seed=5), boundary_ratio=0.7)
    assert_differs(denoise(pipe), denoise(make_pipeline("wan")))
    assert_equal_to_stock(pipe)
    assert sum(group["count"] for group in models.summary(pipe)["blocks"]) == 4


@pytest.mark.parametrize(("case", "blocks"), zip(CONTROLNETS, (8, 6, 6, 4), strict=True))
def test_a_controlnet_is_accelerated_too_and_still_steers(case, blocks):
    pipe = with_controlnet(case)
    want = denoise(pipe, control_image=IMAGE)
    assert_differs(want, denoise(pipe, control_image=IMAGE, controlnet_conditioning_scale=0.0))
    assert_same_at_every_step(denoise(accelerate(pipe), control_image=IMAGE), want)
    assert sum(group["count"] for group in models.summary(pipe)["blocks"] if group["checked"]) == blocks
