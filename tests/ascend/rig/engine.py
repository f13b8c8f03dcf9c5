"""Stands in for CANN's Graph Engine. All above it is the real TorchAir; its graph is run by `interpreter`."""

from collections import Counter
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch_npu

from sd_npu.compiler.backends.vendor import load_vendor
from tests.ascend.rig import interpreter

load_vendor("torchair")
compat_ir, fx2ge_converter, ge_ir = (
    import_module(f"torchair._ge_concrete_graph.{name}") for name in ("compat_ir", "fx2ge_converter", "ge_ir_pb2")
)
vendor_backend = import_module("torchair.core._backend")

# Inputs, constants and nodes that move no data.
_NOT_COMPUTE = {"Data", "RefData", "Const", "NetOutput", "Reshape", "Unsqueeze", "Squeeze", "Identity"}


class Loaded(NamedTuple):
    """What GE was given."""

    nodes: list
    options: dict

    @property
    def types(self):
        return Counter(node.type for node in self.nodes)

    @property
    def compute_nodes(self):
        """Not inputs, constants, reshapes, transposes of a weight, or what is computed from constants alone."""
        kinds, constant, count = {node.name: node.type for node in self.nodes}, set(), 0
        for node in self.nodes:
            sources = [name.rpartition(":")[0] for name in node.input if name]
            if node.type not in ("Data", "RefData") and constant.issuperset(sources):
                constant.add(node.name)
            elif node.type not in _NOT_COMPUTE and not (node.type == "Transpose" and kinds[sources[0]] == "Data"):
                count += 1
        return count


loaded, global_options = [], {}


def nodes_in(serialised):
    """The bytes are all that GE gets."""
    return list(ge_ir.ModelDef.FromString(serialised).graph[0].op)


def _save(serialised, options):
    """CANN parses these bytes and saves them again; the rig saves them as they are."""
    Path(options["export_path_dir"], options["export_name"]).write_bytes(serialised)


def _load(self, graph, options=None):
    self.loaded = Loaded(nodes_in(graph.SerializeToString()), dict(options or {}))
    self.outputs = graph.attr["_output_dtypes"].list.i, vendor_backend._get_output_shapes(graph)
    loaded.append(self.loaded)


def _run(self, inputs, *_):
    if any(x.is_meta for x in inputs):
        pairs = zip(*self.outputs, strict=True)
        return [torch.empty(shape, dtype=interpreter.DTYPES[dtype], device="meta") for dtype, shape in pairs]
    return interpreter.run(self.loaded.nodes, inputs)


def _look_up(node_type):
    return "SUCCESS" if node_type in interpreter.NODES else "FAILED", [], [], []


def install(monkeypatch):
    loaded.clear()
    global_options.clear()
    monkeypatch.setattr(vendor_backend.TorchNpuGraph, "load", _load)
    monkeypatch.setattr(vendor_backend.TorchNpuGraph, "compile", lambda self: None)
    monkeypatch.setattr(vendor_backend.TorchNpuGraph, "run", _run)
    monkeypatch.setattr(fx2ge_converter, "initialize_graph_engine", global_options.update)
    monkeypatch.setattr(fx2ge_converter._torchair, "export", _save)
    monkeypatch.setattr(fx2ge_converter._torchair, "get_registered_ir_def", _look_up)
    monkeypatch.setattr(compat_ir, "is_cann_compat", lambda *_, **__: "")  # CANN's registry has every node


def keep_the_runtime_asleep(monkeypatch):
    """Compilers ask for the current stream, and converters for the card. Either would start the runtime."""
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: False)
    monkeypatch.setattr(torch_npu.npu, "current_stream", lambda *_: SimpleNamespace(stream_id=0))
    monkeypatch.setattr(torch_npu.npu, "current_device", lambda: 0)
    monkeypatch.setattr(torch_npu.npu, "get_device_name", lambda *_: torch_npu._C._npu_getDeviceName())
