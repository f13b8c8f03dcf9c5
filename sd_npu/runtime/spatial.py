"""Runs the norms and convolutions of VAEs and UNets on the spatial kernels, layer by layer and uncompiled.

Each layer is checked on its own. So the check never runs a model's code twice, which might move a causal cache on or
use random numbers, and no size costs a compile.
"""

import enum
import math
from collections import Counter
from collections.abc import Callable
from contextlib import nullcontext
from contextvars import ContextVar
from functools import cached_property, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map_only

from ..devices.config import DeviceConfig
from ..interop.copies import PATCH_ATTRIBUTE
from ..interop.digests import Trust
from ..interop.hooks import Wrapping, has_global_hooks
from ..interop.known_code import is_unmodified, untrusted_code
from ..interop.lazy import LazyTensor
from ..models import spatial
from ..ops.registry import is_traced
from ..ops.spatial import SpatialKernels
from ..verify.checked_call import CallKey, CheckedCall
from ..verify.compare import reference_on
from ..verify.fallback import CheckPolicy
from .calls import first_float
from .patch import REPLACED_FORWARD, Outcome, Patch, patch_of
from .session import Session


class _Surroundings(enum.Enum):
    """The code that a layer's result goes to."""

    UNKNOWN = enum.auto()  # the layer was called on its own, and runs stock
    LIBRARY = enum.auto()  # a model that we hand back contiguous results for, and that takes any format and lazy norms
    USER = enum.auto()  # such a model with other code inside, which must be given what stock would give it


_surroundings = ContextVar("sd_npu_spatial", default=_Surroundings.UNKNOWN)


def why_layers_run_stock(x: Any) -> str | None:
    """Why single layers run stock on this input."""
    if not isinstance(x, Tensor):
        return "it was called with unexpected arguments"
    if torch.is_grad_enabled() or has_global_hooks() or DeviceConfig.of(x).autocast:
        return "gradients, autocast or global module hooks are on"
    return "it is being traced" if DeviceConfig.of(x).has_values and is_traced() else None


def _run(surroundings: _Surroundings, function: Callable[[], Any]) -> Any:
    token = _surroundings.set(surroundings)
    try:
        return function()
    finally:
        _surroundings.reset(token)


def _outside_blocks(model: nn.Module) -> list[nn.Module]:
    """The model's modules, without those inside its transformer blocks, which no layer's result reaches as it is."""
    found = [model]
    for module in found:
        if module is model or not getattr(module.__dict__.get(PATCH_ATTRIBUTE), "is_block", False):
            found += [child for child in module._modules.values() if child is not None]
    return found


def with_fused_layers(patch: Patch, model: nn.Module, x: Any, forward: Callable[[], Any], views: bool = False) -> Any:
    """Runs `forward()` of a VAE's half or a UNet, whose input is x, with its layers fused where they can be.

    The outputs of a fused run come back contiguous. `views` is whether the model may take views of its activations.
    """
    patch.record(Outcome(why := why_layers_run_stock(x)))
    if why:
        return forward()
    is_known = is_unmodified(model, allowing=Wrapping.OTHER)  # its own wrappers run above this
    if not (is_known and is_unmodified(*_outside_blocks(model)[1:], allowing=Wrapping.LIBRARY_HOOKS)):
        patch.session.log.note(f"The {patch.family} has hooks or other code inside, so its norms run stock")
        return _run(_Surroundings.USER, forward)
    with _ViewsMayCopy() if views and x.device.type in ("cpu", "cuda") else nullcontext():
        return tree_map_only(Tensor, lambda y: y.contiguous(), _run(_Surroundings.LIBRARY, forward))


class _ViewsMayCopy(TorchFunctionMode):
    """Turns `view` into `reshape`, since some VAEs take views that only the contiguous format allows."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_reshaping = func is Tensor.view and not kwargs and not isinstance(args[-1], torch.dtype)
        return (Tensor.reshape if is_reshaping else func)(*args, **kwargs or {})


class VaePatch(Patch):
    """Runs a VAE's encoder or decoder with its layers fused."""

    yields_to_compilers = True

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        forward = partial(type(module).forward, module, *args, **kwargs)
        return with_fused_layers(self, module, first_float((args, kwargs)), forward, views=True)


class _PendingNorm(LazyTensor):
    """A norm's result, which is computed together with a SiLU if that is the first thing done to it."""

    with_silu: Callable[[], Tensor]

    @cached_property
    def materialized(self) -> Tensor:
        return self._build()

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not F.silu or "materialized" in vars(args[0]):
            return super().__torch_function__(func, types, args, kwargs)
        output = args[0].with_silu()
        if (kwargs or {}).get("inplace"):
            args[0].materialized = output
        return output


