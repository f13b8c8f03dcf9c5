"""`sd-npu bench --suite`: runs the suite, keeps its file up to date, and prints its table."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import typer

from ..devices.stack import package_version
from ..diagnostics.suite import Settings, rows_for, run_suite
from ..generation.files import save_file
from ..version import __version__
from .terminal import print_table, progress_bars

_PACKAGES = "torch", "diffusers", "torch_npu", "torchao", "triton"
_COLUMNS = {
    "step": ("step_s", "{:.1f} ms", 1e-3),
    "speed-up": ("speedup", "{:.2f}x", 1),
    "error": ("error_vs_stock", "{:.1e}", 1),
    "peak": ("peak_bytes", "{:.0f} MB", 1e6),
    "syncs": ("host_syncs", "{:g}", 1),
}


def _print(record: dict[str, Any]) -> None:
    def cells(row: dict[str, Any]) -> list[str]:
        return ["-" if row[key] is None else form.format(row[key] / unit) for key, form, unit in _COLUMNS.values()]

    rows = sorted(record["rows"], key=lambda x: x["family"])
    typer.echo(f"Measured on {record.get('measured_on')}, {record.get('dtype')}, at real width with random weights")
    print_table(["", "", *_COLUMNS], ([x["family"], x["name"], *cells(x)] for x in rows if "step_s" in x))
    lacking: dict[tuple[str, str], list[str]] = {}
    for row in (x for x in rows if "step_s" not in x):
        why = f"failed: {row['failed']}" if "failed" in row else f"skipped: {row['skipped']}"
        lacking.setdefault((row["name"], why), []).append(row["family"])
    for (name, why), families in lacking.items():
        typer.echo(f"{name} on {', '.join(families)} {why}")


def bench_suite(families: Sequence[str], settings: Settings, kind: str, output: Path, as_json: bool) -> None:
    versions = {"sd_npu": __version__} | {name: package_version(name) for name in _PACKAGES}
    record: dict[str, Any] = {"format_version": 1, "versions": versions, "rounds": settings.rounds, "rows": []}
    rows = rows_for(families)
    with progress_bars() as bars:
        task = bars.add_task(", ".join(rows[0]), total=len(rows))
        for result in run_suite(rows, settings, kind):
            record |= result["machine"] if "machine" in result else {"rows": [*record["rows"], result]}
            save_file(json.dumps(record, indent=2).encode(), output)  # each time, so that Ctrl-C loses no row
            done = len(record["rows"])
            bars.update(task, completed=done, description=", ".join(rows[min(done, len(rows) - 1)]))
    if as_json:
        typer.echo(json.dumps(record, indent=2))
    else:
        _print(record)
        typer.echo(f"Wrote {output}")
    if any("failed" in row for row in record["rows"]):
        raise typer.Exit(1)
