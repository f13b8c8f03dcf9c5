"""Runs a module of this package in a process of its own, which may crash or hang without taking its caller along."""

import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_MARK = "sd_npu result: "  # CANN prints to stdout too


def send(result: dict[str, Any]) -> None:
    print(f"\n{_MARK}{json.dumps(result)}", flush=True)


def _cause_of_death(status: int, errors: str, timeout: float) -> str:
    if status == -signal.SIGKILL:
        return f"it was killed, for lack of memory or after {timeout:.0f} s without a result"
    uncaught = re.findall(r"^ *what\(\): +(.+)", errors, re.MULTILINE)  # C++ follows its message with a long trace
    last = (uncaught or errors.strip().splitlines() or [""])[-1][:400]
    how = f"it died of {signal.Signals(-status).name}" if status < 0 else f"it ended with status {status}"
    return f"{how}: {last}" if last else how


def results_of(
    module: str, *arguments: str, timeout: float, environment: Mapping[str, str] | None = None
) -> Iterator[dict[str, Any]]:
    """Runs a module of this package in a child process, and yields what it sends, as it comes.

    The child is killed once it has sent nothing for `timeout` seconds. If it does not end well, a last result says why
    under "died".
    """
    # Not `-m`, which would import whatever lies in the current folder.
    code = f"import sys; sys.path[0] = sys.argv.pop(1); from {__package__}.{module} import main; main(*sys.argv[1:])"
    command = [sys.executable, "-c", code, str(Path(__file__).parents[2]), *arguments]
    settings = {**os.environ, "PYTHONSAFEPATH": "", **(environment or {})}
    with (
        tempfile.TemporaryFile("w+", errors="replace") as errors,
        subprocess.Popen(
            command, stdout=subprocess.PIPE, stderr=errors, env=settings, text=True, errors="replace"
        ) as child,
    ):
        (timer := threading.Timer(timeout, child.kill)).start()
        try:
            for line in filter(lambda x: x.startswith(_MARK), child.stdout or ()):
                timer.cancel()
                (timer := threading.Timer(timeout, child.kill)).start()
                yield json.loads(line.removeprefix(_MARK))
            if status := child.wait():
                errors.seek(0)
                yield {"died": _cause_of_death(status, errors.read(), timeout)}
        finally:
            timer.cancel()
            child.kill()
