"""What ran, what was left stock, and why."""

from collections import Counter, defaultdict
from collections.abc import Iterable
from dataclasses import asdict, dataclass, field
from typing import Any

from torch import nn

from ..devices.choice import dtype_name
from ..modulation.layer import HostModulation
from ..parallel.vae import shares_tiles
from ..quantize.layer import Int8Linear
from .components import ComponentPatch, describe_components
from .fused_graph import FusedGraph
from .patch import patch_of
from .session import Route, Session
from .targets import NO_FAMILY, components_of, named_modules
from .traced import BY_DECORATOR, TracedPatch
from .whereabouts import graphs_of, sessions_of

FUSIONS = ("rms_norm", "rope", "adaln", "gated_residual", "gelu", "attention")
_NAMES_SHOWN = 3
_INT8 = "{layers} layers take {bytes} in place of {original_bytes}; {kept_bytes} of originals are on the host"
_MODULATION = "{layers} layers, {host_bytes}, stay on the host; passes over them so far: {passes}"


@dataclass(frozen=True)
class BlockGroup:
    """Blocks that run alike. The fields that only a call can settle are None before the first one."""

    kind: str
    count: int
    device: str | None = None
    dtype: str | None = None
    kernels: str | None = None
    graph: str | None = None
    gelu: str | None = None
    checked: bool = False

    def __str__(self) -> str:
        if self.device is None:
            return f"{self.count} x {self.kind}: not run yet"
        graph = "uncompiled" if self.graph == "none" else f"compiled by {self.graph}"
        checked = "checked" if self.checked else "not checked"
        return f"{self.count} x {self.kind}: {self.device}, {self.dtype}, {self.kernels} kernels, {graph}, {checked}"


@dataclass(frozen=True)
class Report:
    """A snapshot of the most recent forward. Print it, or call `to_dict()`."""

    target: str
    accelerated: bool = False
    families: list[str] = field(default_factory=list)
    options: dict[str, Any] = field(default_factory=dict)
    blocks: list[BlockGroup] = field(default_factory=list)
    fusions: dict[str, int] = field(default_factory=lambda: dict.fromkeys(FUSIONS, 0))
    compiles: int = 0
    left_stock: list[dict[str, str]] = field(default_factory=list)
    fallbacks: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    components: dict[str, str] = field(default_factory=dict)
    cache: dict[str, int] | None = None  # the steps of the most recent request: "computed" and "skipped"
    quantize: dict[str, int] | None = None  # "layers", "bytes", "original_bytes", and "kept_bytes" on the host
    modulation: dict[str, int] | None = None  # "layers", their "host_bytes", and the "passes" over them so far

    def to_dict(self) -> dict[str, Any]:
        """Ready for `json.dumps`."""
        return {"format_version": 1, **asdict(self)}

    def __str__(self) -> str:
        if not self.accelerated:
            return f"sd_npu: {self.target} is not accelerated"
        by_reason = defaultdict(list)
        for entry in self.left_stock:
            by_reason[entry["reason"]].append(entry["module"])
        sections = {
            "options": [", ".join(f"{name}={value!r}" for name, value in self.options.items())],
            "blocks": [str(group) for group in self.blocks],
            "fused": [", ".join(f"{count} {name}" for name, count in self.fusions.items()) + " in each forward"],
            "components": [f"{name}: {how}" for name, how in self.components.items()],
            "cache": ["{computed} steps computed, {skipped} skipped".format(**self.cache)] if self.cache else [],
            "int8": [_INT8.format(**_in_megabytes(self.quantize))] if self.quantize else [],
            "modulation": [_MODULATION.format(**_in_megabytes(self.modulation))] if self.modulation else [],
            "compiles": [str(self.compiles)],
            "left stock": [f"{_abridged(names)}: {reason}" for reason, names in by_reason.items()],
            "fallbacks": self.fallbacks,
            "notes": self.notes,
        }
        lines = [f"sd_npu: {self.target} ({', '.join(self.families)})"]
        for title, entries in sections.items():
            lines += [f"  {'' if index else title:<11}{entry}" for index, entry in enumerate(entries)]
        return "\n".join(lines)


def _in_megabytes(figures: dict[str, int]) -> dict[str, Any]:
    return {name: f"{x / 1e6:,.1f} MB" if name.endswith("bytes") else x for name, x in figures.items()}


def _int8_figures(modules: Iterable[nn.Module]) -> dict[str, int] | None:
    layers = [module for module in modules if isinstance(module, Int8Linear)]
    figures = {
        "layers": len(layers),
        "bytes": sum(layer.nbytes for layer in layers),
        "original_bytes": sum(layer.values.numel() * layer.anchor.itemsize for layer in layers),
        "kept_bytes": sum(x.nbytes for layer in layers if (x := layer.kept.original) is not None),
    }
    return figures if layers else None


