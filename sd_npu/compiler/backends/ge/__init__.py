"""Lowers a graph to Ascend's Graph Engine with TorchAir."""

import sys
from contextlib import suppress
from typing import Any

import torch
from torch.fx import GraphModule

from ....devices.ascend import layouts_of
from ....devices.runtime import require_alive
from ....errors import GraphError, OptionError, is_out_of_memory
from ...aten import retrace
from ...dumps import Dump
from .. import ge_cache
from ..base import device_of
from ..vendor import load_vendor, make_room_for_torchair, own_config
from . import converters
from .repairs import Repairs
from .transposes import cancel_transposes

_FOLDER, _KEY = "ge.graph_compiler_cache_dir", "ge.graph_key"
_cards: list[int] = []  # the first is the one that GE has started on


def _other_card(device: torch.device) -> int | None:
    """The card that GE has started on, if that is not `device`.

    GE serves one card in a process, and the user's own graphs may have started it.
    """
    started = getattr(sys.modules.get("torchair.core._backend"), "_cached_device_id", None)
    card = next(iter(_cards), device.index) if started is None else started
    return card if device.type == "npu" and card != device.index else None


def unsupported_reason(config: Any, device: torch.device) -> str | None:
    config = own_config("torchair", config)
    if config.mode.value != "max-autotune":
        raise OptionError(f"graph_config.mode must be 'max-autotune', not {config.mode.value!r}; see graph='aclgraph'")
    if config.experimental_config.frozen_parameter:
        raise OptionError("graph_config cannot have frozen_parameter: blocks share a graph, and LoRAs change weights")
    if (card := _other_card(device)) is not None:
        return f"GE serves one card in a process, which here is npu:{card}, and this runs on {device}"
    return None


def _cache_options(graph: GraphModule, options: tuple[dict[str, str], ...], layouts: list[int]) -> dict[str, str]:
    values = [repr(node.meta.get("val")) for node in graph.graph.find_nodes(op="placeholder")]
    key_parts = graph.code, values, layouts, converters.sources(graph), [sorted(x.items()) for x in options]
    with suppress(OSError):  # a read-only home costs a compile in each process, nothing more
        ge_cache.folder().mkdir(parents=True, exist_ok=True)
        return {_FOLDER: str(ge_cache.folder()), _KEY: ge_cache.key_for(key_parts)}
    return {}


def _discard_entry(cache: dict[str, str]) -> bool:
    """Deletes the graph's entry in GE's cache, and returns whether there was one."""
    files = ge_cache.files_of(cache[_KEY]) if cache else []
    for file in files:
        file.unlink(missing_ok=True)
    return bool(files)


def _configure(given: Any, dump: Dump, cache: dict[str, str] | None, layouts: list[int]) -> Any:
    """A copy of the user's config, with a pass of ours around any of theirs.

    That pass drops needless transposes, checks the final graph's converters, and fills `cache`.
    """
    config = own_config("torchair", given)
    config.experimental_config.memory_efficiency = True  # or each graph keeps gigabytes of workspace for good
    # It rebuilds a run of views from the strides alone, and gets some wrong: a transposed tensor that is written to.
    config.experimental_config.enable_view_optimize = False
    users_pass, own_options = config.post_grad_custom_post_pass.value, config.as_dict

    def inspect(graph: GraphModule, *rest: Any) -> None:
        cancel_transposes(graph.graph)
        if users_pass is not None:
            users_pass(graph, *rest)
        converters.require_all(graph)
        graph.recompile()
        if cache is not None:
            cache.update(_cache_options(graph, own_options(), layouts))

    config.post_grad_custom_post_pass = inspect
    # The config has no field for GE's cache options.
    config.__dict__["as_dict"] = lambda: (own_options()[0] | (cache or {}), own_options()[1])
    if dump.folder is not None:
        config.debug.graph_dump.type, config.debug.graph_dump.path = "txt", str(dump.folder)
    return config


def lower(graph: GraphModule, inputs: list[Any], config: Any, dump: Dump, cached: bool = True) -> Any:
    torchair = load_vendor("torchair")
    make_room_for_torchair()
    if not _cards and (device := device_of(inputs)).type == "npu":
        _cards.append(device.index)
    converters.register_ours()
    graph = retrace(graph)
    graph = retrace(graph, Repairs(graph))
    dump.graph("fx-for-ge", graph)
    cache: dict[str, str] = {}
    layouts = layouts_of(inputs)
    backend = torchair.get_npu_backend(
        compiler_config=_configure(config, dump, cache if cached else None, layouts),
        custom_decompositions=converters.decompositions(),
    )
    with dump.listening_to(torchair.logger), converters.naming_the_line():
        compiled = backend(graph, inputs)

    def run(*arguments: Any) -> Any:
        """Runs the graph. GE reads its cache at the first call, so if that fails, it drops the entry and retries."""
        if layouts and layouts_of(arguments) != layouts:  # GE would read them as it did the first time
            raise GraphError("some blocks' int8 weights are in the NZ layout, and some are not")
        try:
            output = compiled(*arguments)
        except RuntimeError as error:
            if (device := device_of(list(arguments))).type == "npu":
                require_alive(device)
            if is_out_of_memory(error) or not _discard_entry(cache):
                raise
            output = compiled(*arguments)
        cache.clear()
        return output

    return run
