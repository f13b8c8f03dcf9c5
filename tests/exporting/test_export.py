"""One export of the bundled model, made by the command line, serves all that needs a compile."""

import json
import multiprocessing
import os
import shutil
import signal
import sys
import time
from importlib.metadata import version

import pytest
import torch
import torch.nn.functional as F
from diffusers import FluxPipeline
from filelock import FileLock
from PIL import Image
from torch import nn

import sd_npu
from sd_npu.cli import main
from sd_npu.devices import cpu
from sd_npu.devices.new_folder import new_folder
from sd_npu.exporting import aoti, manifest
from sd_npu.ops import native
from sd_npu.ops.native import build
from sd_npu.ops.reference import Kernels
from tests import models
from tests.blocks import HomeMadeBlock, inputs_for
from tests.commands import command
from tests.loras import make_lora
from tests.models import summary
from tests.operators import noise
from tests.test_tiny_flux import shows

pytestmark = [pytest.mark.inductor, pytest.mark.codegen]
PLACE = ("--dtype", "fp32", "--device")


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    base = tmp_path_factory.getbasetemp()
    folder = (base.parent if "PYTEST_XDIST_WORKER" in os.environ else base) / "export"
    with FileLock(folder.with_suffix(".lock")):
        if not folder.exists():
            result = command("export", folder, *PLACE, models.DEVICE)
            assert "FluxSingleTransformerBlock" in result.stdout, result.stderr
    return folder


@pytest.fixture
def folder(made, tmp_path):
    """Moved, as to another host."""
    return shutil.copytree(made, tmp_path / "导出 [copy]")


@pytest.fixture
def pipe():
    pipe = FluxPipeline.from_pretrained(sd_npu.tiny_flux_path()).to(models.DEVICE)
    pipe.set_progress_bar_config(disable=True)
    return pipe


def generate(pipe, size=64):
    request = {"height": size, "width": size, "num_inference_steps": 2, "output_type": "latent"}
    return pipe("a red circle", generator=torch.Generator().manual_seed(0), **request).images


def edit(folder, change):
    """As if the export had been made elsewhere."""
    content = json.loads((folder / manifest.NAME).read_text())
    change(content)
    (folder / manifest.NAME).write_text(json.dumps(content | {"sha256": manifest._seal(content)}))


def test_a_fresh_process_with_no_compiler_and_no_cache_generates_with_it(folder, tmp_path):
    bare = dict.fromkeys(("SD_NPU_CACHE", "TORCHINDUCTOR_CACHE_DIR", "CXX"), str(tmp_path / "nothing"))
    result = command("generate", "a red circle", "--exported", folder, *PLACE, models.DEVICE, cwd=tmp_path, **bare)
    assert result.stdout.count("compiled by aoti, checked") == 2, result.stderr
    assert shows(Image.open(tmp_path / "out.png"), "a red circle")
    assert list((tmp_path / "nothing").rglob("*.so")) == []


def test_six_blocks_share_two_programs_and_use_the_weights_that_they_have(pipe, folder):
    want = generate(pipe)
    assert sd_npu.load_export(pipe, folder) is pipe
    models.assert_same(generate(pipe), want)
    assert (len(list(folder.glob("*.pt2"))), summary(pipe)["compiles"]) == (2, 0)
    assert summary(pipe)["fusions"]["attention"] == 6
    pipe.load_lora_weights(make_lora(pipe.transformer, 1))
    with pytest.raises(sd_npu.ExportError, match="fuse_lora"):
        generate(pipe)
    pipe.fuse_lora()
    pipe.unload_lora_weights()
    got = generate(pipe)
    models.assert_differs(got, want)
    models.assert_same(got, generate(sd_npu.restore(pipe)))


def test_it_records_its_version_stack_shapes_and_dtype(folder):
    content = json.loads((folder / manifest.NAME).read_text())
    assert (content["format_version"], content["stack"]["torch"]) == (1, version("torch"))
    assert content["calls"][0]["facts"]["argument hidden_states"] == f"float32 [1, 64, 128] on {models.DEVICE.type}"
    assert str(folder.parent.parent) not in json.dumps(content)
    assert f"torch {version('torch')}" in command("export", "--check", folder).stdout


