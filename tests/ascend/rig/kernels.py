"""CPU kernels for the vendor's operators, written from the vendor's documentation and not from sd_npu.ops.

They refuse what the chip refuses and keep its odd defaults. They compute in float64 with numpy, and round once.
Nothing here says how the real kernels round, or how fast they are.
"""

import os
from collections import Counter

import numpy as np
import pytest
import torch
import torch_npu

SOC_NAMES = {"A2": "Ascend910B3", "A3": "Ascend910_9391", "310P": "Ascend310P3", "950": "Ascend950PR_9599"}
SOC_VERSIONS = {"A2": 223, "A3": 250, "310P": 202, "950": 260}
INT_MAX = 2**31 - 1
HALF = (torch.float16, torch.bfloat16)
FLOATS = (*HALF, torch.float32)
E4M3 = torch.float8_e4m3fn
E4M3_NUMBERS, E8M0_NUMBER = (24, 292), 293  # c10's and torch_npu's

calls = Counter()
# A test plants a fault by mapping an operator's name to a function that edits its (args, kwargs).
faults = {}
_library = torch.library.Library("npu", "IMPL")


class ChipError(RuntimeError):
    pass


def chip():
    return next(name for name, soc in SOC_NAMES.items() if soc == os.environ["RIG_SOC"])


def require(operator):
    if not hasattr(torch_npu, operator):
        pytest.skip(f"this torch_npu has no {operator}")


def need(condition, what):
    if not condition:
        raise ChipError(f"Ascend {chip()} refuses this call: {what}")


def operator(*chips):
    def register(kernel):
        def checked(*args, **kwargs):
            need(chip() in chips, f"{kernel.__name__} does not exist here")
            for x in (*args, *kwargs.values()):
                if isinstance(x, torch.Tensor) and (x.is_floating_point() or x.is_complex()):
                    is_fp8 = (x.dtype, chip()) == (E4M3, "950") and kernel.__name__ == "npu_quant_matmul"
                    need(
                        (x.dtype in FLOATS or is_fp8) and (x.dtype, chip()) != (torch.bfloat16, "310P"),
                        f"dtype {x.dtype}",
                    )
            calls[kernel.__name__] += 1
            if kernel.__name__ in faults:
                args, kwargs = faults[kernel.__name__](args, kwargs)
            return kernel(*args, **kwargs)

        _library.impl(kernel.__name__, checked, "CPU")
        return kernel

    return register


def wide(x):
    return x.detach().double().numpy()


def rounded(array, dtype):
    return torch.from_numpy(np.ascontiguousarray(array)).to(dtype)


@operator("A2", "A3", "310P", "950")
def npu_rms_norm(x, gamma, epsilon=1e-6):
    need(2 <= x.ndim <= 8, "2 to 8 dims")
    need(x.shape[-gamma.ndim :] == gamma.shape, "gamma spans the trailing dims")
    need(gamma.dtype == x.dtype or (gamma.dtype == torch.float32 and chip() != "310P"), "this pair of dtypes")
    need(chip() != "310P" or x.shape[-1] * x.element_size() >= 32, "a last axis under 32 bytes")
    rstd = 1 / np.sqrt((wide(x) ** 2).mean(tuple(range(-gamma.ndim, 0)), keepdims=True) + epsilon)
    return rounded(wide(x) * rstd * wide(gamma), x.dtype), rounded(rstd, torch.float32)


@operator("A2", "310P")
def npu_group_norm_silu(x, weight, bias, group, eps=1e-5):
    need(2 <= x.ndim <= 8 and x.numel() > 0 and x.shape[1] % group == 0, "2 to 8 non-empty dims, and whole groups")
    need(weight.dtype == bias.dtype and weight.dtype in (x.dtype, torch.float32), "weights at least as wide as x")
    need(weight.shape == bias.shape == x.shape[1:2], "one weight and one bias a channel")
    groups = wide(x).reshape(len(x), group, -1)
    mean, rstd = groups.mean(-1), 1 / np.sqrt(groups.var(-1) + eps)
    channels = ((groups - mean[..., None]) * rstd[..., None]).reshape(*x.shape[:2], -1)
    y = (channels * wide(weight)[:, None] + wide(bias)[:, None]).reshape(x.shape)
    return tuple(rounded(part, x.dtype) for part in (y / (1 + np.exp(-y)), mean, rstd))


