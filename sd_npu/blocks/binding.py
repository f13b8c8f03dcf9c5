"""Looks at a block's modules as they are now, and decides for each whether it may be fused or must be called.

It is done outside any compiled graph, and again after any change (`binding_cache.py`).
So a LoRA, a hook or a processor takes effect at once.
"""

from collections import Counter
from collections.abc import Callable, Collection
from typing import Any

from diffusers.models import activations, attention, normalization
from torch import Tensor, nn

from ..interop.attention import attention_backend
from ..interop.copies import PLAIN_TENSORS, descendants
from ..interop.digests import Trust, diffusers_name
from ..interop.hooks import Wrapping, wrapping
from ..interop.known_code import Snapshot, code_of, is_unmodified, untrusted_code
from ..interop.lora import is_dropping
from . import parts
from .adapters import BlockAdapters
from .attention import Role
from .host_linear import HostLinear

HOOKED = "has a hook or a wrapped forward"

_MODULATION_VECTORS = {
    "AdaLayerNormContinuous": 2,
    "AdaLayerNormZeroSingle": 3,
    "AdaLayerNormZero": 6,
    "SD35AdaLayerNormZeroX": 9,
}
_LAYER_NORMS = (nn.LayerNorm, normalization.FP32LayerNorm)


def is_traceable(module: nn.Module) -> bool:
    """Whether the module is free of hooks and unknown code, whose Python a graph would run once and never again."""
    modules = descendants(module)
    is_known = all(type(x).__module__.startswith(("torch.nn.", "peft.")) and not is_dropping(x) for x in modules)
    return is_known and is_unmodified(*modules)


def _inside(why: str | None) -> str | None:
    return why and f"holds a module that {why}"


