import sys
import warnings

import pytest

from sd_npu.cli import main
from tests import models


@pytest.fixture
def command(tmp_path, monkeypatch, capsys):
    """Runs sd-npu in an empty folder, and returns its status, stdout and stderr."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")

    def run(name, *arguments):
        monkeypatch.setattr(sys, "argv", ["sd-npu", name, "--device", str(models.DEVICE), *map(str, arguments)])
        with warnings.catch_warnings(), pytest.raises(SystemExit) as stopped:
            main()
        return stopped.value.code, *capsys.readouterr()

    return run
