"""Make stock diffusers pipelines fast on Ascend NPUs, CUDA and CPUs with one call: `sd_npu.accelerate(pipe)`.

The names in `__all__`, here, in `sd_npu.ops` and in `sd_npu.adapter`, are the public API. All else is private.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from .errors import Error, ExportError, FallbackWarning, OptionError, UnsupportedError, VerificationError

if TYPE_CHECKING:
    from . import adapter, ops
    from .api import accelerate, free_originals, report, restore
    from .assets import tiny_flux_path
    from .cache.schedule import cached_steps
    from .cache.settings import Cache
    from .compiler.ge.converters import register_converter
    from .exporting.loading import load_export
    from .exporting.saving import export
    from .parallel.settings import Parallel
    from .patching.backend import Backend
    from .patching.report import Report
    from .patching.traced import compile
    from .warming import warm_up

__version__ = "0.1.0"
__all__ = [
    "Backend",
    "Cache",
    "Error",
    "ExportError",
    "FallbackWarning",
    "OptionError",
    "Parallel",
    "Report",
    "UnsupportedError",
    "VerificationError",
    "accelerate",
    "adapter",
    "cached_steps",
    "compile",
    "export",
    "free_originals",
    "load_export",
    "ops",
    "register_converter",
    "report",
    "restore",
    "tiny_flux_path",
    "warm_up",
]

# Imported on first use, so that `sd-npu --help` does not wait for torch.
_HOMES = {
    "accelerate": ".api",
    "free_originals": ".api",
    "report": ".api",
    "restore": ".api",
    "Cache": ".cache.settings",
    "cached_steps": ".cache.schedule",
    "Parallel": ".parallel.settings",
    "Backend": ".patching.backend",
    "compile": ".patching.traced",
    "register_converter": ".compiler.ge.converters",
    "export": ".exporting.saving",
    "load_export": ".exporting.loading",
    "warm_up": ".warming",
    "Report": ".patching.report",
    "tiny_flux_path": ".assets",
}


def __getattr__(name: str) -> Any:
    if name in ("ops", "adapter"):
        return import_module(f".{name}", __name__)
    if name in _HOMES:
        return getattr(import_module(_HOMES[name], __name__), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
