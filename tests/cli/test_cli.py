import json
import os
import resource
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from diffusers import FluxTransformer2DModel
from PIL import Image
from safetensors.torch import load_file, save_file

import sd_npu
from sd_npu.generation import compiling
from sd_npu.loading.source import ModelSource
from sd_npu.options import Options
from tests import models
from tests.commands import QUICK, assert_refused
from tests.loras import make_lora
from tests.test_tiny_flux import shows


@pytest.fixture
def toy(tmp_path):
    return shutil.copytree(sd_npu.tiny_flux_path(), tmp_path / "模型 [copy]")


def test_the_default_path_end_to_end(tmp_path):
    prompt = "a blue square left of a yellow triangle"
    arguments = [sys.executable, "-m", "sd_npu", "generate", prompt, "--compare", "--device", str(models.DEVICE)]
    result = subprocess.run(arguments, cwd=tmp_path, capture_output=True, text=True, check=False)
    assert result.returncode == 0, result.stderr
    assert shows(Image.open(tmp_path / "out.png"), prompt)
    assert Image.open(tmp_path / "out.compare.png").size == (130, 64)
    assert "toy" in result.stderr
    assert "warning" not in result.stderr
    assert "6 attention" in result.stdout
    assert "uncompiled, checked" in result.stdout
    assert ("Nothing was compiled" in result.stderr) == (models.DEVICE.type != "npu")
    assert float(result.stdout.partition("PSNR against stock ")[2].split()[0]) > 30


@pytest.mark.inductor
@pytest.mark.usefixtures("no_inductor")
@pytest.mark.parametrize(
    "why", [("--compile", "blocks"), ("--graph", "inductor"), ("--prompts", "list.txt"), ()], ids=str
)
def test_generate_compiles_when_told_to_for_a_list_or_where_it_pays(command, monkeypatch, why):
    Path("list.txt").write_text("a red circle")
    monkeypatch.setattr(compiling, "COMPILE_SECONDS", 30 if why else 0)
    status, out, err = command("generate", *["a"] * ("--prompts" not in why), "--steps", 1, "--size", 16, *why)
    assert (status, "compiled by inductor, checked" in out, "Nothing was compiled" in err) == (0, True, False)


@pytest.mark.parametrize(
    ("device", "side", "steps", "pays"),
    [
        ("cuda", 1024, 28, False),
        ("cuda", 4096, 28, True),
        ("cpu", 512, 4, False),
        ("cpu", 1024, 28, True),
        ("npu", 64, 1, True),
    ],
)
def test_whether_compiling_pays_follows_from_the_model_and_the_request(toy, device, side, steps, pays):
    config = json.loads((file := toy / "transformer" / "config.json").read_text())
    real = {"num_attention_heads": 24, "attention_head_dim": 128, "num_layers": 19, "num_single_layers": 38}
    file.write_text(json.dumps(config | real))
    source = ModelSource.inspect(str(toy), "huggingface")
    side = side * source.pixels_per_token // 16  # as many tokens as FLUX.1 has at that size
    request = {"width": side, "height": side, "num_inference_steps": steps}
    assert compiling.is_worth_compiling(source, request, SimpleNamespace(type=device), Options()) == pays


def test_seed_size_and_lora_change_the_image(command, tmp_path):
    lora = tmp_path / "my style.safetensors"
    save_file(make_lora(FluxTransformer2DModel.from_pretrained(sd_npu.tiny_flux_path() / "transformer"), 0), lora)

    def image(*arguments):
        assert command("generate", "a [pink] circle", *QUICK, "--dtype", "fp32", *arguments)[0] == 0
        return np.asarray(Image.open("out.png"))

    plain = image()
    assert np.array_equal(image(), plain)
    assert not np.array_equal(image("--seed", 1), plain)
    assert image("--size", "96x32").shape == (32, 96, 3)
    assert np.abs(image("--lora", lora).astype(int) - plain).mean() > 2
    assert np.abs(image("--lora", lora, "--lora-scale", 0).astype(int) - plain).mean() < 0.5


def test_a_folder_and_every_option(command, toy):
    options = ("--graph", "none", "--kernels", "torch", "--gelu", "fast", "--no-verify", "--compile", "model")
    status, out, err = command(
        "generate",
        "x",
        "--model",
        toy,
        "--size",
        32,
        "--steps",
        1,
        "--dtype",
        "fp32",
        "--guidance",
        2,
        "-o",
        "圆.JPG",
        *options,
    )
    assert status == 0
    assert "compile='model', graph='none', kernels='torch', gelu='fast', verify=False" in out
    assert "--guidance has no effect" in err
    assert Image.open("圆.JPG").format == "JPEG"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--colour", "red"], "--colour"),
        (["--graph", "cudagraphs"], "'cudagraphs'"),
        (["--graph", "inductor", "--compile", "false"], "needs compile"),
        (["--steps", "0"], "--steps"),
        (["--guidance", "nan"], "finite"),
        (["--size", "big"], "bad size 'big'"),
        (["--size", "0"], "bad size"),
        (["--size", "99999"], "up to 8192"),
        (["--size", "70x64"], "multiples of 8; try 72x64"),
        (["--model", "./nowhere"], "'./nowhere' was not found"),
        (["--model", "."], "no model_index.json"),
        (["--model", "nobody/nothing"], "nobody/nothing"),
        (["--lora", "styles/none.safetensors"], "was not found"),
        (["--device", "tpu"], "unknown device"),
        (["-o", "out.txt"], "must end in"),
        (["-o", "missing/out.png"], "no folder missing"),
    ],
)
def test_bad_input_ends_in_one_line(command, arguments, cause):
    assert_refused(command("generate", "a red circle", *arguments), cause)


