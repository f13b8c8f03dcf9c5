"""Runs a GE graph on the CPU, node by node, from each GE operator's documented meaning. It knows nothing of sd_npu.

Like the rig's kernels it is strict, computes in float64 and rounds once a node. An unknown node is an error.
"""

import re

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F

from tests.ascend.rig import kernels
from tests.ascend.rig.kernels import need

# GE's DataType, as attributes give it, and the names that tensor descriptions use.
DTYPES = {0: torch.float32, 1: torch.half, 2: torch.int8, 3: torch.int32, 4: torch.uint8, 9: torch.int64,
          11: torch.float64, 12: torch.bool, 27: torch.bfloat16, 36: kernels.E4M3, 37: torch.uint8}  # fmt: skip
NAMED_DTYPES = {"FLOAT": 0, "FLOAT16": 1, "INT8": 2, "INT32": 3, "UINT8": 4, "INT64": 9, "DOUBLE": 11, "BOOL": 12,
                "BF16": 27}  # fmt: skip


def attribute(value):
    kind = value.WhichOneof("value")
    if kind == "list":
        return list(value.list.i or value.list.f)
    if kind == "t":
        name = value.t.desc.DESCRIPTOR.fields_by_name["dtype"].enum_type.values_by_number[value.t.desc.dtype].name
        dtype, shape = DTYPES[NAMED_DTYPES[name.removeprefix("DT_")]], list(value.t.desc.shape.dim)
        data = bytearray(value.t.data)
        return torch.frombuffer(data, dtype=dtype).reshape(shape) if data else torch.empty(shape, dtype=dtype)
    return value.s.decode() if kind == "s" else kind and getattr(value, kind)


def arithmetic(function):
    """GE promotes nothing: all operands share one dtype, which is the result's too."""

    def node(*operands, **attributes):
        dtypes = {x.dtype for x in operands if x is not None}
        need(len(dtypes) == 1, f"mixed dtypes {dtypes}")
        (dtype,) = dtypes
        out = function(*(x.double() if x is not None and x.is_floating_point() else x for x in operands), **attributes)
        return out if out.dtype == torch.bool else out.to(dtype)

    return node


def pointwise(function):
    return arithmetic(lambda *operands, **_: function(*operands))


def reduction(function):
    return lambda x, axes, keep_dims, **_: function(x, axes.flatten().tolist(), keep_dims)


def matmul(a, b, bias=None, offset_w=None, transpose_x1=False, transpose_x2=False, adj_x1=False, adj_x2=False, **_):
    out = (a.mT if transpose_x1 or adj_x1 else a) @ (b.mT if transpose_x2 or adj_x2 else b)
    return out if bias is None else out + bias


def convolution(x, weight, bias, offset_w, strides, pads, dilations, groups, data_format, **_):
    need(data_format == ("NCHW" if x.ndim == 4 else "NCDHW"), "another format")
    last_axis_first = [pad for axis in reversed(range(x.ndim - 2)) for pad in pads[2 * axis : 2 * axis + 2]]
    convolve = F.conv2d if x.ndim == 4 else F.conv3d
    return convolve(F.pad(x, last_axis_first), weight, bias, strides[2:], 0, dilations[2:], groups)


def largest(x, dimension, keep_dims, **_):
    values, indices = x.max(dimension, keep_dims)
    return indices.int(), values


def index_by_tensor(x, *indices, indices_mask, **_):
    given = iter(indices)
    return x[tuple(next(given) if is_indexed else slice(None) for is_indexed in indices_mask)]


def select(condition, first, second):
    need(first.dtype == second.dtype and condition.dtype == torch.bool, "mixed dtypes")
    return torch.where(condition, first, second)


def strided_slice(x, begin, end, axes, strides, **masks):
    need(not any(masks.values()), "slice masks")
    index = [slice(None)] * x.ndim
    for axis, *bounds in zip(*(part.flatten().tolist() for part in (axes, begin, end, strides)), strict=True):
        index[axis] = slice(*bounds)
    return x[tuple(index)]


def split(x, sizes, axis, num_split):
    sizes = sizes.tolist()
    rest = x.shape[int(axis)] - sum(size for size in sizes if size >= 0)
    return x.split([rest if size < 0 else size for size in sizes], int(axis))


