"""Runs sd-npu as a user does."""

import json
import os
import subprocess
import sys


def command(*arguments, cwd=None, **environment):
    """An environment variable that is None is unset."""
    settings = {name: str(x) for name, x in (os.environ | environment).items() if x is not None}
    line = [sys.executable, "-m", "sd_npu", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, cwd=cwd, env=settings)


def json_of(result):
    assert result.stdout.startswith("{"), result.stderr[-3000:]
    return json.loads(result.stdout)
