"""The options of `accelerate`. Free of torch, so that the command line can check them at once."""

import os
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal, get_args

from ..errors import Error, OptionError
from .cache import PRESETS, Cache, CacheChoice
from .memory import AUTO, to_bytes
from .parallel import Parallel
from .sparse import AttentionChoice, Sparse

CompileChoice = Literal["blocks", "model"]
GraphChoice = Literal["auto", "ge", "aclgraph", "inductor", "none"]
KernelChoice = Literal["auto", "ascend", "torch"]
GeluChoice = Literal["auto", "exact", "fast"]
QuantizeChoice = Literal["int8", "fp8", "mxfp8", "int8-weights", "int4-weights"]
DTYPE_NAMES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
ACCELERATE_ONLY = (
    "compile", "cache", "quantize", "offload_modulation", "parallel", "attention", "pin", "quantize_text_encoder",
    "memory",
)  # fmt: skip


def check_choice(name: str, value: object, choices: tuple[object, ...]) -> None:
    # Compared with types, or 1 would pass for True.
    if not any(isinstance(value, type(choice)) and value == choice for choice in choices):
        raise OptionError(f"{name}={value!r} is not available; choose from {', '.join(map(repr, choices))}")


@dataclass(frozen=True)
class Options:
    compile: CompileChoice | Literal[False] = "blocks"
    graph: GraphChoice = "auto"
    kernels: KernelChoice = "auto"
    gelu: GeluChoice = "auto"
    verify: bool = True
    graph_config: Any = None
    debug: Any = None  # a folder
    cache: CacheChoice | Cache | None = None
    quantize: QuantizeChoice | None = None
    offload_modulation: bool = False
    parallel: Parallel | None = None
    attention: AttentionChoice | Sparse = "dense"
    pin: dict[str, str] | None = None
    quantize_text_encoder: bool = False
    memory: str | int | None = None

    def __post_init__(self) -> None:
        check_choice("compile", self.compile, (*get_args(CompileChoice), False))
        check_choice("graph", self.graph, get_args(GraphChoice))
        check_choice("kernels", self.kernels, get_args(KernelChoice))
        check_choice("gelu", self.gelu, get_args(GeluChoice))
        check_choice("verify", self.verify, (True, False))
        check_choice("quantize", self.quantize, (None, *get_args(QuantizeChoice)))
        check_choice("offload_modulation", self.offload_modulation, (False, True))
        check_choice("quantize_text_encoder", self.quantize_text_encoder, (False, True))
        if self.memory is not None and not (isinstance(self.memory, str) and self.memory == AUTO):
            to_bytes(self.memory)
        if not isinstance(self.cache, Cache):
            check_choice("cache", self.cache, (None, *PRESETS))
        if not isinstance(self.attention, Sparse):
            check_choice("attention", self.attention, get_args(AttentionChoice))
        if self.sparse_settings and self.names_ascend_backend:
            raise OptionError(f"graph={self.graph!r} cannot hold sparse attention; leave graph on 'auto'")
        if not isinstance(self.parallel, Parallel | None):
            raise OptionError(f"parallel={self.parallel!r} must be a sd_npu.Parallel, such as Parallel(ulysses=2)")
        if self.moves_weights and self.graph == "aclgraph":
            raise OptionError("graph='aclgraph' fixes the weights' addresses, so it takes no memory or shard_weights")
        if self.pin is not None:
            if not isinstance(self.pin, dict) or not all(isinstance(x, str) for x in (*self.pin, *self.pin.values())):
                raise OptionError(f"pin={self.pin!r} must name a kernel for each operator, or be {{}} for the defaults")
            object.__setattr__(self, "pin", dict(self.pin))
        if self.names_a_backend and not self.compile:
            raise OptionError(
                f"graph={self.graph!r} needs compile='blocks' or 'model'; with compile=False there is no graph"
            )
        if self.graph_config is not None and not self.names_ascend_backend:
            raise OptionError("graph_config is for graph='ge' or graph='aclgraph'; name one of them")
        if self.debug is not None:
            if not isinstance(self.debug, (str, os.PathLike)) or os.path.isfile(self.debug):
                raise OptionError(f"debug={self.debug!r} must be a folder, for the graph dumps and logs")
            object.__setattr__(self, "debug", os.path.abspath(os.path.expanduser(self.debug)))

    @classmethod
    def of(cls, known: list[str] | None = None, /, **given: Any) -> "Options":
        known = known or [option.name for option in fields(cls)]
        if unknown := [name for name in given if name not in known]:
            raise OptionError(f"unknown option {', '.join(map(repr, unknown))}; the options are {', '.join(known)}")
        return cls(**given)

    @classmethod
    def without_compile(cls, **given: Any) -> "Options":
        """The options of the backend and the decorator, where the caller has chosen what is compiled."""
        return cls.of([option.name for option in fields(cls) if option.name not in ACCELERATE_ONLY], **given)

    @property
    def cache_settings(self) -> Cache | None:
        return PRESETS[self.cache] if isinstance(self.cache, str) else self.cache

    @property
    def sparse_settings(self) -> Sparse | None:
        return (
            self.attention if isinstance(self.attention, Sparse) else Sparse() if self.attention == "sparse" else None
        )

    @property
    def shards_weights(self) -> bool:
        return self.parallel is not None and self.parallel.shard_weights and self.parallel.ranks > 1

    @property
    def moves_weights(self) -> bool:
        return self.memory is not None or self.shards_weights

    @property
    def names_a_backend(self) -> bool:
        return self.graph not in ("auto", "none")

    @property
    def names_ascend_backend(self) -> bool:
        return self.graph in ("ge", "aclgraph")

    @property
    def asks_for_ascend(self) -> bool:
        return self.kernels == "ascend" or self.names_ascend_backend

    def refuse_stock(self, why: str, error: type[Error]) -> None:
        """Raises if a choice was made by name that stock code would not honour."""
        if self.kernels != "auto" or self.names_a_backend or self.gelu == "fast":
            raise error(f"{why}. Leave kernels, graph and gelu on 'auto' to run it stock")

    def as_call(self) -> str:
        given = {name: x for name, x in vars(self).items() if x != getattr(Options(), name)}
        changed = [f", {name}={'sd_npu.' * isinstance(x, Cache | Parallel | Sparse)}{x!r}" for name, x in given.items()]
        return f"sd_npu.accelerate(pipe{''.join(changed)})".replace("'", '"')

    def to_dict(self) -> dict[str, Any]:
        """The options as JSON values. Features that are off are left out."""
        shown: dict[str, Any] = vars(self) | {"graph_config": self.graph_config and type(self.graph_config).__name__}
        shown |= {name: asdict(x) for name, x in vars(self).items() if isinstance(x, Cache | Parallel | Sparse)}
        if isinstance(self.cache, Cache):
            shown["cache"] = {name: x for name, x in asdict(self.cache).items() if x is not None}
        if self.parallel is not None and not self.parallel.shard_weights:
            del shown["parallel"]["shard_weights"]
        shown |= {name: shown[name] or None for name in ("offload_modulation", "quantize_text_encoder")}
        shown["attention"] = self.sparse_settings and shown["attention"]
        return {name: value for name, value in shown.items() if value is not None}
