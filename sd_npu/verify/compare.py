"""Does a fused result agree with stock's, as far as the dtype can tell?"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

# A distance below this passes outright. Above it, it must be explained by rounding (see Reference._noise).
_SURELY_EQUAL = {torch.bfloat16: 1e-2, torch.float16: 2e-3}
_SURELY_EQUAL_WIDE = 1e-4
_VISIBLE = 0.1  # the fraction of an update that must show above the rounding of its stream
_TOKENS_AT_ONCE = 512


def tensors_in(output: Any) -> list[Tensor | None]:
    return [leaf for leaf in tree_leaves(output) if leaf is None or isinstance(leaf, Tensor)]


def is_finite(output: Any) -> bool:
    extremes = [bound for x in tensors_in(output) if x is not None and x.numel() for bound in (x.min(), x.max())]
    return all(math.isfinite(bound.item()) for bound in extremes)


def _form(x: Tensor | None) -> tuple[Any, ...] | None:
    return None if x is None else (x.shape, x.dtype)


class _Distance(NamedTuple):
    overall: float
    worst_token: float


_FAR = _Distance(math.inf, math.inf)
# How many times the measured rounding noise may be exceeded. The worst token's error is the more erratic.
_ALLOWANCE = _Distance(overall=2.5, worst_token=6)


def _relative(error: Tensor, size: Tensor) -> float:
    ratio = (error / size.clamp_min(1e-30)).max().item()
    return math.inf if math.isnan(ratio) else ratio


def _output_distance(got: Tensor, want: Tensor) -> _Distance:
    return _Distance(_relative((got.float() - want.float()).norm(), want.float().norm()), 0)


def _update_distance(got: Tensor, got_start: Tensor, want: Tensor, start: Tensor, step: float) -> _Distance:
    """The error in what was added to a stream, relative to what stock added."""
    errors, sizes = [], []
    streams = (x if x.ndim == 3 else x.reshape(1, -1, x.shape[-1]) for x in (got, got_start, want, start))
    for chunks in zip(*(x.split(_TOKENS_AT_ONCE, 1) for x in streams), strict=True):
        ours, our_before, stock, before = (chunk.float() for chunk in chunks)
        added = stock - before
        # Adding to a large stream rounds away up to one step of it, whoever does the adding.
        rounding = step * torch.maximum(stock.abs(), before.abs())
        errors.append(((ours - our_before - added).abs() - rounding).clamp_min(0).norm(dim=-1))
        sizes.append(added.norm(dim=-1))
    error, size = torch.cat(errors, 1), torch.cat(sizes, 1)
    return _Distance(_relative(error.norm(), size.norm()), _relative(error, torch.maximum(size, size.mean())))


def _nudged(x: Tensor, step: float) -> Tensor:
    """x with every other value about one rounding step off. It uses no random numbers."""
    x = x.clone()
    x[..., ::2] *= 1 + step
    return x


class Reference:
    """A trusted function's result on the real input, to hold candidates against."""

    def __init__(
        self,
        run: Callable[[Any], Any],
        arguments: dict[Any, Any],
        dtype: torch.dtype,
        streams: Sequence[Any] = (),
        activations: Sequence[Any] | None = None,
    ) -> None:
        """Runs `run(arguments)`. `dtype`, or an output's if that is narrower, sets how much rounding is to be expected.

        `streams` name the residual streams that it returns updated; with none, outputs are compared whole.
        `activations` name the arguments that earlier rounding could have moved; by default all.
        """
        self._run, self._arguments, self._streams = run, arguments, streams
        self._activations = list(arguments) if activations is None else activations
        self.output = run(arguments)
        dtypes = [dtype, *(x.dtype for x in tensors_in(self.output) if x is not None and x.dtype in _SURELY_EQUAL)]
        dtype = max(dtypes, key=lambda x: torch.finfo(x).eps)
        self._step, self._surely_equal = torch.finfo(dtype).eps, _SURELY_EQUAL.get(dtype, _SURELY_EQUAL_WIDE)

    @property
    def can_fail(self) -> bool:
        """Whether a candidate that computed nothing would fail. On a block that adds nothing, any kernel passes."""
        outputs = tensors_in(self.output)
        names = self._streams or [None] * len(outputs)
        for output, name in zip(outputs, names, strict=False):
            if output is None or output.numel() == 0:
                continue
            if name is None:
                is_telling = bool(output.ne(0).any())
            else:
                start = self._arguments[name]
                is_telling = _update_distance(start, start, output, start, self._step).overall > _VISIBLE
            if is_telling:
                return True
        return False

    def _distance(self, output: Any, arguments: dict[Any, Any]) -> _Distance:
        got, want = tensors_in(output), tensors_in(self.output)
        if list(map(_form, got)) != list(map(_form, want)):
            return _FAR
        distances = [_Distance(0, 0)]
        for index, (ours, stock) in enumerate(zip(got, want, strict=True)):
            if ours is None or stock is None or stock.numel() == 0:
                continue
            if self._streams and (name := self._streams[index]) is not None:
                distances.append(_update_distance(ours, arguments[name], stock, self._arguments[name], self._step))
            else:
                distances.append(_output_distance(ours, stock))
        return _Distance(*map(max, zip(*distances, strict=True)))

    @functools.cached_property
    def _noise(self) -> _Distance:
        """How far the reference itself moves when its input is rounded differently.

        Peaked attention and outlier channels magnify rounding, by a factor that only this block and input can tell.
        """
        nudged = self._arguments | {name: _nudged(self._arguments[name], self._step) for name in self._activations}
        noise = self._distance(self._run(nudged), nudged)
        return noise if math.isfinite(sum(noise)) else _Distance(0, 0)

    def measure_noise(self) -> _Distance:
        """Measures the rounding noise now, by running the reference a second time.

        Otherwise that waits for a result which is not surely equal.
        """
        return self._noise

    def mismatch(self, output: Any, margin: float = 1) -> str | None:
        """What is wrong with `output`, or None. `margin` is the fraction of the usual tolerance that it may use."""
        distance = self._distance(output, self._arguments)
        if math.isinf(sum(distance)):
            return "the result was non-finite, far off, or of another shape or dtype"
        if max(distance) <= margin * self._surely_equal:
            return None
        for what, error, noise, allowance in zip(
            ("the result", "a token"), distance, self._noise, _ALLOWANCE, strict=True
        ):
            if error > (allowed := margin * max(self._surely_equal, allowance * noise)):
                return f"{what} was {error:.2%} off where rounding explains {allowed:.2%}"
        return None