class Binder:
    """Builds the parts of one block, and notes what it fused and what it left alone."""

    def __init__(
        self,
        adapters: BlockAdapters,
        attention_kwargs: Collection[str] = (),
        rotates: bool = True,
        modulation: Callable[..., Tensor] | None = None,
    ) -> None:
        self._adapters = adapters
        self._lookup = modulation  # of this step's projections of the timestep, where their weights are on the host
        self.attention_kwargs = attention_kwargs
        self.rotates = rotates
        self.fusions: Counter[str] = Counter()
        self.called: list[tuple[nn.Module, str]] = []
        self.traceable = True
        self.can_be_kept = modulation is None  # False once a part holds a module, or something of this call's
        # The class of every projection, and any format, in order. Blocks that differ here cannot share a graph.
        self.layers: list[Any] = [adapters.form]
        self.untrusted: dict[str, Trust] = {}  # the functions that were fused although they are not the known ones
        self._classes: set[type] = set()  # whose code was fused

    def stands_in_for(self, instance: Any) -> None:
        """Notes that the fused block does this module's or processor's work, and never calls it."""
        self._classes.add(type(instance))
        self.untrusted |= untrusted_code(instance)

    def snapshot(self) -> Snapshot:
        """Tells later whether any of the code that was fused has been replaced."""
        return Snapshot.of_all([code_of(cls).snapshot for cls in self._classes])

    def unsupported_reason(self, module: nn.Module, *classes: type) -> str | None:
        """Why `module` must be called. If it need not be, we stand in for the forward of one of `classes`."""
        cls = type(module)
        if cls not in classes:
            return f"is a {cls.__module__.partition('.')[0]} {cls.__name__}"
        if wrapping(module) is not Wrapping.NONE:
            return HOOKED
        self.stands_in_for(module)
        return None

    def why_processor_is_unfused(self, module: Any, stock: type, unknown_kwargs: Collection[str]) -> str | None:
        processor = module.processor
        if type(processor) is not stock:
            return f"uses the processor {type(processor).__name__}"
        if unknown_kwargs:
            return f"was passed {', '.join(sorted(unknown_kwargs))}"
        if (backend := attention_backend(processor)) != "native":
            return f"uses the attention backend {backend}"
        if getattr(processor, "_parallel_config", None) is not None:
            return "runs in parallel over several devices"
        self.stands_in_for(processor)
        return None

    def _why_layer_norm_is_unfused(self, norm: Any) -> str | None:
        return self.unsupported_reason(norm, *_LAYER_NORMS) or (
            "has weights of its own" if norm.weight is not None else None
        )

    def _why_rms_norm_is_unfused(self, norm: Any) -> str | None:
        if why := self.unsupported_reason(norm, nn.RMSNorm, normalization.RMSNorm):
            return why
        return "has a bias or no epsilon" if norm.eps is None or getattr(norm, "bias", None) is not None else None

    def leave(self, module: nn.Module, why: str) -> None:
        self.called.append((module, why))
        self.traceable = self.can_be_kept = False

    def linear(self, layer: Any) -> parts.AnyLinear:
        base = self._adapters.base_of(layer)
        self.can_be_kept &= base is layer
        if part := self._fused_linear(base):
            self.layers += [type(base), type(vars(base).get("format"))]
            low_rank = self._adapters.of(layer)
            return part if low_rank is None else parts.LoraLinear(part, *low_rank)
        self.layers += [type(layer), type(layer._modules.get("base_layer"))]
        why = self.unsupported_reason(layer, nn.Linear)
        if isinstance(layer, HostLinear):
            why = None if wrapping(layer) is Wrapping.NONE else HOOKED
        else:
            why = why or f"has a {type(layer.weight).__name__} weight"
        self.called += [(layer, why)] if why else []
        self.traceable, self.can_be_kept = self.traceable and is_traceable(layer), False
        return parts.CalledLinear(layer)

    def _fused_linear(self, layer: Any) -> parts.AnyLinear | None:
        if isinstance(layer, HostLinear):
            self.stands_in_for(layer)
            return layer.part(self._lookup) if wrapping(layer) is Wrapping.NONE else None
        if self.unsupported_reason(layer, nn.Linear) or type(weight := layer.weight) not in PLAIN_TENSORS:
            return None
        return parts.Linear(layer._parameters if "weight" in layer._parameters else {"weight": weight}, layer.bias)

    def why_dropout_is_unfused(self, dropout: Any) -> str | None:
        return _inside(
            self.unsupported_reason(dropout, nn.Dropout) or ("is dropping values" if is_dropping(dropout) else None)
        )

    def gates(self, count: int) -> None:
        self.fusions["gated_residual"] += count

    def modulation(self, module: Any, keyword: str | None = "emb") -> parts.Modulation | parts.CalledModulation:
        vectors = _MODULATION_VECTORS.get(diffusers_name(type(module)) or "", 0)
        why = self.unsupported_reason(module, *[type(module)] if vectors else ()) or _inside(
            self.unsupported_reason(module.silu, nn.SiLU)
            or self._why_layer_norm_is_unfused(module.norm)
            or ("embeds class labels" if "emb" in module._modules else None)
        )
        if why:
            self.leave(module, why)
            return parts.CalledModulation(module, keyword)
        self.fusions["adaln"] += 2 if vectors == 9 else 1
        return parts.Modulation(self.linear(module.linear), parts.AdaNorm(module.norm.eps), vectors)

    def expansion(self, layer: nn.Module, activation: Any) -> parts.Expansion | parts.CalledActivation:
        if why := self.unsupported_reason(activation, nn.GELU):
            self.leave(activation, why)
            return parts.CalledActivation(self.linear(layer), activation)
        self.fusions["gelu"] += 1
        return parts.Expansion(self.linear(layer), activation.approximate)

    def feed_forward(self, module: Any) -> parts.FeedForward | parts.Called:
        why = self.unsupported_reason(module, attention.FeedForward) or (
            "has extra layers" if len(module.net) != 3 else None
        )
        if not why:
            activation, dropout, contract = module.net
            why = self.why_dropout_is_unfused(dropout) or _inside(self.unsupported_reason(activation, activations.GELU))
        if why:
            self.leave(module, why)
            return parts.Called(module)
        self.fusions["gelu"] += 1
        expand = parts.Expansion(self.linear(activation.proj), activation.approximate)
        return parts.FeedForward(expand, self.linear(contract))

    def projection(self, module: Any) -> parts.Projection | parts.CalledProjection:
        why = self.unsupported_reason(module, nn.Sequential) or ("has extra layers" if len(module) != 2 else None)
        if why := why or _inside(self.unsupported_reason(module[0], nn.SiLU)):
            self.leave(module, why)
            return parts.CalledProjection(module)
        return parts.Projection(self.linear(module[1]))

    def ada_norm(self, norm: Any) -> parts.AdaNorm | parts.CalledAdaNorm:
        if why := self._why_layer_norm_is_unfused(norm):
            self.leave(norm, why)
            return parts.CalledAdaNorm(norm)
        self.fusions["adaln"] += 1
        return parts.AdaNorm(norm.eps)

    def layer_norm(self, norm: Any) -> parts.LayerNorm | parts.Called:
        if why := self.unsupported_reason(norm, *_LAYER_NORMS, nn.Identity):
            self.leave(norm, why)
        is_fused = why is None and type(norm) is not nn.Identity
        return parts.LayerNorm(norm.weight, norm.bias, norm.eps) if is_fused else parts.Called(norm)

    def rms_norm(self, norm: Any) -> parts.RmsNorm | parts.Called:
        if why := self._why_rms_norm_is_unfused(norm):
            self.leave(norm, why)
            return parts.Called(norm)
        self.fusions["rms_norm"] += 1
        return parts.RmsNorm(norm.weight, norm.eps)

    def stream_update(self, norm: Any, feed_forward: nn.Module) -> parts.StreamUpdate:
        self.gates(2)
        return parts.StreamUpdate(self.ada_norm(norm), self.feed_forward(feed_forward))

    def _head_norm(self, norms: list[Any], heads_first: bool) -> parts.HeadNorm | parts.CalledHeadNorm:
        self.fusions["rope"] += self.rotates
        present = [norm for norm in norms if norm is not None]
        reasons = [self._why_rms_norm_is_unfused(norm) for norm in present]
        if len(present) == len(norms) and not any(reasons) and len({norm.eps for norm in norms}) == 1:
            self.fusions["rms_norm"] += len(norms)
            return parts.HeadNorm([norm.weight for norm in norms], norms[0].eps)
        for norm, why in zip(present, reasons, strict=True):
            self.leave(norm, why or "differs from the other stream's norm")
        return parts.CalledHeadNorm(norms, heads_first)

    def attention(
        self,
        module: Any,
        why_unfused: Callable[[Any, "Binder"], str | None],
        *,
        text_first: bool,
        reads_merged: bool = False,
        role: Role = "joint",
    ) -> parts.JointAttention | parts.CalledAttention:
        """Binds an attention module over one or two streams.

        `why_unfused` is the family's test that the module and its processor are the stock ones.
        `reads_merged` is whether that processor uses the layers that `fuse_qkv_projections` adds.
        """
        why = why_unfused(module, self)
        to_out = None if why else module._modules.get("to_out")
        if why := why or (self.why_dropout_is_unfused(to_out[1]) if to_out else None):
            self.leave(module, why)
            return parts.CalledAttention(module)
        merged = reads_merged and module.fused_projections
        streams = [(["to_qkv"] if merged else ["to_q", "to_k", "to_v"], "norm_", to_out[0] if to_out else None)]
        if module.added_kv_proj_dim is not None:
            names = ["to_added_qkv"] if merged else ["add_q_proj", "add_k_proj", "add_v_proj"]
            streams.insert(0 if text_first else 1, (names, "norm_added_", module._modules.get("to_add_out")))
        self.fusions["attention"] += 1
        heads_first = not text_first
        return parts.JointAttention(
            projections=[[self.linear(module._modules[name]) for name in names] for names, _, _ in streams],
            query_norm=self._head_norm([getattr(module, f"{norm}q") for _, norm, _ in streams], heads_first),
            key_norm=self._head_norm([getattr(module, f"{norm}k") for _, norm, _ in streams], heads_first),
            outputs=[None if out is None else self.linear(out) for _, _, out in streams],
            head_size=module.inner_dim // module.heads,
            text_first=text_first,
            role=role,
        )
