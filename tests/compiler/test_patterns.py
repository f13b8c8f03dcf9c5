"""Seeded property tests: each operator is found in any spelling, and a look-alike keeps its meaning."""

import math
import random
from collections import Counter

import pytest
import torch
import torch.nn.functional as F

from sd_npu.compiler import aten
from sd_npu.compiler.patterns import Fused, FusedInterpreter
from sd_npu.ops.selection import select_kernels
from tests import models
from tests.operators import noise

SEEDS = range(24)
TOLERANCE = {torch.float32: 1e-5, torch.float16: 4e-3, torch.bfloat16: 3e-2}


class Spelling:
    """Makes each choice once, so that the function that it spells can be run again."""

    def __init__(self, seed):
        self.seed = seed
        self.restart()
        self.dtype = self.pick(*TOLERANCE)

    def restart(self):
        self.random = random.Random(self.seed)

    def pick(self, *options):
        return self.random.choice(options)

    def one_of(self, *ways):
        return self.pick(*ways)()

    def mul(self, a, b):
        return self.one_of(lambda: a * b, lambda: b * a)

    def add(self, a, b):
        return self.one_of(lambda: a + b, lambda: b + a)

    def multiply_add(self, a, b, c):
        return self.one_of(lambda: self.add(a, self.mul(b, c)), lambda: torch.addcmul(a, *self.pick((b, c), (c, b))))

    def upcast(self, x):
        return self.one_of(lambda: x, x.float, lambda: x.to(torch.float32))

    def square(self, x):
        return self.one_of(lambda: x * x, lambda: x.pow(2), lambda: x**2.0, x.square)

    def mean(self, x, axis):
        axis = self.pick(axis, axis % x.ndim)
        return self.one_of(lambda: x.mean(axis, keepdim=True), lambda: x.sum(axis, keepdim=True) / x.shape[axis])

    def over_root(self, x, spread):
        return self.one_of(
            lambda: self.mul(x, spread.rsqrt()),
            lambda: x / spread.sqrt(),
            lambda: self.mul(x, spread**-0.5),
            lambda: self.mul(x, 1 / spread.sqrt()),
        )

    def eps(self):
        return self.pick(1e-2, 1e-5, 1e-6, 0.3)

    def noise(self, *shape):
        return noise(*shape, dtype=self.dtype)


def rms_norm(s, twist=None):
    def function(x, weight):
        wide, eps = s.upcast(x), s.eps()
        if twist is None and s.pick(0, 0, 0, 1):
            return F.rms_norm(x, x.shape[-1:], s.pick(weight, None), eps)
        power = {"fourth power": lambda: wide**4, "another tensor": lambda: s.square(wide + 1)}
        spread = s.mean(power.get(twist, lambda: s.square(wide))(), -2 if twist == "another axis" else -1)
        if twist == "eps outside":
            return wide / (spread.sqrt() + 0.3)
        normed = s.over_root(wide, s.add(spread * 32 if twist == "a sum" else spread, eps))
        out = s.one_of(lambda: normed, lambda: s.mul(normed.to(x.dtype), weight), lambda: s.mul(normed, weight))
        return (out.type_as(x), spread, normed) if twist == "shared" else out.type_as(x)

    return function, [s.noise(*s.pick((2, 32, 32), (2, 3, 32, 32), (32, 32))), s.noise(32)]


def adaln(s, twist=None):
    def function(x, shift, scale):
        wide, eps = s.upcast(x), s.eps()
        if twist == "two axes":
            normed = F.layer_norm(wide, x.shape[-2:], eps=eps)
        elif twist in ("unbiased", "another axis") or s.pick(0, 1):
            axis = -2 if twist == "another axis" else -1
            centred = wide - s.mean(wide, axis)
            spread = wide.var(axis, keepdim=True, correction=int(twist == "unbiased"))
            spread = spread if twist == "unbiased" or s.pick(0, 1) else s.mean(s.square(centred), axis)
            normed = s.over_root(centred, s.add(spread, eps))
        else:
            normed = F.layer_norm(wide, x.shape[-1:], eps=eps)
        factor = {"minus": lambda: 1 - scale, "two": lambda: 2 + scale}.get(twist, lambda: s.add(1, scale))()
        factor = (1 + scale[:, 0])[:, None] if not twist and scale.shape[1:] == (1, 32) and s.pick(0, 1) else factor
        out = s.multiply_add(shift.to(normed.dtype), normed, factor.to(normed.dtype)).type_as(x)
        return (out, normed) if twist == "shared" else out

    batch = s.pick(1, 2)
    shape = s.pick((batch, 1, 32), (batch, 32, 32), (32,))
    return function, [s.noise(batch, 32, 32) + 1, s.noise(*shape), s.noise(*shape)]


