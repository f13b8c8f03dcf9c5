"""Lowers a graph to Ascend's Graph Engine with TorchAir."""

import hashlib
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
from torch.fx import GraphModule

from ...devices.ascend import load_torch_npu
from ...devices.folders import cache_folder
from ...devices.stack import installed_stack
from ...errors import OptionError
from ..aten import retrace
from ..dumps import Dump
from ..vendor import load_vendor, make_room_for_torchair, own_config
from . import converters
from .repairs import Repairs

_FOLDER, _KEY = "ge.graph_compiler_cache_dir", "ge.graph_key"


def obstacle(config: Any) -> str | None:
    config = own_config("torchair", config)
    if config.mode.value != "max-autotune":
        raise OptionError(f"graph_config.mode must be 'max-autotune', not {config.mode.value!r}; see graph='aclgraph'")
    if config.experimental_config.frozen_parameter:
        raise OptionError("graph_config cannot have frozen_parameter: blocks share a graph, and LoRAs change weights")
    return None


def _cache_options(graph: GraphModule, options: tuple[dict[str, str], ...]) -> dict[str, str]:
    """GE trusts the key and checks nothing else, so the key holds all that shapes the compiled model."""
    npu = load_torch_npu().npu
    chip = npu.get_device_name(0) if npu.is_available() else ""
    values = [repr(node.meta.get("val")) for node in graph.graph.find_nodes(op="placeholder")]
    recipe = (graph.code, values, converters.sources(graph), [sorted(x.items()) for x in options], installed_stack())
    folder = cache_folder() / "ge-v1"
    with suppress(OSError):  # a read-only home costs a compile in each process, nothing more
        folder.mkdir(parents=True, exist_ok=True)
        key = hashlib.sha256(repr((chip, recipe)).encode()).hexdigest()[:40]
        return {_FOLDER: str(folder), _KEY: key}
    return {}


def _discard_entry(cache: dict[str, str]) -> bool:
    """Whether there was one. Its lock file stays, since another rank may be holding it."""
    files = list(Path(cache[_FOLDER]).glob(f"{cache[_KEY]}*")) if cache else []
    files = [file for file in files if file.suffix != ".lock"]
    for file in files:
        file.unlink(missing_ok=True)
    return bool(files)


def _configure(given: Any, dump: Dump, cache: dict[str, str] | None) -> Any:
    """The user's config, with our look at the final graph after any pass of theirs. That fills `cache`."""
    config = own_config("torchair", given)
    users_pass, own_options = config.post_grad_custom_post_pass.value, config.as_dict

    def inspect(graph: GraphModule, *rest: Any) -> None:
        if users_pass is not None:
            users_pass(graph, *rest)
        converters.require_all(graph)
        graph.recompile()
        if cache is not None:
            cache.update(_cache_options(graph, own_options()))

    config.post_grad_custom_post_pass = inspect
    # The config has no field for GE's cache options.
    config.__dict__["as_dict"] = lambda: (own_options()[0] | (cache or {}), own_options()[1])
    if dump.folder is not None:
        config.debug.graph_dump.type, config.debug.graph_dump.path = "txt", str(dump.folder)
    return config


def lower(graph: GraphModule, inputs: list[Any], config: Any, dump: Dump, cached: bool = True) -> Any:
    torchair = load_vendor("torchair")
    make_room_for_torchair()
    converters.register_ours()
    graph = retrace(graph)
    graph = retrace(graph, Repairs(graph))
    dump.graph("fx-for-ge", graph)
    cache: dict[str, str] = {}
    backend = torchair.get_npu_backend(
        compiler_config=_configure(config, dump, cache if cached else None),
        custom_decompositions=converters.decompositions(),
    )
    with dump.listening_to(torchair.logger), converters.naming_the_line():
        compiled = backend(graph, inputs)

    def run(*arguments: Any) -> Any:
        """GE reads its cache at the first call."""
        try:
            output = compiled(*arguments)
        except RuntimeError as error:
            if isinstance(error, torch.OutOfMemoryError) or not _discard_entry(cache):
                raise
            output = compiled(*arguments)
        cache.clear()
        return output

    return run
