"""Recognises the diffusers code that the fused blocks stand in for. Code that differs is run, not replaced.

To support a new diffusers release, read what changed in each function that tests/families/test_vetted.py names,
bring the fused block in line, and add the digest that the test prints.
"""

import ast
import functools
import hashlib
import inspect
import textwrap
from collections.abc import Iterator
from typing import Any

DIGESTS: dict[str, set[str]] = {
    "AdaLayerNormContinuous.forward": {"a430e7e201bc"},
    "AdaLayerNormZero.forward": {"c7beb0d93d47"},
    "AdaLayerNormZeroSingle.forward": {"c843489b165a"},
    "Attention.forward": {"c188f77cace1"},
    "Decoder.forward": {"8791b65a2ebc"},
    "Encoder.forward": {"5ac2be4e8ae2"},
    "FP32LayerNorm.forward": {"ad61131cd11e"},
    "FeedForward.forward": {"1fb0c4c4676d"},
    "FluxAttention.forward": {"6be5d1c983d3"},
    "FluxAttnProcessor.__call__": {"5919b3d686fe", "9b1a4335c6d7", "d2b2411022f8"},
    "FluxSingleTransformerBlock.forward": {"1b53fb39f01f"},
    "FluxTransformerBlock.forward": {"b853344f1d19"},
    "GELU.forward": {"a7b1101d7570"},
    "GELU.gelu": {"5d8394058bd1", "a6a903cf4378"},
    "JointAttnProcessor2_0.__call__": {"8381cbdf5845"},
    "JointTransformerBlock.forward": {"c97dba3eefc7"},
    "QwenDoubleStreamAttnProcessor2_0.__call__": {"0d3ff95034c5", "dc7e4735c7aa"},
    "QwenImageCausalConv3d.forward": {"4520f473ce4c"},
    "QwenImageDecoder3d.forward": {"7458e95e63ed"},
    "QwenImageEncoder3d.forward": {"b4cdb71bfd13"},
    "QwenImageRMS_norm.forward": {"313153e66c31"},
    "QwenImageResidualBlock.forward": {"282f3bbee8ce"},
    "QwenImageTransformerBlock._modulate": {"e65964115e38"},
    "QwenImageTransformerBlock.forward": {"26e53c4197bd"},
    "QwenImageUpsample.forward": {"4bc238a1c6db"},
    "RMSNorm.forward": {"65fd71f277bf", "97ae5d6358d3"},
    "ResnetBlock2D.forward": {"2dc4df908155"},
    "SD35AdaLayerNormZeroX.forward": {"ba3ada1d8d0e"},
    "SD3SingleTransformerBlock.forward": {"29bc9908a5a5"},
    "Upsample2D.forward": {"3599138c65fe", "6f9e5cf28c74"},
    "WanAttention.forward": {"80964c21e3f4"},
    "WanAttnProcessor.__call__": {"d05a3a97b0ae"},
    "WanCausalConv3d.forward": {"4520f473ce4c"},
    "WanDecoder3d.forward": {"912f57a879e4"},
    "WanEncoder3d.forward": {"2c569d121f4e"},
    "WanRMS_norm.forward": {"313153e66c31"},
    "WanResidualBlock.forward": {"7d66877acaed"},
    "WanTimeTextImageEmbedding.forward": {"ae69a38a5266"},
    "WanTransformerBlock.forward": {"e3f2b4e1fe16"},
    "WanUpsample.forward": {"4bc238a1c6db"},
    "_get_added_kv_projections": {"f36a9c9ed085"},
    "_get_fused_projections": {"7f87de868ac3"},
    "_get_projections": {"e05c3241a5cd"},
    "_get_qkv_projections": {"b8f6f475b790", "ef2b4bc190c6"},
    "apply_rotary_emb": {"61107539bc12"},
    "apply_rotary_emb_qwen": {"f8eef056d350"},
}


def _tokens(node: Any) -> Iterator[str]:
    """The syntax tree without comments, docstrings, annotations or layout, the same on every Python version."""
    if isinstance(node, list):
        for item in node:
            yield from _tokens(item)
    elif isinstance(node, ast.Expr) and isinstance(node.value, ast.Constant):
        return
    elif isinstance(node, ast.AST):
        yield type(node).__name__
        for field, value in ast.iter_fields(node):
            if field not in ("annotation", "returns", "kind") and value is not None:
                yield from _tokens(value)
        yield ")"
    else:
        yield repr(node)


def digest(function: Any) -> str | None:
    try:
        # Through the code object: getsource would see through a functools.wraps to the original.
        tree = ast.parse(textwrap.dedent(inspect.getsource(function.__code__)))
    except (AttributeError, OSError, TypeError, SyntaxError):
        return None
    return hashlib.sha256(" ".join(_tokens(tree)).encode()).hexdigest()[:12]


@functools.lru_cache(maxsize=256)
def is_vetted(function: Any) -> bool:
    # torch's own layers keep their meaning; all that matters is that nobody has replaced them.
    if getattr(function, "__globals__", {}).get("__name__", "").startswith(("torch.nn.", "torch_npu.")):
        return True
    return digest(function) in DIGESTS.get(getattr(function, "__qualname__", ""), ())