def test_a_manifest_that_an_editor_saved_again_still_loads(pipe, folder):
    file = folder / manifest.NAME
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n") + b"\r\n")
    assert summary(sd_npu.load_export(pipe, folder))["families"] == ["export"]


def truncate(file):
    file.write_bytes(file.read_bytes()[:999])


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda x: truncate(x / "program-1.pt2"), "program-1.pt2 has changed"),
        (lambda x: (x / "program-0.pt2").unlink(), "program-0.pt2 is missing"),
        (lambda x: truncate(x / manifest.NAME), "manifest.json is damaged"),
        (lambda x: (x / manifest.NAME).write_text("[]"), "manifest.json is damaged"),
        (lambda x: (x / manifest.NAME).write_text((x / manifest.NAME).read_text().replace("64", "65")), "has changed"),
        (shutil.rmtree, "is not an export"),
        (lambda x: edit(x, lambda m: m.update(format_version=2)), "format version 2"),
        (lambda x: edit(x, lambda m: m["stack"].update(torch="2.1.0")), "made with torch 2.1.0"),
        (lambda x: edit(x, lambda m: m["device"].update(model="sparc")), r"made for \w+ \(sparc\)"),
        (lambda x: edit(x, lambda m: m["device"]["instructions"].append("avx1024")), "CPU with avx1024"),
    ],
)
def test_a_damaged_or_foreign_export_is_refused_with_the_cause(pipe, folder, spoil, cause):
    models.accelerate(pipe)
    spoil(folder)
    with pytest.raises(sd_npu.ExportError, match=cause):
        sd_npu.load_export(pipe, folder)
    assert summary(pipe)["families"] == ["Flux"]


def test_another_model_dtype_setting_or_size_is_refused_with_the_cause(pipe, folder):
    with pytest.raises(sd_npu.ExportError, match="exported for something else"):
        sd_npu.load_export(models.make_model("sd3"), folder)
    sd_npu.load_export(pipe, folder)
    with pytest.raises(sd_npu.ExportError, match=r"hidden_states is float32 \[1, 16, 128\].* was float32 \[1, 64, 128"):
        generate(pipe, size=32)
    last = pipe.transformer.single_transformer_blocks[-1]
    with last.proj_out.register_forward_hook(print), pytest.raises(sd_npu.ExportError, match="hooks"):
        generate(pipe)
    last.norm.norm.eps = 0.1
    with pytest.raises(sd_npu.ExportError, match=r"norm.norm.eps is 0.1 here, and was 1e-06"):
        generate(pipe)
    with pytest.raises(sd_npu.ExportError, match=r"is bfloat16 .* was float32"):
        sd_npu.load_export(pipe.to(torch.bfloat16), folder)


def test_code_that_has_changed_since_fails_the_first_call_check(pipe, folder, monkeypatch):
    sd_npu.load_export(pipe, folder)
    monkeypatch.setattr("diffusers.models.transformers.transformer_flux.apply_rotary_emb", lambda x, *_, **__: x)
    with pytest.raises(sd_npu.VerificationError, match="failed the first-call check"):
        generate(pipe)


@pytest.mark.slow
def test_so_does_code_that_is_replaced_after_that_check(pipe, folder, monkeypatch):
    generate(sd_npu.load_export(pipe, folder))
    monkeypatch.setattr("diffusers.models.transformers.transformer_flux.apply_rotary_emb", lambda x, *_, **__: x)
    with pytest.raises(sd_npu.VerificationError, match="failed the first-call check"):
        generate(pipe)


@pytest.mark.slow
@torch.no_grad()
def test_a_users_block_with_fast_gelu_strided_input_and_another_thread_count(tmp_path):
    block, (x, condition, angles) = models.randomise(HomeMadeBlock()), inputs_for(9)
    exact = block(x, condition, angles)
    sd_npu.export(block, tmp_path / "block", (x, condition), {"angles": angles}, gelu="fast")
    want = sd_npu.compile(block, graph="none", gelu="fast")(x, condition, angles)
    models.assert_differs(want, exact)
    sd_npu.load_export(block, tmp_path / "block")
    threads = torch.get_num_threads()
    torch.set_num_threads(threads + 1)
    try:
        for _ in range(2):
            models.assert_same(block(x.mT.contiguous().mT, angles=angles, condition=condition), want)
    finally:
        torch.set_num_threads(threads)
    assert summary(block)["fusions"] == HomeMadeBlock.FUSIONS
    assert "approximation" in summary(block)["notes"][0]