def gated_residual(s, twist=None):
    def function(residual, gate, x):
        if twist in ("minus", "alpha"):
            return residual - gate * x if twist == "minus" else torch.add(residual, gate * x, alpha=2)
        if twist == "shared":
            update = gate * x
            return residual + update, update
        if twist == "written between":
            x = x.clone()
            update = gate * x
            x[0] = 0
            return residual + update, x
        return s.multiply_add(s.upcast(residual), gate, x).type_as(x)

    return function, [s.noise(2, 2, 32), s.noise(*s.pick((2, 1, 32), (2, 2, 32), (2, 32), (32,))), s.noise(2, 2, 32)]


def rope(s, twist=None):
    form, heads_first = s.pick("full tables", "pair by pair", "complex"), s.pick(True, False)
    interleaved = form == "complex" or s.pick(True, False)
    form = "full tables" if twist and form == "complex" else form

    def halves(x):
        if interleaved:
            return s.one_of(lambda: (x[..., 0::2], x[..., 1::2]), lambda: x.unflatten(-1, (-1, 2)).unbind(-1))
        return s.one_of(lambda: x.chunk(2, -1), lambda: (x[..., :16], x[..., 16:]), lambda: x.split(16, 3))

    def joined(a, b, interleaved=interleaved):
        return torch.stack([a, b], -1).flatten(-2) if interleaved else torch.cat([a, b], -1)

    def function(x, angles):
        angles = s.pick(angles, angles[None, None]) if heads_first else s.pick(angles[:, None], angles[None, :, None])
        wide = s.upcast(x)
        if form == "complex":
            pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
            return torch.view_as_real(s.mul(pairs, torch.polar(angles**0, angles))).flatten(3).type_as(x)
        cos, sin = angles.cos().to(wide.dtype), angles.sin().to(wide.dtype)
        a, b = halves(wide.flip(1) if twist == "another axis" else wide)
        sign, mixed = -1 if twist == "another sign" else 1, interleaved != (twist == "mixed modes")
        if form == "pair by pair" and twist != "another axis":
            second = s.add(s.mul(b, cos), s.mul(a, sin)) if sign > 0 else b * cos - a * sin
            out = joined(s.mul(a, cos) - s.mul(b, sin), second, mixed)
        else:
            turned = joined(-b, a, mixed) if sign > 0 else joined(b, -a)
            out = s.multiply_add(s.mul(wide, joined(cos, cos)), turned, joined(sin, sin))
        return (out.type_as(x), a * 2) if twist == "shared" else out.type_as(x)

    # As many heads as tokens, so that a wrong guess at the layout would not raise.
    return function, [s.noise(2, 4, 4, 32), noise(4, 16, scale=3)]


def gelu(s, twist=None):
    def function(x):
        wide = s.upcast(x)
        half, slope = (0.6 if twist == "another factor" else 0.5), (1.1 if twist == "another slope" else 1)
        sign = -1 if twist == "another sign" else 1
        if twist is None and s.pick(0, 0, 1):
            return s.one_of(lambda: F.gelu(x), lambda: F.gelu(x, approximate="tanh"), lambda: x * (1.702 * x).sigmoid())
        cube = s.one_of(lambda: wide**3, lambda: wide * wide * wide)
        curve = s.one_of(
            lambda: torch.erf(wide / (math.sqrt(2) * slope)),
            lambda: torch.tanh(s.mul(slope * math.sqrt(2 / math.pi), s.add(wide, 0.044715 * cube))),
        )
        bracket = s.add(1, curve) if sign > 0 else 1 - curve
        out = s.one_of(lambda: half * wide * bracket, lambda: s.mul(wide, bracket * half)).type_as(x)
        return (out, curve) if twist == "shared" else out

    return function, [s.noise(5, 32) * 2]