class LayerPatch(Patch):
    """Runs a convolution, an upsampler or a norm on the spatial kernels."""

    yields_to_compilers = True

    def __init__(self, session: Session, family: str, module: nn.Module) -> None:
        super().__init__(session, family)
        self._bind: Any = spatial.binder_for(module)
        self._precedes_silu = True  # of a norm, until it is seen not to

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        def stock(x: Tensor | None = None) -> Any:
            return type(module).forward(module, *(args if x is None else (x, *args[1:])), **kwargs)

        surroundings = _surroundings.get()
        if surroundings is _Surroundings.UNKNOWN or not args or not isinstance(x := args[0], Tensor):
            return stock()
        try:
            layer = self._bind(module, *args, **kwargs)
        except (AttributeError, TypeError):  # this diffusers builds or calls it otherwise
            layer = None
        trusts = {x for inner in layer.stands_in_for for x in untrusted_code(inner).values()} if layer else set()
        is_for_user = surroundings is _Surroundings.USER
        if layer is None or Trust.REPLACED in trusts or (is_for_user and layer.kind == spatial.NORM):
            self.last = None
            return stock()
        case = tuple(other is not None for other in (*args[1:], *kwargs.values()))  # a video's later frames
        if layer.kind != spatial.NORM:
            output = self._run_layer(module, layer, stock, x, case, Trust.CHANGED in trusts)
            return output.contiguous() if is_for_user else output

        def norm(x: Tensor) -> Tensor:
            return stock(x.contiguous())  # on a CPU, torch's channels-last kernel loses precision on a large mean

        def without_silu() -> Tensor:
            self._precedes_silu, self.last = False, None
            return norm(x)

        if not self._precedes_silu:
            return norm(x)
        pending: Any = _PendingNorm.of(None, x, x.device, without_silu)
        pending.with_silu = partial(
            self._run_layer, module, layer, lambda x: F.silu(norm(x)), x, case, Trust.CHANGED in trusts
        )
        return pending

    def _run_layer(
        self, module: nn.Module, layer: spatial.FusedLayer, stock: Any, x: Tensor, case: Any, has_changed: bool
    ) -> Tensor:
        session, config, label = self.session, DeviceConfig.of(x), f"The {self.family}'s {type(module).__name__} layers"
        if has_changed:
            session.log.note(f"{label} differ from the diffusers releases that sd_npu was written against: checked")
        kernels = session.spatial_kernels(config)
        # Every layer is checked, since the kernels go by its shape.
        policy = CheckPolicy(modules=math.inf, is_forced=has_changed)
        chain = session.chain(label, config, has_changed, kernels=kernels, policy=policy)
        precision = session.precision(config, convolves=True) if layer.kind != spatial.NORM else config.dtype
        references = [
            lambda: reference_on(lambda x: _run(_Surroundings.UNKNOWN, partial(stock, x)), x, precision),
            lambda: reference_on(partial(layer.run, SpatialKernels()), x, precision),
        ]
        key = CallKey(id(module), case, (x.shape,))
        output = chain.run(CheckedCall(lambda k, _: layer.run(k, x), partial(stock, x), references, key))
        self.last = Outcome(chain.ran_stock, layer.kind, chains=[chain])
        return output


class ResidualPatch(Patch):
    yields_to_compilers = True

    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        fits = len(args) + len(kwargs) == 2 and set(kwargs) <= {"temb"}
        is_fused = fits and _surroundings.get() is _Surroundings.LIBRARY
        output = spatial.run_residual_block(module, *args, **kwargs) if is_fused else None
        return type(module).forward(module, *args, **kwargs) if output is None else output


def plan_layers(session: Session, family: str, module: nn.Module, skip: Any = ()) -> dict[nn.Module, Patch]:
    """A patch for each layer inside `module` that has a fused form, but for those inside the modules of `skip`."""
    patches: dict[nn.Module, Patch] = {}
    for child in module.children():
        if child in skip:
            continue
        if spatial.binder_for(child):
            patches[child] = LayerPatch(session, family, child)
        elif spatial.is_residual_block(child):
            patches[child] = ResidualPatch(session, family)
        patches |= plan_layers(session, family, child, skip)
    return patches


def describe_layers(root: nn.Module, patch: Patch) -> str:
    """How the layers of a VAE's half or a UNet last ran."""
    if not patch.installed or patch.last is None or patch.last.left_stock:
        why = (patch.last and patch.last.left_stock) if patch.installed else f"it {REPLACED_FORWARD}"
        return f"stock, because {why}" if why else "not run yet"
    ran = [inner.last for x in root.modules() if isinstance(inner := patch_of(x), LayerPatch) and inner.last]
    fused, failed = [x for x in ran if not x.left_stock], Counter(x.left_stock for x in ran if x.left_stock)
    counts = Counter(x.kind for x in fused)
    line = " and ".join(f"{counts[kind]} {kind}" for kind in (spatial.NORM, spatial.CONVOLUTION) if counts[kind])
    if fused:
        kernels = max((x.chains[0].kernels.name for x in fused), key=len)
        line += f" on {kernels} kernels, {'checked' if all(x.chains[0].checked for x in fused) else 'not checked'}"
    return "; ".join([line or "nothing is fused", *(f"{n} layers stock, because {why}" for why, n in failed.items())])
