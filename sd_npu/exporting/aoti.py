"""AOTInductor programs: one graph as a shared library, with the weights among its inputs."""

import platform
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from ..compiler.backends.base import device_of
from ..devices import cpu
from ..devices.runtime import current_card
from ..errors import ExportError
from ..ops import native
from ..ops.reference import Kernels


def hardware(device: torch.device) -> dict[str, Any]:
    """What the machine code is built for. Its host side is built for this CPU, whatever the device."""
    if device.type == "cuda":
        model = "sm_{}{}".format(*torch.cuda.get_device_capability(device))
    else:
        model = torch.get_device_module(device).get_device_name(device) if device.type == "npu" else platform.machine()
    return {"type": device.type, "model": model, "instructions": cpu.instruction_sets()}


def require_hardware(folder: Path, then: dict[str, Any], device: torch.device) -> None:
    """Raises unless the export was built for this device and CPU. Code for a newer CPU would kill the process."""
    now = hardware(device)
    if (now["type"], now["model"]) != (then["type"], then["model"]):
        made, here = (f"{x['type']} ({x['model']})" for x in (then, now))
        raise ExportError(f"{folder} was made for {made}, and the model is on {here}")
    if lacking := sorted(set(then["instructions"]) - set(now["instructions"])):
        raise ExportError(f"{folder} was made for a CPU with {', '.join(lacking)}, which this one lacks")


def write_program(graph: GraphModule, inputs: Sequence[Tensor], kernels: Kernels, file: Path) -> None:
    from ..compiler.backends.inductor import register_back_end  # loading an export must not import Inductor

    register_back_end(device_of(list(inputs)))
    program = torch.export.export(graph, tuple(x.detach() for x in inputs))
    # Or today's thread count is compiled in.
    settings = {"cpp.dynamic_threads": True, "freezing": False}
    torch._inductor.aoti_compile_and_package(program, package_path=str(file), inductor_configs=settings)
    if kernels.uses("cpu linear") or kernels.uses(
        "cpu norm_rope"
    ):  # the program calls them, and its host may have no compiler
        library = Path(native.library(kernels.dtype)._name)
        if library.is_file():
            shutil.copy(library, file.parent)


class Program:
    """A loaded AOTInductor program, which runs on the device of its inputs.

    Given no stream, torch's graph backend takes that device's current one.
    """

    def __init__(self, file: Path, device: torch.device) -> None:
        self.device = device
        index = -1 if device.index is None else device.index
        # The bare loader: torch's Python one imports Inductor, and runs the C++ compiler to learn about the CPU.
        with current_card(device):
            self._loader = torch._C._aoti.AOTIModelPackageLoader(str(file), "model", False, 1, index)

    def __call__(self, inputs: Sequence[Tensor]) -> list[Tensor]:
        with current_card(self.device):
            return self._loader.run(list(inputs))
