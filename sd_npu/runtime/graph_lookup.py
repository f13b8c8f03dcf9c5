"""Finds the graphs of code that has no patch: a decorated class, or what a user's own torch.compile returned.

torch.compile keeps no link from a module to its graphs, so they are found by the weights that they last ran with.
"""

import inspect
from collections import Counter
from collections.abc import Collection
from typing import Any

from torch import nn

from .backend import Backend, default_backend
from .decorator import decorated
from .fused_graph import FusedGraph, last_graph_of
from .session import Session


def _backend_of(compiled: Any) -> Backend | None:
    """The backend behind a Backend, or behind what torch.compile returned."""
    if isinstance(compiled, Backend):
        return compiled
    function = getattr(compiled, "forward", compiled)
    context = inspect.getclosurevars(function).nonlocals.get("self") if inspect.isfunction(function) else None
    inner: Any = getattr(context, "callback", None)
    while inner is not None and not isinstance(inner, Backend):
        if getattr(inner, "compiler_name", None) == "sd_npu":
            return default_backend()
        inner = getattr(inner, "_torchdynamo_orig_backend", getattr(inner, "compiler_fn", None))
    return inner


def sessions_of(target: Any, modules: Collection[nn.Module]) -> list[Session]:
    """The sessions that were set up for the target, whether or not it has run."""
    functions = [getattr(target, "forward", target), *(type(module).forward for module in modules)]
    functions = [getattr(function, "__func__", function) for function in functions]
    sessions = [decorated[x].session for x in functions if inspect.isfunction(x) and x in decorated]
    return sessions + [backend._session for x in (target, *modules) if (backend := _backend_of(x)) is not None]


def graphs_of(target: Any, modules: Collection[nn.Module], sessions: list[Session]) -> Counter[FusedGraph]:
    """The graphs of the most recent forward, each with the number of blocks that ran it."""
    skipped = {x for session in sessions for module in session.left_stock for x in module.modules()}
    weights = {id(x): x for module in modules if module not in skipped for x in module.parameters(recurse=False)}
    graphs = Counter(last_graph_of[weight] for weight in weights.values() if weight in last_graph_of)
    if graphs:  # any other was left by an earlier torch.compile of the same model
        latest = max(graphs, key=lambda graph: graph.last_run).session
        return Counter({graph: count for graph, count in graphs.items() if graph.session in (latest, *sessions)})
    if weights or skipped:
        return graphs
    own_code = getattr(inspect.unwrap(target), "__code__", None) if callable(target) else None
    for session in dict.fromkeys(sessions):
        is_shared = default_backend.cache_info().currsize and session is default_backend()._session
        for code, variants in session.fused_graphs.items():
            latest_variant = max((form for x in variants for form in x.forms), key=lambda graph: graph.last_run)
            if latest_variant.last_run >= 0 and (not is_shared or code is own_code):
                graphs[latest_variant] = 1
    return graphs
