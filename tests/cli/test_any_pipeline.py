"""The commands on pipelines that have no family, which are driven by their signatures."""

import shutil

import pytest
import torch
from PIL import Image

from tests import saved_pipelines
from tests.commands import QUICK, assert_matches_stock, assert_refused

EXACT = ("--dtype", "fp32", "--compare")


def test_an_unconditional_model_with_all_its_files_in_one_folder(command, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("sd_npu.loading.pipeline.pick_dtype", lambda device: torch.bfloat16)  # as on a card
    flat = shutil.copytree(folder("unconditional"), tmp_path / "flat")
    for part in ("unet", "scheduler"):
        shutil.copytree(flat / part, flat, dirs_exist_ok=True)
        shutil.rmtree(flat / part)
    assert_matches_stock(command("generate", "--model", flat, *QUICK, "--scheduler", "ddim", "--compare"))
    assert Image.open("out.png").size == (8, 8)


def test_stable_diffusion_redraws_with_another_scheduler_and_the_cache(command, folder, photo):
    start = ("generate", "a red circle", "--model", folder("sd"), "--size", "48x32", "--compile", "false")
    assert_matches_stock(command(*start, "--image", photo, "--steps", 4, "--scheduler", "euler", *EXACT))
    status, out, err = command(*start, "--steps", 12, "--scheduler", "dpm++", "--cache", "balanced")
    assert (status, "No step is skipped" in out + err, "steps computed" in out) == (0, False, True)
    assert Image.open("out.png").size == (48, 32)


def test_a_transformer_is_generated_at_the_size_that_was_asked_for(command, folder):
    assert_matches_stock(command("generate", "x", "--model", folder("pixart"), "--size", "48x32", *QUICK, *EXACT))
    assert Image.open("out.png").size == (48, 32)


def test_a_part_that_was_saved_as_none(command, tmp_path):
    pipe = saved_pipelines.sd3()
    pipe.register_modules(text_encoder_3=None, tokenizer_3=None)
    pipe.save_pretrained(tmp_path / "model")
    assert_matches_stock(command("generate", "x", "--model", tmp_path / "model", "--size", 32, *QUICK, *EXACT))


@pytest.mark.slow
def test_tune_needs_no_prompt_either(command, folder):
    status, out, err = command(
        "tune", "--model", folder("unconditional"), "--scheduler", "ddim", "--steps", 10, "--compile", "false"
    )
    assert status == 0, err
    assert "balanced" in out


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("unconditional", ["a cat"], "takes no prompt"),
        ("unconditional", ["--size", 16], "generates only at 8x8"),
        ("unconditional", ["--scheduler", "euler"], "cannot use euler"),
        ("unconditional", ["--dtype", "bf16"], "cannot return an image in bfloat16"),
        ("sd", [], "needs a prompt"),
        ("wan", ["a cat", "--scheduler", "ddim"], "is a flow model"),
    ],
)
def test_bad_input_ends_in_one_line(command, folder, name, arguments, cause):
    assert_refused(command("generate", "--model", folder(name), *arguments), cause)
