"""`sd-npu bench --suite`, on tiny models."""

import json
import os
import signal
from pathlib import Path

import pytest
import torch

from sd_npu.diagnostics import suite, suite_row, workloads
from tests import models
from tests.marks import slow

SETTINGS = suite.Settings(str(models.DEVICE), "bf16" if models.DEVICE.type != "cpu" else "fp32", 2, (64, 32), 5)
QUICK = ("eager diffusers", "int8", "cache", "offload_modulation")


@pytest.mark.graphs
@pytest.mark.usefixtures("no_inductor")
@pytest.mark.parametrize("name", [*QUICK, *slow(*(x for x in suite.VARIANTS if x not in QUICK))])
def test_a_row(name, monkeypatch):
    sent, family = [], (suite.VARIANTS[name].families or ["flux"])[0]
    monkeypatch.setattr(workloads, "real_width_model", lambda family, _, dtype: models.make_model(family).to(dtype))
    monkeypatch.setattr(suite_row, "send", sent.append)
    monkeypatch.setattr(torch._dynamo, "reset", lambda: None)
    suite_row.main(json.dumps(SETTINGS), json.dumps([[family, name]]), "inf")
    _, row = sent
    if "skipped" in row and ("fp8" in name or "torchao" in name or name == "sparse"):
        pytest.skip(row["skipped"])
    assert 0 < row["step_min_s"] <= row["step_s"] <= row["step_max_s"], row
    assert row["is_finite"]
    assert (row["error_vs_stock"] is None) == (name == "cache")
    assert ("forecast" in row["remarks"]) == (name == "cache")
    if "quantize" in suite.VARIANTS[name].options:
        assert 1e-4 < row["error_vs_stock"] < 0.3


def test_a_row_that_crashes_or_hangs_costs_only_itself(command, tmp_path, monkeypatch):
    """The children are real. A module in place of theirs measures nothing, and dies or hangs in two rows."""
    (tmp_path / "sitecustomize.py").write_text(f"""
import json, os, sys, time, types
def main(settings, rows, deadline):
    from sd_npu.diagnostics.child import send
    send({{"machine": {{"measured_on": "a test", "dtype": "none"}}}})
    for family, name in json.loads(rows):
        if name == "torch.compile":
            os.kill(os.getpid(), {int(signal.SIGSEGV)})
        if name == "int8":
            time.sleep(600)
        figures = dict.fromkeys(["step_s", "speedup", "error_vs_stock", "peak_bytes", "host_syncs"], 1)
        send(figures | {{"remarks": "in /home/someone/models/file"}})
sys.modules["sd_npu.diagnostics.suite_row"] = types.SimpleNamespace(main=main)
""")
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setattr(suite, "_ROW_ON_A_CPU_S", 4)
    monkeypatch.setattr(suite, "_ROW_S", 4)
    status, out, _ = command("bench", "--suite", "--family", "wan", "--warm")
    text = Path("sd-npu-suite.json").read_text()
    record = json.loads(text)
    assert [x["name"] for x in record["rows"]] == [name for _, name in suite.rows_for(["wan"])]
    assert [x["name"] for x in record["rows"] if "failed" in x] == ["torch.compile", "int8"]
    assert (status, record["format_version"], record["measured_on"], "someone" in text) == (1, 1, "a test", False)
    assert "torch.compile on wan failed: it died of SIGSEGV" in out


def test_on_a_card_no_row_starts_once_the_time_has_run_out(monkeypatch):
    monkeypatch.setattr(suite, "_LAST_START_S", -1)
    rows = list(suite.run_suite(suite.rows_for(suite.FAMILIES), SETTINGS, "cuda"))
    assert {x["skipped"] for x in rows} == {"the time had run out"}