def test_bad_models_end_in_one_line(command, toy):
    def generate():
        return command("generate", "a red circle", "--model", toy, "--size", 64, *QUICK)

    weights = toy / "transformer" / "diffusion_pytorch_model.safetensors"
    tensors = load_file(weights)
    save_file(tensors | {"proj_out.bias": tensors["proj_out.bias"] * float("nan")}, weights)
    status, _, err = generate()
    assert (status, os.listdir()) == (1, [])
    assert "non-finite" in err
    weights.write_bytes(weights.read_bytes()[:999])
    assert_refused(generate(), "cut short or damaged")
    weights.unlink()
    torch.save(tensors, weights.with_suffix(".bin"))  # a pickle must never be opened
    assert_refused(generate(), "safetensors")
    (toy / "model_index.json").write_text('{"_class_name": "StableDiffusionPipeline", "vae": ["diffusers", "VAE"]}')
    assert_refused(generate(), "StableDiffusionPipeline with no transformer or UNet")
    (toy / "model_index.json").write_text("{")
    assert_refused(generate(), "cannot read model")


def test_bad_loras_end_in_one_line(command, tmp_path):
    (tmp_path / "a.bin").write_bytes(b"pickle")
    (tmp_path / "b.safetensors").write_bytes(b"half a downl")
    save_file({f"unet.a.lora_{half}.weight": torch.ones(2, 2) for half in "AB"}, tmp_path / "c.safetensors")
    save_file(make_lora(models.make_model("flux"), 0), tmp_path / "d.safetensors")
    causes = {
        "a.bin": "must be a .safetensors",
        "b.safetensors": "damaged",
        "c.safetensors": "no weights for any layer",
        "d.safetensors": "cannot load LoRA",
    }
    for name, cause in causes.items():
        assert_refused(command("generate", "a red circle", *QUICK, "--lora", tmp_path / name), cause)


def test_no_room_is_found_before_loading_and_spares_the_old_image(tmp_path):
    (tmp_path / "out.png").write_text("earlier")
    script = "import atexit, sys; atexit.register(lambda: print('torch' in sys.modules)); import sd_npu.__main__"
    result = subprocess.run(
        [sys.executable, "-B", "-c", script, "generate", "a red circle"],
        cwd=tmp_path,
        capture_output=True,
        text=True,
        check=False,
        preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)),
    )
    assert (result.returncode, result.stdout) == (1, "False\n")
    assert result.stderr == "error: cannot write out.png: File too large\n"
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {"out.png": "earlier"}


@pytest.mark.inductor
@pytest.mark.slow
def test_bench(command, toy):
    arguments = ("--model", toy, "--size", 64, "--rounds", 2, "--warm", "--float64", "--dtype", "fp32")
    status, out, _ = command("bench", *arguments, "--json")
    assert status == 0
    result = json.loads(out)
    assert [row["name"] for row in result["results"]] == ["eager diffusers", "torch.compile", "sd_npu"]
    assert [row["error_vs_stock"] > 0 for row in result["results"]] == [False, True, True]
    assert all(0 < row["error_vs_float64"] < 1e-4 for row in result["results"])
    assert result["report"]["compiles"] == 2
    tokens, width = 64 + 512, 128
    in_blocks = 6 * (24 * tokens * width**2 + 4 * tokens**2 * width)
    assert in_blocks < result["matmul_flops"] < 1.01 * in_blocks
    assert "matrix products alone" in command("bench", *arguments)[1]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--size", "500"], "multiples of 16"),
        (["--family", "sdxl"], "'sdxl'"),
        (["--family", "sd3", "--model", "."], "not both"),
        (["--suite", "--quantize", "int8"], "takes no --quantize"),
        (["--suite", "--family", "sd3"], "flux, qwen-image, wan"),
        (["--suite", "--frames", 4], "frames"),
        (["--suite", "-o", "suite.txt"], ".json"),
        (["-o", "result.json"], "--suite"),
    ],
)
def test_bad_bench_input_ends_in_one_line(command, arguments, cause):
    assert_refused(command("bench", "--warm", *arguments), cause)
