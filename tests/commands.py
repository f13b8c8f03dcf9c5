"""Runs sd-npu as a user does."""

import json
import os
import subprocess
import sys

QUICK = ("--compile", "false", "--steps", "2")


def command(*arguments, cwd=None, **environment):
    """An environment variable that is None is unset."""
    settings = {name: str(x) for name, x in (os.environ | environment).items() if x is not None}
    line = [sys.executable, "-m", "sd_npu", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, cwd=cwd, env=settings)


def json_of(result):
    assert result.stdout.startswith("{"), result.stderr[-3000:]
    return json.loads(result.stdout)


def assert_refused(result, cause):
    """For the `command` fixture, which runs in an empty folder."""
    status, out, err = result
    assert status != 0
    assert (out, len(err.splitlines())) == ("", 1), out + err
    assert cause in err, err
    assert os.listdir() == []
