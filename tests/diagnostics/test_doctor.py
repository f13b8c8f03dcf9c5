import getpass
import json
import socket
from pathlib import Path

import pytest
import torch

from sd_npu.cli.doctor import _run_mode
from sd_npu.devices import stack
from sd_npu.diagnostics import privacy
from sd_npu.diagnostics.doctor import cases, findings
from sd_npu.diagnostics.doctor.self_test import _Trial
from sd_npu.diagnostics.doctor.settings import examine_settings
from sd_npu.models.family import FAMILY_BLOCKS, load_family
from sd_npu.ops.reference import Kernels
from tests import models
from tests.commands import command

CARDS = {"npu": {"found": {"cards": ["Ascend910B3"] * 8, "chip": "A2", "lacks": [], "private_formats": False}}}


@pytest.fixture
def host(tmp_path, monkeypatch):
    """An Ascend host's files, and the findings for given versions of its packages."""
    for file, text in {
        "dev/davinci0": "",
        "driver/version.info": "\ufeffVersion=25.2.0\r\nascendhal_version=7.35\r\n",
        "cann/x86_64-linux/ascend_toolkit_install.info": "package_name=Ascend-cann-toolkit\nversion=9.1.0\n",
        "cann/set_env.sh": "",
    }.items():
        (tmp_path / file).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / file).write_bytes(text.encode())
    monkeypatch.setattr(stack, "ASCEND_ROOT", tmp_path)
    monkeypatch.setattr(findings, "DEVICE_FOLDER", tmp_path / "dev")
    monkeypatch.setenv("ASCEND_HOME_PATH", str(tmp_path / "cann"))
    monkeypatch.delenv("ASCEND_TOOLKIT_HOME", raising=False)

    def examine(stages=CARDS, **versions):
        fitting = {"torch": "2.12.0", "torch_npu": "2.12.0", "diffusers": "0.43.0", "transformers": "5.1"}
        monkeypatch.setattr(stack, "package_version", (fitting | versions).get)
        return {x.topic: x for x in findings.examine(stages)}

    return examine


def test_a_host_where_all_fits(host):
    found = host()
    assert {x.status for x in found.values()} == {"ok"}
    assert [found[x].detail for x in ("driver", "CANN", "chip")] == ["25.2.0", "9.1.0", "8 x Ascend910B3 (A2)"]


@pytest.mark.parametrize(
    ("versions", "topic", "fix"),
    [
        ({"torch_npu": "2.11.0"}, "torch_npu", "torch-npu==2.12.*"),
        ({"torch_npu": None}, "torch_npu", "pip install"),
        ({"diffusers": "0.30.0"}, "diffusers", "pip install 'diffusers"),
    ],
)
def test_each_misfit_has_its_fix(host, versions, topic, fix):
    (problem,) = (x for x in host(**versions).values() if x.status == "problem")
    assert problem.topic == topic
    assert fix in problem.fix


@pytest.mark.parametrize("release", ["2.7.1.post8", "2.9.0", "2.10.0.post2", "2.13.0"])
def test_the_pairs_that_the_vendor_supports(host, tmp_path, release):
    def status(cann):
        (tmp_path / "cann/x86_64-linux/ascend_toolkit_install.info").write_text(f"version={cann}")
        return host(torch=release.partition(".post")[0], torch_npu=release)["CANN"].status

    assert [status(x) for x in ("8.5.0", "9.0.0-beta.1", "9.1.0", "10.0.0")] == ["ok", "ok", "ok", "advice"]
    assert status("8.2.RC1") == ("advice" if release.startswith("2.7") else "problem")


def test_a_torch_npu_that_leaves_private_formats_on(host):
    is_on = {"npu": {"found": CARDS["npu"]["found"] | {"private_formats": True}}}
    assert "allow_internal_format" in host(is_on)["private memory formats"].fix
    assert "private memory formats" not in host(torch="2.7.1", torch_npu="2.7.1.post4")


@pytest.mark.parametrize(
    ("error", "fix"),
    [("No module named 'decorator'", "pip install attrs decorator"), ("`np.float_` was removed", "numpy<2")],
)
def test_what_canns_compiler_cannot_import(host, error, fix):
    found = host(CARDS | {"cann compiler": {"error": error}})["CANN's compiler"]
    assert (found.status, fix in found.fix) == ("problem", True)


def test_a_cann_that_was_not_sourced_and_a_pair_that_nobody_has_documented(host, monkeypatch, tmp_path):
    assert host(torch="2.14.0", torch_npu="2.14.0")["CANN"].status == "advice"
    monkeypatch.delenv("ASCEND_HOME_PATH")
    found = host({"autoload": {"error": "libhccl.so: cannot open shared object file"}})
    assert "makes `import torch` fail" in found["torch_npu"].detail
    assert found["CANN"].fix == f"source {tmp_path}/cann/set_env.sh"


