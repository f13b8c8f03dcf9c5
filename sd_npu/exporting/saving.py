"""`export`."""

import json
import os
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import Any, Literal

import torch
from torch import nn

from ..compiler import aten
from ..compiler.backends.base import GraphBackend
from ..compiler.patterns import Fused, FusedInterpreter
from ..devices.ascend import current_chip
from ..devices.choice import dtype_name
from ..devices.config import DeviceConfig
from ..devices.new_folder import new_folder
from ..errors import ExportError, OptionError, UnsupportedError
from ..features.memory.offload_group import is_sharded
from ..features.memory.weight_shard import SHARDED
from ..ops.reference import Kernels
from ..options import GeluChoice, KernelChoice, Options, check_choice
from ..runtime.model_parts import denoisers_of
from ..runtime.session import Session, refuse_unavailable
from ..sizes import Size, to_sizes
from ..warming import request_for
from . import air, aoti, manifest
from .calls import Call
from .loading import export_chain, exported_modules, refuse_extras, run_checked


def _calls_during(
    target: Any, examples: list[tuple[Sequence[Any], dict[str, Any]]], modules: list[nn.Module]
) -> list[Call]:
    """A call for each set of facts that the modules meet while the target runs."""
    if modules == [target]:
        return [Call(target, *example) for example in examples]
    calls: dict[str, Call] = {}

    def record(module: nn.Module, args: Any, kwargs: Any) -> None:
        call = Call(module, args, kwargs)
        calls.setdefault(json.dumps(call.facts), call)

    with ExitStack() as stack:
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        for module in modules:
            stack.enter_context(module.register_forward_pre_hook(record, with_kwargs=True))
        for args, kwargs in examples:
            target(*args, **kwargs)
    if not calls:
        raise ExportError(f"the example ran no block of {type(target).__name__}")
    return list(calls.values())


class _FusedCall:
    def __init__(self, call: Call, session: Session) -> None:
        plain, name = call.trace(), type(call.module).__name__
        if written := aten.written_inputs(plain):
            raise ExportError(f"{name} changes {call.input_names[written[0]]} in place, which an export would not")
        if random := [node for node in plain.graph.nodes if aten.is_random(node)]:
            raise ExportError(f"{name} uses random numbers ({random[0].target}), so its export could not be checked")
        config = DeviceConfig.of(call.like)
        self.kernels = session.kernels(config)
        session.announce(self.kernels)
        fast_gelu, fused = session.options.gelu == "fast", Fused(plain)

        def choose(result: torch.Tensor) -> tuple[Kernels, bool]:
            return session.kernels_for(result, config, self.kernels), fast_gelu

        self.graph = aten.retrace(fused.graph, FusedInterpreter(fused, choose))
        self.entry: dict[str, Any] = {
            "module": name,
            "dtype": dtype_name(config.dtype),
            "kernels": self.kernels.name,
            "fast_gelu": fast_gelu,
            "fusions": dict(fused.counts),
            "outputs": call.output_layout,
            "facts": call.facts,
        }


def _write_programs(calls: list[Call], session: Session, folder: Path) -> dict[str, Any]:
    files: dict[str, str] = {}  # blocks that differ only in what their graph does not use share a program
    entries = []
    for call in calls:
        fused = _FusedCall(call, session)
        key_parts = repr((fused.graph.code, [(x.shape, x.dtype) for x in call.inputs]))
        key_parts += repr([x.tolist() for x in fused.graph.buffers()])
        if key_parts not in files:
            files[key_parts] = f"program-{len(files)}.pt2"
            aoti.write_program(fused.graph, call.inputs, fused.kernels, folder / files[key_parts])
        entries.append(fused.entry | {"file": files[key_parts]})
        chain = export_chain(session, fused.entry, DeviceConfig.of(call.like), call.module)
        run_checked(chain, aoti.Program(folder / files[key_parts], call.like.device), call)
    return {"device": aoti.hardware(calls[0].like.device), "calls": entries}


def _write_air(calls: list[Call], session: Session, folder: Path) -> dict[str, Any]:
    if len(calls) > 1:
        raise ExportError("an .air file holds one model at one size: export each on its own")
    fused = _FusedCall(calls[0], session)
    air.write_graph(fused.graph, calls[0], folder, session.options.graph_config)
    entry = fused.entry | {"inputs": list(calls[0].arguments)}
    return {"device": {"type": "npu", "model": current_chip().name}, "calls": [entry]}


def _examples(
    target: Any, args: Sequence[Any], kwargs: dict[str, Any], sizes: Iterable[Size] | Size | None
) -> list[tuple[Sequence[Any], dict[str, Any]]]:
    if not isinstance(args, (tuple, list)):
        raise OptionError(f"args must be a tuple of the example's arguments, not a {type(args).__name__}")
    if isinstance(target, nn.Module):
        if sizes is not None or not (args or kwargs):
            raise OptionError("a module is exported from an example call: give args or kwargs, and no sizes")
        return [(args, kwargs)]
    if sizes is None or args:
        raise OptionError("a pipeline is exported for given sizes: give sizes, and any further arguments as kwargs")
    return [((), request_for(target, size, kwargs)) for size in to_sizes(sizes)]


@torch.no_grad()
def export(
    target: Any,
    path: str | os.PathLike[str],
    args: Sequence[Any] = (),
    kwargs: dict[str, Any] | None = None,
    *,
    sizes: Iterable[Size] | Size | None = None,
    format: Literal["aoti", "air"] = "aoti",
    kernels: KernelChoice = "auto",
    gelu: GeluChoice = "auto",
    graph_config: Any = None,
) -> Path:
    """Compiles a block, a transformer or a pipeline's transformer into a new folder, for fixed shapes.

    Args:
        args, kwargs: An example call of a module. For a pipeline, `kwargs` are further arguments of its call.
        sizes: For a pipeline, as in `warm_up`.
        format: "aoti" is for `load_export`, and holds no weights. "air" is for CANN's `atc`, and holds them all.
    """
    check_choice("format", format, ("aoti", "air"))
    target, folder = getattr(target, "_orig_mod", target), Path(path).expanduser().absolute()
    graph = "ge" if format == "air" else "inductor"
    session = Session(Options.of(graph=graph, kernels=kernels, gelu=gelu, graph_config=graph_config))
    modules = denoisers_of(target) if format == "air" else exported_modules(target)
    examples = _examples(target, args, kwargs or {}, sizes)
    refuse_unavailable(session.options)
    for device in {torch.device("cpu"), *(x.device for module in modules for x in module.parameters())}:
        if format == "aoti" and (why := GraphBackend("inductor").unsupported_reason(device)):
            raise UnsupportedError(f"cannot export: {why}" + ", or use format='air'" * (device.type == "npu"))
    for module in modules:
        refuse_extras(module)
        if is_sharded(module):
            raise ExportError(f"this {type(module).__name__} cannot be exported, as {SHARDED}")
    with new_folder(folder, ExportError, "exporting"):
        write = _write_air if format == "air" else _write_programs
        manifest.write(folder, {"format": format, **write(_calls_during(target, examples, modules), session, folder)})
    return folder