def _modulation_figures(modules: Iterable[nn.Module], sessions: list[Session]) -> dict[str, int] | None:
    sizes = [module.original().nbytes for module in modules if isinstance(module, HostModulation)]
    passes = sum(session.modulation.passes for session in sessions if session.modulation)
    return {"layers": len(sizes), "host_bytes": sum(sizes), "passes": passes} if sizes else None


def _abridged(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _description(ran: Route | FusedGraph | None) -> tuple[Any, ...]:
    """The fields of a BlockGroup after its kind and count."""
    if ran is None:
        return ()
    dtype, gelu = dtype_name(ran.setup.dtype), "fast" if ran.fast_gelu else "exact"
    return str(ran.setup.device), dtype, ran.kernels.name, ran.runner or "none", gelu, ran.checked


def _notes(sessions: list[Session], ran: list[Route | FusedGraph]) -> list[str]:
    notes = [note for session in sessions for note in session.notes]
    if any(x.fast_gelu for x in ran) or any(session.options.gelu == "fast" for session in sessions):
        notes.append("GELU is fast_gelu, x * sigmoid(1.702 x): an approximation. gelu='exact' keeps the model's own")
    if any(session.cache for session in sessions):
        notes.append("Skipped steps are forecast: an approximation. `sd-npu tune` measures what it costs")
    if modes := {session.options.quantize for session in sessions} - {None}:
        notes.append("Int8 is an approximation. `sd-npu tune` measures what it costs")
    if "int8" in modes and any(x.kernels.activation_levels < 127 for x in ran):
        notes.append("Activations keep to 7 bits, since this CPU has no VNNI")
    return notes + sorted({why for x in ran for why in x.kernels.declined})


def _on_tiles(modules: Iterable[nn.Module]) -> list[str]:
    untiled = any(shares_tiles(module) and not module.use_tiling for module in modules)
    return ["Every rank decodes the whole picture: vae.enable_tiling() gives them tiles to share"] if untiled else []


def build_report(target: Any) -> Report:
    target_name = getattr(target, "__name__", type(getattr(target, "_orig_mod", target)).__name__)
    names = {module: name or type(module).__name__ for name, module in named_modules(target)}
    patches = {module: patch for module in names if (patch := patch_of(module)) is not None}
    own_sessions = [*(patch.session for patch in patches.values()), *sessions_of(target, names)]
    graphs = graphs_of(target, names, own_sessions)
    sessions = list(dict.fromkeys([*own_sessions, *(graph.session for graph in graphs)]))
    if not sessions:
        return Report(target_name)

    outcomes = {module: outcome for module, patch in patches.items() if (outcome := patch.outcome(module))}
    fusions: Counter[str] = Counter()
    left_stock = []
    for module, outcome in outcomes.items():
        fusions.update(outcome.fusions)
        for part, why in [(module, outcome.left_stock)] if outcome.left_stock else outcome.called:
            if part in names:  # a LoRA may have been unloaded since
                left_stock.append({"module": names[part], "reason": why})
    groups = Counter((x.kind, _description(x.route)) for x in outcomes.values() if not x.left_stock)

    for graph, count in graphs.items():
        fusions.update({name: count * found for name, found in graph.fusions.items()})
        if graph.left_stock:
            left_stock.append({"module": graph.label, "reason": graph.left_stock})
        else:
            groups[graph.label, _description(graph)] += count
    hooked = {module: why for session in sessions for module, why in session.left_stock.items() if module in names}
    left_stock += [{"module": names[module], "reason": why} for module, why in hooked.items()]
    if not graphs:
        waiting = (x for x, patch in patches.items() if isinstance(patch, TracedPatch) and x not in hooked)
        groups.update((type(module).__name__, ()) for module in waiting)

    main = [x for x in patches.values() if not isinstance(x, ComponentPatch)] or list(patches.values())
    families = {NO_FAMILY if isinstance(patch, TracedPatch) else patch.family for patch in main}
    families |= {NO_FAMILY} if graphs or not families else set()
    by_accelerate = any(patch.family != BY_DECORATOR for patch in patches.values())
    traced_compiles = sum(len(found) for session in sessions for found in session.fused_graphs.values())
    routes = [outcome.route for outcome in outcomes.values() if outcome.route is not None]
    return Report(
        target=target_name,
        accelerated=True,
        families=sorted(families),
        options={name: x for name, x in sessions[0].options.to_dict().items() if name != "compile" or by_accelerate},
        blocks=[BlockGroup(kind, count, *description) for (kind, description), count in groups.items()],
        fusions={name: fusions[name] for name in FUSIONS},
        components=describe_components(components_of(target)),
        cache=next((dict(session.cache.counts) for session in sessions if session.cache), None),
        quantize=_int8_figures(names),
        modulation=_modulation_figures(names, sessions),
        compiles=traced_compiles + sum(graph.compiles for session in sessions for graph in session.graphs),
        left_stock=left_stock,
        fallbacks=[message for session in sessions for message in session.fallbacks],
        notes=_notes(sessions, [*routes, *graphs]) + _on_tiles(names),
    )
