"""The wheel and the sdist, as a user gets them."""

import os
import shutil
import subprocess
import sys
import zipfile
from importlib import metadata
from pathlib import Path

import pytest
from packaging.requirements import Requirement
from PIL import Image

from sd_npu.devices.stack import OLDEST_TORCH
from tests.test_tiny_flux import shows

ROOT = Path(__file__).parents[1]
pytestmark = pytest.mark.cpu_only


def run(*line, **options):
    result = subprocess.run([*map(str, line)], capture_output=True, text=True, check=False, **options)
    assert result.returncode == 0, result.stdout[-2000:] + result.stderr[-2000:]
    return result.stdout


@pytest.fixture
def source(tmp_path):
    """A copy, since a build writes into its source."""
    return shutil.copytree(
        ROOT, tmp_path / "source", ignore=shutil.ignore_patterns(".*", "build", "dist", "*.egg-info", "__pycache__")
    )


@pytest.fixture
def wheel(source):
    """It is built from the sdist, so it lacks whatever that does."""
    run(sys.executable, "-m", "build", "--no-isolation", source)
    return next((source / "dist").glob("*.whl"))


def test_the_wheel_is_pure_whole_and_passes_twine(source, wheel):
    assert wheel.name.endswith("-py3-none-any.whl")
    packed = {name for name in zipfile.ZipFile(wheel).namelist() if ".dist-info/" not in name}
    assert packed == {x.relative_to(source).as_posix() for x in (source / "sd_npu").rglob("*") if x.is_file()}
    assert "sd_npu/py.typed" in packed
    run(sys.executable, "-m", "twine", "check", "--strict", *wheel.parent.iterdir())


def test_no_requirement_would_make_pip_replace_torch():
    def always_required(name):
        requirements = map(Requirement, metadata.requires(name) or ())
        return [x for x in requirements if x.marker is None or x.marker.evaluate({"extra": ""})]

    ours = always_required("sd-npu")
    bounds = [x for x in ours + [y for x in ours for y in always_required(x.name)] if x.name == "torch"]
    assert len(bounds) > 1
    assert all(version in x.specifier for x in bounds for version in ("2.6.0", f"{OLDEST_TORCH}.0+cpu", "3.0"))


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_a_new_environment_keeps_its_torch_and_generates_offline(request, source, tmp_path, origin):
    if origin == "git":
        for line in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "All"]):
            run("git", *line, cwd=source)
    package = request.getfixturevalue("wheel") if origin == "wheel" else f"git+{source.as_uri()}"
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    pip, torch = tmp_path / "venv/bin/pip", f"torch=={metadata.version('torch')}"
    run(pip, "install", torch.partition("+")[0])
    before = [x for x in run(pip, "freeze").splitlines() if x.startswith("torch==")]
    run(pip, "install", package)
    assert before[0] in run(pip, "freeze").splitlines()
    shutil.rmtree(source)
    run(pip.with_name("sd-npu"), "generate", "a red circle", cwd=tmp_path, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    assert shows(Image.open(tmp_path / "out.png"), "a red circle")