@pytest.mark.parametrize(("built", "fix"), [(True, "torch==2.12.0 --index-url"), (False, "set up CANN")])
def test_torch_npu_aborts_beside_a_cuda_build_of_torch(host, built, fix):
    stages = {"autoload": {"error": "it died of SIGABRT"}, "cuda": {"found": {"cards": [], "built": built}}}
    assert fix in host(stages)["torch_npu"].fix


def test_settings_that_cost_speed_or_break_capture(monkeypatch):
    monkeypatch.setattr(
        "os.environ", {"TASK_QUEUE_ENABLE": "2", "ASCEND_LAUNCH_BLOCKING": "0", "CPU_AFFINITY_CONF": "2"}
    )
    fixes = [x.fix for x in examine_settings(has_npu=True, has_card=True)]
    assert fixes == ["unset TASK_QUEUE_ENABLE", "export PYTORCH_NPU_ALLOC_CONF=expandable_segments:True"]
    monkeypatch.setattr("os.environ", {"HCCL_OP_EXPANSION_MODE": "AIV"})
    assert [x.fix for x in examine_settings(has_npu=False, has_card=True)] == ["unset HCCL_OP_EXPANSION_MODE"]


def test_an_import_that_kills_the_process_is_reported(tmp_path, monkeypatch):
    (tmp_path / "torch.py").write_text("import os, signal; os.kill(os.getpid(), signal.SIGSEGV)")
    result = command("doctor", PYTHONPATH=tmp_path)
    assert (result.returncode, result.stderr) == (1, "")
    assert "cannot be imported: it died of SIGSEGV" in result.stdout
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    (only,) = _run_mode("cpu", "auto", "auto", "none")
    assert (only["passed"], only["problem"]) == (False, "it died of SIGSEGV")


def test_an_uncaught_cxx_exception_is_reported_by_its_message(tmp_path):
    trace = "terminate called after throwing\n  what():  Duplicated key\nframe #0\n<omitting python frames>\n"
    (tmp_path / "torch.py").write_text(f"import os; os.write(2, {trace.encode()}); os.abort()")
    assert "it died of SIGABRT: Duplicated key" in command("doctor", PYTHONPATH=tmp_path).stdout


@pytest.mark.slow
def test_the_self_test_writes_one_file_with_no_personal_data(tmp_path):
    result = command("doctor", "--self-test", "--graph", "none", "--device", models.DEVICE, cwd=tmp_path)
    assert result.returncode == 0, result.stdout + result.stderr
    (file,) = tmp_path.iterdir()
    results = json.loads(file.read_text())["self_test"]
    autotunes = [x for x in results if x["name"] in cases.autotunes(models.DEVICE)]
    expected = [
        *cases.OPERATORS,
        "int8",
        *(["fp8", "mxfp8"] if models.DEVICE.type == "cpu" else [x["name"] for x in results if "fp8" in x["name"]]),
        "int8-weights",
        "int4-weights",
        "sparse attention",
        *cases.BLOCKS,
        *cases.VAES,
    ]
    assert [x["name"] for x in results if x not in autotunes] == expected
    assert all(x["race"] in result.stdout for x in autotunes)
    assert all(x["passed"] and x["ms"] > 0 for x in results)
    assert not any(private in file.read_text() for private in (str(tmp_path), str(Path.home()) + "/"))


def test_the_self_test_has_every_kind_of_block():
    with torch.device("meta"):
        tested = {type(build()).__name__ for build, _ in cases.BLOCKS.values()}
    assert tested == {block.stock.__name__ for family in FAMILY_BLOCKS for block in load_family(family).blocks}


@torch.no_grad()
def test_the_self_test_can_fail(monkeypatch):
    monkeypatch.setattr(Kernels, "gated_residual", lambda self, residual, gate, x: residual + x)
    assert not _Trial(models.DEVICE, torch.float32, "auto", "none").block("SD3.5 ControlNet block")["passed"]


def test_paths_names_and_addresses_are_scrubbed(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "tester")
    monkeypatch.setattr(socket, "gethostname", lambda: "rack-7")
    monkeypatch.setenv("HOME", "/home/测试 user")
    text = "/home/测试 user/env/libx.so and '/data/team/m.py' on rack-7 (192.0.2.1) for tester, see /usr/local/Ascend/a"
    want = "<folder>/libx.so and '<folder>/m.py' on <name> (<address>) for <name>, see /usr/local/Ascend/a"
    assert privacy.scrub(text) == want
