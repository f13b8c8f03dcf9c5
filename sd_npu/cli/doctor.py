"""`sd-npu doctor`: what is installed, what is wrong, and how to fix it."""

import json
from collections.abc import Iterator, Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..devices.stack import installed_stack
from ..diagnostics.child import results_of
from ..diagnostics.doctor.findings import found, probe
from ..diagnostics.doctor.settings import examine_all
from ..diagnostics.privacy import scrubbed
from ..errors import OptionError
from ..generation.files import check_writable, save_file
from ..options import DTYPE_NAMES
from . import flags
from .terminal import print_table, progress_bars

_SELF_TEST = "Self-test"
_SECONDS_FOR_A_MODE = 1800


def _run_mode(device: str, dtype: str, kernels: str, graph: str) -> Iterator[dict[str, Any]]:
    """Runs the self-test in one graph mode, and yields a result for each case, even if its process dies on the way."""
    setting: dict[str, Any] = {"graph": graph}
    waiting = ["start"]
    for result in results_of("doctor.self_test", device, dtype, kernels, graph, timeout=_SECONDS_FOR_A_MODE):
        if "cases" in result:
            waiting = result.pop("cases")
            setting |= result
        elif "died" in result:
            for index, name in enumerate(waiting or ["exit"]):
                yield setting | {"name": name, "passed": False, "problem": "not reached" if index else result["died"]}
        else:
            waiting.remove(result["name"])
            yield setting | result


def _self_test(device: str, dtype: str, kernels: str, graphs: Sequence[str]) -> list[dict[str, Any]]:
    results = []
    with progress_bars() as bars:
        for graph in graphs:
            task = bars.add_task(f"graph={graph}", total=None)
            for result in _run_mode(device, dtype, kernels, graph):
                results.append(result)
                bars.update(task, description=f"graph={graph}: {result['name']}")
            bars.update(task, description=f"graph={graph}", total=1, completed=1)
    return results


def _print_results(results: list[dict[str, Any]]) -> None:
    def shown(result: dict[str, Any], key: str, pattern: str) -> str:
        return "-" if result.get(key) is None else pattern.format(result[key])

    figures = {"error": "{:.1e}", "ms": "{:.2f}", "stock_ms": "{:.2f}"}
    rows = [
        [x["graph"], x["name"], "ok" if x["passed"] else "FAILED", *(shown(x, *figure) for figure in figures.items())]
        for x in results
    ]
    print_table(("graph", "case", "", "error", "ms", "stock ms"), rows)
    for line in (line for x in results if "race" in x for line in (x["race"], *x["declined"])):
        typer.echo(line)
    for problem in dict.fromkeys(f"graph={x['graph']}: {x['problem']}" for x in results if "problem" in x):
        typer.echo(problem)
    where = next((f", measured on {x['measured_on']} in {x['dtype']}" for x in results if "dtype" in x), "")
    typer.echo(f"{sum(x['passed'] for x in results)} of {len(results)} passed{where}")


def doctor(
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON in place of the tables.")] = False,
    self_test: Annotated[
        bool,
        typer.Option("--self-test", help="Run every operator and block against the CPU.", rich_help_panel=_SELF_TEST),
    ] = False,
    output: Annotated[
        Path, typer.Option("--output", "-o", help="The file for the self-test's results.", rich_help_panel=_SELF_TEST)
    ] = Path("sd-npu-self-test.json"),
    graph: Annotated[
        Literal["all", "none", "ge", "aclgraph", "inductor"],
        typer.Option(help="The graph mode to test. Default: all that the device has.", rich_help_panel=_SELF_TEST),
    ] = "all",
    device: flags.Device = "auto",
    dtype: flags.Dtype = "auto",
    kernels: flags.KernelsFlag = "auto",
) -> None:
    """Check the installation, and say how to fix what is wrong.

    The exit status is 1 if anything is wrong.
    """
    if self_test:
        check_writable(output := output.expanduser(), (".json",))
    elif (graph, device, dtype, kernels) != ("all", "auto", "auto", "auto"):
        raise OptionError("--graph, --device, --dtype and --kernels are for --self-test")
    with progress_bars() as bars:
        task = bars.add_task("Importing the stack", total=1)
        stages = probe()
        bars.advance(task)
    has_npu, findings = bool(found(stages, "npu").get("cards")), examine_all(stages)
    report: dict[str, Any] = {"format_version": 1, "stack": installed_stack()}
    report["findings"] = [scrubbed(asdict(finding), "detail", "fix") for finding in findings]
    if not as_json:
        typer.echo(f"sd-npu {report['stack']['sd_npu']}, Python {report['stack']['python']}")
        for x in findings:
            typer.echo(f"  {x.status:<9}{x.topic}: {x.detail}" + (f"\n{'':<11}fix: {x.fix}" if x.fix else ""))
    results = []
    if self_test:
        on_ascend = kernels == "ascend" or device.startswith("npu") or (device == "auto" and has_npu)
        graphs = [graph] if graph != "all" else ["none", "ge", "aclgraph"] if on_ascend else ["none", "inductor"]
        results = _self_test(device, DTYPE_NAMES.get(dtype, dtype), kernels, graphs)
        report["self_test"] = [scrubbed(result, "problem") for result in results]
        save_file(json.dumps(report, indent=2).encode(), output)
    if as_json:
        typer.echo(json.dumps(report, indent=2))
    elif self_test:
        _print_results(results)
        typer.echo(f"Wrote {output}. It has no paths or names in it, and can go into a bug report.")
    if any(x.status == "problem" for x in findings) or not all(x["passed"] for x in results):
        raise typer.Exit(1)
