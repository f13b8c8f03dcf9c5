"""Where compiled things are kept between processes."""

import os
from pathlib import Path


def cache_folder() -> Path:
    if folder := os.environ.get("SD_NPU_CACHE"):
        return Path(folder).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")) / "sd_npu"
