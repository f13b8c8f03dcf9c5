"""What a model's small files and its pipeline's signature tell, so that a request is refused before weights load."""

import inspect
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from importlib.util import find_spec
from pathlib import Path
from typing import Any, get_args

import diffusers
import torch
import transformers
from safetensors import SafetensorError

from ..assets import TINY_FLUX_SIZE, tiny_flux_path
from ..errors import Error, OptionError, UnsupportedError, one_line
from ..features.parallel.cost import Workload, best_layout
from ..models.spatial import frames_per_latent, pixels_per_latent
from ..models.spec import DenoiserSpec, spec_of
from ..options.parallel import Parallel
from .hubs import HubChoice, fetch_configs, fetch_weights, folder_of, read_json

# The names under which pipelines take these.
_PICTURES, _FRAMES = ("image", "control_image"), ("num_frames", "video_length")
_NEEDS_A_PICTURE = re.compile(r"Edit|Img2Img|ImageToVideo|Control")


def _parameters(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline.__call__).parameters


def _taking_a_picture(pipeline: Any, index: dict[str, Any]) -> Any:
    """The pipeline itself, or its image-to-image sibling, which loads from the same files."""
    if any(name in _parameters(pipeline) for name in _PICTURES):
        return pipeline
    if index.get("expand_timesteps"):  # Wan's TI2V
        return diffusers.WanImageToVideoPipeline
    if sibling := getattr(diffusers, pipeline.__name__.replace("Pipeline", "Img2ImgPipeline"), None):
        return sibling
    raise OptionError(f"this {pipeline.__name__} takes no --image; use an image-to-video or editing model")


def _denoisers(index: dict[str, Any]) -> dict[str, DenoiserSpec]:
    """By the name of the component."""
    entries = {name: x[1] for name, x in index.items() if isinstance(x, list) and len(x) == 2 and isinstance(x[1], str)}
    classes = {name: cls for name, x in entries.items() if isinstance(cls := getattr(diffusers, x, None), type)}
    return {name: spec for name, cls in classes.items() if (spec := spec_of(cls)) and not spec.is_controlnet}


