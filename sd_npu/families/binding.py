"""Looks at a block's modules as they are now, and decides for each whether it may be fused or must be called.

This happens on every call, outside any compiled graph, so a LoRA, a hook or a processor takes effect at once.
"""

import copy
from collections import Counter
from collections.abc import Callable, Collection, Iterator
from typing import Any

from diffusers.models import activations, attention, attention_dispatch, normalization
from torch import Tensor, nn
from torch._subclasses import FakeTensor

from . import parts
from .stand_in import StandInLinear
from .vetted import is_vetted

HOOKED = "has a hook or a wrapped forward"
UNVETTED = "differs from the diffusers releases that sd_npu was written against"

_MODULATION_VECTORS = {
    normalization.AdaLayerNormContinuous: 2,
    normalization.AdaLayerNormZeroSingle: 3,
    normalization.AdaLayerNormZero: 6,
    normalization.SD35AdaLayerNormZeroX: 9,
}
_LAYER_NORMS = (nn.LayerNorm, normalization.FP32LayerNorm)
PLAIN_TENSORS = (nn.Parameter, Tensor, FakeTensor)


def is_class_forward(forward: Any, module: nn.Module) -> bool:
    return getattr(forward, "__func__", None) is type(module).forward and forward.__self__ is module


def is_hooked(module: nn.Module) -> bool:
    forward = module.__dict__.get("forward")
    wrapped = forward is not None and not is_class_forward(forward, module)
    return wrapped or bool(module._forward_hooks or module._forward_pre_hooks)


def descendants(module: nn.Module) -> Iterator[nn.Module]:
    """`module.modules()` without the names and the memo, which take most of its time."""
    yield module
    for child in module._modules.values():
        if child is not None:
            yield from descendants(child)


def shallow_copy(module: nn.Module) -> nn.Module:
    """A module with the same weights and children, whose children can be swapped without touching the original."""
    twin = object.__new__(type(module))
    twin.__dict__.update(module.__dict__, _modules=copy.copy(module._modules), _compiled_call_impl=None)
    return twin


def _is_dropping(module: nn.Module) -> bool:
    return isinstance(module, nn.Dropout) and module.training and module.p > 0


def is_traceable(module: nn.Module) -> bool:
    """Hooks and unknown code stay out of graphs: a graph would run their Python once, and miss later changes."""
    return all(
        type(inner).__module__.startswith(("torch.nn.", "peft.")) and not is_hooked(inner) and not _is_dropping(inner)
        for inner in descendants(module)
    )


def obstacle(module: nn.Module, *classes: type) -> str | None:
    """Why calling `module` may not be the same as the stock forward of one of `classes`."""
    cls = type(module)
    if cls not in classes:
        return f"is a {cls.__module__.partition('.')[0]} {cls.__name__}"
    if is_hooked(module):
        return HOOKED
    return None if is_vetted(cls.forward) else UNVETTED


def _layer_norm_obstacle(norm: Any) -> str | None:
    return obstacle(norm, *_LAYER_NORMS) or ("has weights of its own" if norm.weight is not None else None)


def _rms_norm_obstacle(norm: Any) -> str | None:
    if why := obstacle(norm, nn.RMSNorm, normalization.RMSNorm):
        return why
    return "has a bias or no epsilon" if norm.eps is None or getattr(norm, "bias", None) is not None else None


def _inside(why: str | None) -> str | None:
    return why and f"holds a module that {why}"


class _Handed(nn.Module):
    def forward(self, x: Tensor, result: Tensor) -> Tensor:
        return result


def _adapters_of(layer: Any) -> nn.Module | None:
    """A plain LoRA layer without its base layer. Variants such as DoRA read that one's weight, as unmerging does."""
    is_lora = (type(layer).__module__, type(layer).__name__) == ("peft.tuners.lora.layer", "Linear")
    if not is_lora or getattr(layer, "lora_variant", True) or (layer.merged and layer.disable_adapters):
        return None
    adapters = shallow_copy(layer)
    adapters._modules["base_layer"] = None
    if not is_traceable(adapters):
        return None
    adapters._modules["base_layer"] = _HANDED
    return adapters


