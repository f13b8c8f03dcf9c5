"""What to write in place of each problem. The tests run both sides of every entry, and audit the replacement."""

from typing import NamedTuple


class Equivalent(NamedTuple):
    """An expression that has a problem on an NPU, and its replacement.

    Both are in terms of x and y (real, 4-D, of one shape), mask (bool, that shape) and F (torch.nn.functional).
    """

    original: str
    replacement: str
    remark: str = ""


_PAIRS = "keep complex numbers as pairs of reals"
BY_KIND = {
    "float64": Equivalent("x.double().cos().float()", "x.float().cos()", "or build the table on the CPU, and cast it"),
    "complex": Equivalent(
        "torch.view_as_real(torch.complex(x[..., 0], x[..., 1]) * torch.polar(torch.ones_like(y[..., 0]), y[..., 0]))",
        "torch.stack([x[..., 0] * y[..., 0].cos() - x[..., 1] * y[..., 0].sin(), "
        "x[..., 1] * y[..., 0].cos() + x[..., 0] * y[..., 0].sin()], -1)",
        "for RoPE, sd_npu.ops.rope does this in one kernel",
    ),
    "channels-last": Equivalent(
        "x.contiguous(memory_format=torch.channels_last)", "sd_npu.ops.channels_last(x)", "an NPU raises on the request"
    ),
    "host sync": Equivalent(
        "x if mask.any() else y", "torch.where(mask.any(), x, y)", "or keep what Python reads on the CPU"
    ),
    "hard-coded CUDA": Equivalent(
        'torch.ones(x.shape, device="cuda")', "torch.ones(x.shape, device=x.device)", "take the device from a tensor"
    ),
}
_MASKED = Equivalent("x[mask].sum()", "torch.where(mask, x, 0).sum()", "shapes then do not depend on values")
BY_OPERATOR = {
    "polar": Equivalent("torch.view_as_real(torch.polar(x, y))", "torch.stack([x * y.cos(), x * y.sin()], -1)", _PAIRS),
    "complex": Equivalent("torch.view_as_real(torch.complex(x, y))", "torch.stack([x, y], -1)", _PAIRS),
    "repeat_interleave": Equivalent("x.repeat_interleave(2, -1)", "torch.stack([x, x], -1).flatten(-2)"),
    "nonzero": _MASKED,
    "masked_select": _MASKED,
    "hypot": Equivalent("torch.hypot(x, y)", "(x * x + y * y).sqrt()", "unless the squares overflow"),
    "copysign": Equivalent("torch.copysign(x, y)", "torch.where(y < 0, -x.abs(), x.abs())", "but for y = -0.0"),
    "fmax": Equivalent("torch.fmax(x, y)", "torch.maximum(x, y)", "where there is no NaN"),
    "fmin": Equivalent("torch.fmin(x, y)", "torch.minimum(x, y)", "where there is no NaN"),
    "heaviside": Equivalent("torch.heaviside(x, y)", "torch.where(x == 0, y, (x > 0).to(x.dtype))"),
    "logcumsumexp": Equivalent("x.logcumsumexp(-1)", "x.exp().cumsum(-1).log()", "subtract the maximum if x is large"),
    "kthvalue": Equivalent("x.kthvalue(2).values", "x.topk(2, largest=False).values[..., -1]"),
    "roll": Equivalent("x.roll(1, -1)", "torch.cat([x[..., -1:], x[..., :-1]], -1)"),
    "var": Equivalent("x.var(-1, correction=0)", "((x - x.mean(-1, keepdim=True)) ** 2).mean(-1)"),
    "_upsample_nearest_exact2d": Equivalent(
        'F.interpolate(x, scale_factor=2, mode="nearest-exact")',
        'F.interpolate(x, scale_factor=2, mode="nearest")',
        "for a whole-numbered factor",
    ),
    "replication_pad3d": Equivalent(
        'F.pad(x[None], (0, 0, 0, 0, 1, 0), mode="replicate")', "torch.cat([x[None, :, :1], x[None]], 2)"
    ),
    "avg_pool3d": Equivalent("F.avg_pool3d(x, (2, 1, 1))", "x.unflatten(1, (-1, 2)).mean(2)"),
}
