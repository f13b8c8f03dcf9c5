"""The operators on torch_npu. Each keeps to the vendor's documented limits, and uses plain torch beyond them.

Adaptive LayerNorm and the gated residual are inherited: `layer_norm` and `addcmul` are one kernel each on Ascend.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..devices.ascend import ASCEND_950, Chip, load_torch_npu, require_int8
from .reference import NO_KEYS, GeluForm, Kernels, Mask, Quantized, RopeMode, RopeTables

# The attention operators default to a window, which for npu_prompt_flash_attention makes any mask causal.
_NO_WINDOW = 2**31 - 1


class AscendKernels(Kernels):
    def __init__(self, chip: Chip) -> None:
        super().__init__()
        self.npu: Any = load_torch_npu()
        self.chip = chip
        self.name = f"ascend {chip.name}"
        self.operators = frozenset(name for name in chip.operators if hasattr(self.npu, name))
        self.prefers_fast_gelu = "npu_fast_gelu" in self.operators
        declined = self.declined

        @torch.compiler.assume_constant_result  # so it runs while a graph is traced, and leaves nothing in it
        def decline(operator: str, why: str) -> None:
            declined.add(f"{operator} ran on plain torch: {why}")

        self._decline = decline

    def can_use(self, operator: str, within_limits: bool = True) -> bool:
        if operator not in self.chip.operators:
            why = f"it is not documented for Ascend {self.chip.name}"
        elif operator not in self.operators:
            why = "the installed torch_npu lacks it"
        elif not within_limits:
            why = f"Ascend {self.chip.name} has no kernel for this mode, shape or dtype"
        else:
            return True
        self._decline(f"The work of {operator}", why)
        return False

    def quantize(self, inputs: Sequence[Tensor], rotation: Tensor) -> Quantized:
        return Quantized(*self.npu.npu_dynamic_quant(self.rotate(inputs, rotation)))

    def int8_linear(
        self, x: Quantized, weight: Tensor, scales: Tensor, bias: Tensor | None, gelu: GeluForm | None,
        dtype: torch.dtype,
    ) -> Tensor:  # fmt: skip
        out = self.npu.npu_quant_matmul(
            x.values, weight.T, scales, pertoken_scale=x.scales, bias=bias, output_dtype=dtype
        )
        return out if gelu is None else self.gelu(out, gelu)

    def int8_weight_linear(
        self, x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, gelu: GeluForm | None
    ) -> Tensor:
        bias = bias.float() if bias is not None and x.dtype == torch.bfloat16 else bias
        out = self.npu.npu_weight_quant_batchmatmul(x, weight.T, scales.to(x.dtype), bias=bias)
        return out if gelu is None else self.gelu(out, gelu)

    def require_int8(self, with_activations: bool, dtype: torch.dtype) -> None:
        require_int8(self.chip, with_activations, dtype)

    def gelu(self, x: Tensor, form: GeluForm) -> Tensor:
        if form == "fast" and self.can_use("npu_fast_gelu", x.ndim <= 8):
            return self.npu.npu_fast_gelu(x)
        # Before the 950, F.gelu on an NPU computes the tanh form whatever it is asked for.
        if form == "none" and self.chip != ASCEND_950:
            if self.can_use("npu_gelu", x.ndim <= 8):
                return self.npu.npu_gelu(x, approximate="none")
            wide = x.float()
            return (0.5 * wide * (1 + torch.erf(wide * 0.5**0.5))).to(x.dtype)
        return super().gelu(x, form)

    def rms_norm(self, x: Tensor, weight: Tensor | None, eps: float) -> Tensor:
        row_fits = self.chip.bfloat16 or x.shape[-1] * x.element_size() >= 32
        if not self.can_use("npu_rms_norm", 2 <= x.ndim <= 8 and row_fits and x.numel() > 0):
            return super().rms_norm(x, weight, eps)
        if weight is None:
            weight = x.new_ones(x.shape[-1])
        elif not (weight.dtype == torch.float32 and self.chip.bfloat16):  # from A2 on, fp32 weights suit any input
            weight = weight.to(x.dtype)
        return self.npu.npu_rms_norm(x, weight, epsilon=eps)[0]

    def modulation_dtype(self, dtype: torch.dtype) -> torch.dtype:
        # Each cast of the stream would be a kernel. The vectors are summed in float32 and rounded once instead.
        return dtype

    def table_dtype(self, dtype: torch.dtype, mode: RopeMode) -> torch.dtype:
        # The kernel would cast the tables to the input's dtype on every call.
        rotates = "npu_rotary_mul" in self.operators and (mode == "half" or not self.chip.legacy_rope)
        return dtype if rotates else torch.float32

    def rope(self, x: Tensor, tables: RopeTables, mode: RopeMode) -> Tensor:
        batch, _, heads, head_size = x.shape
        if self.chip.legacy_rope:
            fits = mode == "half" and head_size == 128
        elif mode == "half":
            fits = head_size < 896 and batch < 1000 and heads < 1000
        else:
            fits = head_size < 896 and batch * heads < 1000 and tables.cos.shape[0] == 1
        if not self.can_use("npu_rotary_mul", fits):
            return super().rope(x, tables, mode)
        if mode == "half":  # the default, and the only mode of releases whose operator has no such argument
            return self.npu.npu_rotary_mul(x, tables.cos, tables.sin)
        return self.npu.npu_rotary_mul(x, tables.cos, tables.sin, rotary_mode="interleave")

    def prepare_mask(self, mask: Tensor, like: Tensor, queries: int, keys: int) -> Mask:
        kept = super().prepare_mask(mask, like, queries, keys).sdpa
        if kept.dtype != torch.bool:
            # Telling 0/-inf from a soft bias would take a host sync, and the fused kernels take no bias.
            return Mask(kept.to(like.dtype))
        # A query with no key gives zeros in SDPA and is undefined here: let it attend, and zero it afterwards.
        has_keys = kept.any(-1, keepdim=True)
        excluded = ~kept & has_keys
        heads = kept.shape[1]
        batch = kept.shape[0] if heads == 1 else like.shape[0]
        return Mask(kept, excluded.expand(batch, heads, queries, keys).contiguous(), ~has_keys.transpose(1, 2))

    def _attention_operator(self, query: Tensor, key: Tensor, mask: Mask | None) -> str | None:
        batch, queries, heads, head_size = query.shape
        if heads > 256 or (mask is not None and mask.excluded is None):
            return None
        tokens = max(queries, key.shape[1])
        infers = query.dtype != torch.float32 and head_size <= 512 and head_size % 16 == 0
        infers = infers and heads * head_size < 65535 and (mask is None or mask.sdpa.shape[1] == 1)
        candidates = {
            "npu_fused_infer_attention_score": infers,
            "npu_fusion_attention": head_size <= 768 and tokens <= 1_000_000,
            "npu_prompt_flash_attention": infers and batch <= 128 and tokens <= 65535,
        }
        return next((name for name, fits in candidates.items() if fits and name in self.operators), None)

    def attention(self, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float) -> Tensor:
        operator = self._attention_operator(query, key, mask)
        if operator is None:
            additive = mask is not None and mask.excluded is None
            why = "the mask is additive, not bool" if additive else "no fused kernel takes this dtype, shape or mask"
            self._decline("Attention", why)
            return super().attention(query, key, value, mask, scale)
        qkv = (query.contiguous(), key.contiguous(), value.contiguous())
        heads = query.shape[2]
        common = {"atten_mask": None if mask is None else mask.excluded, "input_layout": "BSND"}
        if operator == "npu_fused_infer_attention_score":
            out = self.npu.npu_fused_infer_attention_score(*qkv, num_heads=heads, scale=scale, **common)[0]
        elif operator == "npu_fusion_attention":
            out = self.npu.npu_fusion_attention(*qkv, head_num=heads, scale=scale, **common)[0]
        else:
            out = self.npu.npu_prompt_flash_attention(
                *qkv, num_heads=heads, scale_value=scale, pre_tokens=_NO_WINDOW, next_tokens=_NO_WINDOW, **common
            )
        return out if mask is None else out.masked_fill(mask.empty_rows, 0)

    def attention_and_log_sum(
        self, query: Tensor, key: Tensor, value: Tensor, mask: Mask | None, scale: float
    ) -> tuple[Tensor, Tensor]:
        operator = self._attention_operator(query, key, mask)
        if operator in (None, "npu_prompt_flash_attention"):
            self._decline("Ring attention", "no fused kernel gives the log-sum-exp for this chip, dtype or mask")
            return super().attention_and_log_sum(query, key, value, mask, scale)
        qkv, heads = (query.contiguous(), key.contiguous(), value.contiguous()), query.shape[2]
        common = {"atten_mask": None if mask is None else mask.excluded, "input_layout": "BSND", "scale": scale}
        if operator == "npu_fused_infer_attention_score":
            out, log_sum = self.npu.npu_fused_infer_attention_score(
                *qkv, num_heads=heads, softmax_lse_flag=True, **common
            )
        else:  # its statistics come eight times over
            out, top, total, *_ = self.npu.npu_fusion_attention(*qkv, head_num=heads, **common)
            log_sum = top[..., :1] + total[..., :1].log()
        log_sum = log_sum.transpose(1, 2)
        if mask is None:
            return out, log_sum
        return out.masked_fill(mask.empty_rows, 0), log_sum.masked_fill(mask.empty_rows, NO_KEYS)
