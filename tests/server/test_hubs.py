"""The hubs' real clients, against a server on loopback."""

import multiprocessing
import shutil
from concurrent.futures import ProcessPoolExecutor

import pytest
import torch
from safetensors.torch import save_file

import sd_npu
from sd_npu.loading import hubs
from tests import commands, hub_server
from tests.commands import QUICK
from tests.marks import slow

WEIGHTS = "transformer/diffusion_pytorch_model.safetensors"
DUPLICATES = ["flux1-dev.safetensors", "vae/model.fp16.safetensors", "vae/model.bin", "extra/all.safetensors", "a.png"]
both_hubs = pytest.mark.parametrize("hub", ["huggingface", "modelscope"])


@pytest.fixture
def server(tmp_path, monkeypatch):
    toy = shutil.copytree(sd_npu.tiny_flux_path(), tmp_path / "toy")
    for folder in (toy / "extra", tmp_path / "lora"):
        folder.mkdir()
    for name in DUPLICATES:
        (toy / name).write_text(name)
    save_file({"a": torch.ones(1)}, tmp_path / "lora" / "style.safetensors")
    with hub_server.serving({"us/toy": toy, "us/lora": tmp_path / "lora"}) as server:
        settings = dict.fromkeys(("HF_ENDPOINT", "MODELSCOPE_ENDPOINT"), server.address)
        settings |= {
            name: tmp_path / name for name in ("HF_HOME", "HF_HUB_CACHE", "MODELSCOPE_HOME", "MODELSCOPE_CACHE")
        }
        settings |= {"MODELSCOPE_API_MAX_RETRIES": 1, "MODELSCOPE_DOWNLOAD_MAX_RETRIES": 1, "HF_HUB_OFFLINE": 0}
        settings |= {"MODELSCOPE_REPO_TREE_PAGE_MAX_ATTEMPTS": 1}
        for name, value in (settings | {"HF_HUB_DISABLE_TELEMETRY": 1, "NO_PROXY": "127.0.0.1"}).items():
            monkeypatch.setenv(name, str(value))
        yield server


def new_process():
    """The clients read their settings when they are imported."""
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def download(process, name, hub):
    configs = process.submit(hubs.fetch_configs, name, hub).result()
    return process.submit(hubs.fetch_weights, name, hub, configs).result()


def files_in(folder):
    return {str(x.relative_to(folder)): x.read_bytes() for x in folder.rglob("*.*") if x.suffix != ".md"}


@both_hubs
def test_a_broken_download_goes_on_takes_only_the_layout_and_then_needs_no_network(server, hub):
    with new_process() as process:
        server.broken.add(WEIGHTS)
        with pytest.raises(sd_npu.Error, match=r"half finished: transformer.*run this again"):
            download(process, "us/toy", hub)
        server.broken.clear()
        assert files_in(folder := download(process, "us/toy", hub)) == files_in(sd_npu.tiny_flux_path())
        assert len(server.sent) == len(set(server.sent))
        assert not set(server.sent) & set(DUPLICATES)
        with pytest.raises(sd_npu.Error, match="has no us/nothing"):
            download(process, "us/nothing", hub)
        with pytest.raises(sd_npu.Error, match="has no us/nothing"):
            process.submit(hubs.fetch_lora, "us/nothing", hub).result()
        with pytest.raises(sd_npu.Error, match="not a diffusers folder"):
            download(process, "us/lora", hub)

        server.shutdown()
        server.server_close()
        assert download(process, "us/toy", hub) == folder
        with pytest.raises(sd_npu.Error, match=r"cannot reach .* to get us/other.*_ENDPOINT"):
            download(process, "us/other", hub)


@pytest.mark.parametrize(("hub", "variable"), [("huggingface", "HF_TOKEN"), ("modelscope", "MODELSCOPE_API_TOKEN")])
def test_a_gated_model_needs_a_token(server, monkeypatch, hub, variable):
    server.gated.add("us/toy")
    with new_process() as process, pytest.raises(sd_npu.Error, match=r"us/toy is gated\. Accept its licence"):
        download(process, "us/toy", hub)
    monkeypatch.setenv(variable, hub_server.TOKEN)
    with new_process() as process:
        assert (download(process, "us/toy", hub) / WEIGHTS).is_file()


def test_a_lora_from_modelscope(server):
    with new_process() as process:
        assert process.submit(hubs.fetch_lora, "us/lora", "modelscope").result().startswith("/")
    assert server.sent == ["style.safetensors"]


@pytest.mark.parametrize("hub", [*slow("huggingface"), "modelscope"])
def test_the_command_generates_from_a_hub(server, tmp_path, hub):
    run = commands.command if hub == "huggingface" else commands.forked_command
    flags = ("--model", "us/toy", "--hub", hub, "--size", 32, "--device", "cpu", "-o", tmp_path / "out.png")
    result = run("generate", "a red circle", *flags, *QUICK)
    assert result.returncode == 0, result.stderr
    assert (tmp_path / "out.png").is_file()
    assert WEIGHTS in server.sent


@pytest.mark.parametrize("hub", [*slow("huggingface"), "modelscope"])
def test_a_single_file_is_fetched_in_place_of_the_models_own_denoiser(server, tmp_path, hub):
    (tmp_path / "lora" / "q8").mkdir()
    shutil.copy(tmp_path / "toy" / WEIGHTS, tmp_path / "lora" / "q8" / "flux1.1.safetensors")
    run = commands.command if hub == "huggingface" else commands.forked_command
    ask = ("generate", "x", *QUICK, "--model", "us/toy", "--hub", hub, "--size", 32, "-o", tmp_path / "out.png")
    assert "it has no q4.gguf" in run(*ask, "--device", "cpu", "--transformer", "us/lora/q4.gguf").stderr
    result = run(*ask, "--device", "cpu", "--transformer", "us/lora/q8/flux1.1.safetensors")
    assert result.returncode == 0, result.stderr
    assert {WEIGHTS, "style.safetensors", "q8/flux1.1.safetensors"} & set(server.sent) == {"q8/flux1.1.safetensors"}


@both_hubs
def test_a_variant_is_fetched_only_for_a_part_that_has_no_other_weights(server, tmp_path, hub):
    variant = WEIGHTS.replace(".safetensors", ".bf16.safetensors")
    (tmp_path / "toy" / WEIGHTS).rename(tmp_path / "toy" / variant)
    shutil.copy(tmp_path / "toy" / variant, tmp_path / "toy" / "vae" / "diffusion_pytorch_model.bf16.safetensors")
    with new_process() as process:
        assert (download(process, "us/toy", hub) / variant).is_file()
    assert [name for name in server.sent if "16." in name] == [variant]
