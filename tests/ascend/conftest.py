import pytest
import torch
import torch_npu
from diffusers.models import normalization
from torch_npu.op_plugin.meta import _meta_registrations

from sd_npu.devices.ascend import current_chip
from tests import models
from tests.ascend.rig import engine
from tests.ascend.rig import kernels as rig


def pytest_generate_tests(metafunc):
    """The rig is each chip in turn; a card is the one that it is."""
    chips = [current_chip().name] if models.DEVICE.type == "npu" else list(rig.SOC_NAMES)
    names_its_chips = any(mark.args[0] == "chip" for mark in metafunc.definition.iter_markers("parametrize"))
    if "dtype" in metafunc.fixturenames:
        pairs = [(chip, dtype) for chip in chips for dtype in rig.FLOATS if (chip, dtype) != ("310P", torch.bfloat16)]
        metafunc.parametrize(("chip", "dtype"), pairs, indirect=["chip"], ids=str)
    elif "chip" in metafunc.fixturenames and not names_its_chips:
        metafunc.parametrize("chip", chips, indirect=True)


@pytest.fixture
def become(monkeypatch):
    return lambda chip: monkeypatch.setenv("RIG_SOC", rig.SOC_NAMES[chip])


@pytest.fixture
def chip(request, become):
    if models.DEVICE.type != "npu":
        become(request.param)
    return request.param


@pytest.fixture(autouse=True)
def _rig(monkeypatch):
    rig.calls.clear()
    rig.faults.clear()
    # diffusers' RMSNorm calls torch_npu whenever it is installed; references must not go through the rig.
    monkeypatch.setattr(normalization, "is_torch_npu_available", lambda: False)
    if models.DEVICE.type != "npu":  # the real one starts the whole runtime
        engine.install(monkeypatch)
        engine.keep_the_runtime_asleep(monkeypatch)
        for module in (_meta_registrations, torch_npu.npu):
            monkeypatch.setattr(module, "get_soc_version", lambda: rig.SOC_VERSIONS[rig.chip()], raising=False)
