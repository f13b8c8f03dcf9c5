"""Imports TorchAir and npugraph_ex, which ship inside torch_npu, and undoes what that does to the process."""

import copy
import functools
import signal
import threading
from importlib import import_module
from importlib.util import find_spec
from typing import Any

from torch._C import DispatchKey

from ...devices.ascend import load_torch_npu
from ...errors import OptionError, UnsupportedError, one_line
from ..aten import aten


@functools.cache
def load_vendor(name: str) -> Any:
    load_torch_npu()
    if name == "torchair" and not (find_spec("google") and find_spec("google.protobuf")):
        raise UnsupportedError("TorchAir needs protobuf, which torch_npu does not install (pip install protobuf)")
    # npugraph_ex installs handlers that make a server ignore Ctrl-C and SIGTERM.
    handlers = {number: signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        # This puts lazy stand-ins under both names. Older releases do so when they are imported.
        getattr(import_module("torch_npu.dynamo"), "_register_backends", lambda: None)()
        import_module(f"{name}.npu_fx_compiler")
        return import_module(name)
    except Exception as error:  # the lazy stand-ins raise whatever the real import did
        raise UnsupportedError(f"this torch_npu's {name} cannot be imported ({one_line(error)})") from error
    finally:
        if threading.current_thread() is threading.main_thread():
            for number, handler in handlers.items():
                if handler is not None and signal.getsignal(number) is not handler:
                    signal.signal(number, handler)


def own_config(name: str, given: Any) -> Any:
    """A CompilerConfig of that package, which we may edit."""
    cls = load_vendor(name).CompilerConfig
    if given is not None and not isinstance(given, cls):
        package = type(given).__module__.partition(".")[0]
        raise OptionError(f"graph_config must be a {name}.CompilerConfig, not a {package}.{type(given).__name__}")
    return cls() if given is None else copy.deepcopy(given)


def make_room_for_torchair() -> None:
    """Both packages register these at their first compile, and TorchAir raises if it comes second."""
    if not getattr(import_module("torchair._utils").add_npu_patch, "has_run", True):
        aten.to.other.py_kernels.pop(DispatchKey.AutogradPrivateUse1, None)
        aten.type_as.default.py_kernels.pop(DispatchKey.AutogradPrivateUse1, None)
        aten.matmul_backward.default.py_kernels.pop(DispatchKey.CompositeImplicitAutograd, None)