@operator("A2", "A3", "310P")
def npu_fast_gelu(x):
    need(x.ndim <= 8, "8 dims at most")
    return rounded(wide(x) * 0.5 * (1 + np.tanh(0.851 * wide(x))), x.dtype)


@operator("A2", "310P")
def npu_gelu(x, *, approximate="none"):
    need(x.ndim <= 8 and approximate in ("none", "tanh"), "8 dims at most, and a known form")
    v = wide(x)
    if approximate == "tanh":
        return rounded(0.5 * v * (1 + np.tanh(np.sqrt(2 / np.pi) * (v + 0.044715 * v**3))), x.dtype)
    return rounded(v * wide(torch.special.ndtr(x.double())), x.dtype)


@operator("A2", "A3", "310P", "950")
def npu_geglu(x, dim=-1, approximate=1, activate_left=False):
    """diffusers' own GEGLU calls it wherever torch_npu is installed."""
    need(x.ndim <= 8 and approximate == 1 and not activate_left, "the rig has the tanh form, of the second half")
    values, gate = np.split(wide(x), 2, dim)
    gate = 0.5 * gate * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3)))
    return rounded(values * gate, x.dtype), rounded(gate, x.dtype)


@operator("A2", "A3")
def npu_swiglu(x, dim=-1):
    need(0 < x.ndim < 8 and x.numel() > 0 and x.shape[dim] % 2 == 0, "under 8 non-empty dims, and two halves")
    need(x.is_contiguous(), "a contiguous input")
    gate, values = np.split(wide(x), 2, dim)
    return rounded(gate * 0.5 * (1 + np.tanh(gate / 2)) * values, x.dtype)


