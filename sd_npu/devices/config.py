"""Where and in what type a call computes."""

from typing import NamedTuple

import torch
from torch import Tensor


class DeviceConfig(NamedTuple):
    device: torch.device
    dtype: torch.dtype  # of the matrix products
    autocast: bool
    has_values: bool  # False for meta and fake tensors

    @classmethod
    def of(cls, x: Tensor) -> "DeviceConfig":
        kind = x.device.type
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        has_values = kind != "meta" and not isinstance(x, torch._subclasses.FakeTensor)
        return cls(x.device, torch.get_autocast_dtype(kind) if autocast else x.dtype, autocast, has_values)
