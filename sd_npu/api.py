"""`accelerate`, `restore` and `report`."""

from collections.abc import Iterable
from dataclasses import fields
from typing import Any, TypeVar

import torch
from torch import nn

from .compiler.graph import inductor_obstacle
from .devices import ascend
from .errors import OptionError, UnsupportedError
from .options import CompileChoice, GeluChoice, GraphChoice, KernelChoice, Options
from .patching.patch import attach, detach
from .patching.report import Report, build_report
from .patching.session import Session
from .patching.targets import named_modules, plan_patches

Target = TypeVar("Target")


def _refuse_what_cannot_run(modules: Iterable[nn.Module], options: Options) -> None:
    """The same tests are made at the first call, for a model that is moved or cast in the meantime."""
    placements = {(weight.device, weight.dtype) for module in modules for weight in module.parameters()}
    for device, dtype in placements:
        if options.kernels == "ascend" or device.type == "npu":
            ascend.require_dtype(ascend.current_chip(), dtype)
        stays_here = device.type != "cpu" or not torch.accelerator.is_available()
        if options.graph == "inductor" and stays_here and (why := inductor_obstacle(device)):
            raise UnsupportedError(f"graph='inductor' cannot run: {why}. graph='auto' runs uncompiled")


def accelerate(
    target: Target,
    *,
    compile: CompileChoice | bool = "blocks",
    graph: GraphChoice = "auto",
    kernels: KernelChoice = "auto",
    gelu: GeluChoice = "auto",
    verify: bool = True,
    **unknown: Any,
) -> Target:
    """Speeds up a Flux or SD3 pipeline, transformer or block in place, and returns it.

    Calling it again replaces the earlier options. If it raises, the target is untouched.

    Args:
        compile: "blocks" (or True) compiles each kind of block once, "model" the whole transformer, False nothing.
        graph: What runs the fused graph. "auto" is "inductor", except on Ascend, where it is "none".
        kernels: "auto" follows each tensor's device, "ascend" always calls torch_npu, "torch" is the plain reference.
        gelu: "exact" is the model's own, "fast" is x * sigmoid(1.702 x), and "auto" is "fast" on Ascend alone.
        verify: Compare with stock the first time each kind of block runs in a set-up, and step down on a mismatch.
    """
    if unknown:
        known = ", ".join(option.name for option in fields(Options))
        raise OptionError(f"unknown option {', '.join(map(repr, unknown))}; the options are {known}")
    options = Options("blocks" if compile is True else compile, graph, kernels, gelu, verify)
    patches = plan_patches(target, Session(options))
    _refuse_what_cannot_run(patches, options)
    for module, patch in patches.items():
        attach(module, patch)
    return target


def restore(target: Target) -> Target:
    """Undoes `accelerate`, so that results are bit-identical to stock again. Hooks, LoRAs and offloading stay."""
    for _, module in named_modules(target):
        detach(module)
    return target


def report(target: Any) -> Report:
    """What ran in the most recent forward of whatever was accelerated, what was left stock, and why."""
    return build_report(target)
