"""The scripts in pipelines/, on tiny models."""

import runpy
import sys
from pathlib import Path

import imageio_ffmpeg
import numpy as np
import pytest
from diffusers import FluxTransformer2DModel
from PIL import Image
from safetensors.torch import save_file

import sd_npu
from tests import saved_pipelines, todays_pipelines
from tests.loras import make_lora
from tests.ranks import on_ranks
from tests.test_tiny_flux import shows

SCRIPTS = Path(__file__).parents[1] / "pipelines"
VIDEO = ("--width", 48, "--height", 32, "--frames", 5, "--steps", 2)


@pytest.fixture
def script(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", [name, *map(str, arguments)])
        try:
            runpy.run_path(str(SCRIPTS / name), run_name="__main__")
        except SystemExit as stopped:
            if stopped.code:
                raise
        return capsys.readouterr().out

    return run


@pytest.mark.usefixtures("no_inductor")
class TestScripts:
    def test_flux(self, script):
        report = script(
            "flux.py", "--prompt", "a red circle", "--model", sd_npu.tiny_flux_path(), "--size", 64, "--steps", 6
        )
        assert shows(Image.open("out.png"), "a red circle")
        assert "6 attention" in report

    @pytest.mark.parametrize(("name", "family"), [("sd3.py", "sd3"), ("qwen_image.py", "qwen-image")])
    def test_other_images(self, script, name, family):
        report = script(name, "--model", saved_pipelines.save(family, "model"), "--size", 32, "--steps", 2)
        assert Image.open("out.png").size == (32, 32)
        assert ("checked" in report, "left stock" in report) == (True, False)

    def test_wan(self, script):
        assert "checked" in script("wan.py", "--model", saved_pipelines.save("wan", "model"), *VIDEO)
        assert imageio_ffmpeg.count_frames_and_secs("out.mp4")[0] == 5

    def test_z_image(self, script):
        report = script("z_image.py", "--model", todays_pipelines.save("z-image", "model"), "--size", 32, "--steps", 2)
        assert Image.open("out.png").size == (32, 32)
        assert ("checked" in report, "left stock" in report) == (True, False)

    @pytest.mark.slow
    def test_ltx2(self, script):
        video = ("--width", 64, "--height", 32, "--frames", 9, "--steps", 2)
        assert "checked" in script("ltx2.py", "--model", todays_pipelines.save("ltx-2", "model"), *video)
        facts, *frames = imageio_ffmpeg.read_frames("out.mp4")
        assert (facts["fps"], facts["size"], facts["audio_codec"], len(frames)) == (24, (64, 32), "aac", 9)

    @pytest.mark.cpu_only
    def test_several_cards(self, script):
        model = saved_pipelines.save("wan", "model")
        first, second = on_ranks(2, lambda _: script("several_cards.py", "--model", model, *VIDEO))
        assert ("'ulysses': 2" in first, second) == (True, "")
        assert imageio_ffmpeg.count_frames_and_secs("out.mp4")[0] == 5

    def test_lora_swap(self, script):
        transformer = FluxTransformer2DModel.from_pretrained(sd_npu.tiny_flux_path() / "transformer")
        for name, rank in (("a", 4), ("b", 2)):
            save_file(make_lora(transformer, rank, rank), f"{name}.safetensors")
        loras = ("a.safetensors", "b.safetensors", "a.safetensors")
        lines = script("lora_swap.py", *loras, "--model", sd_npu.tiny_flux_path(), "--size", 32, "--steps", 2)
        assert len({line.partition(": ")[2] for line in lines.splitlines()}) == 1
        first, second, third = (np.asarray(Image.open(f"out-{index}.png")).astype(int) for index in range(3))
        assert np.abs(first - third).max() <= 1 < np.abs(first - second).mean()


def test_custom_block(script):
    assert "2 rms_norm, 0 rope, 1 adaln, 1 gated_residual, 1 gelu, 1 attention" in script("custom_block.py")
