"""What a visitor may ask of this model on this device, and the check of what they did ask."""

import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any, get_args

import torch
from PIL import Image

from ..compiler.runners import Runner
from ..devices import ascend
from ..errors import OptionError, UnsupportedError
from ..generation.pictures import read_picture
from ..generation.request import build_request
from ..generation.source import ModelSource
from ..options import CompileChoice, GeluChoice, GraphChoice, KernelChoice, Options, QuantizeChoice, check_choice
from ..options.cache import PRESETS

OFF = "off"
CHOICES: dict[str, tuple[str, ...]] = {
    "cache": (OFF, *PRESETS),
    "quantize": (OFF, *get_args(QuantizeChoice)),
    "compile": (*get_args(CompileChoice), OFF),
    "graph": get_args(GraphChoice),
    "kernels": get_args(KernelChoice),
    "gelu": get_args(GeluChoice),
}
MAX_STEPS, MAX_FRAMES, MAX_PROMPT, MAX_GUIDANCE, MAX_SEED = 100, 121, 2000, 30, 2**32 - 1
MAX_UPLOAD_MB, MAX_UPLOAD_PIXELS = 20, 50_000_000


@dataclass(frozen=True)
class Order:
    request: dict[str, Any]
    seed: int
    options: Options


def _obstacles(source: ModelSource, device: torch.device, dtype: torch.dtype) -> dict[tuple[str, Any], str]:
    found: dict[tuple[str, Any], str | None] = {}
    if device.type == "npu":
        found = {("graph", name): Runner(name).obstacle(device) for name in ("ge", "aclgraph")}
        found["graph", "inductor"] = "it is for CPUs and CUDA"
        for mode in get_args(QuantizeChoice):
            try:
                ascend.require_int8(ascend.current_chip(), mode == "int8", dtype)
            except UnsupportedError as error:
                found["quantize", mode] = str(error)
    else:
        found = dict.fromkeys([("graph", "ge"), ("graph", "aclgraph"), ("kernels", "ascend")], "this is no Ascend NPU")
        found["graph", "inductor"] = Runner("inductor").obstacle(device)
    if source.family == "Wan":
        found["offload_modulation", True] = "Wan has no such projections"
    return {choice: why for choice, why in found.items() if why}


class Form:
    """`defaults` has a value for each field that this pipeline takes, in the order of the page's API."""

    def __init__(self, source: ModelSource, device: torch.device, dtype: torch.dtype, max_side: int | None) -> None:
        self.source, self.obstacles = source, _obstacles(source, device, dtype)
        self.is_toy, self.is_video = source.is_toy, source.frames_per_token is not None
        step = source.pixels_per_token
        self.max_side = max(
            step, (max_side or (256 if self.is_toy else 1280 if self.is_video else 2048)) // step * step
        )
        size = source.default_size
        own = source.arguments
        # Without guidance built in, as in schnell and the toy, the scale can only mean a second pass.
        self._guides_in_two_passes = "true_cfg_scale" in own and not source.transformer_config.get("guidance_embeds")
        self.defaults: dict[str, Any] = {
            "prompt": "a blue square left of a yellow triangle" if self.is_toy else "",
            **({"picture": None} if source.picture_argument in own else {}),
            "width": min(size[0], self.max_side),
            "height": min(size[1], self.max_side),
            "steps": own["num_inference_steps"],
            "guidance": own["true_cfg_scale" if self._guides_in_two_passes else "guidance_scale"],
            "seed": 0,
            **({"frames": own["num_frames"]} if self.is_video else {}),
            **({"strength": own["strength"]} if "strength" in own else {}),
            **{name: choices[0] for name, choices in CHOICES.items()},
            "offload_modulation": False,
            "verify": True,
        }
        # The least, the most, and the step.
        self.ranges: dict[str, tuple[float, float, float]] = {
            **dict.fromkeys(("width", "height"), (step, self.max_side, step)),
            "steps": (1, MAX_STEPS, 1),
            "guidance": (0, MAX_GUIDANCE, 0.1),
            "seed": (0, MAX_SEED, 1),
            "frames": (1, MAX_FRAMES, source.frames_per_token or 1),
            "strength": (0.05, 1, 0.05),
        }
        self.read(self.defaults, None, is_for_code=True)  # refuses a pipeline that the page cannot drive

    def _number(self, name: str, value: Any) -> Any:
        least, most, step = self.ranges[name]
        is_whole = isinstance(step, int)
        if type(value) not in (int, float) or not least <= value <= most or (is_whole and value != math.floor(value)):
            raise OptionError(f"{name} must be a {'whole ' * is_whole}number from {least} to {most}")
        return int(value) if is_whole else float(value)

    def _options(self, given: dict[str, Any]) -> Options:
        for name, choices in CHOICES.items():
            check_choice(name, given[name], choices)
        for (name, value), why in self.obstacles.items():
            if given[name] == value:
                raise OptionError(f"{name}={value!r} cannot run here: {why}")
        chosen = {name: given[name] for name in (*CHOICES, "offload_modulation", "verify")}
        chosen.update({x: False if x == "compile" else None for x in CHOICES if chosen[x] == OFF})
        return Options(**chosen)

    def read(self, given: dict[str, Any], upload: Path | None, is_for_code: bool = False) -> Order:
        """`given` is as it came over the network: of any type."""
        prompt = given["prompt"]
        if not isinstance(prompt, str) or len(prompt) > MAX_PROMPT:
            raise OptionError(f"the prompt must be text of at most {MAX_PROMPT} characters")
        numbers = {name: self._number(name, given[name]) for name in self.ranges if name in self.defaults}
        if numbers["steps"] * numbers.get("strength", 1) < 1:
            raise OptionError("at this strength no step is left: raise the strength or the steps")
        picture = read_picture(upload, "that you uploaded", MAX_UPLOAD_PIXELS) if upload else None
        if picture is None and self.source.needs_picture:
            if not is_for_code:
                raise OptionError("this model starts from a picture: upload one")
            picture = Image.new("RGB", (1, 1))
        request = build_request(
            self.source,
            (numbers["width"], numbers["height"]),
            picture,
            prompt=prompt.encode(errors="replace").decode(),  # half a surrogate pair would stop a tokenizer
            negative_prompt=" " if self._guides_in_two_passes and numbers["guidance"] > 1 else None,
            num_inference_steps=numbers["steps"],
            guidance_scale=numbers["guidance"],
            num_frames=numbers.get("frames"),
            strength=numbers.get("strength"),
        )
        return Order(request, numbers["seed"], self._options(given))
