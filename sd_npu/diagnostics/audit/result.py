"""An audit's result, ready for JSON."""

import re
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch._ops import OpOverload

from ...errors import Error, OptionError, one_line
from . import equivalents
from .equivalents import Equivalent
from .support import FALLBACK, NO_CONVERTER, Support, overloads
from .tracer import Line, Trace, is_composite, tracing

_NO_GE = "no GE converter"


def _place(line: Line) -> dict[str, Any]:
    file = re.sub(r".*/(site|dist)-packages/", "", line.file)
    return {"file": file.removeprefix(f"{Path.cwd()}/"), "line": line.number, "code": line.code}


def _equivalent(found: Equivalent | None) -> dict[str, str] | None:
    return None if found is None else found._asdict()


def _for_operator(operator: OpOverload) -> Equivalent | None:
    return equivalents.BY_OPERATOR.get(operator.overloadpacket.__name__.removesuffix("_"))


def _header(support: Support) -> dict[str, Any]:
    version = support.version
    why = f"torch_npu {version} does not ship the list" if version else "torch_npu is not installed"
    lists = {"which operators have an NPU kernel": support.kernels, "which have a GE converter": support.converters}
    not_checked = [f"{what}: {why}" for what, listed in lists.items() if listed is None]
    return {
        "format_version": 1,
        "torch": torch.__version__,
        "torch_npu": version,
        "complete": True,
        "not_checked": not_checked,
    }


def _problems(trace: Trace, rows: dict[OpOverload, dict[str, Any]]) -> list[dict[str, Any]]:
    def problem(kind: str, name: str | None, line: Line, count: int, fix: Equivalent | None) -> dict[str, Any]:
        return {"kind": kind, "operator": name, **_place(line), "count": count, "equivalent": _equivalent(fix)}

    found = [problem(kind, None, line, n, equivalents.BY_KIND[kind]) for (kind, line), n in trace.issues.items()]
    for operator, row in rows.items():
        kinds = [FALLBACK] * (row["eager"] == FALLBACK) + [_NO_GE] * (row["graph"] == NO_CONVERTER)
        for line, count in trace.calls[operator].items():
            # Where the host reads a value there is no graph at all, and that is reported already.
            if ("host sync", line) not in trace.issues or _for_operator(operator):
                found += [problem(kind, str(operator), line, count, _for_operator(operator)) for kind in kinds]
    return sorted(found, key=lambda x: (x["kind"], x["operator"] or "", x["file"], x["line"]))


def _stopped_at(error: Exception) -> str:
    ours = (str(Path(torch.__file__).parent), str(Path(__file__).parents[2]), "<frozen")
    frames = [x for x in traceback.extract_tb(error.__traceback__) if not x.filename.startswith(ours)]
    where = " at {file}:{line}".format(**_place(Line(frames[-1].filename, frames[-1].lineno or 0))) if frames else ""
    return f"the trace stopped{where} ({type(error).__name__}: {one_line(error)})"


def audit(support: Support, place: Callable[[], Callable[[], Any]]) -> dict[str, Any]:
    """Traces a model, and returns its operators and problems, ready for JSON.

    `place` puts the model on the device, and returns a call of it.
    """
    trace, result = Trace(support.kernels or frozenset()), _header(support)
    if not support.loads:
        result["not_checked"].append("code that runs only where torch_npu can be imported, which it cannot be here")
    try:
        with tracing(trace):
            run = place()
            trace.calls.clear()  # what building a model calls, it calls once
            run()
    except Error:
        raise
    except Exception as error:
        result["not_checked"].append(f"the rest of the model: {_stopped_at(error)}")
        result["complete"] = False
    for line in sorted(trace.guessed):
        result["not_checked"].append("the other outcomes of {file}:{line}, which need weights".format(**_place(line)))
    rows = {
        x: {"name": str(x), "calls": lines.total(), "eager": support.eager(x), "graph": support.graph(x, trace.parts)}
        for x, lines in sorted(trace.calls.items(), key=lambda item: str(item[0]))
    }
    return result | {"operators": list(rows.values()), "problems": _problems(trace, rows)}


def audit_operator(support: Support, spelling: str) -> dict[str, Any]:
    """Reports how an NPU runs one operator, ready for JSON.

    `spelling` is such as torch.polar, F.silu, Tensor.roll, aten.add.Tensor, aten::add or torch.linalg.norm.
    """
    words = [word for word in re.split(r"\.|::", spelling.strip()) if word.isidentifier()]
    names = ["_".join(words[-2:]), *words[-1:]] if words else []
    found = next(filter(None, map(overloads, names)), None)
    found = found or [x for x in overloads(words[-2] if len(words) > 1 else "") if x._overloadname == words[-1]]
    if not found:
        raise OptionError(f"{spelling!r} is no operator of torch's; name one such as torch.polar or aten.add.Tensor")
    rows = [{"name": str(x), "eager": support.eager(x), "graph": support.graph(x, {})} for x in found]
    result: dict[str, Any] = _header(support) | {"operators": rows, "problems": []}
    if any(map(is_composite, found)):
        result["not_checked"].append("the parts of a composite operator, which depend on its inputs: audit a model")
    return result | {"equivalent": _equivalent(_for_operator(found[0]))}
