"""Runs a text encoder's norms and activations on our operators, where that takes fewer kernels."""

from collections import Counter
from functools import partial
from typing import Any

from torch import nn

from ..devices.config import DeviceConfig
from ..interop.known_code import untrusted_code
from ..models import text_encoders
from ..ops.reference import TORCH
from ..verify.checked_call import CallKey, CheckedCall
from ..verify.compare import reference_on
from ..verify.fallback import CheckPolicy
from .patch import REPLACED_FORWARD, Outcome, Patch, patch_of
from .spatial import why_layers_run_stock


class TextLayerPatch(Patch):
    yields_to_compilers = True

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        session, stock = self.session, partial(type(module).forward, module)
        x: Any = args[0] if len(args) == 1 and not kwargs else None
        replaced = ", ".join(untrusted_code(module))
        if (why := f"other code has replaced {replaced}" if replaced else why_layers_run_stock(x)) is None:
            config = DeviceConfig.of(x)
            kernels = session.kernels(config) if x.device.type == "npu" or session.kernel_choice == "ascend" else TORCH
            why = None if text_encoders.helps(module, kernels) else "our operator is no faster on this device"
        if why is not None:
            self.last = Outcome(why)
            return stock(*args, **kwargs)
        weight_dtype = getattr(getattr(module, "weight", None), "dtype", None)
        chain = session.chain(type(module).__name__, config, weight_dtype, kernels=kernels, policy=CheckPolicy(1))
        references = [partial(reference_on, stock, x, config.dtype)]
        key = CallKey(shapes=(x.shape,))
        output = chain.run(
            CheckedCall(lambda k, _: text_encoders.run_layer(module, k, x), partial(stock, x), references, key)
        )
        self.last = Outcome(chain.ran_stock, chains=[chain])
        return output

    def describe(self) -> str:
        if why := (self.last and self.last.left_stock) if self.installed else f"it {REPLACED_FORWARD}":
            return f"stock, because {why}"
        if self.last is None:
            return "not run yet"
        (chain,) = self.last.chains
        return f"on {chain.kernels.name} kernels, {'checked' if chain.checked else 'not checked'}"


def describe_text_encoder(encoder: nn.Module) -> str:
    """How the encoder's layers last ran. Empty if none is patched."""
    patches = {x: patch for x in encoder.modules() if isinstance(patch := patch_of(x), TextLayerPatch)}
    layers = Counter((text_encoders.layer_kind(x), patch.describe()) for x, patch in patches.items())
    return "; ".join(f"{count} x {kind} {how}" for (kind, how), count in layers.items())
