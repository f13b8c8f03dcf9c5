import gc
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch

import sd_npu
from sd_npu.demo.comparison import ComparisonRunner
from sd_npu.demo.form import Form
from sd_npu.demo.server import serving
from sd_npu.demo.snippet import Loaded
from sd_npu.loading.pipeline import ready_pipeline
from sd_npu.loading.source import ModelSource
from sd_npu.server.http.origins import OriginPolicy
from tests import models
from tests.ranks import free_port


@contextmanager
def _served(model=None, with_image=False, max_queue=8, loras=()):
    source = ModelSource.inspect(str(model or sd_npu.tiny_flux_path()), "huggingface", with_image)
    place = models.DEVICE, torch.float32
    runner = ComparisonRunner(ready_pipeline(source, *place, loras, False), source, models.DEVICE, max_queue)
    form = Form(source, *place, None)
    with serving(form, Loaded(*place, loras), runner, "127.0.0.1", free_port(), OriginPolicy()) as address:
        yield SimpleNamespace(address=address, runner=runner, form=form, pipe=runner.pipe)


@pytest.fixture
def served():
    return _served


@pytest.fixture(scope="module")
def toy():
    with _served() as server:
        gc.freeze()  # the studio collects before it measures memory
        yield server