def gather(x, indices, axis, batch_dims, **_):
    need(batch_dims == 0, "batched gathers")
    return x[(slice(None),) * (int(axis) % x.ndim) + (indices.long(),)]


def pad(x, paddings, value, mode="constant", paddings_contiguous=True):
    need(mode == "constant" and paddings_contiguous, "other modes of padding")
    return F.pad(x, paddings.view(-1, 2).flip(0).flatten().tolist(), value=0 if value is None else value.item())


def unsqueeze(x, axes):
    return x.reshape(np.expand_dims(np.empty(x.shape, bool), tuple(axes)).shape)


def concatenate(*parts, N):
    need(len({x.dtype for x in parts[:N]}) == 1, "mixed dtypes")
    return torch.cat(parts[:N], int(parts[N]))


def layer_norm(x, shape, gamma, beta, epsilon):
    need(list(gamma.shape) == list(beta.shape) == shape.tolist(), "gamma and beta of the normalised shape")
    return F.layer_norm(x.double(), shape.tolist(), gamma.double(), beta.double(), epsilon).to(x.dtype)


def group_norm(x, gamma, beta, num_groups, eps, **_):
    need(x.dtype == gamma.dtype == beta.dtype in (torch.half, torch.float32), "fp16 or fp32 throughout")
    variance, mean = torch.var_mean(x.double().reshape(len(x), num_groups, -1), -1, correction=0)
    out = F.group_norm(x.double(), num_groups, gamma.double(), beta.double(), eps)
    return [part.to(x.dtype) for part in (out, mean, variance)]


def rotary(x, cos, sin, rotate=None, mode=0):
    need(x.dtype == cos.dtype == sin.dtype, "tables in another dtype")
    return kernels.npu_rotary_mul(x, cos, sin, ("half", "interleave")[mode], rotate)


def infer_attention(query, key, value, pse_shift, mask, *rest, num_heads, scale, input_layout, **attributes):
    need(pse_shift is None and not any(x is not None for x in rest) and not attributes["sparse_mode"], "extras")
    window = {name: attributes[name] for name in ("pre_tokens", "next_tokens", "softmax_lse_flag")}
    common = {"atten_mask": mask, "num_heads": num_heads, "scale": scale, "input_layout": input_layout}
    return kernels.npu_fused_infer_attention_score(query, key, value, **common, **window)


def prompt_attention(query, key, value, pse_shift, mask, *rest, num_heads, scale_value, input_layout, **attributes):
    need(pse_shift is None and not any(x is not None for x in rest) and not attributes["sparse_mode"], "extras")
    # The converter's own default is 10000 short of the operator's; either is beyond any sequence.
    before, after = (kernels.INT_MAX if attributes[x] > 2e9 else attributes[x] for x in ("pre_tokens", "next_tokens"))
    common = {"atten_mask": mask, "num_heads": num_heads, "scale_value": scale_value, "input_layout": input_layout}
    return kernels.npu_prompt_flash_attention(query, key, value, **common, pre_tokens=before, next_tokens=after)


def training_attention(query, key, value, shift, drop, padding, mask, *_, head_num, input_layout, **attributes):
    out, top, total, unused, *_ = kernels.npu_fusion_attention(
        query, key, value, head_num, input_layout, shift, padding, mask, attributes["scale_value"],
        attributes["keep_prob"], attributes["pre_tockens"], attributes["next_tockens"],
    )  # fmt: skip
    return top, total, unused, out


def dynamic_quant(x, smooth_scales=None, group_index=None, dst_type=2):
    need(smooth_scales is None and group_index is None, "extras")
    return kernels.npu_dynamic_quant(x, dst_type={torch.int8: 1, kernels.E4M3: 24}[DTYPES[dst_type]])


def dynamic_mx_quant(x, axis, round_mode, dst_type, blocksize, scale_alg, **_):
    need((round_mode, blocksize, scale_alg, DTYPES[dst_type]) == ("rint", 32, 0, kernels.E4M3), "extras")
    return kernels.npu_dynamic_mx_quant(x, axis=axis, dst_type=24)


def rotate_quant(x, rotation, alpha=None, *, y_dtype, **_):
    need(alpha is None and DTYPES[y_dtype] == torch.int8, "extras")
    return kernels.npu_rotate_quant(x, rotation)


