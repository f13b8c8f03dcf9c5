"""Rewrites the calls that TorchAir's converters would get wrong, or have none for."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Interpreter, Node

from ....devices.ascend import current_chip
from ....errors import UnsupportedError
from ....ops.ascend import erf_gelu
from ....ops.reference import Kernels
from ...aten import arguments, source_line
from .converters import interleaved_rotary, is_users


def _rotary(node: Node, given: dict[str, Any]) -> Any:
    """Rewrites `npu_rotary_mul` so that its mode and its matrix survive conversion.

    On A2 and A3 the converter drops the mode, and rotates halves. On the 950 it drops the matrix.
    """
    x, cos, sin, *_ = given.values()
    cos, sin = cos.to(x.dtype), sin.to(x.dtype)  # the eager kernel casts them, and the converter does not
    mode, matrix = given.get("rotary_mode", "half"), given.get("rotate")
    if matrix is not None:
        return x * cos + (x @ matrix.to(x.dtype)) * sin
    if mode not in ("half", "interleave"):
        raise UnsupportedError(f"GE would lose rotary_mode={mode!r}; it comes from {source_line(node)}")
    return torch.ops.npu.npu_rotary_mul(x, cos, sin) if mode == "half" else interleaved_rotary(x, cos, sin)


def _gelu(node: Node, given: dict[str, Any]) -> Any:
    """Rewrites GELU so that it keeps its form: the converter drops `approximate`."""
    kernels = Kernels(chip=current_chip())
    if "npu_gelu" in kernels.vendor_operators:
        return kernels.npu.npu_gelu(given["self"], approximate=given["approximate"])
    if given["approximate"] == "tanh":
        return torch.nn.functional.gelu(given["self"], approximate="tanh")
    return erf_gelu(given["self"])


def _quant_matmul_gelu(node: Node, given: dict[str, Any]) -> Any:
    """Splits `npu_quant_matmul_gelu`, which has no converter, into a matmul and a GELU. GE may fuse them again."""
    kernels, dtype = Kernels(chip=current_chip()), node.meta["val"].dtype
    scales = {"scale": given["x2_scale"], "pertoken_scale": given["x1_scale"]}
    out = kernels.npu.npu_quant_matmul(given["x1"], given["x2"], **scales, bias=given["bias"], output_dtype=dtype)
    return _gelu(node, {"self": out, "approximate": "tanh" if given["approximate"] == "gelu_tanh" else "none"})


def _fusion_attention(node: Node, given: dict[str, Any]) -> Any:
    """Rewrites `npu_fusion_attention` from BSND to BSH, and refuses a bias.

    The converter takes no BSND, which is BSH but for a view; and it discards a bias.
    """
    if given["pse"] is not None:
        raise UnsupportedError(f"GE would discard npu_fusion_attention's pse; it comes from {source_line(node)}")
    if given["input_layout"] != "BSND":
        return torch.ops.npu.npu_fusion_attention(**given)
    merged = {name: given[name].flatten(2) for name in ("query", "key", "value")}
    out, *rest = torch.ops.npu.npu_fusion_attention(**given | merged | {"input_layout": "BSH"})
    return out.unflatten(2, (given["head_num"], -1)), *rest


def _sdpa(node: Node, given: dict[str, Any]) -> Any:
    """Writes SDPA out in plain operators, since the kernel that it would pick has no converter.

    Only the calls that were not fused are left by now, such as those with additive masks.
    """
    query, key, value, mask = given["query"], given["key"], given["value"], given["attn_mask"]
    if given["enable_gqa"]:
        groups = query.shape[-3] // key.shape[-3]
        key, value = (x.unsqueeze(-3).expand(*x.shape[:-2], groups, -1, -1).flatten(-4, -3) for x in (key, value))
    scale = query.shape[-1] ** -0.5 if given["scale"] is None else given["scale"]
    scores = query.float() @ key.float().transpose(-1, -2) * scale
    if given["is_causal"]:
        rows, columns = (torch.arange(size, device=query.device) for size in scores.shape[-2:])
        mask = rows[:, None] >= columns
    if mask is not None:
        scores = scores.masked_fill(~mask, -math.inf) if mask.dtype == torch.bool else scores + mask
    weights: Tensor = scores.softmax(-1)
    if mask is not None:  # a query with no key gives zeros
        weights = weights.masked_fill(~(~(scores == -math.inf)).any(-1, keepdim=True), 0)
    return torch.dropout(weights, given["dropout_p"], train=True).to(value.dtype) @ value


REPAIRS = {
    "npu.npu_rotary_mul.default": _rotary,
    "npu.npu_fusion_attention.default": _fusion_attention,
    "npu.npu_quant_matmul_gelu.default": _quant_matmul_gelu,
    "aten.gelu.default": _gelu,
    "aten.scaled_dot_product_attention.default": _sdpa,
}


class Repairs(Interpreter):
    def run_node(self, node: Node) -> Any:
        repair = REPAIRS.get(str(node.target))
        if repair is None or is_users(node.target):
            return super().run_node(node)
        with self._set_current_node(node):
            return repair(node, dict(self.map_nodes_to_values(arguments(node), node)))  # type: ignore[arg-type]