def _comparable(outputs: Sequence[Any]) -> list[Tensor]:
    """The tensors, made real and free of infinities: a graph may return a complex table, or a mask with -inf in it."""
    tensors = (torch.view_as_real(x.resolve_conj()) if x.is_complex() else x for x in outputs if isinstance(x, Tensor))
    floats = (x if x.is_floating_point() else x.float() for x in tensors)
    return [x if is_finite(x) else x.nan_to_num(math.nan, 1e4, -1e4) for x in floats]


class GraphReference(Reference):
    """The reference of a graph that we know nothing of. An input that an output stays near is its stream."""

    def __init__(
        self, run: Callable[[Sequence[Any]], Sequence[Any]], inputs: Sequence[Any], dtype: torch.dtype
    ) -> None:
        super().__init__(lambda given: _comparable(run(list(given.values()))), dict(enumerate(inputs)), dtype)
        floats = {index: x for index, x in enumerate(inputs) if isinstance(x, Tensor) and x.is_floating_point()}
        values = {index: x for index, x in floats.items() if x.ndim > 1 and not isinstance(x, nn.Parameter)}
        # Timesteps and position ids are exact, and moving them would excuse real faults.
        self._activations = [index for index, x in values.items() if x.ndim > 2] or list(values)
        self._streams = [self._stream_of(output, values) for output in self.output]

    @staticmethod
    def _stream_of(output: Tensor, candidates: dict[int, Tensor]) -> int | None:
        alike = (index for index, x in candidates.items() if (x.shape, x.device) == (output.shape, output.device))
        distances = {index: _output_distance(candidates[index], output).overall for index in alike if output.numel()}
        return min((index for index in distances if distances[index] < 1), key=distances.__getitem__, default=None)

    def mismatch(self, output: Any, margin: float = 1) -> str | None:
        return super().mismatch(_comparable(output), margin)


def reference_on(run: Callable[[Tensor], Any], x: Tensor, dtype: torch.dtype) -> Reference:
    """The reference of a function of one tensor."""
    return Reference(lambda given: run(given["x"]), {"x": x}, dtype)
