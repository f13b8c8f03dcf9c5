"""The Gradio demo: `python demo/app.py FLAGS` or `gradio demo/app.py -- FLAGS`, with those of `sd-npu demo`."""

import os
import sys

from sd_npu.cli import main

if __name__ == "__main__":
    os.environ.pop("GRADIO_WATCH_DIRS", None)  # Gradio's reloading would load the model a second time
    sys.argv.insert(1, "demo")
    main()
