"""The installed versions, read without importing any of them."""

import os
import platform
import re
from importlib import metadata
from pathlib import Path

from packaging.version import Version

from ..errors import UnsupportedError
from ..version import __version__

ASCEND_ROOT = Path("/usr/local/Ascend")
# Not in the package's requirements, or pip would replace a torch that matches the user's torch_npu.
OLDEST_TORCH, UNTESTED_TORCH = "2.7.1", "2.15"
OLDEST_TORCH_FOR_GRAPHS = "2.9"


def package_version(name: str) -> str | None:
    try:
        return metadata.version(name)
    except metadata.PackageNotFoundError:
        return None


def torch_before(release: str) -> str | None:
    """The installed torch's version, if it is older than `release`."""
    version = package_version("torch")
    return version if version and Version(version).release < Version(release).release else None


def require_torch() -> None:
    if version := torch_before(OLDEST_TORCH):
        raise UnsupportedError(
            f"sd_npu needs torch {OLDEST_TORCH} or later, and this is {version}. "
            "On Ascend, upgrade torch_npu and CANN with it"
        )


def _version_in(*files: Path) -> str | None:
    for file in files:
        try:
            text = file.read_text(encoding="utf-8-sig", errors="replace")
        except OSError:
            continue
        if found := re.search(r"^\s*version\s*=\s*\"?([\w.-]+)", text, re.IGNORECASE | re.MULTILINE):
            return found[1]
    return None


def driver_version() -> str | None:
    return _version_in(ASCEND_ROOT / "driver" / "version.info")


def _cann_version_in(home: Path) -> str | None:
    return _version_in(
        *sorted(home.glob("*-linux/ascend_toolkit_install.info")),
        home / "ascend_toolkit_install.info",
        home / "share" / "info" / "runtime" / "version.info",
        home / "runtime" / "version.info",
    )


def cann_home() -> Path | None:
    """The folder of the CANN whose set_env.sh this shell has run."""
    home = os.environ.get("ASCEND_HOME_PATH") or os.environ.get("ASCEND_TOOLKIT_HOME")
    return Path(home) if home and os.path.isdir(home) else None


def cann_version() -> str | None:
    home = cann_home()
    return None if home is None else _cann_version_in(home)


def installed_stack() -> dict[str, str | None]:
    packages = {name: package_version(name) for name in ("torch", "torch_npu", "diffusers")}
    system = {"python": platform.python_version(), "cann": cann_version(), "driver": driver_version()}
    return {"sd_npu": __version__, **packages, **system}


def require_concurrent_collectives() -> None:
    """Refuses HCCL's AIV mode, in which two communicators at once hang or give wrong values."""
    if os.environ.get("HCCL_OP_EXPANSION_MODE", "").strip().upper() == "AIV":
        raise UnsupportedError(
            "shard_weights gathers a block while tokens are exchanged, which HCCL_OP_EXPANSION_MODE=AIV does not "
            "allow: unset that variable"
        )
