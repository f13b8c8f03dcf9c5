import pytest
import torch

import sd_npu
from sd_npu.devices import ascend, choice


@pytest.mark.parametrize(
    ("soc", "chip"),
    {
        "Ascend910B1": "A2",
        "Ascend910B2C": "A2",
        "Ascend910B4-1": "A2",
        "Ascend910_9362": "A3",
        "Ascend310P3": "310P",
        "Ascend950PR_957b": "950",
        "Ascend950DT_95A1": "950",
        "Ascend910B": "910A",
        "Ascend910PremiumA": "910A",
    }.items(),
)
def test_chips_are_told_apart(soc, chip):
    assert ascend.chip_named(soc).name == chip


def test_an_unknown_chip_gets_no_vendor_operators():
    assert ascend.chip_named("Ascend310B4").operators == frozenset()


@pytest.mark.parametrize(
    ("name", "cause"), [("tpu", "unknown device"), ("cuda:99", "not available"), ("cpu:x", "cpu:x")]
)
def test_a_device_that_is_named_must_exist(name, cause):
    with pytest.raises(sd_npu.Error, match=cause):
        choice.pick_device(name)


def test_the_default_dtype_is_one_that_the_device_computes_in(device):
    x = torch.ones(4, 4, device=device, dtype=choice.pick_dtype(device))
    assert (x @ x).sum().item() == 64