def attention(s, twist=None):
    def function(query, key, value, keep):
        scale, masking = s.pick(32**-0.5, 0.3), s.pick(None, "bool", "bias")
        bias = torch.zeros_like(keep, dtype=query.dtype).masked_fill(~keep, -1e4)
        if twist == "causal" or (twist is None and s.pick(0, 0, 1)):
            mask = None if twist else {"bool": keep, "bias": bias}.get(masking)
            return F.scaled_dot_product_attention(query, key, value, mask, is_causal=bool(twist), scale=scale)
        scores = s.one_of(
            lambda: s.mul(query @ key.transpose(-1, -2), scale),
            lambda: torch.matmul(query * scale, key.mT),
            lambda: torch.einsum("bhqd,bhkd->bhqk", query, key) / (1 / scale),
        )
        scores = (scores / 2).tanh() if twist == "capped" else scores
        scores = {"bool": lambda: scores.masked_fill(~keep, -math.inf), "bias": lambda: s.add(scores, bias)}.get(
            masking, lambda: scores
        )()
        weights = s.upcast(scores).softmax(-2 if twist == "another axis" else s.pick(-1, 3)).to(value.dtype)
        out = s.one_of(lambda: weights @ value, lambda: torch.einsum("bhqk,bhkd->bhqd", weights, value))
        return (out, weights) if twist == "shared" else out

    keep = (noise(*s.pick((2, 1, 6, 6), (6, 6), (1, 3, 6, 6))) > 0) | torch.eye(6, device=models.DEVICE).bool()
    heads_first = s.pick(True, False)
    qkv = [s.noise(2, 3, 6, 32) if heads_first else s.noise(2, 6, 3, 32).transpose(1, 2) for _ in "qkv"]
    return function, [*qkv, keep]


def swiglu(s, twist=None):
    def function(x, weight, bias):
        form, first = s.pick("halves", "two layers", "part of a layer"), s.pick(0, 1)
        both = F.linear(x, weight, bias)
        both = both.split([32, 64], -1)[1] if form == "part of a layer" else both[..., :64]
        halves = s.one_of(lambda: both.chunk(2, -1), lambda: (both[..., :32], both[..., -32:]))
        halves = [F.linear(x, part) for part in weight.chunk(3)[:2]] if form == "two layers" else halves
        gate, up = halves[first], halves[1 - first]
        activated = s.one_of(lambda: F.silu(gate), lambda: s.mul(gate, gate.sigmoid()))
        activated = {"sigmoid": gate.sigmoid, "crossed": lambda: gate * up.sigmoid() + 0}.get(
            twist, lambda: activated
        )()
        return (s.mul(activated, up), both) if twist == "shared" else s.mul(activated, up)

    return function, [s.noise(2, 5, 32), s.noise(96, 32) / 6, s.noise(96)]


def fused_in(operator, seed, twist=None):
    """What is found, having checked that the graph's values and layouts stay what they were."""
    spelling = Spelling(seed)
    spelt, inputs = operator(spelling, twist)

    def function(*inputs):
        spelling.restart()
        spelling.pick(0, 1, 2)
        out = spelt(*inputs)
        return out if isinstance(out, tuple) else (out,)

    fused = Fused(aten.trace(function, inputs))
    interpreter = FusedInterpreter(fused, lambda x: (select_kernels("auto", x.device, x.dtype), False))
    for got, want in zip(interpreter.run(*inputs), function(*inputs), strict=True):
        assert (got.dtype, got.shape) == (want.dtype, want.shape)
        assert models.error(got, want) <= TOLERANCE[spelling.dtype], f"seed {seed}"
    return fused.counts


OPERATORS = {
    rms_norm: ["another axis", "fourth power", "another tensor", "eps outside", "a sum"],
    adaln: ["two axes", "another axis", "unbiased", "minus", "two"],
    gated_residual: ["minus", "alpha", "written between"],
    rope: ["another sign", "another axis", "mixed modes"],
    gelu: ["another factor", "another slope", "another sign"],
    swiglu: ["sigmoid", "crossed"],
    attention: ["causal", "another axis", "capped"],
}


