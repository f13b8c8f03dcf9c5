"""What is installed, whether the pieces fit, and the fix where they do not."""

import os
import re
import shlex
import tempfile
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from importlib import metadata
from pathlib import Path
from typing import Any, Literal

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.version import Version

from ...devices import stack
from ...devices.folders import cache_folder
from ..child import results_of

Probe = dict[str, dict[str, Any]]
DEVICE_FOLDER = Path("/dev")
_TRY_IT = "sd-npu doctor --self-test shows whether it works"
# The vendor's release notes mark each of its releases 7.3 to 26.1 as compatible with each of these series of CANN.
_OLDEST_CANN, _NEWEST_CANN = (8, 5), (9, 1)
_LISTED_TORCH_NPU = SpecifierSet(">=2.9,<2.14")
_CPU_BUILDS = "https://download.pytorch.org/whl/cpu"


@dataclass(frozen=True)
class Finding:
    topic: str
    status: Literal["ok", "advice", "problem"]
    detail: str
    fix: str | None = None


def _probe(**environment: str) -> Probe:
    stages: Probe = {}
    stage = "torch"
    for result in results_of("doctor.probe", timeout=300, environment=environment):
        stage = result.get("stage", stage)
        stages[stage] = {"error": result["died"]} if "died" in result else result
    return stages


def probe() -> Probe:
    """Imports the stack in a child process, and returns each stage's findings or error.

    Where torch_npu breaks `import torch`, that error is kept under "autoload", and the rest is probed without it.
    """
    stages = _probe()
    if "error" in stages["torch"] and stack.package_version("torch_npu"):
        without = _probe(TORCH_DEVICE_BACKEND_AUTOLOAD="0")
        if "error" not in without["torch"]:
            return without | {"autoload": stages["torch"]}
    return stages


def found(stages: Probe, stage: str) -> dict[str, Any]:
    return stages.get(stage, {}).get("found", {})


def _packages(stages: Probe) -> Iterator[Finding]:
    ranges = {}
    with suppress(metadata.PackageNotFoundError):
        ranges = {x.name: x for x in map(Requirement, metadata.requires("sd-npu") or ()) if x.marker is None}
    ranges["torch"] = Requirement(f"torch>={stack.OLDEST_TORCH},<{stack.UNTESTED_TORCH}")
    for name in ("torch", "diffusers", "transformers"):
        version, wanted = stack.package_version(name), ranges.get(name, Requirement(name))
        install = f"pip install {shlex.quote(str(wanted))}"
        if version is None:
            yield Finding(name, "problem", "not installed", install)
        elif not wanted.specifier.contains(version, prereleases=True):
            yield Finding(name, "problem", f"{version} is outside the tested range, {wanted.specifier}", install)
        elif "error" in stages.get(name, {}) and "autoload" not in stages:
            yield Finding(name, "problem", f"{version} cannot be imported: {stages[name]['error']}", f"{install} -U")
        else:
            yield Finding(name, "ok", version)


def _cann() -> Finding:
    if version := stack.cann_version():
        series, release = tuple(map(int, re.findall(r"\d+", version)[:2])), stack.package_version("torch_npu") or "0"
        is_listed = _LISTED_TORCH_NPU.contains(release, prereleases=True)
        if series < _OLDEST_CANN and is_listed:
            detail = f"{version}, but torch_npu {release} needs {'.'.join(map(str, _OLDEST_CANN))} or later"
            return Finding("CANN", "problem", detail, f"install CANN {'.'.join(map(str, _NEWEST_CANN))}")
        if not _OLDEST_CANN <= series <= _NEWEST_CANN or Version(release).release >= (2, 14):
            return Finding("CANN", "advice", f"{version}; the vendor's table has no entry to check it by", _TRY_IT)
        return Finding("CANN", "ok", version)
    if stack.cann_home() is not None:
        return Finding("CANN", "advice", "set up, but its version cannot be read", _TRY_IT)
    roots = (stack.ASCEND_ROOT, Path(os.path.expanduser("~/Ascend")))
    scripts = [root / name / "set_env.sh" for root in roots for name in ("cann", "ascend-toolkit")]
    if script := next(filter(os.path.isfile, scripts), None):
        return Finding(
            "CANN", "problem", "installed, but not set up in this shell", f"source {shlex.quote(str(script))}"
        )
    return Finding("CANN", "problem", "not found", "install the CANN toolkit and kernels, and source its set_env.sh")


