"""Budgets for tiny models."""

import re

import pytest

import sd_npu
from sd_npu.options.memory import to_bytes
from tests.models import accelerate


def least_for(target, call, **options):
    """The least budget in which `call()` runs, as the refusals tell it."""
    with pytest.raises(sd_npu.OptionError, match="too little") as refusal:
        accelerate(target, memory=1000, **options)
    budget = to_bytes(re.search(r"at least (\S+),", str(refusal.value))[1])
    while True:
        try:
            accelerate(target, memory=budget, **options)
            call()
        except sd_npu.UnsupportedError as error:
            budget = to_bytes(re.search(r"give memory='(.*)'", str(error))[1])
        else:
            return budget


def weight_bytes(model):
    return sum(x.nbytes for x in (*model.parameters(), *model.buffers()))