def name_of(value):
    return getattr(value, "__name__", None)


@pytest.mark.parametrize("operator", OPERATORS, ids=name_of)
def test_every_spelling_is_found(operator):
    for seed in range(3 * len(SEEDS)):
        assert fused_in(operator, seed) - Counter(linear=9) == Counter({operator.__name__: 1}), f"seed {seed}"


@pytest.mark.parametrize(("operator", "twist"), [(x, twist) for x in OPERATORS for twist in OPERATORS[x]], ids=name_of)
def test_a_look_alike_keeps_its_meaning(operator, twist):
    for seed in SEEDS:
        assert operator.__name__ not in fused_in(operator, seed, twist), f"seed {seed}"


@pytest.mark.parametrize("operator", OPERATORS, ids=name_of)
def test_an_intermediate_that_is_used_elsewhere_keeps_its_value(operator):
    for seed in SEEDS:
        assert fused_in(operator, seed, "shared")[operator.__name__] >= 1, f"seed {seed}"


def modulated(s):
    """Norms with a factor and perhaps a shift, which tokens may look up."""

    def function(x, weight, rows, index):
        normed = s.one_of(lambda: F.layer_norm(x, (32,)), lambda: F.rms_norm(x, (32,), weight, 1e-5))
        picked = s.pick(
            lambda table: table[:1, None],
            lambda table: table[:2, None],
            lambda table: table.index_select(0, index),
            lambda table: torch.where(index.view(1, -1, 1) > 0, table[:2, None], table[2:, None]),
        )
        out = s.mul(normed, s.add(1, picked(rows)))
        return s.one_of(lambda: out, lambda: s.add(out, picked(-rows)))

    return function, [
        s.noise(2, 5, 32),
        s.noise(32),
        s.noise(3, 32),
        torch.tensor([0, 2, 2, 1, 0], device=models.DEVICE),
    ]


def written_rope(s):
    """RoPE that fills a new tensor, adds in place, turns part of a head, or has a table for each head."""

    def function(x, angles):
        angles = s.pick(angles, angles[:1], angles[:, :, :1], angles[:1, :, :1])
        cos, sin, form = angles.cos().to(x.dtype), angles.sin().to(x.dtype), s.pick("filled", "in place", "part")
        if form == "filled":
            out, (a, b) = torch.empty_like(x), x.unflatten(-1, (-1, 2)).unbind(-1)
            out[..., 0::2], out[..., 1::2] = a * cos - b * sin, a * sin + b * cos
            return out
        if form == "part":
            a, b = x[..., :16].chunk(2, -1)
            return torch.cat([x[..., :16] * cos + torch.cat([-b, a], -1) * sin, x[..., 16:]], -1)
        halves, cos, sin = x.unflatten(-1, (2, -1)), cos.unsqueeze(-2), sin.unsqueeze(-2)
        out = halves * cos
        first, second = out[..., :1, :], out[..., 1:, :]
        first.addcmul_(-sin, halves[..., 1:, :])
        second.addcmul_(sin, halves[..., :1, :])
        return out.flatten(-2)

    return function, [s.noise(2, 4, 4, 32), noise(2, 4, 4, 16, scale=3)]


def outer_mask(s):
    """A padding mask times itself. As floats it is added to the scores, which leaves the padding some weight."""

    def function(x, keep):
        keep = s.pick(keep, keep.to(x.dtype))
        keys = s.one_of(lambda: keep[:, None, None], lambda: keep.view(2, 1, 1, 6).repeat(1, 1, 6, 1))
        return F.scaled_dot_product_attention(x, x + 1, -x, s.mul(keys, keys.transpose(2, 3)))

    return function, [s.noise(2, 3, 6, 32), torch.ones(2, 6, device=models.DEVICE).tril(3).bool()]


@pytest.mark.parametrize(
    ("operator", "name"), [(modulated, "adaln"), (written_rope, "rope"), (outer_mask, "attention")]
)
def test_the_spellings_of_todays_models(operator, name):
    for seed in range(2 * len(SEEDS)):
        assert fused_in(lambda s, _: operator(s), seed) - Counter(rms_norm=1) == {name: 1}, f"seed {seed}"
