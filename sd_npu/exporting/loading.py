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
from ..compiler.patterns import Fused, FusedInterpreter
from ..errors import ExportError, VerificationError, one_line
from ..families.stand_in import StandInLinear
from ..ops.native import build
from ..ops.reference import Kernels
from ..options import Options
from ..patching.check import NON_FINITE
from ..patching.compare import GraphReference, is_finite
from ..patching.patch import Outcome, Patch, attach
from ..patching.session import GRADIENTS, Route, Session, Setup
from ..patching.targets import blocks_of, denoisers_of
from ..patching.traced import has_hooks_inside
from . import aoti, manifest
from .calls import Call, Facts, nearest_difference, of_the_module, output_from, read_module

Target = TypeVar("Target")


def exported_modules(target: Any) -> list[nn.Module]:
    """A diffusers model goes block by block, so that its blocks share programs and its own loop stays in place."""
    models = denoisers_of(target)
    return [x for model in models for x in (isinstance(model, ModelMixin) and list(blocks_of(model))) or [model]]


def refuse_extras(module: nn.Module) -> None:
    """What a program would silently leave out."""
    name = type(module).__name__
    if any(type(inner).__module__.startswith("peft.") for inner in module.modules()):
        raise ExportError(f"{name} has LoRA layers, which an export lacks: call fuse_lora() and unload_lora_weights()")
    if any(isinstance(inner, StandInLinear) for inner in module.modules()):
        raise ExportError(f"{name} has int8 or offloaded modulation layers, which an export lacks: call sd_npu.restore")
    if has_hooks_inside(module):
        raise ExportError(f"{name} has hooks or offloaded layers inside, which an export would not run")


def verify(program: aoti.Program, call: Call, fast_gelu: bool) -> list[Tensor]:
    """The program's result, if it agrees with stock's."""
    stock = call.stock
    if fast_gelu:
        stock = FusedInterpreter(Fused(call.trace(), ["gelu"]), lambda _: (Kernels(), True)).run
    reference, name = GraphReference(lambda x: stock(*x), call.inputs, call.like.dtype), type(call.module).__name__
    if not is_finite(reference.output):
        raise VerificationError(f"the export of {name} cannot be checked: stock itself gives {NON_FINITE}")
    output = program(call.inputs)
    if problem := reference.mismatch(output):
        raise VerificationError(f"the export of {name} failed the first-call check: {problem}")
    return output


class _ExportedRoute(Route):
    runner = "aoti"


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
            return Outcome("has a forward that other code replaced")
        return self.last or Outcome(kind=type(module).__name__)

    def _route(self, index: int, setup: Setup) -> Route:
        entry, kernels = self.package.entries[index], Kernels()
        kernels.name = entry["kernels"]
        route = _ExportedRoute(entry["module"], setup, kernels, entry["fast_gelu"], graph=None)
        return self.session.routes.setdefault((index, setup), route)

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if torch.is_grad_enabled():
            self.session.fall_back(GRADIENTS, f"{type(module).__name__} runs stock: it {GRADIENTS}")
            self.last = Outcome(GRADIENTS)
            return type(module).forward(module, *args, **kwargs)
        refuse_extras(module)
        call, known = Call(module, args, kwargs), [entry["facts"] for entry in self.package.entries]
        if call.facts not in known:
            raise self.package.refusal(call.facts, known)
        index, setup = known.index(call.facts), Setup.of(call.like)
        entry, route = self.package.entries[index], self._route(index, setup)
        program = self.package.program(entry, setup.device)
        if self.session.needs_check(route, module, batched=False):
            output = verify(program, call, route.fast_gelu)
            route.passed[False].add(id(module))
        else:
            output = program(call.inputs)
        self.last = Outcome(None, entry["module"], Counter(entry["fusions"]), route=route)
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
    for model in denoisers_of(target):
        restore(model)
    for module in modules:
        attach(module, _ExportPatch(session, package))
    return target
