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
from . import folders
from .folders import read_json
from .hubs import HubChoice, fetch_configs, fetch_part, fetch_weights
from .parts import class_of, is_model_class, load_part, require_vocabulary

# The names under which pipelines take these.
_PICTURES, _FRAMES = ("image", "control_image"), ("num_frames", "video_length")
_NEEDS_A_PICTURE = re.compile(r"Edit|Img2Img|ImageToVideo|Control|Inpaint|Fill")

# The modular pipelines whose own blocks draw what a classic one draws, without "ModularPipeline" and "Pipeline".
_SAME_NAME = ("Flux", "FluxKontext", "Flux2", "QwenImage", "QwenImageEdit", "QwenImageEditPlus", "Wan", "ZImage")
_CLASSIC = {name: name for name in (*_SAME_NAME, "StableDiffusionXL", "StableDiffusion3")}
_CLASSIC |= {"Wan22": "Wan", "WanImage2Video": "WanImageToVideo", "Wan22Image2Video": "WanImageToVideo"}


def _classic_form(modular: Any, index: dict[str, Any]) -> Any:
    name, blocks = modular.__name__.removesuffix("ModularPipeline"), index.get("_blocks_class_name")
    if name not in _CLASSIC or blocks not in (None, modular.default_blocks_name):
        raise UnsupportedError(
            f"{blocks or modular.__name__} has no flags: call it from Python, with sd_npu.accelerate"
        )
    return getattr(diffusers, f"{_CLASSIC[name]}Pipeline")


def _folder(configs: Path, hub: HubChoice, part: str, with_weights: bool = False) -> Path:
    home = folders.kept_elsewhere(configs).get(part)
    return folders.folder_of(configs, part) if home is None else fetch_part(home[0], hub, home[1], with_weights)


def _parameters(pipeline: Any) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(pipeline.__call__).parameters


def _taking_a_picture(pipeline: Any, index: dict[str, Any], with_mask: bool) -> Any:
    """The pipeline itself, or its image-to-image or inpainting sibling, which loads from the same files."""
    if with_mask and not {"mask_image", "mask"} & set(_parameters(pipeline)):
        if sibling := getattr(diffusers, re.sub("(Img2Img)?Pipeline", "InpaintPipeline", pipeline.__name__), None):
            return sibling
        raise OptionError(f"this {pipeline.__name__} takes no --mask; use an inpainting model")
    if any(name in _parameters(pipeline) for name in _PICTURES):
        return pipeline
    if index.get("expand_timesteps"):  # Wan's TI2V
        return diffusers.WanImageToVideoPipeline
    if sibling := getattr(diffusers, pipeline.__name__.replace("Pipeline", "Img2ImgPipeline"), None):
        return sibling
    raise OptionError(f"this {pipeline.__name__} takes no --image; use an image-to-video or editing model")


