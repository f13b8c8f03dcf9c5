"""Runs code with meta tensors standing for an NPU's, and records each operator and each thing that an NPU dislikes."""

import functools
import linecache
import sys
import types
from collections import Counter, defaultdict
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import torch
from torch import Tensor
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map, tree_map_only

from .shadows import Shadows, tensors_of

META = torch.device("meta")
_NOT_THE_MODEL = (str(Path(torch.__file__).parent), str(Path(__file__).parent), "<frozen")
# They ask about CUDA in order to choose, and know about NPUs.
_DEVICE_AWARE = ("torch", "diffusers", "transformers", "accelerate", "peft", "sd_npu")
_CUDA_CALLS = {"is_available": False, "device_count": 0, "current_device": 0}
_CUDA_CALLS |= dict.fromkeys(("synchronize", "empty_cache", "set_device"))  # type: ignore[arg-type]
_WAITS = (torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape)
_CHANNELS_LAST = (torch.channels_last, torch.channels_last_3d)


class Line(NamedTuple):
    file: str
    number: int

    @property
    def code(self) -> str:
        return linecache.getline(self.file, self.number).strip()


def _model_line() -> Line:
    frame: Any = sys._getframe()
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_NOT_THE_MODEL):
        frame = frame.f_back
    return Line(frame.f_code.co_filename, frame.f_lineno)


def has_kernel(operator: OpOverload, key: str) -> bool:
    """Whether the dispatcher has a kernel for `operator` under this dispatch key.

    The operator's own method would also count kernels that only tracing uses.
    """
    known = torch._C._dispatch_has_kernel(operator.name())
    return known and torch._C._dispatch_has_kernel_for_dispatch_key(operator.name(), key)


def is_composite(operator: OpOverload) -> bool:
    return has_kernel(operator, "CompositeImplicitAutograd")


def _needs_values(operator: OpOverload, args: Any, kwargs: Any) -> bool:
    if operator is torch.ops.aten.index.Tensor:
        return any(x.dtype == torch.bool and x.is_meta for x in tensors_of(args[1]))
    if operator is torch.ops.aten._to_copy.default:
        return args[0].is_meta and (kwargs.get("device") or META) != META
    if operator is torch.ops.aten.copy_.default:
        return args[1].is_meta and not args[0].is_meta
    return any(tag in operator.tags for tag in _WAITS) and kwargs.get("output_size") is None


class Trace(TorchDispatchMode):
    def __init__(self, native: frozenset[str]) -> None:
        super().__init__()
        self._native, self._shadows = native, Shadows()
        self.calls: dict[OpOverload, Counter[Line]] = defaultdict(Counter)
        self.parts: dict[OpOverload, set[OpOverload]] = defaultdict(set)
        self.issues: Counter[tuple[str, Line]] = Counter()
        self.guessed: set[Line] = set()
        self._inside: list[OpOverload] = []

    def flag(self, kind: str) -> None:
        self.issues[kind, _model_line()] += 1

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        inputs = [x for x in tensors_of(args, kwargs) if x.is_meta]
        if not inputs and META not in (*kwargs.values(), *(x for x in args if isinstance(x, torch.device))):
            return func(*args, **kwargs)
        if self._inside:
            self.parts[self._inside[-1]].add(func)
        # torch_npu's own kernel for a composite takes the place of its parts, and of their faults.
        counts = not any(str(outer) in self._native for outer in self._inside)
        out = self._in_parts(func, args, kwargs) if is_composite(func) else self._whole(func, args, kwargs, counts)
        if counts:
            self.calls[func][_model_line()] += 1
        if not self._inside:
            self._flag_types(func, inputs + [x for x in tensors_of(out) if x.is_meta])
        return out

    def _flag_types(self, func: OpOverload, tensors: list[Tensor]) -> None:
        if any(x.dtype in (torch.float64, torch.complex128) for x in tensors):
            self.flag("float64")
        if any(x.is_complex() for x in tensors):
            self.flag("complex")

    def _in_parts(self, func: OpOverload, args: Any, kwargs: Any) -> Any:
        self._inside.append(func)
        try:
            with self:
                return func._op_dk(torch._C.DispatchKey.CompositeImplicitAutograd, *args, **kwargs)
        finally:
            self._inside.pop()

    def _whole(self, func: OpOverload, args: Any, kwargs: Any, counts: bool) -> Any:
        if not _needs_values(func, args, kwargs):
            out = func(*args, **kwargs)
            self._shadows.follow(func, args, kwargs, out)
            return out
        if counts:
            self.flag("host sync")
        values, known = self._shadows.on_cpu(func, args, kwargs), self._shadows.knows(args, kwargs)
        if torch.Tag.dynamic_output_shape not in func.tags and isinstance(values, Tensor):
            return values.clone() if func is torch.ops.aten._to_copy.default else values
        if not known and self._shadows.knows(args[1:]) is (func is not torch.ops.aten.index.Tensor):
            self.guessed.add(_model_line())
        out = tree_map_only(Tensor, lambda x: torch.empty_like(x, device=META), values)
        if known:
            self._shadows.remember(out, values)
        return out