@dataclass(frozen=True)
class ModelSource:
    """A diffusers pipeline in a folder or on a hub."""

    name: str
    hub: HubChoice
    configs: Path
    pipeline: Any
    spec: DenoiserSpec
    denoiser: str  # the component's name
    config: dict[str, Any]  # the denoiser's
    vae_config: dict[str, Any]  # empty for a model of pixels

    @classmethod
    def inspect(cls, name: str, hub: HubChoice, with_picture: bool = False) -> "ModelSource":
        configs = fetch_configs(name, hub)
        if not (configs / "model_index.json").is_file():
            raise OptionError(f"model {name!r} is not a whole pipeline: it has no model_index.json")
        index = read_json(configs / "model_index.json")
        class_name = str(index.get("_class_name"))
        if not isinstance(pipeline := getattr(diffusers, class_name, None), type):
            raise UnsupportedError(f"model {name!r} is a {class_name}, which diffusers {diffusers.__version__} lacks")
        if not (denoisers := _denoisers(index)):
            raise UnsupportedError(f"model {name!r} is a {class_name} with no transformer or UNet of diffusers")
        if index.get("processor", [None])[-1] and not find_spec("torchvision"):
            raise UnsupportedError(f"{class_name} needs torchvision: install the release that matches your torch")
        denoiser = next((x for x in ("transformer", "unet") if x in denoisers), next(iter(denoisers)))
        vae = next((x for x in ("vae", "vqvae", "movq") if index.get(x, [None])[-1]), None)
        config, vae_config = (read_json(folder_of(configs, x) / "config.json") if x else {} for x in (denoiser, vae))
        pipeline = _taking_a_picture(pipeline, index) if with_picture else pipeline
        return cls(name, hub, configs, pipeline, denoisers[denoiser], denoiser, config, vae_config)

    @property
    def arguments(self) -> Mapping[str, Any]:
        """The pipeline's, with their defaults."""
        named = (x for x in _parameters(self.pipeline).values() if x.kind not in (x.VAR_POSITIONAL, x.VAR_KEYWORD))
        return {x.name: x.default for x in named if x.name != "self"}

    @property
    def picture_argument(self) -> str | None:
        return next((name for name in _PICTURES if name in self.arguments), None)

    @property
    def frames_argument(self) -> str | None:
        return next((name for name in _FRAMES if name in self.arguments), None)

    @property
    def needs_picture(self) -> bool:
        if self.picture_argument is None:
            return False
        is_optional = type(None) in get_args(_parameters(self.pipeline)[self.picture_argument].annotation)
        return not is_optional or bool(_NEEDS_A_PICTURE.search(self.pipeline.__name__))

    @property
    def edits(self) -> bool:
        """Whether the picture is a reference, which the pipeline sizes itself."""
        return "Edit" in self.pipeline.__name__ or (self.picture_argument is not None and not self.needs_picture)

    @property
    def has_fixed_size(self) -> bool:
        return "width" not in self.arguments and self.picture_argument is None

    @property
    def pixels_per_token(self) -> int:
        """What each side of a picture must be a multiple of, as far as the configs tell."""
        patch = self.config.get("patch_size") or 1
        return pixels_per_latent(self.vae_config) * self.spec.packing * (patch if isinstance(patch, int) else patch[-1])

    @property
    def frames_per_token(self) -> int | None:
        """None for a model of still pictures."""
        return frames_per_latent(self.vae_config) if self.frames_argument else None

    @property
    def is_toy(self) -> bool:
        return self.configs == tiny_flux_path()

    @property
    def default_size(self) -> tuple[int, int]:
        size = self.arguments.get("width"), self.arguments.get("height")
        if self.is_toy or all(isinstance(side, int) for side in size):
            return TINY_FLUX_SIZE if self.is_toy else size  # type: ignore[return-value]
        if sample := self.config.get("sample_size"):
            rows, columns = (sample, sample) if isinstance(sample, int) else sample
            return columns * pixels_per_latent(self.vae_config), rows * pixels_per_latent(self.vae_config)
        return (1024, 1024) if self.frames_argument is None else (832, 480)

    def layout(self, request: dict[str, Any], ranks: int) -> Parallel:
        """The one that the cost model finds quickest for this request. Only a family's tokens can be split."""
        if self.spec.family is None:
            return Parallel(batch=ranks)
        asked = {**self.arguments, **request}
        area = request["width"] * request["height"] if "width" in request else math.prod(self.default_size)
        frames = 1 + (asked[self.frames_argument] - 1) // self.frames_per_token if self.frames_per_token else 1  # type: ignore[index]
        if "true_cfg_scale" in asked:
            guides = asked["true_cfg_scale"] > 1 and asked.get("negative_prompt") is not None
        else:
            guides = "negative_prompt" in asked and asked["guidance_scale"] > 1
        tokens = frames * area // self.pixels_per_token**2
        return best_layout(Workload.of(self.config, tokens, 1 + guides), ranks)

    def runnable_dtype(self, dtype: torch.dtype, flag: str) -> torch.dtype:
        """`dtype`, which --dtype `flag` stands for. Early pipelines hand it to NumPy, which has no bfloat16."""
        names = inspect.unwrap(self.pipeline.__call__).__code__.co_names
        if dtype != torch.bfloat16 or "numpy" not in names or "float" in names:
            return dtype
        if flag != "auto":
            raise OptionError(f"{self.pipeline.__name__} cannot return a picture in bfloat16: use --dtype fp32 or fp16")
        return torch.float32

    def dtypes(self, dtype: torch.dtype) -> Any:
        wants_float32 = self.vae_config.get("_class_name") == "AutoencoderKLWan"  # as its authors advise
        return {"default": dtype, "vae": torch.float32} if wants_float32 else dtype

    @property
    def absent(self) -> dict[str, None]:
        """The components that were saved as null, which `from_pretrained` must be told of."""
        index, accepted = read_json(self.configs / "model_index.json"), inspect.signature(self.pipeline).parameters
        return {name: None for name, entry in index.items() if entry == [None, None] and name in accepted}

    def load(self, dtype: torch.dtype) -> Any:
        diffusers.utils.logging.disable_progress_bar()
        transformers.utils.logging.disable_progress_bar()
        folder = fetch_weights(self.name, self.hub, self.configs)
        try:
            pipe = self.pipeline.from_pretrained(
                folder, torch_dtype=self.dtypes(dtype), use_safetensors=True, **self.absent
            )
        except (OSError, ValueError, SafetensorError) as error:
            raise Error(f"cannot load model {self.name!r}: {one_line(error)}") from error
        pipe.set_progress_bar_config(disable=True)
        return pipe