def _denoisers(index: dict[str, Any]) -> dict[str, DenoiserSpec]:
    """By the name of the component."""
    classes = {name: cls for name, x in folders.classes_in(index).items() if (cls := class_of(*x))}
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
    def inspect(cls, name: str, hub: HubChoice, with_picture: bool = False, with_mask: bool = False) -> "ModelSource":
        configs = fetch_configs(name, hub)
        if not (configs / folders.INDEX).is_file() and not folders.is_modular(configs):
            raise OptionError(f"model {name!r} is not a whole pipeline: it has no model_index.json")
        index = folders.read_index(configs)
        class_name = str(index.get("_class_name"))
        if not isinstance(pipeline := getattr(diffusers, class_name, None), type):
            raise UnsupportedError(f"model {name!r} is a {class_name}, which diffusers {diffusers.__version__} lacks")
        pipeline = _classic_form(pipeline, index) if folders.is_modular(configs) else pipeline
        if not (denoisers := _denoisers(index)):
            raise UnsupportedError(f"model {name!r} is a {class_name} with no transformer or UNet of diffusers")
        if index.get("processor", [None])[-1] and not find_spec("torchvision"):
            raise UnsupportedError(f"{class_name} needs torchvision: install the release that matches your torch")
        denoiser = next((x for x in ("transformer", "unet") if x in denoisers), next(iter(denoisers)))
        vae = next((x for x in ("vae", "vqvae", "movq") if index.get(x, [None])[-1]), None)
        config, vae_config = (read_json(_folder(configs, hub, x) / "config.json") if x else {} for x in (denoiser, vae))
        for part, names in folders.classes_in(index).items():
            require_vocabulary(part, class_of(*names), _folder(configs, hub, part))
        pipeline = _taking_a_picture(pipeline, index, with_mask) if with_picture else pipeline
        return cls(name, hub, configs, pipeline, denoisers[denoiser], denoiser, config, vae_config)

    def folder(self, part: str) -> Path:
        return _folder(self.configs, self.hub, part)

    @property
    def parts(self) -> dict[str, Any]:
        """The class of each part that the pipeline takes and the model has."""
        classes, accepted = folders.classes_in(folders.read_index(self.configs)), inspect.signature(self.pipeline)
        return {name: class_of(*names) for name, names in classes.items() if name in accepted.parameters}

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
        return frames_per_latent(self.vae_config) if self.frames_argument or "video" in self.arguments else None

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

    def tokens(self, request: dict[str, Any]) -> int:
        """Of the picture or video that it asks for."""
        asked = {**self.arguments, **request}
        area = request["width"] * request["height"] if "width" in request else math.prod(self.default_size)
        length = len(request["video"]) if "video" in request else asked.get(self.frames_argument or "") or 1
        return (1 + (length - 1) // (self.frames_per_token or 1)) * area // self.pixels_per_token**2

    def layout(self, request: dict[str, Any], ranks: int, allows_ring: bool = True) -> Parallel:
        """The one that the cost model finds quickest for this request. Only a family's tokens can be split."""
        if self.spec.family is None:
            return Parallel(batch=ranks)
        asked = {**self.arguments, **request}
        if "true_cfg_scale" in asked:
            guides = asked["true_cfg_scale"] > 1 and asked.get("negative_prompt") is not None
        else:
            guides = "negative_prompt" in asked and asked["guidance_scale"] > 1
        return best_layout(Workload.of(self.config, self.tokens(request), 1 + guides), ranks, allows_ring)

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
        """The parts that were saved as null, which `from_pretrained` must be told of."""
        index, accepted = folders.read_index(self.configs), inspect.signature(self.pipeline).parameters
        return {name: None for name, entry in index.items() if entry == [None, None] and name in accepted}

    @property
    def settings(self) -> dict[str, Any]:
        """What the index gives the pipeline besides its parts, such as the boundary between two experts."""
        index, accepted = folders.read_index(self.configs), inspect.signature(self.pipeline).parameters
        return {name: x for name, x in index.items() if name in accepted and not isinstance(x, list)}

    def load(self, dtype: torch.dtype) -> Any:
        diffusers.utils.logging.disable_progress_bar()
        transformers.utils.logging.disable_progress_bar()
        folder, dtypes = fetch_weights(self.name, self.hub, self.configs), self.dtypes(dtype)
        is_modular, parts = folders.is_modular(folder), self.absent
        try:
            for name, cls in self.parts.items():
                if is_model_class(cls) or (is_modular and cls is not None):
                    own = dtypes.get(name, dtype) if isinstance(dtypes, dict) else dtype
                    parts[name] = load_part(name, cls, _folder(folder, self.hub, name, with_weights=True), own)
            if is_modular:
                pipe = self.pipeline(**parts, **self.settings)
            else:
                pipe = self.pipeline.from_pretrained(folder, torch_dtype=dtypes, use_safetensors=True, **parts)
        except (Error, OSError, RuntimeError, TypeError, ValueError, SafetensorError) as error:
            raise Error(f"cannot load model {self.name!r}: {one_line(error)}") from error
        pipe.set_progress_bar_config(disable=True)
        return pipe
