"""What cannot be inferred of a denoiser, by the name of its class. Each entry overrides fields of `DenoiserSpec`."""

from typing import Any


def _grid_from_ids(config: Any, arguments: dict[str, Any]) -> tuple[int, int, int]:
    """The extent of the position ids of the picture that is drawn. Those of reference pictures have a frame above 0."""
    ids = arguments["img_ids"].flatten(0, -2)
    rows, columns = ((ids[:, 1:3] + 1) * (ids[:, :1] == 0)).amax(0).tolist()
    return 1, int(rows), int(columns)


def _grid_from_shapes(config: Any, arguments: dict[str, Any]) -> tuple[int, int, int]:
    first = arguments["img_shapes"][0]
    return tuple(first[0] if isinstance(first, list) else first)


_FLUX = {"family": "flux", "packing": 2, "token_grid": _grid_from_ids}
_SD3 = {"family": "sd3"}
_QWEN_IMAGE = {"family": "qwen_image", "token_grid": _grid_from_shapes, "overflows_in_fp16": True}

DECLARATIONS: dict[str, dict[str, Any]] = {
    "FluxTransformer2DModel": _FLUX,
    "FluxControlNetModel": _FLUX,
    "SD3Transformer2DModel": _SD3,
    "SD3ControlNetModel": _SD3,
    "QwenImageTransformer2DModel": _QWEN_IMAGE,
    "QwenImageControlNetModel": _QWEN_IMAGE,
    "WanTransformer3DModel": {"family": "wan"},
    "Flux2Transformer2DModel": {"packing": 2, "token_grid": _grid_from_ids},
    "ChromaTransformer2DModel": {"packing": 2, "token_grid": _grid_from_ids},
    "ZImageTransformer2DModel": {"packing": 2},
}
