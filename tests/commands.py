"""Runs sd-npu as a user does."""

import io
import json
import os
import subprocess
import sys

import pytest

from sd_npu.cli import main
from tests.ranks import forked

QUICK = ("--compile", "false", "--steps", "2")


def command(*arguments, cwd=None, **environment):
    """An environment variable that is None is unset."""
    settings = {name: str(x) for name, x in (os.environ | environment).items() if x is not None}
    line = [sys.executable, "-m", "sd_npu", *map(str, arguments)]
    return subprocess.run(line, capture_output=True, text=True, check=False, cwd=cwd, env=settings)


def forked_command(*arguments):
    """The same in a copy of this process, which has imported torch already."""

    def run():
        sys.argv, sys.stdout, sys.stderr = ["sd-npu", *map(str, arguments)], io.StringIO(), io.StringIO()
        with pytest.raises(SystemExit) as stopped:
            main()
        return subprocess.CompletedProcess(arguments, stopped.value.code, sys.stdout.getvalue(), sys.stderr.getvalue())

    return forked(run)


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


def assert_matches_stock(result):
    status, out, err = result
    assert status == 0, err
    assert float(out.partition("PSNR against stock ")[2].split()[0]) > 80
    assert "left stock" not in out
    assert "norms with SiLU" in out
