"""Picks the layers to quantise, and gives those that turn out too sensitive their weights back."""

import re
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import torch
from torch import nn

from ...blocks.host_linear import HostLinear
from ...devices import ascend
from ...devices.setup import Setup
from ...errors import UnsupportedError
from ...executors.calls import BlockCall, Change, Feature, first_float
from ...executors.denoiser import DenoiserPatch
from ...executors.discovery import Found
from ...executors.patch import patch_of
from ...executors.session import Session
from ...interop import hooks
from ...models.spec import DenoiserSpec
from ...ops.formats import FORMATS
from ...ops.reference import Kernels
from ...verify.compare import is_finite
from ...verify.ladder import Ladder
from ..layers import Form, convert, linear_layers, plan_conversions
from .check import ERROR_LIMIT, LayerCheck
from .layer import QuantizedLinear


class Quantize(Feature):
    def __init__(self, session: Session) -> None:
        super().__init__(session)
        self._format: Any = self.options.quantize and FORMATS[self.options.quantize]
        # Unlike a kernel's faults, sensitivity is each block's own. So every block is checked.
        self._checked: weakref.WeakSet[nn.Module] = weakref.WeakSet()
        self._sensitive: weakref.WeakKeyDictionary[nn.Module, str] = weakref.WeakKeyDictionary()

    @property
    def is_on(self) -> bool:
        return self._format is not None

    def plan(self, found: Found) -> list[Change]:
        forms = {x: Form() for x in found.modules if type(x) in (QuantizedLinear, HostLinear)}
        if self.is_on:
            layers = self._choose_layers(found)
            forms |= dict.fromkeys(layers, Form(QuantizedLinear, {"format": self._format, "session": self.session}))
        return plan_conversions(forms, found.modules)

    def _eligible_layers(self, found: Found) -> list[nn.Linear]:
        return [
            layer
            for block, spec in found.blocks.items()
            for path, layer in linear_layers(block)
            if not re.search((spec or DenoiserSpec).keep_dense, path) and self._format.fits(*layer.weight.shape)
        ]

    def _choose_layers(self, found: Found) -> list[nn.Linear]:
        layers = self._eligible_layers(found)
        if not layers:
            raise UnsupportedError(
                "quantize needs blocks of a transformer or a UNet, with linear layers that no other tool has "
                f"quantised. This {found.name} has none"
            )
        for device, dtype in {(x.weight.device, x.weight.dtype) for x in layers}:
            if self.options.kernels != "torch" and (self.options.asks_for_ascend or device.type == "npu"):
                self._format.require(Kernels(chip=ascend.current_chip()), dtype)
        return layers

    def has_seen(self, blocks: Iterable[nn.Module]) -> bool:
        return not self.options.verify or all(map(self._checked.__contains__, blocks))

    def around_block(self, call: BlockCall, inner: Callable[[BlockCall], Any]) -> Any:
        if torch.is_grad_enabled() or (x := first_float((call.args, call.kwargs))) is None:
            return inner(call)
        setup = Setup.of(x)
        self._format.require(self.session.kernels(setup), setup.dtype)  # the model may have been moved or cast
        if self.has_seen([call.module]) or not setup.has_values:
            return inner(call)
        agree = shared.agree if (shared := call.shard or call.ranks) else None
        check = LayerCheck(self.session, agree)
        layers = [layer for layer in call.module.modules() if isinstance(layer, QuantizedLinear)]
        if self.session.kernels(setup).chip and not self._checked:
            for layer in {each.in_features: each for each in layers if each.placement.device == x.device}.values():
                check.try_kernels(layer, x)
        rehearsed = check.observing(lambda: call.patch.rehearse(call))
        # A block that cannot be run unnoticed is measured on its real call, which is then stock's.
        output = check.observing(call.stock) if rehearsed is None and call.shard is None else None
        sensitive = [layer for layer in layers if check.is_sensitive(layer) and layer.host.original is not None]
        # An offload hook would not know a new parameter.
        form = Form(HostLinear if hooks.owner_of_weights(call.module.modules(), True) else nn.Linear)
        for layer in sensitive:
            convert(layer, form)
            self._sensitive[layer] = f"is too sensitive for int8 (over {ERROR_LIMIT:.0%} off)"
        overflows = float(not is_finite((rehearsed, output)))
        if sensitive or not (agree([overflows])[0] if agree else overflows):
            self._checked.add(call.module)
        return inner(call) if output is None else output

    def left_stock(self, modules: Sequence[nn.Module]) -> dict[nn.Module, str]:
        ours = [x for x in modules if isinstance(patch := patch_of(x), DenoiserPatch) and patch.session is self.session]
        layers = (layer for model in ours for layer in self._eligible_layers(Found.within(model)))
        added = [layer for layer in layers if not isinstance(layer, QuantizedLinear)]
        return dict.fromkeys(added, "is not in int8, as it came after accelerate: call that again") | dict(
            self._sensitive
        )

    def figures(self, modules: Sequence[nn.Module]) -> dict[str, Any]:
        layers = [module for module in modules if isinstance(module, QuantizedLinear)]
        figures = {
            "layers": len(layers),
            "bytes": sum(layer.nbytes for layer in layers),
            "original_bytes": sum(
                layer.in_features * layer.out_features * layer.placement.itemsize for layer in layers
            ),
            "kept_bytes": sum(x.nbytes for layer in layers if (x := layer.host.original) is not None),
        }
        return {"quantize": figures if layers else None}

    def notes(self, modules: Sequence[nn.Module], ran: Sequence[Ladder]) -> list[str]:
        notes = ["Int8 is an approximation. `sd-npu tune` measures what it costs"]
        if self._format.rounds_activations and any(x.kernels.activation_levels < 127 for x in ran):
            notes.append("Activations keep to 7 bits, since this CPU has no VNNI")
        return notes