def _torch_npu(stages: Probe, has_card: bool) -> Finding:
    version, torch = stack.package_version("torch_npu"), stack.package_version("torch") or ""
    series = ".".join(torch.split(".")[:2])
    install = f"pip install 'torch-npu=={series}.*'"
    if version is None:
        return Finding("torch_npu", "problem", "not installed, though this host has Ascend cards", install)
    if torch and version.split(".")[:2] != series.split("."):
        return Finding("torch_npu", "problem", f"{version} does not fit torch {torch}", install)
    if error := stages.get("autoload", stages.get("npu", {})).get("error"):
        detail = f"{version} {'makes `import torch` fail' if 'autoload' in stages else 'fails'}: {error}"
        if not has_card:
            way_out = "this host has no Ascend card: pip uninstall torch-npu"
        elif found(stages, "cuda").get("built") and "SIGABRT" in error:  # both claim torch's allocator settings
            way_out = (
                "it needs a torch built without CUDA: "
                f"pip install --force-reinstall --no-deps torch=={torch.partition('+')[0]} --index-url {_CPU_BUILDS}"
            )
        else:
            way_out = "set up CANN, as below"
        return Finding("torch_npu", "problem", detail, way_out)
    if lacks := found(stages, "npu").get("lacks"):
        return Finding("torch_npu", "advice", f"{version} lacks {', '.join(lacks)}", "upgrade torch and torch-npu")
    return Finding("torch_npu", "ok", version)


def _chip(npu: dict[str, Any], nodes: list[Path]) -> Finding:
    if cards := npu.get("cards"):
        if npu["chip"] is None:
            return Finding("chip", "advice", f"{cards[0]} is unknown to sd_npu: it gets plain torch", "report it to us")
        return Finding("chip", "ok", f"{len(cards)} x {cards[0]} ({npu['chip']})")
    if not nodes:
        return Finding(
            "chip", "problem", "no /dev/davinci* device", "install the driver; in a container, pass --device"
        )
    if not any(os.access(node, os.R_OK | os.W_OK) for node in nodes):
        return Finding("chip", "problem", "this user may not open the cards", "join the driver's group (HwHiAiUser)")
    return Finding("chip", "problem", "torch sees no card", "check `npu-smi info` and ASCEND_RT_VISIBLE_DEVICES")


def _ascend(stages: Probe) -> Iterator[Finding]:
    nodes = [x for x in DEVICE_FOLDER.glob("davinci*") if re.fullmatch(r"davinci\d+", x.name)]
    npu, driver = found(stages, "npu"), stack.driver_version()
    if not (nodes or driver or stack.package_version("torch_npu")):
        yield Finding("Ascend", "ok", "no card, driver or torch_npu on this host")
        return
    yield _torch_npu(stages, bool(nodes or driver))
    yield _cann()
    if driver:
        yield Finding("driver", "ok", driver)
    else:  # a container often has the cards and not this file
        fix = "install the Ascend driver; in a container, mount /usr/local/Ascend/driver"
        yield Finding("driver", "advice" if npu.get("cards") else "problem", "its version.info was not found", fix)
    yield _chip(npu, nodes)
    if npu.get("chip") in ("A2", "A3") and npu.get("private_formats") is not False:  # unset, they are on
        detail = "they are on, which slows convolutions and unfuses a float16 VAE's norms"
        fix = "set torch.npu.config.allow_internal_format = False, or upgrade torch-npu to its latest post-release"
        yield Finding("private memory formats", "advice", detail, fix)
    for topic, stage in (("TorchAir", "torchair"), ("CANN's compiler", "cann compiler")) if npu else ():
        if error := stages.get(stage, {}).get("error"):
            yield Finding(topic, "problem", f"graph='ge' cannot run: {error}", _fix_for_import(error))


def _fix_for_import(error: str) -> str:
    if "np.float_" in error or "numpy" in error.lower():
        return "this CANN needs an older NumPy: pip install 'numpy<2'"
    if "'tbe'" in error:
        return "source CANN's set_env.sh, which puts it on PYTHONPATH"
    return "pip install attrs decorator protobuf psutil scipy"


def _host(stages: Probe) -> Iterator[Finding]:
    if cards := found(stages, "cuda").get("cards"):
        yield Finding("CUDA", "ok", ", ".join(cards))
    if torch := found(stages, "torch"):
        yield Finding("CPU", "ok", torch["cpu"])
        if not torch["compiler"]:
            yield Finding("C++ compiler", "advice", "none, so a CPU runs uncompiled", "install g++, or set CXX")
    try:
        existing = next(x for x in (cache_folder().absolute(), *cache_folder().absolute().parents) if x.exists())
        tempfile.TemporaryFile(dir=existing).close()
    except OSError as error:
        detail = f"it cannot be written ({error.strerror}), so every process compiles anew"
        yield Finding("compile cache", "advice", detail, "set SD_NPU_CACHE to a folder of yours")


def examine(stages: Probe) -> list[Finding]:
    return [*_packages(stages), *_ascend(stages), *_host(stages)]
