"""The model behind a server: loaded, warmed up, and run on this process or on ranks that follow it."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from PIL import Image

from ..api import report
from ..errors import Error, LostError
from ..features.parallel.mesh import world_size
from ..generation.engine import Engine, Order
from ..generation.lora_cache import MOST_LOADED, LoraShelf
from ..generation.prompt_cache import PROMPT_CACHE_BYTES
from ..generation.queue import StoppedError
from ..generation.request import build_request
from ..generation.run import Drawing
from ..loading.lora import Lora
from ..loading.pipeline import accelerated_pipeline, placement
from ..loading.schedulers import SchedulerChoice
from ..loading.source import ModelSource
from ..options import Options
from ..warming import WARM_UP_STEPS
from .ranks import Followers

_IDLE, _END = "idle", "end"


@dataclass(frozen=True)
class Recipe:
    """All that a process needs to load the model. The names are those of the command's flags."""

    model: Callable[[], ModelSource]
    options: Options
    device: str = "auto"
    dtype: str = "auto"
    loras: Sequence[Lora] = ()
    scheduler: SchedulerChoice | None = None
    offload: bool = False
    tile_vae: bool = False
    shard_weights: bool = False
    warm_up: Sequence[tuple[int, int] | None] = (None,)  # None is the model's own size
    max_loras: int = MOST_LOADED
    prompt_cache: int = PROMPT_CACHE_BYTES


@dataclass(frozen=True)
class Result:
    drawings: list[Drawing]
    busy_s: float
    cached_prompts: int
    report: dict[str, Any]

    @property
    def warnings(self) -> list[str]:
        return list(dict.fromkeys(message for drawing in self.drawings for message in drawing.warnings))


def warm_up_request(source: ModelSource, size: tuple[int, int] | None) -> dict[str, Any]:
    picture = Image.new("RGB", size or source.default_size) if source.needs_picture else None
    short: dict[str, Any] = {"prompt": "a", "num_inference_steps": source.own_steps or WARM_UP_STEPS, "strength": 1.0}
    return build_request(source, size, picture, **{name: x for name, x in short.items() if name in source.arguments})


class Worker:
    width = 1  # the requests that it runs at once

    def __init__(self, recipe: Recipe) -> None:
        source, options = recipe.model(), recipe.options
        self._warm_ups = [Order(warm_up_request(source, size), warms_up=True) for size in recipe.warm_up]
        device, dtype = placement(recipe.device, recipe.dtype, options)
        if (ranks := world_size()) > 1:
            usual = warm_up_request(source, next(iter(recipe.warm_up), None))
            layout = source.layout(usual, ranks, options.sparse_settings is None, recipe.shard_weights)
            options = replace(options, parallel=layout)
        place = device, source.runnable_dtype(dtype, recipe.dtype), recipe.loras, recipe.offload
        pipe = accelerated_pipeline(source, *place, options, recipe.scheduler, recipe.tile_vae)
        self.engine = Engine(pipe, source, device, LoraShelf(pipe, recipe.loras, recipe.max_loras), recipe.prompt_cache)
        self._followers = options.parallel and Followers(options.parallel.timeout)

    def warm_up(self) -> dict[str, Any]:
        """Draws a short request at each size of the recipe, and returns the report."""
        return self.run(self._warm_ups, lambda _: None).report

    def _draw(self, orders: Sequence[Order], advance: Callable[[float], None]) -> list[Drawing]:
        def on_step(index: int, done: int, total: int) -> None:
            try:
                advance((index + done / total) / len(orders))
            except StoppedError:
                if self._followers:
                    self._followers.any(True)
                raise
            if self._followers and self._followers.any(False):
                raise StoppedError("the first rank has stopped the request")

        return [self.engine.draw(order, "the model", partial(on_step, index)) for index, order in enumerate(orders)]

    def _in_step(self, orders: Sequence[Order], advance: Callable[[float], None]) -> list[Drawing]:
        try:
            drawings = self.engine.contained(partial(self._draw, orders, advance))
        except Error as error:
            if self._followers and not isinstance(error, LostError):
                try:
                    self._followers.end_request(has_failed=not isinstance(error, StoppedError))
                except LostError as lost:
                    raise LostError(f"{error}; then {lost}") from None
            raise
        if self._followers:
            self._followers.end_request(has_failed=False)
        return drawings

    def run(self, orders: Sequence[Order], advance: Callable[[float], None]) -> Result:
        """Draws the orders on every rank. `advance` is told the share that is done, and may raise `StoppedError`."""
        start, hits = time.perf_counter(), self.engine.prompts.hits
        if self._followers:
            self._followers.share(orders)
        drawings, seconds = self._in_step(orders, advance), time.perf_counter() - start
        return Result(drawings, seconds, self.engine.prompts.hits - hits, report(self.engine.pipe).to_dict())

    def follow(self) -> None:
        """Runs whatever the first rank runs, until that rank ends. Every other rank calls it."""
        while self._followers and (message := self._followers.share()) != _END:
            try:
                self.engine.require_device() if message == _IDLE else self._in_step(message, lambda _: None)
            except LostError:
                raise
            except Error:
                continue  # the first rank has failed alike, and tells the client

    def check(self) -> None:
        """Raises `LostError` if the device or a rank is gone. Call it between requests."""
        self.engine.require_device()
        if self._followers:
            self._followers.share(_IDLE)

    def is_ready(self) -> bool:
        return True

    def close(self) -> None:
        if self._followers:
            with suppress(LostError):
                self._followers.share(_END)
