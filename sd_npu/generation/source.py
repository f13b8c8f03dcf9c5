"""What a model's small files tell of it, so that a request can be refused before the weights load."""

import inspect
import math
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from ..assets import TINY_FLUX_SIZE, tiny_flux_path
from ..errors import Error, OptionError, UnsupportedError, one_line
from ..families import FAMILIES
from ..families.vae import pixels_per_latent
from ..options.parallel import Parallel
from ..parallel.cost import Workload, best_layout
from .hubs import HubChoice, fetch_configs, fetch_weights


def _taking_a_picture(pipeline: Any, index: dict[str, Any]) -> Any:
    """The pipeline itself, or its image-to-image twin, which loads from the same files."""
    if {"image", "control_image"} & set(inspect.signature(pipeline.__call__).parameters):
        return pipeline
    if pipeline is diffusers.WanPipeline and index.get("expand_timesteps"):  # TI2V
        return diffusers.WanImageToVideoPipeline
    if twin := getattr(diffusers, pipeline.__name__.replace("Pipeline", "Img2ImgPipeline"), None):
        return twin
    raise OptionError(f"this {pipeline.__name__} takes no --image; use an image-to-video or editing model")


@dataclass(frozen=True)
class ModelSource:
    """A pipeline of a supported family, in a folder or on the hub."""

    name: str
    hub: HubChoice
    configs: Path
    family: str
    pipeline: Any
    pixels_per_token: int
    frames_per_token: int | None  # None for a model of still pictures

    @classmethod
    def inspect(cls, name: str, hub: HubChoice, with_picture: bool = False) -> "ModelSource":
        configs = fetch_configs(name, hub)
        if not (configs / "model_index.json").is_file():
            raise OptionError(f"model {name!r} is not a whole pipeline: it has no model_index.json")
        try:
            index = diffusers.DiffusionPipeline.load_config(configs)
            families = {model.__name__: family.name for family in FAMILIES for model in family.models}
            family, pipeline = families.get(index.get("transformer", [None])[-1]), str(index.get("_class_name"))
            if family is None or not hasattr(diffusers, pipeline):
                known = ", ".join(family.name for family in FAMILIES)
                raise UnsupportedError(f"model {name!r} is a {pipeline}; the families are {known}")
            vae = diffusers.AutoencoderKL.load_config(configs / "vae")
        except (OSError, ValueError) as error:
            raise Error(f"cannot read model {name!r}: {one_line(error)}") from error
        if index.get("processor", [None])[-1] and not find_spec("torchvision"):
            raise UnsupportedError(f"{pipeline} needs torchvision: install the release that matches your torch")
        chosen = (
            _taking_a_picture(getattr(diffusers, pipeline), index) if with_picture else getattr(diffusers, pipeline)
        )
        frames = (vae.get("scale_factor_temporal") or 4) if family == "Wan" else None
        pixels = 2 * pixels_per_latent(vae)  # a token is 2 x 2 latent pixels
        return cls(name, hub, configs, family, chosen, pixels, frames)

    @property
    def arguments(self) -> Mapping[str, Any]:
        """Of a call, with their defaults."""
        return {name: x.default for name, x in inspect.signature(self.pipeline.__call__).parameters.items()}

    @property
    def transformer_config(self) -> dict[str, Any]:
        return diffusers.FluxTransformer2DModel.load_config(self.configs / "transformer")  # any class reads it

    @property
    def picture_argument(self) -> str:
        return "image" if "image" in self.arguments else "control_image"

    @property
    def edits(self) -> bool:
        return any(word in self.pipeline.__name__ for word in ("Edit", "Kontext"))

    @property
    def needs_picture(self) -> bool:
        return self.picture_argument in self.arguments and "Kontext" not in self.pipeline.__name__

    @property
    def is_toy(self) -> bool:
        return self.configs == tiny_flux_path()

    @property
    def default_size(self) -> tuple[int, int]:
        return TINY_FLUX_SIZE if self.is_toy else (1024, 1024) if self.frames_per_token is None else (832, 480)

    def layout(self, request: dict[str, Any], ranks: int) -> Parallel:
        """The one that the cost model finds quickest for this request."""
        asked = {**self.arguments, **request}
        area = request["width"] * request["height"] if "width" in request else math.prod(self.default_size)
        frames = 1 + (asked["num_frames"] - 1) // self.frames_per_token if self.frames_per_token else 1
        if "true_cfg_scale" in asked:
            guides = asked["true_cfg_scale"] > 1 and asked.get("negative_prompt") is not None
        else:
            guides = self.family != "Flux" and asked["guidance_scale"] > 1
        tokens = frames * area // self.pixels_per_token**2
        return best_layout(Workload.of(self.transformer_config, tokens, 1 + guides), ranks)

    def dtypes(self, dtype: torch.dtype) -> Any:
        return {"default": dtype, "vae": torch.float32} if self.family == "Wan" else dtype  # as its authors advise

    def load(self, dtype: torch.dtype) -> Any:
        diffusers.utils.logging.disable_progress_bar()
        transformers.utils.logging.disable_progress_bar()
        folder = fetch_weights(self.name, self.hub, self.configs)
        try:
            pipe = self.pipeline.from_pretrained(folder, torch_dtype=self.dtypes(dtype), use_safetensors=True)
        except (OSError, ValueError, SafetensorError) as error:
            raise Error(f"cannot load model {self.name!r}: {one_line(error)}") from error
        pipe.set_progress_bar_config(disable=True)
        return pipe
