"""Counts the Python functions that a block calls. On Ascend's slow hosts, that can set the pace."""

import sys
from collections import Counter

from tests.models import make_inputs, run


def python_calls(model, block):
    """By function, in one call of the block, once the checks are over. The rig's own kernels are left out."""
    inputs, calls, inside_rig = make_inputs(model), Counter(), []

    def count(frame, event, _):
        if inside_rig:
            if event == "return" and frame is inside_rig[0]:
                inside_rig.clear()
        elif event == "call" and frame.f_globals.get("__name__", "").startswith("tests."):
            inside_rig.append(frame)
        elif event == "call":
            calls[frame.f_globals.get("__name__"), frame.f_code.co_name] += 1

    def counted(*args, **kwargs):  # in place of a hook, which would change how the block runs
        sys.setprofile(count)
        try:
            return call(*args, **kwargs)
        finally:
            sys.setprofile(None)

    call, block._compiled_call_impl = block._call_impl, counted
    for _ in range(3):
        calls.clear()
        run(model, inputs)
    block._compiled_call_impl = None
    return calls
