"""The pieces that blocks are made of.

Each has a fused form, which holds only tensors and numbers, and a `Called` form for a module that must itself run.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..ops.reference import GeluForm, Kernels, Mask, RopeTables, join, per_token


@dataclass
class Step:
    """Everything that a block call needs besides its weights and streams."""

    kernels: Kernels
    fast_gelu: bool
    temb: Tensor
    activated_temb: Tensor  # its SiLU, which most modulations start from
    rows: Tensor | None  # (batch, tokens): the row of temb that each token takes, where they differ
    rope: RopeTables | None
    mask: Mask | None
    attention_kwargs: dict[str, Any]  # as stock would pass them to an attention module
    # Where the tokens are spread over ranks: attention over the joined streams, and over the image alone.
    exchange: Callable[..., Tensor] | None = None
    image_exchange: Callable[..., Tensor] | None = None
    # The inputs of the last int8 layer and their prepared form, for the next layer that reads the same.
    prepared: tuple[tuple[Tensor, ...], Any] | None = None

    def attend(self, query: Tensor, key: Tensor, value: Tensor, image_only: bool = False) -> Tensor:
        exchange, scale = self.image_exchange if image_only else self.exchange, int(query.shape[-1]) ** -0.5
        if exchange is None:
            return self.kernels.attention(query, key, value, self.mask, scale)
        return exchange(self.kernels, query, key, value, scale)

    def gelu_form(self, own: GeluForm) -> GeluForm:
        return "fast" if self.fast_gelu else own


@dataclass
class Linear:
    weight: Tensor
    bias: Tensor | None

    def __call__(self, step: Step, *inputs: Tensor, gelu: GeluForm | None = None) -> Tensor:
        return step.kernels.linear(inputs, self.weight, self.bias, gelu)


@dataclass
class CalledLinear:
    module: nn.Module

    def __call__(self, step: Step, *inputs: Tensor, gelu: GeluForm | None = None) -> Tensor:
        out = self.module(join(inputs, -1).contiguous())
        return out if gelu is None else step.kernels.gelu(out, gelu)


def product_dtype(x: Tensor) -> torch.dtype:
    kind = x.device.type
    return torch.get_autocast_dtype(kind) if kind != "meta" and torch.is_autocast_enabled(kind) else x.dtype


@dataclass
class Int8Linear:
    values: Tensor
    scales: Tensor
    rotation: Tensor
    bias: Tensor | None
    with_activations: bool

    def _prepare(self, kernels: Kernels, inputs: Sequence[Tensor]) -> Any:
        dtype = product_dtype(inputs[0])
        prepare = kernels.quantize if self.with_activations else kernels.rotate
        return prepare([x.to(dtype) for x in inputs], self.rotation.to(dtype))

    def _multiply(self, kernels: Kernels, prepared: Any, like: Tensor, gelu: GeluForm | None) -> Tensor:
        dtype = product_dtype(like)
        operands = (prepared, self.values, self.scales, None if self.bias is None else self.bias.to(dtype), gelu)
        out = kernels.int8_linear(*operands, dtype) if self.with_activations else kernels.int8_weight_linear(*operands)
        return out.reshape(*like.shape[:-1], len(self.values))

    def alone(self, kernels: Kernels, x: Tensor) -> Tensor:
        return self._multiply(kernels, self._prepare(kernels, [x]), x, None)

    def __call__(self, step: Step, *inputs: Tensor, gelu: GeluForm | None = None) -> Tensor:
        last = () if step.prepared is None else step.prepared[0]
        if step.prepared is None or len(last) != len(inputs) or any(a is not b for a, b in zip(last, inputs)):  # noqa: B905
            step.prepared = inputs, self._prepare(step.kernels, inputs)
        return self._multiply(step.kernels, step.prepared[1], inputs[0], gelu)


@dataclass
class Known:
    """A projection of the timestep that was computed ahead."""

    vectors: Tensor

    def __call__(self, step: Step, *inputs: Tensor, gelu: GeluForm | None = None) -> Tensor:
        return self.vectors[: inputs[0].shape[0]]


@dataclass
class Adapted:
    """A LoRA layer around one of ours. PEFT's own code adds to the base layer's result, which it is handed."""

    base: "AnyLinear"
    adapters: nn.Module

    def __call__(self, step: Step, *inputs: Tensor, gelu: GeluForm | None = None) -> Tensor:
        out = self.adapters(join(inputs, -1).contiguous(), self.base(step, *inputs))
        return out if gelu is None else step.kernels.gelu(out, gelu)


AnyLinear = Linear | CalledLinear | Int8Linear | Known | Adapted


@dataclass
class Called:
    module: nn.Module

    def __call__(self, step: Step, x: Tensor) -> Any:
        return self.module(x)


@dataclass
class Expansion:
    """A projection and the GELU after it."""

    linear: AnyLinear
    form: GeluForm

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        return self.linear(step, x, gelu=step.gelu_form(self.form))


@dataclass
class CalledActivation:
    linear: AnyLinear
    module: nn.Module

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        return self.module(self.linear(step, x))


@dataclass
class FeedForward:
    expand: Expansion
    contract: AnyLinear

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        return self.contract(step, self.expand(step, x))


@dataclass
class AdaNorm:
    eps: float

    def __call__(self, step: Step, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return step.kernels.ada_layer_norm(x, shift, scale, self.eps)


@dataclass
class CalledAdaNorm:
    module: nn.Module

    def __call__(self, step: Step, x: Tensor, shift: Tensor, scale: Tensor) -> Tensor:
        return torch.addcmul(per_token(shift, x), self.module(x), 1 + per_token(scale, x))


@dataclass
class LayerNorm:
    weight: Tensor | None
    bias: Tensor | None
    eps: float

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        weight, bias = (None if part is None else part.to(x.dtype) for part in (self.weight, self.bias))
        return F.layer_norm(x, x.shape[-1:], weight, bias, self.eps)


@dataclass
class RmsNorm:
    weight: Tensor | None
    eps: float

    def __call__(self, step: Step, x: Tensor) -> Tensor:
        return step.kernels.rms_norm(x, self.weight, self.eps)


@dataclass
class Projection:
    """SiLU and a linear layer on the timestep's embedding, or on its first `samples` rows."""

    linear: AnyLinear

    def __call__(self, step: Step, samples: int | None = None) -> Tensor:
        return self.linear(step, step.activated_temb[:samples])


