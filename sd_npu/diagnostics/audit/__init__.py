"""`sd-npu audit`: what a model would meet on an NPU, from a trace with no weights and no card."""