_HANDED = _Handed()


class Binder:
    """Builds the parts of one block, and notes what it fused and what it left alone."""

    def __init__(
        self, attention_kwargs: Collection[str] = (), rotates: bool = True, table: Callable[..., Tensor] | None = None
    ) -> None:
        self.table = table  # this step's modulations, where their weights are on the host
        self.attention_kwargs = attention_kwargs
        self.rotates = rotates
        self.fusions: Counter[str] = Counter()
        self.called: list[tuple[nn.Module, str]] = []
        self.traceable = True
        # The class of every projection, in order. Blocks that differ here cannot share a graph.
        self.layers: list[type] = []

    def leave(self, module: nn.Module, why: str) -> None:
        self.called.append((module, why))
        self.traceable = False

    def linear(self, layer: Any) -> parts.AnyLinear:
        self.layers.append(type(layer))
        if part := self._stand_in(layer):
            return part
        why = obstacle(layer, nn.Linear)
        if why is None and type(weight := layer.weight) in PLAIN_TENSORS:
            return parts.Linear(weight, layer.bias)
        if isinstance(layer, StandInLinear):
            why = HOOKED if is_hooked(layer) else None
        else:
            why = why or f"has a {type(layer.weight).__name__} weight"
        self.called += [(layer, why)] if why else []
        self.traceable = self.traceable and is_traceable(layer)
        return parts.CalledLinear(layer)

    def _stand_in(self, layer: nn.Module) -> parts.AnyLinear | None:
        base = layer._modules.get("base_layer", layer)
        if base is not layer:
            self.layers.append(type(base))
        if not isinstance(base, StandInLinear) or is_hooked(base):
            return None
        if base is layer:
            return base.part(self.table)
        adapters = _adapters_of(layer)
        part = None if adapters is None else base.part(self.table)
        return None if adapters is None or part is None else parts.Adapted(part, adapters)

    @staticmethod
    def dropout_obstacle(dropout: Any) -> str | None:
        return _inside(obstacle(dropout, nn.Dropout) or ("is dropping values" if _is_dropping(dropout) else None))

    def gates(self, count: int) -> None:
        self.fusions["gated_residual"] += count

    def modulation(self, module: Any, keyword: str | None = "emb") -> parts.Modulation | parts.CalledModulation:
        why = obstacle(module, *_MODULATION_VECTORS) or _inside(
            obstacle(module.silu, nn.SiLU)
            or _layer_norm_obstacle(module.norm)
            or ("embeds class labels" if "emb" in module._modules else None)
        )
        if why:
            self.leave(module, why)
            return parts.CalledModulation(module, keyword)
        vectors = _MODULATION_VECTORS[type(module)]
        self.fusions["adaln"] += 2 if vectors == 9 else 1
        return parts.Modulation(self.linear(module.linear), parts.AdaNorm(module.norm.eps), vectors)

    def expansion(self, layer: nn.Module, activation: Any) -> parts.Expansion | parts.CalledActivation:
        if why := obstacle(activation, nn.GELU):
            self.leave(activation, why)
            return parts.CalledActivation(self.linear(layer), activation)
        self.fusions["gelu"] += 1
        return parts.Expansion(self.linear(layer), activation.approximate)

    def feed_forward(self, module: Any) -> parts.FeedForward | parts.Called:
        why = obstacle(module, attention.FeedForward) or ("has extra layers" if len(module.net) != 3 else None)
        if not why:
            activation, dropout, contract = module.net
            why = self.dropout_obstacle(dropout) or _inside(
                obstacle(activation, activations.GELU)
                or (None if is_vetted(getattr(activation.gelu, "__func__", None)) else UNVETTED)
            )
        if why:
            self.leave(module, why)
            return parts.Called(module)
        self.fusions["gelu"] += 1
        expand = parts.Expansion(self.linear(activation.proj), activation.approximate)
        return parts.FeedForward(expand, self.linear(contract))

    def projection(self, module: Any) -> parts.Projection | parts.CalledProjection:
        why = obstacle(module, nn.Sequential) or ("has extra layers" if len(module) != 2 else None)
        if why := why or _inside(obstacle(module[0], nn.SiLU)):
            self.leave(module, why)
            return parts.CalledProjection(module)
        return parts.Projection(self.linear(module[1]))

    def ada_norm(self, norm: Any) -> parts.AdaNorm | parts.CalledAdaNorm:
        if why := _layer_norm_obstacle(norm):
            self.leave(norm, why)
            return parts.CalledAdaNorm(norm)
        self.fusions["adaln"] += 1
        return parts.AdaNorm(norm.eps)

    def layer_norm(self, norm: Any) -> parts.LayerNorm | parts.Called:
        if why := obstacle(norm, *_LAYER_NORMS, nn.Identity):
            self.leave(norm, why)
        is_fused = why is None and type(norm) is not nn.Identity
        return parts.LayerNorm(norm.weight, norm.bias, norm.eps) if is_fused else parts.Called(norm)

    def rms_norm(self, norm: Any) -> parts.RmsNorm | parts.Called:
        if why := _rms_norm_obstacle(norm):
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
        reasons = [_rms_norm_obstacle(norm) for norm in present]
        if len(present) == len(norms) and not any(reasons) and len({norm.eps for norm in norms}) == 1:
            self.fusions["rms_norm"] += len(norms)
            return parts.HeadNorm([norm.weight for norm in norms], norms[0].eps)
        for norm, why in zip(present, reasons, strict=True):
            self.leave(norm, why or "differs from the other stream's norm")
        return parts.CalledHeadNorm(norms, heads_first)

    def attention(
        self,
        module: Any,
        own_obstacle: Callable[[Any, Collection[str]], str | None],
        *,
        text_first: bool,
        reads_merged: bool = False,
        image_only: bool = False,
    ) -> parts.Attention | parts.CalledAttention:
        """`own_obstacle` is the family's test that the module and its processor are the stock ones.

        `reads_merged` is whether that processor uses the layers that `fuse_qkv_projections` adds.
        """
        why = own_obstacle(module, self.attention_kwargs)
        to_out = None if why else module._modules.get("to_out")
        if why := why or (self.dropout_obstacle(to_out[1]) if to_out else None):
            self.leave(module, why)
            return parts.CalledAttention(module)
        merged = reads_merged and module.fused_projections
        streams = [(["to_qkv"] if merged else ["to_q", "to_k", "to_v"], "norm_", to_out[0] if to_out else None)]
        if module.added_kv_proj_dim is not None:
            names = ["to_added_qkv"] if merged else ["add_q_proj", "add_k_proj", "add_v_proj"]
            streams.insert(0 if text_first else 1, (names, "norm_added_", module._modules.get("to_add_out")))
        self.fusions["attention"] += 1
        heads_first = not text_first
        return parts.Attention(
            projections=[[self.linear(module._modules[name]) for name in names] for names, _, _ in streams],
            query_norm=self._head_norm([getattr(module, f"{norm}q") for _, norm, _ in streams], heads_first),
            key_norm=self._head_norm([getattr(module, f"{norm}k") for _, norm, _ in streams], heads_first),
            outputs=[None if out is None else self.linear(out) for _, _, out in streams],
            head_size=module.inner_dim // module.heads,
            text_first=text_first,
            image_only=image_only,
        )


def processor_obstacle(module: Any, stock: type, unknown_kwargs: Collection[str]) -> str | None:
    if type(module.processor) is not stock:
        return f"uses the processor {type(module.processor).__name__}"
    if unknown_kwargs:
        return f"was passed {', '.join(sorted(unknown_kwargs))}"
    return None if is_vetted(stock.__call__) else UNVETTED


def dispatch_obstacle(module: Any) -> str | None:
    """For a processor that goes through diffusers' attention backends."""
    backend = module.processor._attention_backend or attention_dispatch._AttentionBackendRegistry._active_backend
    if backend != "native":
        return f"uses the attention backend {getattr(backend, 'value', backend)}"
    return None if module.processor._parallel_config is None else "runs in parallel over several devices"
