"""After one failed launch a card computes nothing more, and says nothing. No image may come of that."""

import os

import pytest
import torch

import sd_npu
from sd_npu.devices.runtime import require_alive
from sd_npu.errors import LostError
from sd_npu.ops import selection
from sd_npu.runtime import session
from sd_npu.server.service import Service
from tests import commands, servers
from tests.ascend.rig.task_queue import TaskQueue
from tests.models import accelerate, make_model, run, summary

pytestmark = pytest.mark.cpu_only
CPU = torch.device("cpu")
ERRORS = {"a failed launch": None, "CANN out of memory": torch.OutOfMemoryError("NPU out of memory")}


@pytest.fixture
def queue(monkeypatch):
    # CPU tensors stand in for the NPU's, so "auto" has to be told where they are.
    monkeypatch.setattr(session, "select_kernels", lambda _, *where: selection.select_kernels("ascend", *where))
    return TaskQueue()


def test_the_rigs_dead_card_raises_once_and_then_gives_stale_memory_that_only_a_new_value_shows(queue):
    with queue.running():
        require_alive(CPU)
        first = torch.full((3,), 2.0) * 2
        queue.fail_at("mul")
        with pytest.raises(RuntimeError, match="ERR00100"):
            first * 3
        assert (first * 3).tolist() == first.tolist() == [4, 4, 4]
        with pytest.raises(LostError, match="stopped computing"):
            require_alive(CPU)


@pytest.mark.parametrize("error", ERRORS)
@pytest.mark.parametrize(("family", "operator"), [("flux", "npu_rotary_mul"), ("flux", "aten::_scaled_dot_product")])
def test_the_check_does_not_take_a_dead_card_for_a_wrong_kernel(queue, family, operator, error):
    """The first operator is ours, and the second is the reference's."""
    model = accelerate(make_model(family).half())
    queue.fail_at(operator, ERRORS[error])
    with queue.running(), pytest.raises(LostError, match="stopped computing"):
        run(model)
    assert not any(group["checked"] for group in summary(model)["blocks"])


def test_a_kernel_that_is_refused_on_the_callers_thread_leaves_the_card_alive(queue):
    model = accelerate(make_model("flux").half())
    with queue.running():
        run(model)
        require_alive(CPU)
    assert all(group["checked"] for group in summary(model)["blocks"])


@pytest.mark.parametrize("error", [*ERRORS, "one that nobody was told of"])
def test_the_server_sends_no_image_and_counts_as_lost(queue, error, monkeypatch):
    ended, serve = [], Service.run

    def on_the_card(*arguments):
        with queue.running(), pytest.raises(LostError) as lost:
            serve(*arguments)
        ended.append(lost.value)

    monkeypatch.setattr(Service, "run", on_the_card)
    request = servers.SMALL | {"num_inference_steps": 2}
    with servers.served() as server:
        assert server.http.post("/v1/images/generations", json=request).status_code == 200
        if error in ERRORS:
            queue.fail_at("npu_rms_norm", ERRORS[error])
        else:
            server.pipe.transformer.register_forward_pre_hook(lambda *_: setattr(queue, "is_dead", True))
        first = server.http.post("/v1/images/generations", json=request)
        assert (first.status_code, "stopped computing" in first.text) == (503, True)
        assert server.http.post("/v1/images/generations", json=request).status_code == 503
        health = server.http.get("/health")
        assert (health.status_code, health.json()) == (503, {"status": "lost"})
    assert len(ended) == 1


@pytest.mark.parametrize("is_told", [True, False])
def test_generate_fails_and_writes_nothing(queue, is_told, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if is_told:
        queue.fail_at("npu_rotary_mul")
    else:  # the error went to someone who swallowed it
        decode = sd_npu.generation.run._pixels
        monkeypatch.setattr("sd_npu.generation.run._pixels", lambda x: setattr(queue, "is_dead", True) or decode(x))
    with queue.running():
        result = commands.forked_command("generate", "a cat", "--device", "cpu", "--size", "32", *commands.QUICK)
    assert (result.returncode, os.listdir()) == (1, [])
    assert "stopped computing" in result.stderr
