"""Without torch_npu. tests/ascend/test_tools.py has the audit against the real wheel."""

import json
import shutil
from importlib.util import find_spec

import diffusers
import pytest
import torch

import sd_npu
from tests.commands import forked_command as command
from tests.commands import json_of
from tests.diagnostics import audited

pytestmark = pytest.mark.skipif(find_spec("torch_npu") is not None, reason="torch_npu is installed")


@pytest.mark.parametrize("name", audited.EQUIVALENTS)
def test_each_equivalent_computes_the_same(name):
    original, replacement, _ = audited.EQUIVALENTS[name]
    for _ in range(5):
        tensors = audited.sample()
        want = audited.evaluate(original.replace("cuda", "cpu"), **tensors)
        torch.testing.assert_close(audited.evaluate(replacement, **tensors), want)


def test_each_problem_comes_with_its_line_and_what_was_not_checked_is_said():
    result = json_of(command("audit", "tests.diagnostics.audited:unported", "--json"))
    assert [(x["kind"], x["code"]) for x in result["problems"]] == [
        ("channels-last", "x = self.conv(x.to(memory_format=torch.channels_last)) * table"),
        ("complex", "x = torch.polar(x, x).real"),
        ("float64", "x = x.double().sin().float()"),
        ("hard-coded CUDA", "self.conv = nn.Conv2d(4, 4, 1).cuda()"),
        ("hard-coded CUDA", 'with torch.autocast("cuda", enabled=False):'),
        ("hard-coded CUDA", "torch.cuda.synchronize()"),
        ("host sync", "if x.abs().max() > 0:"),
    ]
    assert all(x["equivalent"] and x["file"] == "tests/diagnostics/audited.py" for x in result["problems"])
    assert {(x["eager"], x["graph"]) for x in result["operators"]} == {("not checked", "not checked")}
    assert "torch_npu is not installed" in result["not_checked"][0]
    assert "need weights" in result["not_checked"][-1]


@pytest.mark.slow
def test_a_pipeline_at_real_size_from_its_configs_alone(tmp_path):
    folder = shutil.copytree(sd_npu.tiny_flux_path(), tmp_path / "模型", ignore=shutil.ignore_patterns("*.safetensors"))
    config = json.loads((folder / "transformer" / "config.json").read_text())
    config |= {"num_layers": 19, "num_single_layers": 38, "num_attention_heads": 96}
    (folder / "transformer" / "config.json").write_text(json.dumps(config))
    result = command("audit", folder, "--format", "markdown")
    assert result.returncode == 0, result.stderr
    assert "| aten.conv2d.default |" in result.stdout  # the VAE, which comes last
    assert "\n0 problems" in result.stdout  # on an NPU, Flux builds its tables in float32


def test_a_trace_that_stops_says_where_and_fails():
    result = command("audit", "tests.diagnostics.audited:broken")
    assert result.returncode == 1
    assert "aten.sin.default" in result.stdout
    assert "the trace stopped at tests/diagnostics/audited.py:" in result.stdout


def test_mistakes_end_in_one_line(tmp_path):
    diffusers.UNet2DModel(block_out_channels=(32,) * 4).save_config(tmp_path)
    for arguments, cause in (
        ([], "give a model or --op"),
        (["--op", "torch.no_such_thing"], "is no operator"),
        (["no/such/folder"], "was not found"),
        ([tmp_path], "only its pipeline knows"),
    ):
        result = command("audit", *arguments)
        assert (result.returncode, result.stdout, len(result.stderr.splitlines())) == (1, "", 1)
        assert cause in result.stderr