@pytest.mark.skipif("models.DEVICE.type == 'cpu'", reason="a CPU has no streams")
def test_it_runs_on_the_callers_stream_and_leaves_it_current(pipe, folder):
    backend, want = torch.get_device_module(models.DEVICE), generate(pipe)
    sd_npu.load_export(pipe, folder)
    backend.synchronize()
    with backend.stream(stream := backend.Stream()):
        before = backend.current_device()
        models.assert_same(generate(pipe), want)
        assert (backend.current_stream(), backend.current_device()) == (stream, before)


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (lambda x: x.add_(1), "changes x in place"),
        (lambda x: F.dropout(x, 0.5), "random numbers"),
        (lambda x: (x, "text"), "returns a str"),
        (lambda x: x if x.sum() > 0 else -x, "exporting failed"),
    ],
)
def test_what_cannot_be_exported_is_named_and_leaves_nothing(tmp_path, function, cause):
    with pytest.raises(sd_npu.ExportError, match=cause):
        sd_npu.export(Function(function), tmp_path / "out", (noise(3),))
    assert list(tmp_path.iterdir()) == []


def test_a_wrong_program_is_not_kept(tmp_path, monkeypatch):
    monkeypatch.setattr(aoti, "write_program", lambda *_: None)
    monkeypatch.setattr(aoti, "Program", lambda *_: lambda inputs: [Kernels().gelu(inputs[0], "fast")])
    with pytest.raises(sd_npu.VerificationError):
        sd_npu.export(Function(F.gelu), tmp_path / "out", (noise(30),), gelu="exact")
    assert list(tmp_path.iterdir()) == []


def test_mistakes_are_named_and_an_existing_folder_is_left_alone(pipe, tmp_path, monkeypatch):
    (tmp_path / "mine.txt").write_text("keep")
    with pytest.raises(sd_npu.ExportError, match="exists"):
        sd_npu.export(pipe, tmp_path, sizes=64)
    for target, options, cause in (
        (pipe, {}, "give sizes"),
        (pipe, {"sizes": 64, "format": "onnx"}, "format='onnx'"),
        (pipe.transformer, {}, "example call"),
        (pipe.transformer, {"args": noise(3)}, "must be a tuple"),
    ):
        with pytest.raises(sd_npu.OptionError, match=cause):
            sd_npu.export(target, tmp_path / "out", **options)
    monkeypatch.setenv("CXX", "no-such-compiler")
    assert cpu.cxx_compiler() is None
    with pytest.raises(sd_npu.UnsupportedError, match="compiler"):
        sd_npu.export(pipe, tmp_path / "out", sizes=64)
    assert os.listdir(tmp_path) == ["mine.txt"]


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_an_export_that_was_stopped_is_not_in_the_way(tmp_path, how):
    def stopped():
        aoti.write_program = lambda *x: (x[-1].write_text("half"), os.kill(os.getpid(), how), time.sleep(60))
        sys.argv = ["sd-npu", "export", str(tmp_path / "new")]
        main()

    (
        process := multiprocessing.get_context("fork").Process(target=lambda: (torch.set_num_threads(1), stopped()))
    ).start()
    process.join()
    assert (abs(process.exitcode) % 128, (tmp_path / "new").exists()) == (how, how == signal.SIGKILL)
    making = tmp_path / "new", sd_npu.ExportError, "exporting"
    with new_folder(*making), pytest.raises(sd_npu.ExportError, match="another process"):
        new_folder(*making).__enter__()
    assert list((tmp_path / "new").iterdir()) == []


def test_a_library_from_an_earlier_release_serves_where_none_can_be_built(folder, pipe, monkeypatch, tmp_path):
    if not (libraries := list(folder.glob("*.so"))):
        pytest.skip("this export calls no kernel of ours")
    monkeypatch.setattr(native, "exported", {})
    sd_npu.load_export(pipe, folder)
    monkeypatch.setattr(build, "_FLAGS", (*build._FLAGS, "-DLATER"))
    monkeypatch.setenv("CXX", str(tmp_path / "none"))
    assert native.library.__wrapped__(pipe.dtype)._name == str(libraries[0])
