"""`accelerate`, `restore`, `free_originals` and `report`."""

import os
from collections.abc import Iterable
from typing import Any, TypeVar

import torch
from torch import nn

from .compiler.runners import Runner
from .devices import ascend
from .errors import UnsupportedError
from .families import FAMILIES
from .families.vae import VAES
from .options import CompileChoice, GeluChoice, GraphChoice, KernelChoice, Options, QuantizeChoice
from .options.cache import Cache, CacheChoice
from .options.parallel import Parallel
from .parallel.mesh import mesh_for, world_size
from .parallel.vae import share_tiles
from .patching import weights
from .patching.block import BlockPatch
from .patching.fused_graph import last_graph_of
from .patching.model import ModelPatch
from .patching.patch import Patch, attach, detach, patch_of
from .patching.report import Report, build_report
from .patching.session import Session, refuse_unavailable
from .patching.targets import NO_FAMILY, named_modules, plan_patches
from .quantize.layer import Int8Linear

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


def _refuse_what_needs_a_family(target: Any, patches: dict[nn.Module, Patch], options: Options) -> None:
    models = {module: patch for module, patch in patches.items() if isinstance(patch, ModelPatch)}
    unmet = {
        "cache": options.cache and not any(patch.denoises(module) for module, patch in models.items()),
        "parallel": options.parallel and not models and not isinstance(target, VAES),
    }
    for name in filter(unmet.get, unmet):
        families = ", ".join(family.name for family in FAMILIES)
        raise UnsupportedError(f"{name} needs a pipeline or a transformer of {families}, not a {type(target).__name__}")
    if options.offload_modulation and not models:
        raise UnsupportedError(weights.NO_MODULATION)


def _refuse_int8_that_cannot_run(plan: weights.Plan, options: Options) -> None:
    for device, dtype in {(x.weight.device, x.weight.dtype) for x, cls in plan.items() if cls is Int8Linear}:
        if options.kernels != "torch" and (options.asks_for_ascend or device.type == "npu"):
            ascend.require_int8(ascend.current_chip(), options.quantize == "int8", dtype)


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
    quantize: QuantizeChoice | None = None,
    offload_modulation: bool = False,
    parallel: Parallel | None = None,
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
        quantize: Lossy. "int8" multiplies weights and activations in int8; "int8-weights" only stores the weights so.
        offload_modulation: Keeps the blocks' projections of the timestep on the host. The result is the same.
        parallel: Shares each step among the ranks that torchrun has started. All must make the same calls.
    """
    given = {"graph": graph, "kernels": kernels, "gelu": gelu, "verify": verify, "graph_config": graph_config}
    given |= {"debug": debug, "cache": cache, "quantize": quantize, "offload_modulation": offload_modulation}
    options = Options.of(compile="blocks" if compile is True else compile, **given, parallel=parallel, **unknown)
    session = Session(options)
    patches = plan_patches(target, session)
    _refuse_what_needs_a_family(target, patches, options)
    blocks = {module: patch.fused for module, patch in patches.items() if isinstance(patch, BlockPatch)}
    layers = weights.plan_layers((module for _, module in named_modules(target)), blocks, options)
    _refuse_what_cannot_run(patches, options)
    _refuse_int8_that_cannot_run(layers, options)
    refuse_unavailable(options)
    for module, patch in patches.items():
        if isinstance(patch, ModelPatch):
            patch.warn_of(module.dtype)  # type: ignore[arg-type]
    if parallel is not None and (parallel.ranks > 1 or world_size() > 1):
        mesh_for(parallel, {weight.device for module in patches for weight in module.parameters()})
    weights.convert(layers, quantize == "int8", session.kernel_choice)
    for _, module in named_modules(target):
        _forget_graphs(module)
        if isinstance(module, VAES):
            share_tiles(module, parallel if session.mesh else None)
        if module not in patches and getattr(patch_of(module), "family", None) == NO_FAMILY:
            detach(module)  # it was traced at another level
    for module, patch in patches.items():
        attach(module, patch)
    return target


def restore(target: Target) -> Target:
    """Undoes `accelerate`, or `compile` on a module: bit-identical to stock again. Hooks, LoRAs and offloading stay."""
    weights.convert(weights.plan_layers((module for _, module in named_modules(target)), {}, Options()))
    for _, module in named_modules(target):
        detach(module)
        _forget_graphs(module)
        share_tiles(module, None)
    return target


def free_originals(target: Target) -> Target:
    """Gives up the host memory in which the weights of int8 layers wait, for good.

    Call it after a first request, whose check needs them. So do `restore`, saving and fusing a LoRA, which then refuse.
    """
    modules = [module for _, module in named_modules(target)]
    if not (layers := [module for module in modules if isinstance(module, Int8Linear)]):
        raise UnsupportedError(f"this {type(target).__name__} has no int8 layers: call accelerate with quantize first")
    owners = [x for x in modules if isinstance(patch_of(x), ModelPatch) and not set(layers).isdisjoint(x.modules())]
    weights.free([target, *owners], layers)
    return target


def report(target: Any) -> Report:
    """What ran in the most recent forward of whatever was accelerated or compiled, what was left stock, and why."""
    return build_report(target)