@functools.cache
def npu_device() -> torch.device:
    """Returns the device npu:0, and registers a stub backend for it if torch has none.

    "npu" stays a device name for the rest of the process, which is why an audit is a command and not a function.
    """
    if not hasattr(torch, "npu"):
        module = types.ModuleType("npu")
        answers = {"is_available": False, "is_initialized": False, "_is_in_bad_fork": False, "device_count": 0}
        answers |= {"current_device": 0, "synchronize": None, "empty_cache": None, "manual_seed_all": None}  # type: ignore[dict-item]
        vars(module).update({name: lambda *_, answer=answer: answer for name, answer in answers.items()})
        torch.utils.rename_privateuse1_backend("npu")
        torch._register_device_module("npu", module)
    return torch.device("npu", 0)


class _AsNpu(TorchFunctionMode):
    """Makes meta tensors say that they are on an NPU, so that code which asks takes its NPU branch."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace, self._npu = trace, npu_device()

    def _on_meta(self, value: Any) -> Any:
        kind = str(value).partition(":")[0] if isinstance(value, (str, torch.device)) else None
        if kind == "cuda":
            self._trace.flag("hard-coded CUDA")
        return META if kind in ("cuda", "npu") else value

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = dict(kwargs or {})
        if getattr(func, "__self__", None) is Tensor.device:
            return self._npu if args[0].is_meta else func(*args)
        if func is Tensor.cuda:
            func, args, kwargs = Tensor.to, (args[0], "cuda"), {}
        if func in (Tensor.to, torch._C._nn._parse_to):
            args = tree_map(self._on_meta, args)
        if "device" in kwargs and func is not torch.device:
            kwargs["device"] = self._on_meta(kwargs["device"])
        if func in (Tensor.tolist, Tensor.numpy) and args[0].is_meta:
            args = (args[0].cpu(), *args[1:])
        if func in (torch.tensor, torch.as_tensor) and kwargs.get("device") == META and not tensors_of(args):
            return func(*args, **kwargs | {"device": "cpu"}).to(META)  # in one step, the values would be lost
        if func is Tensor.__format__ and args[0].is_meta:
            return format(args[0].cpu(), args[1])
        out = func(*args, **kwargs)
        asks = func is not Tensor.is_contiguous and kwargs.get("memory_format") in _CHANNELS_LAST
        if asks and any(x.is_meta for x in tensors_of(out)):
            self._trace.flag("channels-last")
        return out


def _is_users(frame: types.FrameType) -> bool:
    return frame.f_globals.get("__name__", "").partition(".")[0] not in _DEVICE_AWARE


@contextmanager
def tracing(trace: Trace) -> Iterator[None]:
    def cuda_call(answer: Any, *_: Any) -> Any:
        if _is_users(sys._getframe(1)):
            trace.flag("hard-coded CUDA")
        return answer

    def autocast(self: Any, device_type: str, *_: Any, **__: Any) -> None:
        if device_type == "cuda":  # on an NPU it quietly does nothing
            trace.flag("hard-coded CUDA")
        start_autocast(self, "cpu", enabled=False)  # meta tensors ignore it, and "npu" would start the runtime

    start_autocast = torch.autocast.__init__
    with ExitStack() as stack:
        for name, answer in _CUDA_CALLS.items():
            stack.enter_context(patch.object(torch.cuda, name, functools.partial(cuda_call, answer)))
        stack.enter_context(patch.object(torch.autocast, "__init__", autocast))
        stack.enter_context(torch.compiler.set_stance("force_eager"))
        # Without autograd, composites such as `linear` reach the trace whole.
        with torch.inference_mode(), _AsNpu(trace), trace:
            yield
