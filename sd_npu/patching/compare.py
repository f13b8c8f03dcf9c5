"""Does a fused result agree with stock's, as far as the dtype can tell?"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves

from ..families.base import Arguments

# A distance below this passes outright. Above it, it must be explained by rounding (see Reference.mismatch).
_SURELY_EQUAL = {torch.bfloat16: 1e-2, torch.float16: 2e-3}
_SURELY_EQUAL_WIDE = 1e-4
_NOISE_ALLOWANCE = 3
_TOKENS_AT_ONCE = 512


def tensors_in(output: Any) -> list[Tensor | None]:
    return [leaf for leaf in tree_leaves(output) if leaf is None or isinstance(leaf, Tensor)]


def is_finite(output: Any) -> bool:
    extremes = [bound for x in tensors_in(output) if x is not None and x.numel() for bound in (x.min(), x.max())]
    return all(math.isfinite(bound.item()) for bound in extremes)


def _distance(got: Tensor, want: Tensor, start: Tensor | None, got_start: Tensor | None, step: float) -> float:
    """The worst token's error, relative to what stock adds to a token. Without a `start`, the whole tensor's."""
    if got.shape != want.shape:
        return math.inf
    if start is None or got_start is None:
        return ((got.float() - want.float()).norm() / want.float().norm().clamp_min(1e-30)).item()
    if want.numel() == 0:
        return 0.0
    errors, sizes = [], []
    for chunks in zip(*(x.split(_TOKENS_AT_ONCE, 1) for x in (got, want, start, got_start)), strict=True):
        ours, stock, before, our_before = (chunk.float() for chunk in chunks)
        added = stock - before
        # Adding to a large stream rounds away up to one step of it, whoever does the adding.
        rounding = step * torch.maximum(stock.abs(), before.abs())
        errors.append(((ours - our_before - added).abs() - rounding).clamp_min(0).norm(dim=-1))
        sizes.append(added.norm(dim=-1))
    error, size = torch.cat(errors, 1), torch.cat(sizes, 1)
    return (error / torch.maximum(size, size.median()).clamp_min(1e-30)).max().item()


def _nudged(x: Tensor, step: float) -> Tensor:
    """x with about as much error as one more rounding would add, and no random numbers used."""
    x = x.clone()
    x[..., ::5] *= 1 + step
    return x


class Reference:
    """A trusted function's result on the real input, to hold candidates against."""

    def __init__(
        self, run: Callable[[Arguments], Any], arguments: Arguments, streams: Sequence[str], dtype: torch.dtype
    ) -> None:
        """`streams` name the residual streams that `run` returns updated; with none, outputs are compared whole."""
        self._run, self._arguments, self._streams = run, arguments, streams
        self._step = torch.finfo(dtype).eps
        self._surely_equal = _SURELY_EQUAL.get(dtype, _SURELY_EQUAL_WIDE)
        self._noise: float | None = None
        self.output = run(arguments)

    def _distance_of(self, output: Any, arguments: Arguments) -> float:
        got, want = tensors_in(output), tensors_in(self.output)
        if [x is None for x in got] != [x is None for x in want]:
            return math.inf
        distances = [0.0]
        for index, (ours, stock) in enumerate(zip(got, want, strict=True)):
            if ours is not None and stock is not None:
                name = self._streams[index] if self._streams else ""
                distances.append(_distance(ours, stock, self._arguments.get(name), arguments.get(name), self._step))
        return math.inf if any(map(math.isnan, distances)) else max(distances)

    def mismatch(self, output: Any) -> str | None:
        distance = self._distance_of(output, self._arguments)
        if distance <= self._surely_equal:
            return None
        # Peaked attention and outlier channels magnify rounding, by a factor that only this block and this input
        # can tell. So measure it: how far does the reference itself move when its input is rounded differently?
        if self._noise is None:
            names = self._streams or ("hidden_states",)
            nudged = self._arguments | {name: _nudged(self._arguments[name], self._step) for name in names}
            noise = self._distance_of(self._run(nudged), nudged)
            self._noise = noise if math.isfinite(noise) else 0.0
        allowed = max(self._surely_equal, _NOISE_ALLOWANCE * self._noise)
        if distance <= allowed:
            return None
        if math.isinf(distance):
            return "the output was non-finite or of the wrong shape"
        return f"the result was {distance:.2%} off where rounding explains {allowed:.2%}"
