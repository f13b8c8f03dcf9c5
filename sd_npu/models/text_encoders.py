"""The layers of text encoders that equal one of our operators: RMSNorm, and GELU written out."""

from typing import Any

from torch import Tensor

from ..ops.reference import GeluForm, Kernels

RMS_NORM, ACTIVATION = "RMSNorm", "activation"
_CENTRED_ON_ONE = {"Gemma3RMSNorm"}  # it multiplies by 1 + weight, in float32
_RMS_NORMS = {f"{x}RMSNorm" for x in ("Qwen2", "Qwen2_5_VL", "Qwen3", "Qwen3VLText", "Mistral", "Ministral3")}
_RMS_NORMS |= {"T5LayerNorm", "UMT5LayerNorm", *_CENTRED_ON_ONE}
# Each is the very formula of that form. CLIP's own activation is x * sigmoid(1.702 x).
_ACTIVATIONS: dict[str, GeluForm] = {"NewGELUActivation": "tanh", "QuickGELUActivation": "fast"}


def layer_kind(module: Any) -> str | None:
    cls = type(module)
    if not cls.__module__.startswith("transformers."):
        return None
    return RMS_NORM if cls.__name__ in _RMS_NORMS else ACTIVATION if cls.__name__ in _ACTIVATIONS else None


def helps(module: Any, kernels: Kernels) -> bool:
    """Whether our operator is fewer kernels than the layer's own code. Elsewhere torch would run the same steps."""
    form = _ACTIVATIONS.get(type(module).__name__)
    return form == "tanh" or ("npu_rms_norm" if form is None else "npu_fast_gelu") in kernels.vendor_operators


def run_layer(module: Any, kernels: Kernels, x: Tensor) -> Tensor:
    if form := _ACTIVATIONS.get(type(module).__name__):
        return kernels.gelu(x, form)
    if type(module).__name__ in _CENTRED_ON_ONE:
        return kernels.rms_norm(x, 1 + module.weight.float(), module.eps)
    out, dtype = kernels.rms_norm(x, module.weight, module.variance_epsilon), module.weight.dtype
    # T5 keeps its stream in float32 beside half weights, and narrows here.
    return out.to(dtype) if "T5" in type(module).__name__ or dtype.itemsize > x.itemsize else out
