"""Where things are kept between processes: what can be made again, and what is the user's."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("SD_NPU_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "sd_npu"


def data_folder() -> Path:
    return Path(os.environ.get("XDG_DATA_HOME") or os.path.expanduser("~/.local/share")) / "sd_npu"