def quant_matmul(x1, x2, scale, offset, bias, pertoken_scale, dtype, transpose_x1, transpose_x2, group_size=0, **_):
    need(offset is None and not transpose_x1 and not transpose_x2, "extras")
    number = {torch.half: 5, torch.bfloat16: 15}.get(DTYPES[dtype])
    mx = dict.fromkeys(("scale_dtype", "pertoken_scale_dtype"), kernels.E8M0_NUMBER)
    mx["group_sizes"] = [group_size >> shift & 0xFFFF for shift in (32, 16, 0)]
    operands = {"pertoken_scale": pertoken_scale, "bias": bias, "output_dtype": number}
    return kernels.npu_quant_matmul(x1, x2, scale, **operands, **mx if group_size else {})


def quant_matmul_of_the_950(x1, x2, bias, x1_scale, x2_scale, *others, **attributes):
    need(all(x is None for x in others), "extras")
    return quant_matmul(x1, x2, x2_scale, None, bias, x1_scale, **attributes)


def weight_quant_matmul(*operands, transpose_x, transpose_weight, antiquant_group_size, **_):
    need(not (transpose_x or transpose_weight), "extras")
    return kernels.npu_weight_quant_batchmatmul(*operands, antiquant_group_size=antiquant_group_size)


def all_to_all(x, send_counts, send_starts, receive_counts, receive_starts, group):
    """Over gloo. For a group on the CPU, TorchAir spells its ranks out in the name. Counts are of elements."""
    sizes = receive_counts.tolist(), send_counts.tolist()
    for starts, counts in ((send_starts, send_counts), (receive_starts, receive_counts)):
        need(torch.equal(starts, counts.cumsum(0) - counts), "gaps between the pieces")
    tag, ranks = re.fullmatch("tag=(.*);rank_list=(.*)", group).groups()
    found = dist.distributed_c10d._find_pg_by_ranks_and_tag(tag, list(map(int, ranks.split(","))))
    dist.all_to_all_single(out := x.new_empty(sum(sizes[0])), x.flatten(), *sizes, found)
    return out


