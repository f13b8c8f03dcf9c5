"""What ran, what was left stock, and why."""

from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, field
from typing import Any

from .block import BlockPatch, Outcome
from .patch import patch_of
from .session import Route, Session
from .targets import named_modules

FUSIONS = ("rms_norm", "rope", "adaln", "gated_residual", "gelu", "attention")
_NAMES_SHOWN = 3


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
            "compiles": [str(self.compiles)],
            "left stock": [f"{_abridged(names)}: {reason}" for reason, names in by_reason.items()],
            "fallbacks": self.fallbacks,
            "notes": self.notes,
        }
        lines = [f"sd_npu: {self.target} ({', '.join(self.families)})"]
        for title, entries in sections.items():
            lines += [f"  {'' if index else title:<11}{entry}" for index, entry in enumerate(entries)]
        return "\n".join(lines)


def _abridged(names: list[str]) -> str:
    more = len(names) - _NAMES_SHOWN
    return ", ".join(names[:_NAMES_SHOWN]) + (f" and {more} more" if more > 0 else "")


def _description(outcome: Outcome) -> tuple[Any, ...]:
    """The fields of a BlockGroup after its kind and count."""
    route = outcome.route
    if route is None:
        return ()
    return (
        str(route.setup.device),
        str(route.setup.dtype).removeprefix("torch."),
        route.kernels.name,
        "none" if route.graph is None else "inductor",
        "fast" if route.fast_gelu else "exact",
        any(route.passed.values()),
    )


def _notes(sessions: list[Session], routes: list[Route]) -> list[str]:
    notes = [note for session in sessions for note in session.notes]
    if any(route.fast_gelu for route in routes) or any(session.options.gelu == "fast" for session in sessions):
        notes.append("GELU is fast_gelu, x * sigmoid(1.702 x): an approximation. gelu='exact' keeps the model's own")
    if any(route.graph is None and route.kernels.name.startswith("ascend") for route in routes):
        notes.append("The Ascend kernels run operator by operator: this release has no TorchAir graph runner")
    return notes + sorted({why for route in routes for why in route.kernels.declined})


def build_report(target: Any) -> Report:
    names = {module: name or type(module).__name__ for name, module in named_modules(target)}
    patches = {module: patch for module in names if (patch := patch_of(module)) is not None}
    if not patches:
        return Report(type(target).__name__)
    sessions = list(dict.fromkeys(patch.session for patch in patches.values()))
    outcomes = {module: patch.outcome(module) for module, patch in patches.items() if isinstance(patch, BlockPatch)}

    fusions: Counter[str] = Counter()
    left_stock = []
    for module, outcome in outcomes.items():
        fusions.update(outcome.fusions)
        for part, why in [(module, outcome.left_stock)] if outcome.left_stock else outcome.called:
            if part in names:  # a LoRA may have been unloaded since
                left_stock.append({"module": names[part], "reason": why})
    groups = Counter((outcome.kind, _description(outcome)) for outcome in outcomes.values() if not outcome.left_stock)
    return Report(
        target=type(target).__name__,
        accelerated=True,
        families=sorted({patch.family for patch in patches.values()}),
        options=asdict(sessions[0].options),
        blocks=[BlockGroup(kind, count, *description) for (kind, description), count in groups.items()],
        fusions={name: fusions[name] for name in FUSIONS},
        compiles=sum(graph.compiles for session in sessions for graph in session.graphs),
        left_stock=left_stock,
        fallbacks=[message for session in sessions for message in session.fallbacks],
        notes=_notes(sessions, [outcome.route for outcome in outcomes.values() if outcome.route is not None]),
    )
