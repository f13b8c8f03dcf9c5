"""The bundled model generates what it is asked for. The images are judged by geometry, not by another model."""

import random
import subprocess
import sys

import numpy as np
import pytest
import torch
from diffusers import FluxPipeline

import sd_npu
from pipelines.tiny_flux import shapes
from sd_npu.diagnostics.metrics import psnr
from tests import models
from tests.marks import slow

PALETTE = np.array([shapes.GROUND, *shapes.COLOURS.values()])


def shape_of(pixels):
    """By how much of its bounding box it fills: 1, pi / 4 or 1 / 2."""
    rows, columns = np.nonzero(pixels)
    filled = len(rows) / ((np.ptp(rows) + 1) * (np.ptp(columns) + 1))
    return "square" if filled > 0.89 else "circle" if filled > 0.67 else "triangle"


def shows(image, caption):
    image = np.asarray(image, dtype=float)
    distances = np.linalg.norm(image[:, :, None] - PALETTE, axis=-1)
    lit = distances[..., 0] > 110
    words = caption.split()
    areas = [np.ones_like(lit)]
    if len(words) > 3:
        axis, named_first_leads = shapes.RELATIONS[" ".join(words[3:-3])]
        leading = np.indices(lit.shape)[1 - axis] < shapes.SIZE // 2
        areas = [leading, ~leading] if named_first_leads else [~leading, leading]
    for area, (colour, shape) in zip(areas, (words[1:3], words[-2:]), strict=False):
        pixels = lit & area
        if pixels.sum() < 100 or shape_of(pixels) != shape:
            return False
        if np.median(distances[pixels, 1 + list(shapes.COLOURS).index(colour)]) > 30:
            return False
    return bool((distances.min(-1) > 40).mean() < 0.06)  # crisp: only edges lie between the colours


@pytest.fixture(scope="module")
def pipe():
    pipe = FluxPipeline.from_pretrained(sd_npu.tiny_flux_path()).to(models.DEVICE)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, prompts, seed=0, **options):
    return pipe(prompts, height=64, width=64, generator=torch.Generator().manual_seed(seed), **options).images


def test_the_judge_knows_right_from_wrong():
    scenes = [shapes.scene(random.Random(seed)) for seed in range(60)]
    assert all(shows(image, caption) for image, caption in scenes)
    for swap in (
        ("circle", "square"),
        ("triangle", "circle"),
        ("red", "purple"),
        ("left", "right"),
        ("above", "below"),
    ):
        assert not any(shows(image, caption.replace(*swap)) for image, caption in scenes if swap[0] in caption)


@pytest.mark.slow
def test_it_follows_prompts(pipe):
    captions = [shapes.scene(random.Random(10**6 + seed))[1] for seed in range(32)]
    images = generate(pipe, captions, max_sequence_length=32)
    assert sum(map(shows, images, captions)) >= 30


@pytest.mark.parametrize("prompt", [*slow("a red circle"), "a blue square left of a yellow triangle"])
def test_with_the_pipelines_defaults_seeds_differ_and_acceleration_changes_nothing_visible(pipe, prompt):
    first, second = (torch.from_numpy(generate(pipe, prompt, seed, output_type="np")[0]) for seed in (0, 1))
    assert shows(255 * first.numpy(), prompt)
    assert shows(255 * second.numpy(), prompt)
    assert psnr(first, second) < 28
    ours = generate(models.accelerate(pipe), prompt, output_type="np")[0]
    sd_npu.restore(pipe)
    assert psnr(torch.from_numpy(ours), first) > 70


def test_it_is_small_and_holds_only_safetensors_and_text():
    files = [file for file in sd_npu.tiny_flux_path().rglob("*") if file.is_file()]
    assert sum(file.stat().st_size for file in files) <= 15e6
    assert {file.suffix for file in files} == {".safetensors", ".json", ".md"}


@pytest.mark.cpu_only
@pytest.mark.slow
def test_the_training_script_writes_a_pipeline_and_resumes_to_the_same_weights(tmp_path):
    def train(name):
        folders = ["--out", tmp_path / name, "--checkpoints", tmp_path / "checkpoints"]
        sizes = ["--vae-steps", "2", "--steps", "2", "--polish-steps", "1", "--images", "50", "--no-compile"]
        subprocess.run([sys.executable, "-m", "pipelines.tiny_flux.train", *folders, *sizes], check=True)
        pipe = FluxPipeline.from_pretrained(tmp_path / name)
        assert pipe.text_encoder.dtype == pipe.text_encoder_2.dtype == pipe.transformer.dtype
        return pipe.transformer.proj_out.weight

    trained = train("first")
    assert trained.abs().sum() > 0  # it starts at zero
    assert torch.equal(train("resumed"), trained)
