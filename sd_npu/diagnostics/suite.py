"""The benchmark suite: every option and peer on each model, in child processes, to one JSON record."""

import json
import math
import time
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from .child import results_of
from .privacy import scrubbed

FAMILIES = "flux", "qwen-image", "wan"
# On a card no row starts after the first, and none takes longer than the second, which makes under eight minutes.
_LAST_START_S, _ROW_S, _ROW_ON_A_CPU_S = 360, 100, 3600


class Variant(NamedTuple):
    by: str
    options: dict[str, Any] = {}  # noqa: RUF012
    spans_steps: bool = False
    families: Sequence[str] | None = None  # where it applies to some alone


# In order of importance, since the last may not have their turn.
VARIANTS = {
    "eager diffusers": Variant("diffusers"),
    "torch.compile": Variant("torch"),
    "sd_npu": Variant("sd_npu"),
    "fp8": Variant("sd_npu", {"quantize": "fp8"}),
    "torchao fp8": Variant("torchao", {"quantize": "fp8"}),
    "int8": Variant("sd_npu", {"quantize": "int8"}),
    "torchao int8": Variant("torchao", {"quantize": "int8"}),
    "sparse": Variant("sd_npu", {"attention": "sparse"}, spans_steps=True, families=["wan"]),
    "cache": Variant("sd_npu", {"cache": "balanced"}, spans_steps=True),
    "mxfp8": Variant("sd_npu", {"quantize": "mxfp8"}),
    "int8-weights": Variant("sd_npu", {"quantize": "int8-weights"}),
    "int4-weights": Variant("sd_npu", {"quantize": "int4-weights"}),
    "memory": Variant("sd_npu", {"memory": "auto"}),
    "offload_modulation": Variant("sd_npu", {"offload_modulation": True}, True, ["flux", "qwen-image"]),
    "compile=model": Variant("sd_npu", {"compile": "model"}),
}


class Settings(NamedTuple):
    device: str
    dtype: str
    rounds: int
    size: tuple[int, int] | None = None
    frames: int | None = None

    def size_of(self, family: str, kind: str) -> tuple[int, int]:
        return self.size or ((256, 256) if kind == "cpu" else (832, 480) if family == "wan" else (1024, 1024))

    def frames_on(self, kind: str) -> int:
        return self.frames or (5 if kind == "cpu" else 81)


def rows_for(families: Sequence[str]) -> list[tuple[str, str]]:
    return [(x, name) for name, variant in VARIANTS.items() for x in families if x in (variant.families or [x])]


def run_suite(rows: Sequence[tuple[str, str]], settings: Settings, kind: str) -> Iterator[dict[str, Any]]:
    """Yields what is known of the machine, and each row's result. A row that ends its process costs only itself."""
    deadline, limit = (math.inf, _ROW_ON_A_CPU_S) if kind == "cpu" else (time.time() + _LAST_START_S, _ROW_S)
    left = list(rows)

    def row(result: dict[str, Any]) -> dict[str, Any]:
        family, name = left.pop(0)
        frames = settings.frames_on(kind) if family == "wan" else None
        facts = {"family": family, "name": name, "size": settings.size_of(family, kind), "frames": frames}
        return facts | scrubbed(result, "failed", "skipped", "remarks")

    while left and time.time() <= deadline:
        for result in results_of("suite_row", json.dumps(settings), json.dumps(left), str(deadline), timeout=limit):
            if "machine" in result:
                yield result
            elif left:
                yield row({"failed": result["died"]} if "died" in result else result)
    while left:
        yield row({"skipped": "the time had run out"})
