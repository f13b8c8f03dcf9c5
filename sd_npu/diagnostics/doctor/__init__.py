"""`sd-npu doctor`. Only its child processes import torch, since on a broken machine that is what fails."""
