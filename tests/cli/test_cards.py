"""`--cards`, as a user runs it."""

import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from PIL import Image

from tests import commands
from tests.commands import QUICK, assert_refused
from tests.marks import slow
from tests.ranks import free_port

pytestmark = pytest.mark.cpu_only
DRAW = ("generate", "a red circle", "--device", "cpu", "--dtype", "fp32")


@pytest.mark.slow
def test_two_ranks_generate_what_one_does_and_one_of_them_speaks(tmp_path):
    result = commands.command(*DRAW, *QUICK, "--cards", 2, "--compare", cwd=tmp_path)
    assert result.returncode == 0, result.stderr[-3000:]
    assert result.stdout.count("Wrote out.png") == result.stdout.count("parallel=") == 1
    assert float(result.stdout.split("PSNR against stock ")[1].split()[0]) > 80
    assert Image.open(tmp_path / "out.png").size == (64, 64)


@pytest.mark.parametrize("victim", ["the launcher", *slow("a rank")])
def test_no_process_is_left_behind(tmp_path, victim):
    line = [sys.executable, "-m", "sd_npu", *DRAW, "--cards", "2", "--steps", "1000"]
    launcher = psutil.Popen(line, cwd=tmp_path, stderr=subprocess.PIPE, text=True)
    while len(ranks := launcher.children()) < 2 and launcher.poll() is None:
        time.sleep(0.1)
    time.sleep(1)
    os.kill(*((launcher.pid, signal.SIGINT) if victim == "the launcher" else (ranks[1].pid, signal.SIGKILL)))
    errors = launcher.communicate(timeout=120)[1]
    assert launcher.returncode == (130 if victim == "the launcher" else 1)
    assert ("was killed by SIGKILL" in errors) == (victim == "a rank")
    assert not any(rank.is_running() for rank in ranks)
    assert not os.listdir(tmp_path)


@pytest.mark.slow
def test_under_a_users_own_torchrun_on_two_nodes(tmp_path):
    launch = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", "--master-addr=127.0.0.1"]
    launch += [f"--master-port={free_port()}"]
    nodes = []
    for rank in range(2):
        (folder := tmp_path / str(rank)).mkdir()
        nodes.append(subprocess.Popen([*launch, f"--node-rank={rank}", "-m", "sd_npu", *DRAW, *QUICK], cwd=folder))
    assert [node.wait(300) for node in nodes] == [0, 0]
    assert [os.listdir(tmp_path / rank) for rank in "01"] == [["out.png"], []]


def test_what_cannot_work_is_refused_before_any_rank_starts(command, monkeypatch):
    assert_refused(command("generate", "x", "--cards", 2, "--device", "cuda:1"), "give --device cuda")
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", "4")
    assert_refused(command("generate", "x", "--cards", 2), "torchrun has started 4")
    assert_refused(command("bench", "--ring", 3), "must divide")