@operator("A2", "A3", "310P", "950")
def npu_rotary_mul(x, r1, r2, rotary_mode="half", rotate=None):
    """Taken as BSND, the only layout that sd_npu uses."""
    need(rotate is None or (chip() in ("A2", "A3") and rotate.dtype == x.dtype), "this rotation matrix")
    need(rotary_mode in ("half", "interleave"), f"mode {rotary_mode}")
    need(x.ndim == r1.ndim == 4 and r1.shape == r2.shape, "4-D input and tables")
    b, s, n, d = x.shape
    if chip() == "310P":
        need(rotary_mode == "half" and d == 128, "the legacy kernel is half-mode with D = 128")
    need(d % 2 == 0 and d < 896, "D even and below 896")
    if rotary_mode == "half":
        need(b < 1000 and n < 1000 and r1.shape in ((1, s, 1, d), (b, s, 1, d), (b, s, n, d)), "half-mode shapes")
    else:
        need(b * n < 1000 and r1.shape == (1, s, 1, d), "interleave takes B * N below 1000 and 1S1D tables")
    cos, sin, v = wide(r1.to(x.dtype)), wide(r2.to(x.dtype)), wide(x)  # the tables are silently cast
    need(max(abs(cos).max(), abs(sin).max()) <= 1, "tables within [-1, 1]")
    first, second = (slice(d // 2), slice(d // 2, d)) if rotary_mode == "half" else (slice(0, d, 2), slice(1, d, 2))
    turned = np.empty_like(v)
    turned[..., first], turned[..., second] = -v[..., second], v[..., first]
    return rounded(v * cos + (turned if rotate is None else v @ wide(rotate)) * sin, x.dtype)


def _attention(q, k, v, heads, layout, scale, mask, mask_shapes, before, after, bias=None):
    need(q.dtype == k.dtype == v.dtype and k.shape == v.shape, "one dtype, and key and value of one shape")
    need(layout in ("BSH", "BSND", "BNSD"), f"layout {layout}")
    need(q.ndim == len(layout), f"{q.ndim} dims for layout {layout}")

    def bnsd(x):
        x = wide(x)
        x = x.reshape(*x.shape[:2], heads, -1) if layout == "BSH" else x
        return x if layout == "BNSD" else x.transpose(0, 2, 1, 3)

    query, key, value = bnsd(q), bnsd(k), bnsd(v)
    b, n, sq, _ = query.shape
    skv = key.shape[2]
    need(n == heads and n <= 256, f"{heads} heads declared, {n} given, 256 at most")
    need(bias is None or bias.shape in ((b, n, sq, skv), (b, n, 1, skv), (1, n, sq, skv)), "this shape of pse")
    need(key.shape[1] in (1, n), "the rig has one key head, or one for each query head")
    scores = scale * (query @ key.swapaxes(-1, -2) + (0 if bias is None else wide(bias)))
    if mask is not None:  # without one, the window is ignored
        need(mask.dtype in (torch.bool, torch.int8, torch.uint8), "masks are bool or 8-bit, never additive")
        need(mask.is_contiguous(), "a contiguous mask")
        need(mask.shape in [(*lead, sq, skv) for lead in mask_shapes(b, n)], f"mask shape {tuple(mask.shape)}")
        ahead = np.arange(skv) - np.arange(sq)[:, None]
        excluded = mask.bool().numpy() | (ahead > after) | (-ahead > before)
        need(not excluded.all(-1).any(), "a fully masked row")
        scores = np.where(excluded, -np.inf, scores)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    out = weights / total @ value
    return rounded((out if layout == "BNSD" else out.transpose(0, 2, 1, 3)).reshape(q.shape), q.dtype), top, total


def _inference_limits(query, key, value, num_heads, input_layout):
    head_size = query.shape[-1] // (num_heads if input_layout == "BSH" else 1)
    need(query.dtype in HALF, "fp16 or bf16")
    need(all(x.is_contiguous() for x in (query, key, value)), "contiguous inputs")
    need(head_size <= 512 and head_size % 16 == 0, "D up to 512, in multiples of 16")
    need(input_layout == "BNSD" or num_heads * head_size < 65535, "N * D below 65535")


def _shared_by_heads(b, n):
    return [(), (1,), (1, 1), (b, 1)]


@operator("A2", "A3", "950")
def npu_fusion_attention(
    query, key, value, head_num, input_layout, pse=None, padding_mask=None, atten_mask=None, scale=1.0, keep_prob=1.0,
    pre_tockens=INT_MAX, next_tockens=INT_MAX,
):  # fmt: skip
    need(padding_mask is None and keep_prob == 1, "the rig has no dropout")
    need(pse is None or pse.dtype == query.dtype, "pse in the query's dtype")
    need(query.shape[-1] // (head_num if input_layout == "BSH" else 1) <= 768, "D up to 768")
    out, *statistics = _attention(
        query, key, value, head_num, input_layout, scale, atten_mask, lambda b, n: [(), (1, 1), (b, 1), (b, n)],
        pre_tockens, next_tockens, pse,
    )  # fmt: skip
    return out, *(rounded(x.repeat(8, -1), torch.float32) for x in statistics), out.new_empty(0), 0, 0, 0


@operator("A2", "A3")
def npu_fused_infer_attention_score(
    query, key, value, *, atten_mask=None, num_heads=1, scale=1.0, pre_tokens=INT_MAX, next_tokens=INT_MAX,
    input_layout="BSH", softmax_lse_flag=False,
):  # fmt: skip
    _inference_limits(query, key, value, num_heads, input_layout)
    window = (pre_tokens, next_tokens)
    out, top, total = _attention(
        query, key, value, num_heads, input_layout, scale, atten_mask, _shared_by_heads, *window
    )
    return out, rounded(top + np.log(total), torch.float32) if softmax_lse_flag else torch.zeros(1)


@operator("A2", "A3", "310P")
def npu_prompt_flash_attention(
    query, key, value, *, atten_mask=None, num_heads=1, scale_value=1.0, pre_tokens=INT_MAX, next_tokens=0,
    input_layout="BSH",
):  # fmt: skip
    _inference_limits(query, key, value, num_heads, input_layout)
    if chip() == "310P":
        need(len(query) <= 128 and query.shape[2 if input_layout == "BNSD" else 1] <= 65535, "B to 128, S to 65535")
        need(pre_tokens == INT_MAX and next_tokens in (0, INT_MAX), "this window")
    window = (pre_tokens, next_tokens)
    return _attention(query, key, value, num_heads, input_layout, scale_value, atten_mask, _shared_by_heads, *window)[0]


@operator("A2", "A3")
def npu_block_sparse_attention(
    query, key, value, block_sparse_mask, block_shape, *, q_input_layout="TND", kv_input_layout="TND",
    num_key_value_heads=1, scale_value=0.0, inner_precise=1, softmax_lse_flag=0,
):  # fmt: skip
    need(q_input_layout == kv_input_layout == "BNSD", "TND needs lists of lengths, which the rig lacks")
    need(query.dtype in HALF and query.dtype == key.dtype == value.dtype, "one dtype, fp16 or bf16")
    need(query.ndim == 4 and key.shape == value.shape and query.shape[-1] in (64, 128), "BNSD, with D of 64 or 128")
    need(all(x.is_contiguous() for x in (query, key, value, block_sparse_mask)), "contiguous inputs")
    need(key.shape[1] == num_key_value_heads == query.shape[1], f"{num_key_value_heads} key heads declared")
    need(inner_precise == 0 or query.dtype == torch.half, "bf16 needs inner_precise=0")
    (b, n, sq, _), skv, (x, y) = query.shape, key.shape[2], block_shape
    need(x > 0 and y > 0 and y % 128 == 0, "key blocks in multiples of 128")
    need(block_sparse_mask.dtype == torch.int8, "an int8 mask")
    need(block_sparse_mask.shape == (b, n, -(-sq // x), -(-skv // y)), f"mask shape {tuple(block_sparse_mask.shape)}")
    need(block_sparse_mask.any(-1).all(), "a row with no block, whose result is not documented")
    computed = block_sparse_mask.numpy().repeat(x, 2).repeat(y, 3)[..., :sq, :skv] == 1
    scores = np.where(computed, scale_value * wide(query) @ wide(key).swapaxes(-1, -2), -np.inf)
    top = scores.max(-1, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(-1, keepdims=True)
    lse = top + np.log(total) if softmax_lse_flag else np.full_like(top, np.nan)
    return rounded(weights / total @ wide(value), query.dtype), rounded(lse, torch.float32)


@operator("A2", "A3", "950")
def npu_dynamic_quant(input, *, dst_type=None):
    need(input.dtype in HALF and input.ndim >= 2, "fp16 or bf16, and 2 or more dims")
    need(dst_type in (None, 1) or (dst_type in E4M3_NUMBERS and chip() == "950"), "int8 out, or e4m3 on the 950")
    is_fp8 = dst_type in E4M3_NUMBERS
    scale = abs(wide(input)).max(-1) / (448 if is_fp8 else 127)
    with np.errstate(invalid="ignore"):  # what a row of zeros gives is not documented
        values = np.nan_to_num(wide(input) / scale[..., None], nan=-128)
    return rounded(values, E4M3) if is_fp8 else rounded(np.rint(values), torch.int8), rounded(scale, torch.float32)


def npu_dynamic_mx_quant(input, *, axis=-1, dst_type=296):
    """The MX standard's rule: a group's exponent is that of its largest value, less e4m3's largest."""
    need(input.dtype in HALF and axis == -1 and dst_type in E4M3_NUMBERS, "a half type, and the default is fp4")
    need(input.shape[-1] % 64 == 0, "the rig has whole pairs of groups")
    groups = wide(input).reshape(*input.shape[:-1], -1, 2, 32)
    with np.errstate(divide="ignore"):
        exponents = np.maximum(np.floor(np.log2(abs(groups).max(-1))) - 8, -127)
    values = np.clip(groups / 2 ** exponents[..., None], -448, 448).reshape(input.shape)
    return rounded(values, E4M3), rounded(exponents + 127, torch.uint8)


if hasattr(torch_npu, "npu_dynamic_mx_quant"):
    operator("950")(npu_dynamic_mx_quant)


@operator("A2", "A3")
def npu_rotate_quant(x, rotation, *, dst_dtype=None):
    need(x.dtype in HALF and rotation.dtype == x.dtype and dst_dtype in (None, 1), "one half type, and int8 out")
    need(x.ndim == 2 and 128 <= x.shape[1] <= 16000 and x.shape[1] % 8 == 0, "2-D, with 128 to 16,000 columns")
    size = len(rotation)
    need(rotation.shape == (size, size) and 16 <= size <= 1024 and x.shape[1] % size == 0, "this rotation")
    return npu_dynamic_quant(rounded((wide(x).reshape(-1, size) @ wide(rotation)).reshape(x.shape), x.dtype))


def _int8_limits(x, weight, scale, bias):
    need(
        weight.dtype in (torch.int8, E4M3) and weight.ndim == 2 and x.shape[-1] == len(weight), "an 8-bit (K, N) weight"
    )
    need(max(weight.shape) <= 65535, "K and N up to 65535")
    need(scale.shape in ((1,), weight.shape[1:]), "one scale, or one for each of N")
    need(bias is None or bias.shape == weight.shape[1:], "one bias for each of N")


def _mx_matmul(x1, x2, scale, pertoken_scale, bias):
    (rows, depth), columns = x1.shape, x2.shape[1]
    need(x1.dtype == x2.dtype == E4M3 and scale.dtype == pertoken_scale.dtype == torch.uint8, "e4m3, and bytes")
    need(pertoken_scale.shape == (rows, depth // 64, 2) and scale.shape == (depth // 64, columns, 2), "these scales")
    need(bias is None or bias.dtype == torch.float32, "an fp32 bias")
    of_x1, of_x2 = wide(pertoken_scale).reshape(rows, -1), wide(scale).transpose(0, 2, 1).reshape(-1, columns)
    out = (wide(x1) * 2 ** (of_x1.repeat(32, 1) - 127)) @ (wide(x2) * 2 ** (of_x2.repeat(32, 0) - 127))
    return out if bias is None else out + wide(bias)


@operator("A2", "A3", "310P", "950")
def npu_quant_matmul(
    x1, x2, scale, *, pertoken_scale=None, bias=None, output_dtype=None, pertoken_scale_dtype=None, scale_dtype=None,
    group_sizes=None,
):  # fmt: skip
    if group_sizes is not None:
        need(list(group_sizes) == [1, 1, 32] and pertoken_scale_dtype == scale_dtype == E8M0_NUMBER, "MX groups")
        return rounded(
            _mx_matmul(x1, x2, scale, pertoken_scale, bias), {5: torch.half, 15: torch.bfloat16}[output_dtype]
        )
    _int8_limits(x1, x2, scale, bias)
    need(x1.dtype == x2.dtype and 2 <= x1.ndim <= 6, "activations of the weight's dtype, with 2 to 6 dims")
    need(x1.dtype == torch.int8 or bias is None or bias.dtype == torch.float32, "an fp32 bias with fp8")
    need(pertoken_scale is not None and chip() != "310P", "the rig has per-token scales only, and the 310P none")
    need(pertoken_scale.dtype == torch.float32 and pertoken_scale.shape == x1.shape[-2:-1], "1-D fp32 token scales")
    dtype = {5: torch.half, 15: torch.bfloat16}.get(output_dtype)  # c10's numbers
    need(dtype is not None, "the output is int8 unless output_dtype is set")
    need(scale.dtype == torch.float32 or scale.dtype == dtype == torch.bfloat16, f"a {scale.dtype} scale")
    need(bias is None or bias.dtype in (dtype, torch.float32), "this bias dtype")
    out = wide(x1) @ wide(x2) * wide(scale) * wide(pertoken_scale)[:, None]
    return rounded(out if bias is None else out + wide(bias), dtype)


@operator("A2", "A3")
def npu_quant_matmul_gelu(x1, x2, x1_scale, x2_scale, *, bias=None, approximate="gelu_erf"):
    _int8_limits(x1, x2, x2_scale, bias)
    need(x1.dtype == torch.int8 and x1.ndim == 2 and approximate in ("gelu_erf", "gelu_tanh"), "int8, a known form")
    need(x1_scale.dtype == torch.float32 and x1_scale.shape == x1.shape[:1], "1-D fp32 token scales")
    need(x2_scale.dtype in (torch.float32, torch.bfloat16), f"a {x2_scale.dtype} scale")
    out = wide(x1) @ wide(x2) * wide(x2_scale) * wide(x1_scale)[:, None] + (0 if bias is None else wide(bias))
    out = npu_gelu(torch.from_numpy(out), approximate="tanh" if approximate == "gelu_tanh" else "none")
    return out.to(torch.bfloat16 if torch.bfloat16 in (x2_scale.dtype, getattr(bias, "dtype", None)) else torch.half)


def _int4_in_groups(x, packed, scale, offset, group):
    """Eight values of a row to each int32, from its lowest bits up, as npu_convert_weight_to_int4pack leaves them."""
    need(chip() != "310P" and packed.is_contiguous(), "an A2 or later, and a contiguous (K, N / 8) weight")
    nibbles = torch.stack([(packed.long() // 16**place) % 16 for place in range(8)], -1).flatten(1)
    (rows, columns), values = nibbles.shape, torch.where(nibbles < 8, nibbles, nibbles - 16)
    need(x.shape[-1] == rows and max(rows, columns) <= 65535, "K and N up to 65535")
    need(32 <= group < rows and group % 32 == 0, "a group that is a multiple of 32, from 32 to K - 1")
    need(
        scale.shape == offset.shape == (-(-rows // group), columns) and offset.dtype == x.dtype, "(K / group, N) scales"
    )
    return (wide(values) + wide(offset).repeat(group, 0)[:rows]) * wide(scale).repeat(group, 0)[:rows]


@operator("A2", "A3", "310P", "950")
def npu_weight_quant_batchmatmul(
    x, weight, antiquant_scale, offset=None, quant=None, quant_offset=None, bias=None, antiquant_group_size=0
):
    need(quant is quant_offset is None, "the rig has no int8 output")
    if weight.dtype == torch.int32:
        weight = _int4_in_groups(x, weight, antiquant_scale, offset, antiquant_group_size)
    else:
        _int8_limits(x, weight, antiquant_scale, bias)
        need(offset is None and not antiquant_group_size, "the rig has offsets and groups only for int4")
        weight = wide(weight) * wide(antiquant_scale)
    need(x.ndim == 2 and x.dtype in HALF and antiquant_scale.dtype == x.dtype, "2-D fp16 or bf16, and such a scale")
    need(bias is None or bias.dtype == (torch.half if x.dtype == torch.half else torch.float32), "this bias dtype")
    out = wide(x) @ weight
    return rounded(out if bias is None else out + wide(bias), x.dtype)


def _into_buffers(*inputs, workspace=None, out, **options):
    """The form that npugraph_ex calls, so that a replay finds its results at fixed addresses."""
    out[0].copy_(npu_fused_infer_attention_score(*inputs, **options)[0])
    return tuple(out)


_library.impl("npu_fused_infer_attention_score.out", _into_buffers, "CPU")
_library.impl("_npu_fused_infer_attention_score_get_max_workspace", lambda *_, **__: torch.empty(1), "CPU")
