"""`accelerate`, `restore` and `report`."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from .cache.settings import Cache, CacheChoice
from .compiler.runners import Runner
from .devices import ascend
from .errors import UnsupportedError
from .families import FAMILIES
from .options import CompileChoice, GeluChoice, GraphChoice, KernelChoice, Options
from .patching.fused_graph import last_graph_of
from .patching.model import ModelPatch
from .patching.patch import attach, detach, patch_of
from .patching.report import Report, build_report
from .patching.session import Session, refuse_unavailable
from .patching.targets import NO_FAMILY, named_modules, plan_patches

Target = TypeVar("Target")


def _refuse_what_cannot_run(modules: Iterable[nn.Module], options: Options) -> None:
    """The same tests are made at the first call, for a model that is moved or cast in the meantime."""
    placements = {(weight.device, weight.dtype) for module in modules for weight in module.parameters()}
    for device, dtype in placements:
        if options.asks_for_ascend or device.type == "npu":
            ascend.require_dtype(ascend.current_chip(), dtype)
        stays_here = device.type != "cpu" or not torch.accelerator.is_available()
        if options.graph == "inductor" and stays_here and (why := Runner("inductor").obstacle(device)):
            raise UnsupportedError(f"graph='inductor' cannot run: {why}. graph='auto' runs uncompiled")


def _forget_graphs(module: nn.Module) -> None:
    for weight in module.parameters(recurse=False):
        last_graph_of.pop(weight, None)


def accelerate(
    target: Target,
    *,
    compile: CompileChoice | bool = "blocks",
    graph: GraphChoice = "auto",
    kernels: KernelChoice = "auto",
    gelu: GeluChoice = "auto",
    verify: bool = True,
    graph_config: Any = None,
    debug: str | os.PathLike[str] | None = None,
    cache: CacheChoice | Cache | None = None,
    **unknown: Any,
) -> Target:
    """Speeds up a pipeline, a transformer or a block in place, and returns it.

    Flux, SD3, Qwen-Image and Wan have fused blocks. Any other diffusers transformer is fused by graph patterns.
    A pipeline's VAE and text encoders are included.
    Calling it again replaces the earlier options. If it raises, the target is untouched.

    Args:
        compile: "blocks" (or True) compiles each kind of block once, "model" the whole transformer, False nothing.
        graph: What runs the fused graph. "auto" is "ge" on Ascend and "inductor" elsewhere.
        kernels: "auto" follows each tensor's device, "ascend" always calls torch_npu, "torch" is the plain reference.
        gelu: "exact" is the model's own, "fast" is x * sigmoid(1.702 x), and "auto" is "fast" on Ascend alone.
        verify: Compare with stock the first time each kind of block runs in a set-up, and step down on a mismatch.
        graph_config: A `torchair.CompilerConfig` for graph="ge", or a `npugraph_ex.CompilerConfig` for "aclgraph".
        debug: A folder for graph dumps and debug logs.
        cache: Skips steps whose result can be forecast, which is lossy. "quality", "balanced" and "fast" aim at 1.5, 2
            and 3 times fewer.
    """
    given = {"graph": graph, "kernels": kernels, "gelu": gelu, "verify": verify, "graph_config": graph_config}
    options = Options.of(compile="blocks" if compile is True else compile, **given, debug=debug, cache=cache, **unknown)
    patches = plan_patches(target, Session(options))
    if cache is not None and not any(isinstance(x, ModelPatch) and x.denoises(m) for m, x in patches.items()):
        families = ", ".join(family.name for family in FAMILIES)
        raise UnsupportedError(f"cache needs a pipeline or a transformer of {families}, not a {type(target).__name__}")
    _refuse_what_cannot_run(patches, options)
    refuse_unavailable(options)
    for module, patch in patches.items():
        if isinstance(patch, ModelPatch):
            patch.warn_of(module.dtype)  # type: ignore[arg-type]
    for _, module in named_modules(target):
        _forget_graphs(module)
        if module not in patches and getattr(patch_of(module), "family", None) == NO_FAMILY:
            detach(module)  # it was traced at another level
    for module, patch in patches.items():
        attach(module, patch)
    return target


def restore(target: Target) -> Target:
    """Undoes `accelerate`, or `compile` on a module: bit-identical to stock again. Hooks, LoRAs and offloading stay."""
    for _, module in named_modules(target):
        detach(module)
        _forget_graphs(module)
    return target


def report(target: Any) -> Report:
    """What ran in the most recent forward of whatever was accelerated or compiled, what was left stock, and why."""
    return build_report(target)
