"""Which Ascend chip a tensor is on, and what that chip supports."""

import functools
import re
from collections.abc import Iterable
from dataclasses import dataclass
from importlib import import_module
from types import ModuleType
from typing import Any

import torch

from ..errors import UnsupportedError, one_line
from .stack import cann_version


@dataclass(frozen=True)
class Chip:
    name: str
    bfloat16: bool = True
    float8: bool = False
    # The vendor operators that are documented for this chip. Anything else runs on plain torch.
    operators: frozenset[str] = frozenset()
    # The older rotary kernel: half mode and a head size of 128 only.
    legacy_rope: bool = False
    # The values of `quantize` that its documented operators allow.
    quantize_modes: tuple[str, ...] = ()
    # Whether TorchAir lists it. Elsewhere GE runs only if it is named.
    has_graphs: bool = False


_EVERYWHERE = frozenset({"npu_rms_norm", "npu_rotary_mul"})
BLOCK_SPARSE, FUSED_GELU = "npu_block_sparse_attention", "npu_quant_matmul_gelu"
_FROM_A2 = _EVERYWHERE | {"npu_fast_gelu", "npu_fusion_attention", "npu_fused_infer_attention_score"}
_FROM_A2 |= {BLOCK_SPARSE, FUSED_GELU, "npu_rotate_quant", "npu_swiglu"}
_PLAIN, _FRACTAL_NZ = 2, 29
_FIRST_CANN = {BLOCK_SPARSE: "9.0", FUSED_GELU: "9.0", "npu_rotate_quant": "9.1"}
_INTEGER_MODES, _FLOAT8_MODES = ("int8", "int8-weights", "int4-weights"), ("fp8", "mxfp8")

A2 = Chip(
    "A2", operators=_FROM_A2 | {"npu_gelu", "npu_group_norm_silu"}, quantize_modes=_INTEGER_MODES, has_graphs=True
)
A3 = Chip("A3", operators=_FROM_A2, quantize_modes=_INTEGER_MODES, has_graphs=True)
# fast_gelu's formula is undocumented on the 950, and its F.gelu honours `approximate`. Its int8 product is
# known from the vendor's tests alone.
ASCEND_950 = Chip(
    "950",
    float8=True,
    operators=_EVERYWHERE | {"npu_fusion_attention"},
    quantize_modes=(*_INTEGER_MODES, *_FLOAT8_MODES),
    has_graphs=True,
)
ASCEND_310P = Chip(
    "310P",
    bfloat16=False,
    operators=_EVERYWHERE | {"npu_fast_gelu", "npu_gelu", "npu_group_norm_silu", "npu_prompt_flash_attention"},
    legacy_rope=True,
    quantize_modes=("int8-weights",),  # it has no scales for each token
)
ASCEND_910A = Chip("910A", bfloat16=False, operators=_EVERYWHERE | {"npu_fast_gelu", "npu_gelu"}, legacy_rope=True)

# "Ascend910B" with no digit is a first-generation chip, not an A2.
_NAMES = {
    r"910B\d": A2,
    r"910_93": A3,
    r"950|910_95": ASCEND_950,
    r"310P": ASCEND_310P,
    r"910(Pro|Premium)?[AB]?$": ASCEND_910A,
}


def chip_named(soc_name: str) -> Chip:
    """The chip with this SoC name. An unknown one gets no vendor operators: their limits there are unknown too."""
    model = soc_name.removeprefix("Ascend")
    return next((chip for pattern, chip in _NAMES.items() if re.match(pattern, model)), Chip(soc_name, float8=True))


def load_torch_npu() -> ModuleType:
    try:
        return import_module("torch_npu")
    except (ImportError, OSError, RuntimeError) as error:
        raise UnsupportedError(
            f"the Ascend kernels need torch_npu, which cannot be imported ({one_line(error)}); "
            "install CANN and the torch_npu that matches your torch, or use kernels='auto' on another device"
        ) from error


def private_formats() -> bool | None:
    """torch_npu's `allow_internal_format`, which holds for the whole process. None until someone has set it."""
    return {b"enable": True, b"disable": False}.get(load_torch_npu()._C._npu_getOption("ALLOW_INTERNAL_FORMAT"))


@functools.cache
def load_mindiesd() -> bool:
    """Imports MindIE-SD, and says whether its operators are there.

    CANN may find their kernels only if this comes before its start. The import turns the private formats on, which
    slows convolutions, so that is undone.
    """
    before = private_formats()
    try:
        import_module("mindiesd")
    except Exception:  # it is optional, and raises its own classes for a torch that it has no plugin for
        return False
    finally:
        if private_formats() != before:  # it cannot be unset, so it gets the chip's default
            is_older_chip = current_chip() in (ASCEND_310P, ASCEND_910A)
            load_torch_npu().npu.config.allow_internal_format = is_older_chip if before is None else before
    return hasattr(torch.ops.mindiesd, "la")


