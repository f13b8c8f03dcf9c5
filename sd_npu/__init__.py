"""Make stock diffusers pipelines fast on Ascend NPUs, CUDA and CPUs with one call: `sd_npu.accelerate(pipe)`.

The names in `__all__`, here and in `sd_npu.ops`, are the public API. All other modules are private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import Error, FallbackWarning, OptionError, UnsupportedError, VerificationError

if TYPE_CHECKING:
    from . import ops
    from .api import accelerate, report, restore
    from .assets import tiny_flux_path
    from .patching.report import Report

__version__ = "0.1.0"
__all__ = [
    "Error",
    "FallbackWarning",
    "OptionError",
    "Report",
    "UnsupportedError",
    "VerificationError",
    "accelerate",
    "ops",
    "report",
    "restore",
    "tiny_flux_path",
]

# Imported on first use, so that `sd-npu --help` does not wait for torch.
_HOMES = {
    "accelerate": ".api",
    "report": ".api",
    "restore": ".api",
    "Report": ".patching.report",
    "tiny_flux_path": ".assets",
}


def __getattr__(name: str) -> Any:
    if name == "ops":
        return import_module(".ops", __name__)
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
