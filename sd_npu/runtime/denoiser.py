"""The patch on a denoiser or ControlNet: passes each call through the features, then runs the model's own forward."""

from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import nn

from ..blocks.context import ForwardContext, current_forward
from ..interop.hooks import Wrapping, has_global_hooks
from ..interop.known_code import is_unmodified
from ..interop.tables import catching_tables
from ..models.spec import DenoiserSpec
from ..verify.compare import is_finite
from ..verify.fallback import NON_FINITE
from .calls import DenoiserCall
from .patch import BY_PATTERNS, Patch
from .session import Session
from .spatial import with_fused_layers
from .traced import TracedPatch


def _meets_other_code(call: DenoiserCall) -> bool:
    """Whether the user's code runs between the blocks. Each block knows of any that runs inside it."""
    model = call.module
    members = (x for child in model.children() if isinstance(child, nn.ModuleList) for x in child)
    has_own_loop = not is_unmodified(model, allowing=Wrapping.OTHER)  # its wrappers run above this
    is_watched = has_global_hooks() or not is_unmodified(*members, allowing=Wrapping.LIBRARY_HOOKS)
    return call.has_values and (has_own_loop or is_watched)


class DenoiserPatch(Patch):
    """Passes a denoiser's call through the features, then runs its own forward.

    Its blocks, and a UNet's layers, have patches of their own.
    """

    def __init__(self, session: Session, family: str, spec: DenoiserSpec) -> None:
        Patch.__init__(self, session, family)
        self.spec = spec

    @property
    def has_family(self) -> bool:
        return self.family != BY_PATTERNS

    def warn_of(self, dtype: torch.dtype) -> None:
        if self.spec.overflows_in_fp16 and dtype == torch.float16:
            advice = "overflows in float16, which gives black images: use bfloat16 or float32"
            self.session.log.fall_back("float16", f"{self.family} {advice}")

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = DenoiserCall(module, self.spec, args, kwargs)
        if call.latent is None:  # stock words the error
            return type(module).forward(module, *args, **kwargs)
        self.warn_of(call.latent.dtype)
        return self.session.wrapped("around_denoiser", self._watching_for_overflow)(call)

    def _watching_for_overflow(self, call: DenoiserCall) -> Any:
        """Runs the model. Overflow usually starts beyond the checked blocks, and only a checking forward may sync."""
        log = self.session.log
        checks, output = log.checks, self.run_model(call)
        if log.checks != checks and not is_finite(output):
            log.fall_back("non-finite", f"{type(call.module).__name__} gave {NON_FINITE}")
        return output

    def run_model(self, call: DenoiserCall, compiles_blocks: bool = True) -> Any:
        forward = partial(type(call.module).forward, call.module, *call.args, **call.kwargs)
        token = current_forward.set(ForwardContext(call, compiles_blocks, _meets_other_code(call)))
        try:
            if self.spec.is_convolutional:
                return with_fused_layers(self, call.module, call.latent, forward)
            is_ascend = call.latent.device.type == "npu" or self.session.kernel_choice == "ascend"
            with catching_tables() if is_ascend and not self.has_family else nullcontext():
                return forward()
        finally:
            current_forward.reset(token)


class TracedDenoiserPatch(DenoiserPatch, TracedPatch):
    """The patch on a model with no family that is traced whole, as if it were one block."""

    def __init__(self, session: Session, spec: DenoiserSpec, module: nn.Module) -> None:
        TracedPatch.__init__(self, session, BY_PATTERNS, module)
        self.spec = spec

    def run_model(self, call: DenoiserCall, compiles_blocks: bool = True) -> Any:
        return TracedPatch.__call__(self, call.module, call.args, call.kwargs)
