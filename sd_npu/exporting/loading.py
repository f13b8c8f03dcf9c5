"""`load_export`, and the patch that runs an exported program."""

import os
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from diffusers import ModelMixin
from torch import Tensor, nn

from ..api import restore
from ..blocks.host_linear import HostLinear
from ..compiler.patterns import Fused, FusedInterpreter
from ..devices.config import DeviceConfig
from ..errors import ExportError, one_line
from ..interop.copies import descendants
from ..interop.hooks import Wrapping, has_global_hooks, wrapping
from ..interop.known_code import untrusted_code, with_processors
from ..models.spec import blocks_of
from ..ops import native
from ..ops.native import build
from ..ops.reference import TORCH, Kernels
from ..options import Options
from ..runtime.fused_graph import Lowered
from ..runtime.model_parts import denoisers_of
from ..runtime.patch import GRADIENTS, REPLACED_FORWARD, Outcome, Patch, set_patch
from ..runtime.session import Session
from ..verify.checked_call import CallKey, CheckedCall
from ..verify.compare import GraphReference
from ..verify.fallback import CheckPolicy, FallbackChain
from . import aoti, manifest
from .calls import Call, Facts, nearest_difference, of_the_module, output_from, read_module

Target = TypeVar("Target")


def exported_modules(target: Any) -> list[nn.Module]:
    """The modules that get a program: a diffusers model's blocks, so that they share it and its loop stays."""
    models = denoisers_of(target)
    return [x for model in models for x in (isinstance(model, ModelMixin) and list(blocks_of(model))) or [model]]


def refuse_extras(module: nn.Module) -> None:
    """Raises for what a program would silently leave out."""
    name = type(module).__name__
    if any(type(inner).__module__.startswith("peft.") for inner in module.modules()):
        raise ExportError(f"{name} has LoRA layers, which an export lacks: call fuse_lora() and unload_lora_weights()")
    if any(isinstance(inner, HostLinear) for inner in module.modules()):
        raise ExportError(
            f"{name} has quantised or offloaded modulation layers, which an export lacks: call sd_npu.restore"
        )
    if has_global_hooks() or any(wrapping(x) > Wrapping.OUR_PATCH for x in module.modules() if x is not module):
        raise ExportError(f"{name} has hooks or offloaded layers inside, which an export would not run")


def export_chain(session: Session, entry: dict[str, Any], config: DeviceConfig, module: nn.Module) -> FallbackChain:
    """The fallback chain of one exported call. It has one level, since the export was chosen by name.

    Code that is replaced later is not in the program, so it earns another fallback chain, and another check.
    """
    kernels, graph = Kernels(entry["kernels"]), Lowered("aoti", aoti.Program.__call__)
    replaced = sorted({name for x in with_processors(descendants(module)) for name in untrusted_code(x)})
    variant, label = repr((entry["facts"], replaced)), f"The export of {entry['module']}"
    policy = CheckPolicy(never_falls_back=True)
    return session.chain(
        label, config, variant, kernels=kernels, graph=graph, policy=policy, fast_gelu=entry["fast_gelu"]
    )


def run_checked(chain: FallbackChain, program: aoti.Program, call: Call) -> list[Tensor]:
    def reference() -> GraphReference:
        stock = call.stock
        if chain.fast_gelu:
            stock = FusedInterpreter(Fused(call.trace(), ["gelu"]), lambda _: (TORCH, True)).run
        return GraphReference(lambda inputs: stock(*inputs), call.inputs, call.like.dtype)

    key = CallKey(id(call.module))
    return chain.run(CheckedCall(lambda *_: program(call.inputs), lambda: call.stock(*call.inputs), [reference], key))


class _Package:
    def __init__(self, folder: Path, content: dict[str, Any]) -> None:
        self.folder, self._hardware, self.entries = folder, content["device"], content["calls"]
        self._programs: dict[tuple[str, torch.device], aoti.Program] = {}

    def refusal(self, facts: Facts, known: Sequence[Facts]) -> ExportError:
        return ExportError(f"{self.folder} was exported for something else: {nearest_difference(facts, known)}")

    def entries_for(self, module: nn.Module) -> list[dict[str, Any]]:
        refuse_extras(module)
        facts, known = read_module(module)[1], [of_the_module(entry["facts"]) for entry in self.entries]
        if facts not in known:
            raise self.refusal(facts, known)
        return [entry for entry, other in zip(self.entries, known, strict=True) if other == facts]

    def program(self, entry: dict[str, Any], device: torch.device) -> aoti.Program:
        key = entry["file"], device
        if key not in self._programs:
            aoti.require_hardware(self.folder, self._hardware, device)
            try:
                self._programs[key] = aoti.Program(self.folder / entry["file"], device)
            except RuntimeError as error:
                raise ExportError(f"cannot load {self.folder / entry['file']}: {one_line(error)}") from error
        return self._programs[key]


class _ExportPatch(Patch):
    def __init__(self, session: Session, package: _Package) -> None:
        super().__init__(session, "export")
        self.package = package

    def outcome(self, module: nn.Module) -> Outcome:
        if not self.installed:
            return Outcome(REPLACED_FORWARD)
        return self.last or Outcome(kind=type(module).__name__)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            self.session.log.fall_back(GRADIENTS, f"{type(module).__name__} runs stock: it {GRADIENTS}")
            self.last = Outcome(GRADIENTS)
            return type(module).forward(module, *args, **kwargs)
        refuse_extras(module)
        call, known = Call(module, args, kwargs), [entry["facts"] for entry in self.package.entries]
        if call.facts not in known:
            raise self.package.refusal(call.facts, known)
        entry, config = self.package.entries[known.index(call.facts)], DeviceConfig.of(call.like)
        chain = export_chain(self.session, entry, config, module)
        output = run_checked(chain, self.package.program(entry, config.device), call)
        self.last = Outcome(None, entry["module"], Counter(entry["fusions"]), chains=[chain])
        return output_from(output, entry["outputs"])


def load_export(target: Target, path: str | os.PathLike[str], *, verify: bool = True) -> Target:
    """Makes the target run an export, in place and with no compile. `restore` undoes it.

    An export is machine code: load only one that you trust. If this raises, the target is untouched.
    """
    session, folder = Session(Options(verify=verify)), Path(path).expanduser().absolute()
    content = manifest.read(folder)
    if content["format"] == "air":
        raise ExportError(f"{folder} holds an .air graph, which is for CANN's atc; a pipeline loads format='aoti'")
    package, modules = _Package(folder, content), exported_modules(getattr(target, "_orig_mod", target))
    for module in modules:
        weights = [x for x in module.parameters() if x.device.type == content["device"]["type"]]
        for entry in package.entries_for(module):
            package.program(entry, weights[0].device if weights else torch.device(content["device"]["type"]))
    if folder not in build.prebuilt:
        build.prebuilt.append(folder)
    dtypes, libraries = {x["dtype"] for x in package.entries}, [x for x in content["files"] if x.endswith(".so")]
    if len(dtypes) == len(libraries) == 1:
        native.exported[getattr(torch, *dtypes)] = folder / libraries[0]
    for model in denoisers_of(target):
        restore(model)
    for module in modules:
        set_patch(module, _ExportPatch(session, package))
    return target