@dataclass
class CalledProjection:
    module: nn.Module

    def __call__(self, step: Step, samples: int | None = None) -> Tensor:
        return self.module(step.temb[:samples])


@dataclass
class Modulation:
    """diffusers' AdaLayerNorm classes. They project the timestep to 2, 3, 6 or 9 vectors, and return what it does."""

    linear: AnyLinear
    norm: AdaNorm
    vectors: int

    def __call__(self, step: Step, x: Tensor) -> Any:
        vectors = self.linear(step, step.activated_temb.to(x.dtype)).chunk(self.vectors, 1)
        if self.vectors == 2:
            scale, shift = vectors
            return self.norm(step, x, shift, scale)
        outputs = (self.norm(step, x, vectors[0], vectors[1]), *vectors[2:6])
        if self.vectors == 9:
            return (*outputs, self.norm(step, x, vectors[6], vectors[7]), vectors[8])
        return outputs


@dataclass
class CalledModulation:
    module: nn.Module
    keyword: str | None

    def __call__(self, step: Step, x: Tensor) -> Any:
        return self.module(x, step.temb) if self.keyword is None else self.module(x, **{self.keyword: step.temb})


@dataclass
class StreamUpdate:
    """The second half of a block for one stream: add the attention's output, then the feed-forward's."""

    norm: AdaNorm | CalledAdaNorm
    feed_forward: FeedForward | Called

    def __call__(self, step: Step, x: Tensor, modulation: Sequence[Tensor], attended: Tensor) -> Tensor:
        attention_gate, shift, scale, gate = modulation
        x = step.kernels.gated_residual(x, attention_gate, attended)
        return step.kernels.gated_residual(x, gate, self.feed_forward(step, self.norm(step, x, shift, scale)))


@dataclass
class HeadNorm:
    """RMSNorm of each stream's queries or keys. Joins the streams and applies RoPE."""

    weights: list[Tensor | None]
    eps: float

    def __call__(self, step: Step, streams: Sequence[Tensor]) -> Tensor:
        return step.kernels.norm_rope(streams, self.weights, self.eps, step.rope, "interleaved")


@dataclass
class CalledHeadNorm:
    modules: list[nn.Module | None]
    heads_first: bool  # the layout in which stock shows them their input

    def __call__(self, step: Step, streams: Sequence[Tensor]) -> Tensor:
        axis = 2 if self.heads_first else 1
        pairs = zip(self.modules, streams, strict=True)
        x = join([x if norm is None else norm(x.transpose(1, axis)).transpose(1, axis) for norm, x in pairs], 1)
        return x if step.rope is None else step.kernels.rope(x, step.rope, "interleaved")


@dataclass
class Attention:
    """Attention over the image stream, or over the image and text streams joined. The lists hold one entry a stream."""

    projections: list[list[AnyLinear]]  # q, k and v, or one layer for all three
    query_norm: HeadNorm | CalledHeadNorm
    key_norm: HeadNorm | CalledHeadNorm
    outputs: list[AnyLinear | None]
    head_size: int
    text_first: bool
    image_only: bool  # though the block has text too

    def _project(self, step: Step, layers: list[AnyLinear], x: Tensor) -> list[Tensor]:
        qkv = layers[0](step, x).chunk(3, -1) if len(layers) == 1 else [layer(step, x) for layer in layers]
        return [part.unflatten(-1, (-1, self.head_size)) for part in qkv]

    def _attend(self, step: Step, streams: list[Tensor]) -> Tensor:
        pairs = zip(self.projections, streams, strict=True)
        queries, keys, values = zip(*[self._project(step, layers, x) for layers, x in pairs], strict=True)
        query, key, value = self.query_norm(step, queries), self.key_norm(step, keys), join(values, 1)
        del queries, keys, values  # a lower peak
        # Under autocast the norms may have widened their results.
        query, key = query.to(value.dtype), key.to(value.dtype)
        return step.attend(query, key, value, self.image_only).flatten(2)

    def __call__(self, step: Step, image: Tensor, text: Tensor | None = None) -> Any:
        streams = [image] if text is None else [text, image] if self.text_first else [image, text]
        attended = self._attend(step, streams).split([x.shape[1] for x in streams], 1)
        results = [x if out is None else out(step, x) for out, x in zip(self.outputs, attended, strict=True)]
        return results[0] if text is None else results[::-1] if self.text_first else results


@dataclass
class CalledAttention:
    module: nn.Module

    def __call__(self, step: Step, image: Tensor, text: Tensor | None = None) -> Any:
        context = {} if text is None else {"encoder_hidden_states": text}
        return self.module(hidden_states=image, **context, **step.attention_kwargs)


def clamp_fp16(x: Tensor) -> Tensor:
    """Stock's guard against fp16 overflow."""
    return x.clip(-65504, 65504) if x.dtype == torch.float16 else x