def equal_all_to_all(x, group):
    ranks = group.rpartition("=")[2].count(",") + 1
    need(x.numel() % ranks == 0, "pieces of one size")
    counts = torch.full((ranks,), x.numel() // ranks)
    return all_to_all(x, *(counts, counts.cumsum(0) - counts) * 2, group).view(x.shape)


NODES = {
    "Const": lambda value: value,
    "Identity": lambda x: x,
    "TensorMove": torch.clone,
    "Cast": lambda x, dst_type: x.to(DTYPES[dst_type]),
    "Shape": lambda x, dtype: torch.tensor(x.shape, dtype=DTYPES[dtype]),
    "Reshape": lambda x, shape, axis, num_axes: x.reshape(shape.tolist()),
    "Unsqueeze": unsqueeze,
    "Squeeze": lambda x, axis: x.squeeze(axis) if axis else x.squeeze(),
    "Transpose": lambda x, perm: x.permute(perm.tolist()),
    "BroadcastTo": lambda x, shape: x.expand(shape.tolist()),
    "StridedSliceV2": strided_slice,
    "SplitV": split,
    "Unpack": lambda x, axis, num: x.unbind(axis),
    "Pack": lambda *parts, N, axis: torch.stack(parts, axis),
    "ConcatV2": concatenate,
    "PadV3": pad,
    "GatherV2": gather,
    "Gather": lambda x, indices, batch_dims=0, **_: gather(x, indices, 0, batch_dims),
    "OnesLike": torch.ones_like,
    "IndexByTensor": index_by_tensor,
    "Fill": lambda dims, value: value.reshape(()).expand(dims.tolist()),
    "Range": lambda start, limit, delta: torch.arange(start.item(), limit.item(), delta.item(), dtype=start.dtype),
    "MaskedFill": lambda x, mask, value: torch.where(mask, value.to(x.dtype), x),
    "SelectV2": select,
    "Add": pointwise(torch.add),
    "Sub": pointwise(torch.sub),
    "Mul": pointwise(torch.mul),
    "RealDiv": pointwise(torch.div),
    "FloorDiv": pointwise(torch.floor_divide),
    "Pow": pointwise(torch.pow),
    "Neg": pointwise(torch.neg),
    "Reciprocal": pointwise(torch.reciprocal),
    "Rsqrt": pointwise(torch.rsqrt),
    "Square": pointwise(torch.square),
    "Sin": pointwise(torch.sin),
    "Cos": pointwise(torch.cos),
    "Tanh": pointwise(torch.tanh),
    "Sigmoid": pointwise(torch.sigmoid),
    "Maximum": pointwise(torch.maximum),
    "Erf": pointwise(torch.erf),
    "Equal": pointwise(torch.eq),
    "GreaterEqual": pointwise(torch.ge),
    "LogicalNot": pointwise(torch.logical_not),
    "LogicalAnd": pointwise(torch.logical_and),
    "ClipByValueV2": pointwise(torch.clamp),
    "Addcmul": pointwise(lambda x, a, b, value: x + a * b * value),
    "Gelu": pointwise(lambda x: F.gelu(x, approximate="tanh")),
    "Muls": arithmetic(lambda x, value: x * value),
    "Exp": arithmetic(lambda x, base, scale, shift: (np.e if base == -1 else base) ** (scale * x + shift)),
    "Log": arithmetic(lambda x, base, scale, shift: (scale * x + shift).log() / (1 if base == -1 else np.log(base))),
    "Swish": arithmetic(lambda x, scale: x * torch.sigmoid(scale * x)),
    "GeluV2": arithmetic(lambda x, approximate="none": F.gelu(x, approximate=approximate)),
    "SoftmaxV2": arithmetic(lambda x, axes, **_: x.softmax(*axes)),
    "ReduceMean": lambda x, *axes, **attributes: reduction(torch.mean)(x.double(), *axes, **attributes).to(x.dtype),
    "ReduceSum": lambda x, *axes, **attributes: reduction(torch.sum)(x.double(), *axes, **attributes).to(x.dtype),
    "ArgMaxWithValue": largest,
    "ReduceAny": reduction(torch.any),
    "ReduceAll": reduction(torch.all),
    "MatMul": arithmetic(matmul),
    "MatMulV2": arithmetic(matmul),
    "BatchMatMul": arithmetic(matmul),
    "Conv2D": arithmetic(convolution),
    "Conv3D": arithmetic(convolution),
    "LayerNormV4": layer_norm,
    "GroupNorm": group_norm,
    "GeGluV2": kernels.npu_geglu,
    "SwiGlu": kernels.npu_swiglu,
    "FastGelu": kernels.npu_fast_gelu,
    "RmsNorm": kernels.npu_rms_norm,
    "RotaryMul": rotary,  # it has no mode: always halves
    "RotaryPositionEmbedding": rotary,
    "FusedInferAttentionScore": infer_attention,
    "PromptFlashAttention": prompt_attention,
    "FlashAttentionScore": training_attention,
    "HcomAllToAll": equal_all_to_all,
    "HcomAllToAllV": all_to_all,
    "DynamicQuant": dynamic_quant,
    "DynamicMxQuant": dynamic_mx_quant,
    "Bitcast": lambda x, type, **_: x.view(DTYPES[type]),
    "RotateQuant": rotate_quant,
    "QuantBatchMatmulV3": quant_matmul,
    "QuantBatchMatmulV4": quant_matmul_of_the_950,
    "WeightQuantBatchMatmulV2": weight_quant_matmul,
}
_HINTS = ("input_layout_info", "output_layout_info")


def run(nodes, inputs):
    by_name, results = {node.name: node for node in nodes}, {}

    def result(name):
        name, _, index = name.rpartition(":")
        if name not in results:  # TorchAir's passes append nodes after their users
            execute(by_name[name])
        return results[name][int(index)]

    def execute(node):
        operands = [result(name) if name else None for name in node.input if not name.endswith(":-1")]
        attributes = {key: attribute(x) for key, x in node.attr.items() if key[0] != "_" and key not in _HINTS}
        if node.type == "Data":
            out = torch.as_tensor(inputs[attributes["index"]]).detach()
        elif node.type == "NetOutput":
            out = [x.clone(memory_format=torch.contiguous_format) for x in operands]
        else:
            need(node.type in NODES, f"the rig has no {node.type} node")
            out = NODES[node.type](*(x if x is None else x.contiguous() for x in operands), **attributes)
        results[node.name] = [out] if isinstance(out, torch.Tensor) else list(out)

    for node in nodes:
        if node.name not in results:
            execute(node)
    return next(results[node.name] for node in nodes if node.type == "NetOutput")
