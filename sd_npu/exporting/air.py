"""TorchAir's offline graph, which CANN's `atc` turns into a model for a card."""

from importlib import import_module
from pathlib import Path
from typing import Any

from torch.fx import GraphModule

from ..compiler.backends import ge
from ..compiler.backends.vendor import own_config
from ..compiler.dumps import Dump
from ..errors import ExportError
from .calls import Call


def write_graph(graph: GraphModule, call: Call, folder: Path, given: Any) -> None:
    """Writes the graph as an .air file, with the weights as constants.

    `torchair.dynamo_export` would skip our converters, and reset Dynamo.
    """
    config = own_config("torchair", given)
    config.export.export_mode = config.experimental_config.enable_ref_data = True
    config.export.export_path_dir, config.export.export_name = str(folder), "model"
    weights = call.inputs[len(call.arguments) :]
    config.export.weight_name = {id(weight): name for name, weight in zip(call.weights, weights, strict=True)}
    try:
        ge.lower(graph, call.inputs, config, Dump(None, ""), cached=False)(*call.inputs)
    except import_module("torchair._ge_concrete_graph.fx2ge_converter").ExportSuccess:
        if any(file.stat().st_size for file in folder.rglob("*.air")):
            return
    raise ExportError("CANN wrote no .air file; run `sd-npu doctor`")
