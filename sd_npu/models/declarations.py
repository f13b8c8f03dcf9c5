"""What cannot be inferred of a denoiser, by the name of its class. Each entry overrides fields of `DenoiserSpec`."""

from collections.abc import Callable
from typing import Any, NamedTuple

from diffusers.models.modeling_utils import get_parameter_dtype
from torch import Tensor, nn


class Modulation(NamedTuple):
    """How the blocks of a model with no family project the timestep's embedding. For `offload_modulation`."""

    layers: tuple[str, ...]  # by their path in a block
    embedding: str  # the block's argument
    embedder: str  # the child of the model that makes it
    embed: Callable[[Any, Any, dict[str, Any], Tensor], Tensor]  # of the model, that child, its arguments, a timestep
    has_silu: bool = True  # ahead of the layers


def _embed_z_image(model: Any, embedder: nn.Module, arguments: dict[str, Any], t: Tensor) -> Tensor:
    return embedder(t * model.t_scale).type_as(arguments["x"][0])


def _embed_hunyuan(model: Any, embedder: nn.Module, arguments: dict[str, Any], t: Tensor) -> Tensor:
    return embedder(t, timestep_r=arguments.get("timestep_r"))


def _embed_minimax(model: Any, embedder: Any, arguments: dict[str, Any], t: Tensor) -> Tensor:
    return embedder(type(model.time_proj).forward(model.time_proj, t).to(get_parameter_dtype(embedder)))


def _grid_from_ids(config: Any, arguments: dict[str, Any]) -> tuple[int, int, int]:
    """The token grid of the image that is generated, from its position ids.

    Those of reference images have a frame above 0.
    """
    ids = arguments["img_ids"].flatten(0, -2)
    rows, columns = ((ids[:, 1:3] + 1) * (ids[:, :1] == 0)).amax(0).tolist()
    return 1, int(rows), int(columns)


def _grid_from_shapes(config: Any, arguments: dict[str, Any]) -> tuple[int, int, int]:
    first = arguments["img_shapes"][0]
    return tuple(first[0] if isinstance(first, list) else first)


def _grid_from_list(config: Any, arguments: dict[str, Any]) -> tuple[int, int, int]:
    """The token grid of the first sample's last latent, which is the one that is generated."""
    first = arguments["x"][0]
    _, frames, height, width = (first[-1] if isinstance(first, list) else first).shape
    return frames, height // 2, width // 2


_SPLITS = {"splits_tokens": True}
_FLUX = _SPLITS | {"family": "flux", "packing": 2, "token_grid": _grid_from_ids}
_SD3 = _SPLITS | {"family": "sd3"}
_QWEN_IMAGE = _SPLITS | {"family": "qwen_image", "token_grid": _grid_from_shapes, "overflows_in_fp16": True}
_Z_IMAGE = _SPLITS | {"packing": 2, "token_grid": _grid_from_list}
_WAN = _SPLITS | {"family": "wan"}

DECLARATIONS: dict[str, dict[str, Any]] = {
    "FluxTransformer2DModel": _FLUX,
    "FluxControlNetModel": _FLUX,
    "SD3Transformer2DModel": _SD3,
    "SD3ControlNetModel": _SD3,
    "QwenImageTransformer2DModel": _QWEN_IMAGE,
    "QwenImageControlNetModel": _QWEN_IMAGE,
    "WanTransformer3DModel": _WAN,
    "WanVACETransformer3DModel": _WAN,
    "WanAnimateTransformer3DModel": _WAN,
    "Flux2Transformer2DModel": {"packing": 2, "token_grid": _grid_from_ids},
    "ChromaTransformer2DModel": _SPLITS | {"packing": 2, "token_grid": _grid_from_ids},
    "ZImageTransformer2DModel": _Z_IMAGE
    | {"modulation": Modulation(("adaLN_modulation.0",), "adaln_input", "t_embedder", _embed_z_image, has_silu=False)},
    "ZImageControlNetModel": _Z_IMAGE,
    "QwenImage21Transformer2DModel": _SPLITS,
    "HunyuanVideo15Transformer3DModel": _SPLITS
    | {"modulation": Modulation(("norm1.linear", "norm1_context.linear"), "temb", "time_embed", _embed_hunyuan)},
    "MiniMaxH3Transformer3DModel": {
        "modulation": Modulation(("adaln_proj.linear",), "temb", "time_embedder", _embed_minimax)
    },
}