def current_chip() -> Chip:
    """The chip of this host; an A2 when there is none to ask."""
    npu = load_torch_npu().npu
    return chip_named(npu.get_device_name(0)) if npu.is_available() else A2


def too_new_for_cann(chip: Chip) -> dict[str, str]:
    """The chip's operators that torch_npu offers whatever the CANN, and that this CANN lacks, each with why."""
    lacking = {name: (release, cann_before(release)) for name, release in _FIRST_CANN.items() if name in chip.operators}
    return {name: f"came with CANN {release}, and this is {cann}" for name, (release, cann) in lacking.items() if cann}


def installed_operators(chip: Chip) -> frozenset[str]:
    """The vendor's operators that are documented for the chip, and that this torch_npu and this CANN have."""
    npu = load_torch_npu()
    return frozenset(name for name in chip.operators - too_new_for_cann(chip).keys() if hasattr(npu, name))


def laid_out(weight: torch.Tensor, stays: bool) -> torch.Tensor:
    """An int8 weight in the NZ layout, which the vendor advises for its products, where the user allows such layouts.

    Allowing them slows convolutions, so it is not ours to turn on. A weight that does not stay on the card comes back
    plain, and blocks that share a graph must be alike, so then none is NZ.
    """
    if weight.device.type != "npu" or weight.dtype != torch.int8 or current_chip() not in (A2, A3):
        return weight
    return load_torch_npu().npu_format_cast(weight, _FRACTAL_NZ if stays else _PLAIN) if private_formats() else weight


def layouts_of(values: Iterable[Any]) -> list[int]:
    """The layout of each int8 tensor on a card. Empty where all are plain, as the private formats are off."""
    weights = [x for x in values if type(x) in (torch.Tensor, torch.nn.Parameter) and x.dtype == torch.int8]
    weights = [x for x in weights if x.device.type == "npu"]
    return list(map(load_torch_npu().get_npu_format, weights)) if weights and private_formats() else []


def require_dtype(chip: Chip, dtype: torch.dtype) -> None:
    if dtype == torch.bfloat16 and not chip.bfloat16:
        instead = "torch.float16"
    elif (dtype.is_floating_point and dtype.itemsize == 1 and not chip.float8) or dtype == torch.float64:
        instead = "torch.bfloat16" if chip.bfloat16 else "torch.float16"
    else:
        return
    raise UnsupportedError(f"Ascend {chip.name} cannot compute in {dtype}; load the model in {instead}")


def require_quantize(chip: Chip, mode: str, dtype: torch.dtype) -> None:
    if mode not in chip.quantize_modes:
        instead = f"use quantize={chip.quantize_modes[0]!r}" if chip.quantize_modes else "leave quantize off"
        raise UnsupportedError(f"Ascend {chip.name} has no documented kernels for quantize={mode!r}; {instead}")
    if mode in _FLOAT8_MODES and not hasattr(load_torch_npu(), "npu_dynamic_mx_quant"):
        raise UnsupportedError(
            f"this torch_npu has no kernels for quantize={mode!r}; upgrade it, or use quantize='int8'"
        )
    if dtype not in (torch.float16, torch.bfloat16):
        instead = "torch.bfloat16" if chip.bfloat16 else "torch.float16"
        raise UnsupportedError(
            f"Ascend {chip.name} cannot run quantize={mode!r} on {dtype}; load the model in {instead}"
        )


def cann_before(release: str) -> str | None:
    """The installed CANN's version, if it is known to be older than `release`."""
    cann = cann_version() or ""
    own, wanted = (tuple(map(int, re.findall(r"\d+", x)[:2])) for x in (cann, release))
    return cann if own and own < wanted else None


def require_sparse(chip: Chip, dtype: torch.dtype | None = None) -> None:
    if BLOCK_SPARSE not in chip.operators:
        why = f"is not documented for Ascend {chip.name}"
    elif BLOCK_SPARSE not in installed_operators(chip):
        why = too_new_for_cann(chip).get(BLOCK_SPARSE, "this torch_npu lacks")
    elif dtype not in (None, torch.float16, torch.bfloat16):
        why = f"takes float16 or bfloat16, and not {dtype}"
    else:
        return
    raise UnsupportedError(f"sparse attention needs {BLOCK_SPARSE}, which {why}")
