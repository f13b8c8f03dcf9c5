"""A child process: imports the stack piece by piece, and says how far it got."""

from collections.abc import Callable
from contextlib import suppress
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from ...errors import one_line
from ..child import send


def _torch() -> dict[str, Any]:
    from ...devices import cpu

    return {"cpu": cpu.cpu_name(), "compiler": cpu.cxx_compiler() is not None}


def _diffusers() -> dict[str, Any]:
    import_module("diffusers.models.transformers")
    return {}


def _cuda() -> dict[str, Any]:
    cuda = import_module("torch").cuda
    cards = [cuda.get_device_name(index) for index in range(cuda.device_count())]
    return {"cards": cards, "built": import_module("torch.backends.cuda").is_built()}


def _private_formats() -> bool | None:
    """The switch as a model would meet it, once MindIE-SD is imported and the card has started."""
    from ...devices.ascend import load_mindiesd, private_formats

    load_mindiesd()
    with suppress(RuntimeError):  # the self-test tells of a card that does not start
        import_module("torch_npu").npu.init()
    return private_formats()


def _npu() -> dict[str, Any]:
    from ...devices.ascend import current_chip, too_new_for_cann
    from ...ops.reference import Kernels

    npu = import_module("torch_npu").npu
    if not npu.is_available():
        return {"cards": []}
    chip = current_chip()
    return {
        "cards": [npu.get_device_name(0)] * npu.device_count(),
        "chip": chip.name if chip.operators else None,
        "lacks": sorted(chip.operators - Kernels(chip=chip).vendor_operators - too_new_for_cann(chip).keys()),
        "private_formats": _private_formats(),
    }


def _torchair() -> dict[str, Any]:
    from ...compiler.backends.vendor import load_vendor

    load_vendor("torchair")
    return {}


def _cann_compiler() -> dict[str, Any]:
    """Imports the packages that CANN's compiler needs.

    Eager operators start the compiler lazily or never, so a card can work for weeks without them.
    """
    for name in ("attr", "decorator", "psutil", "scipy", "tbe"):
        import_module(name)
    return {}


def _root_cause(error: BaseException) -> str:
    """The message of the innermost cause. torch and torch_npu both wrap the loader's in advice of their own."""
    while cause := error.__cause__ or error.__context__:
        error = cause
    return one_line(error)


def main() -> None:
    stages: dict[str, Callable[[], dict[str, Any]]] = {"torch": _torch, "cuda": _cuda}
    stages |= {"npu": _npu, "torchair": _torchair, "cann compiler": _cann_compiler} if find_spec("torch_npu") else {}
    for name, stage in (stages | {"diffusers": _diffusers}).items():
        send({"stage": name})  # so that a crash is laid at its door
        try:
            send({"stage": name, "found": stage()})
        except Exception as error:
            send({"stage": name, "error": _root_cause(error)})
            if name == "torch":
                return
