import gc
import os

os.environ.setdefault("HF_HUB_OFFLINE", "1")
os.environ.setdefault("DIFFUSERS_VERBOSITY", "error")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
# torch turns this on wherever CI is set. Tests must meet the same torch on a desk.
os.environ.setdefault("TORCHINDUCTOR_ERROR_ON_CUSTOM_OP_ALIASING", "1")
os.environ.setdefault("GRADIO_ANALYTICS_ENABLED", "False")

import pytest
import torch
from diffusers.pipelines.qwenimage import pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus
from torch._inductor import config as inductor_config

from sd_npu.compiler.backends.base import why_torch_cannot_compile
from sd_npu.devices.choice import pick_device
from tests import models

IN_RIG = "RIG_SOC" in os.environ


def pytest_addoption(parser):
    parser.addoption("--device", default="cpu", help="where the models under test run: cpu, cuda or npu")
    parser.addoption("--full", action="store_true", help="also the slow tests, and generated kernels in every test")


def pytest_configure(config):
    gc.set_threshold(100_000)  # tracing makes millions of small objects
    models.DEVICE = pick_device(config.getoption("--device"))
    config.addinivalue_line("markers", "inductor: compiles with Inductor, which an NPU does not use")
    config.addinivalue_line("markers", "codegen: is about the kernels that Inductor generates")
    config.addinivalue_line("markers", "graphs: needs a torch on which we compile")
    config.addinivalue_line("markers", "slow: costs too much for CI, and is run by --full")
    config.addinivalue_line("markers", "cpu_only: is about the CPU, or stands it in for a chip")


def pytest_ignore_collect(collection_path, config):
    """tests/ascend needs torch_npu: a card, or the rig's process, which `make test` starts."""
    if collection_path.name == "ascend" and not IN_RIG and models.DEVICE.type != "npu":
        return True
    return None


def pytest_collection_modifyitems(items):
    """First, so that no other worker takes over some of them, and then waits for their fixture."""
    items.sort(key=lambda item: item.path.name != "test_export.py")


def pytest_terminal_summary(terminalreporter):
    if not IN_RIG and models.DEVICE.type != "npu":
        terminalreporter.write_line("tests/ascend runs in a process of its own: make test-ascend")


def pytest_runtest_setup(item):
    if item.get_closest_marker("slow") and not item.config.getoption("--full"):
        pytest.skip("runs with --full")
    if item.get_closest_marker("inductor") and models.DEVICE.type == "npu":
        pytest.skip("Inductor is not used on an NPU")
    if why_torch_cannot_compile() and any(map(item.get_closest_marker, ("inductor", "codegen", "graphs"))):
        pytest.skip(why_torch_cannot_compile())
    if item.get_closest_marker("cpu_only") and models.DEVICE.type != "cpu":
        pytest.skip("runs with --device cpu")


@pytest.fixture(autouse=True, scope="module")
def _short_collections():
    """Or each would walk through all that was imported and compiled."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def _seed():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def _quick_inductor(request):
    """A test of guards or compile counts needs no C++, which is three quarters of a compile's time."""
    generates = request.config.getoption("--full") or request.node.get_closest_marker("codegen")
    has_setting = hasattr(inductor_config, "fallback_by_default")
    with inductor_config.patch({"fallback_by_default": True} if has_setting and not generates else {}):
        yield


@pytest.fixture
def no_inductor(request, monkeypatch):
    """For a test that is not about Inductor: Dynamo's graphs run as they are, unless --full is given."""
    if not request.config.getoption("--full") and not why_torch_cannot_compile():
        monkeypatch.setattr("sd_npu.compiler.backends.inductor.lower", lambda graph, _: graph.forward)


@pytest.fixture
def device():
    return models.DEVICE


@pytest.fixture(autouse=True)
def _small_references(monkeypatch):
    """Qwen-Image's editing pipelines would enlarge every reference image to a megapixel."""
    for module in (pipeline_qwenimage_edit, pipeline_qwenimage_edit_plus):
        stock = module.calculate_dimensions
        monkeypatch.setattr(module, "calculate_dimensions", lambda _, ratio, stock=stock: stock(48 * 48, ratio))
