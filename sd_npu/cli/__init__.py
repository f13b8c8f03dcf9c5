"""The `sd-npu` command. Nothing here imports torch until a command has checked its arguments."""

import io
import os
import signal
import sys
import time
import warnings
from typing import Annotated, Any

import typer

from ..devices.stack import require_torch
from ..errors import Error, FallbackWarning, is_out_of_memory, one_line
from ..version import __version__
from .audit import audit
from .bench import bench
from .demo import demo
from .doctor import doctor
from .export import export
from .generate import generate
from .plan import plan
from .quantize import quantize
from .serve import serve
from .strict import StrictCommand
from .terminal import warn
from .tune import tune

app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (generate, serve, demo, plan, quantize, bench, tune, export, doctor, audit):
    app.command(cls=StrictCommand)(command)


@app.callback(invoke_without_command=True)
def _root(
    context: typer.Context, version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False
) -> None:
    """Make stock diffusers pipelines fast on Ascend NPUs, CUDA and CPUs."""
    if version:
        typer.echo(f"sd-npu {__version__}")
        raise typer.Exit
    if context.invoked_subcommand is None:
        typer.echo(context.get_help())
    elif context.invoked_subcommand != "doctor":
        require_torch()


def _show_warning(message: Warning | str, category: type[Warning], *_: Any, **__: Any) -> None:
    """Prints a `FallbackWarning` as one line, and other warnings only under SD_NPU_DEBUG.

    The libraries' warnings are addressed to programmers, not to the user of a command.
    """
    if issubclass(category, FallbackWarning) or os.environ.get("SD_NPU_DEBUG"):
        warn(str(message).removeprefix("sd_npu: "))


def _explain(error: Exception) -> str:
    if hasattr(error, "format_message"):  # a usage error; typer's classes for them have moved between releases
        return " ".join(error.format_message().split())
    if isinstance(error, Error):
        return " ".join(str(error).split())
    if is_out_of_memory(error):
        return f"out of memory ({one_line(error)}). `sd-npu plan MODEL` tells what fits"
    if "TORCH_DEVICE_BACKEND_AUTOLOAD" in str(error):
        return "torch_npu is installed but cannot load, which makes `import torch` fail; `sd-npu doctor` has the fix"
    return f"{type(error).__name__}: {one_line(error)} (SD_NPU_DEBUG=1 shows the traceback)"


def main() -> None:
    warnings.showwarning = _show_warning
    if isinstance(sys.stdout, io.TextIOWrapper):  # a prompt that the terminal cannot show must not lose the result
        sys.stdout.reconfigure(errors="backslashreplace")
    # So that a command which is stopped tidies up, as after Ctrl-C.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        status = app(prog_name="sd-npu", standalone_mode=False)
    except typer.Abort:
        status = 130
    except Exception as error:
        if os.environ.get("SD_NPU_DEBUG"):
            raise
        if os.environ.get("LOCAL_RANK", "0") != "0":
            time.sleep(5)  # if the first rank fails too, the launcher ends this one before it repeats the message
        typer.echo(f"error: {_explain(error)}", err=True)
        status = getattr(error, "exit_code", 1)
    finally:
        signal.signal(signal.SIGTERM, earlier or signal.SIG_DFL)
    sys.exit(status or 0)
