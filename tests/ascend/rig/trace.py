"""Records the operators that reach a device, and counts what they would cost."""

from typing import NamedTuple

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

ALLOCATIONS = ("empty", "new_empty", "empty_like", "empty_strided", "_unsafe_view", "detach", "device")
PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "matmul", "linear")
HOST_SYNCS = ("_local_scalar_dense", "item", "nonzero", "is_nonzero", "equal", "masked_select")


class Call(NamedTuple):
    name: str
    inputs: list
    outputs: list
    kwargs: dict
    is_kernel: bool


class Trace(TorchDispatchMode):
    """A kernel is any operator but a view or an allocation. Traffic is the bytes that kernels other than matrix
    products and attention read and write."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        out = func(*args, **kwargs)
        name = func.overloadpacket.__name__
        inputs, outputs = ([x for x in tree_leaves(y) if isinstance(x, torch.Tensor)] for y in ((args, kwargs), out))
        self.calls.append(Call(name, inputs, outputs, kwargs, not func.is_view and name not in ALLOCATIONS))
        return out

    @property
    def kernels(self):
        return [call.name for call in self.calls if call.is_kernel]

    @property
    def megabytes(self):
        moving = [c for c in self.calls if c.is_kernel and c.name not in PRODUCTS and "attention" not in c.name]
        return sum(x.numel() * x.element_size() for call in moving for x in call.inputs + call.outputs) / 1e6

    def offences(self):
        """What an NPU cannot take, or would have to wait for."""
        found = set()
        for call in self.calls:
            on_device = [x for x in call.inputs + call.outputs if x.device.type == "npu"]
            if any(x.dtype == torch.float64 or x.is_complex() for x in on_device):
                found.add(f"{call.name}: float64 or complex")
            if on_device and call.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
                found.add(f"{call.name}: channels-last")
            if on_device and (call.name in HOST_SYNCS or any(x.device.type == "cpu" for x in call.outputs)):
                found.add(f"{call.name}: host sync")
        return found
