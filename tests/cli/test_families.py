"""The commands on Wan and Qwen-Image, from text to decoded frames."""

import json
from dataclasses import replace

import diffusers
import imageio_ffmpeg
import numpy as np
import pytest
import torch
from PIL import Image

import sd_npu
from sd_npu.generation.request import build_request
from sd_npu.loading.source import ModelSource
from tests import commands
from tests.commands import QUICK, assert_matches_stock, assert_refused, json_of
from tests.server.test_media import CLEAN, VARIANTS

SMALL = ("--size", "64x32", "--dtype", "fp32", *QUICK)


def test_text_to_video_with_two_offloaded_transformers(command, folder):
    video = ("--frames", 9, "--fps", 12, "--offload", "--compare")
    assert_matches_stock(command("generate", "a red circle", "--model", folder("wan"), *SMALL, *video))
    facts, *frames = imageio_ffmpeg.read_frames("out.mp4")
    assert (facts["fps"], facts["size"], len(frames)) == (12, (64, 32), 9)


@pytest.mark.parametrize("name", ["wan image to video", "wan ti2v"])
def test_image_to_video(command, folder, photo, name):
    video = ("--image", photo, "--frames", 5, "-o", "动画.gif", "--compare")
    assert_matches_stock(command("generate", "a red circle", "--model", folder(name), *SMALL, *video))
    assert (Image.open("动画.gif").size, Image.open("动画.gif").n_frames) == ((64, 32), 5)


def test_qwen_image_generates_and_redraws(command, folder, photo):
    images = []
    for extra in ((), ("--negative-prompt", "blurred"), ("--image", photo, "--strength", 0.5)):
        assert_matches_stock(
            command("generate", "红色的圆", "--model", folder("qwen-image"), *SMALL, "--compare", *extra)
        )
        images.append(Image.open("out.png").tobytes())
    assert len(set(images)) == 3


def test_a_turned_image_gives_what_an_upright_one_gives(command, tmp_path):
    stored, options, _ = VARIANTS["rotated left"]
    stored.save(tmp_path / "turned.png", exif=options["exif"])
    CLEAN.save(tmp_path / "upright.png")
    results = []
    for name in ("turned.png", "upright.png"):
        assert command("generate", "a red circle", *QUICK, "--image", tmp_path / name)[0] == 0
        results.append(np.asarray(Image.open("out.png")))
    assert np.array_equal(*results)
    assert results[0].shape == (56, 72, 3)


@pytest.mark.parametrize(
    ("name", "arguments", "cause"),
    [
        ("wan", ["--frames", 6], "try 5"),
        ("wan", ["-o", "out.png"], ".mp4"),
        ("wan", ["--image", "PHOTO"], "takes no --image"),
        ("wan", ["--image", "nothing.png"], "nothing.png: there is no such file"),
        ("wan image to video", [], "give --image"),
        ("wan ti2v", ["--size", 48], "multiples of 32"),
        ("qwen-image", ["--frames", 5], "--frames"),
        ("qwen-image", ["-o", "out.mp4"], ".png"),
        ("qwen-image", ["--strength", 0.5], "takes no --strength"),
    ],
)
def test_bad_input_ends_in_one_line(command, folder, photo, name, arguments, cause):
    arguments = [photo if x == "PHOTO" else x for x in arguments]
    assert_refused(command("generate", "a red circle", "--model", folder(name), *arguments), cause)


@pytest.mark.parametrize("name", ["wan", "qwen-image"])
@pytest.mark.parametrize("part", [[], ["--vae"]], ids=["transformer", "VAE"])
def test_bench(command, folder, name, part):
    with torch.compiler.set_stance("force_eager"):  # the compiled contender has its test on Flux
        status, out, err = command(
            "bench", "--model", folder(name), *SMALL[:-2], "--rounds", 1, "--warm", "--json", *part
        )
    assert status == 0, err
    result = json.loads(out)
    assert 0 < result["results"][-1]["error_vs_stock"] < 1e-5
    assert result["frames"] == (5 if name == "wan" else None)


@pytest.mark.parametrize(
    ("name", "kinds"),
    [pytest.param("wan", {"host sync"}, marks=pytest.mark.slow), ("qwen-image", {"host sync", "complex"})],
)
def test_audit(folder, name, kinds):
    result = json_of(commands.forked_command("audit", folder(name), "--size", 32, "--json"))
    assert result["complete"], result["not_checked"]
    assert {problem["kind"] for problem in result["problems"]} == kinds
    assert "aten.conv3d.default" in {operator["name"] for operator in result["operators"]}


def source_of(pipeline):
    toy = ModelSource.inspect(str(sd_npu.tiny_flux_path()), "huggingface")
    return replace(toy, pipeline=pipeline)


def test_kontext_generates_the_size_that_was_asked_for():
    pipe = diffusers.FluxKontextPipeline.from_pretrained(sd_npu.tiny_flux_path())
    request = build_request(source_of(type(pipe)), (48, 32), None, prompt="a red circle", num_inference_steps=1)
    assert pipe(**request, max_sequence_length=8).images[0].size == (48, 32)


@pytest.mark.parametrize("pipeline", ["FluxFillPipeline", "QwenImageLayeredPipeline"])
def test_a_pipeline_that_lacks_an_input_or_makes_layers_is_refused(pipeline):
    with pytest.raises(sd_npu.UnsupportedError, match=f"{pipeline} .* from Python"):
        build_request(source_of(getattr(diffusers, pipeline)), None, CLEAN)


def test_what_would_be_ignored_or_guessed_is_refused(command, tmp_path):
    assert_refused(command("generate", "x", "--negative-prompt", "y", "--guidance", 1), "--guidance above 1")
    for name in ("a", "b"):
        (tmp_path / f"{name}.safetensors").touch()
    assert_refused(command("generate", "x", "--lora", tmp_path), "one of a.safetensors, b.safetensors")
