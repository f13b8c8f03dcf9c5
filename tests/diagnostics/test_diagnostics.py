import math

import pytest
import torch

from sd_npu.diagnostics import meters, metrics, workloads
from sd_npu.diagnostics.step_inputs import step_inputs
from tests import models


def test_psnr_is_computed_in_floating_point():
    black = torch.zeros(4, 4, 3)
    assert metrics.psnr(black + 0.1, black) == pytest.approx(20)
    assert metrics.psnr(black, black + 1) == 0
    assert metrics.psnr(black, black) == math.inf


def test_ssim_on_images_whose_score_is_known():
    grey, noisy = torch.full((3, 16, 16), 0.5), torch.rand(3, 16, 16)
    assert metrics.ssim(noisy, noisy) == pytest.approx(1)
    assert metrics.ssim(grey, grey / 2) == pytest.approx((2 * 0.5 * 0.25 + 1e-4) / (0.5**2 + 0.25**2 + 1e-4))
    assert metrics.ssim(noisy, 1 - noisy) < -0.9


def test_the_peak_is_that_of_the_call_alone(device):
    def hold(megabytes):
        return meters.peak_bytes_of(lambda: torch.ones(megabytes * 250_000, device=device), device) / 1e6

    assert 190 < hold(200) < 230
    assert 45 < hold(50) < 80


@pytest.mark.slow
def test_a_real_width_model_runs_on_its_inputs(device):
    model = workloads.real_width_model("sd3", device, torch.float32)
    inputs = step_inputs(model, 2, 3)
    assert inputs["encoder_hidden_states"].shape == (2, 333, 4096)
    inputs["encoder_hidden_states"] = inputs["encoder_hidden_states"][:, :8]
    want = models.run(model, inputs)
    assert want.shape == (2, 16, 4, 6)
    models.assert_same(models.run(models.accelerate(model), inputs), want)


def test_a_call_is_made_even_where_its_memory_cannot_be_read(monkeypatch, tmp_path):
    monkeypatch.setattr(meters, "Path", lambda path: tmp_path / path.lstrip("/"))  # a system with no /proc
    calls = []
    assert (meters.peak_bytes_of(lambda: calls.append(1), torch.device("cpu")), calls) == (None, [1])
