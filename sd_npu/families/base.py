"""What a family declares: its models, and a fused twin for each kind of block."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Protocol

from torch import Tensor, nn

from .binding import Binder
from .parts import Step

Arguments = dict[str, Any]


class Cutter(Protocol):
    def batch(self, x: Tensor) -> Tensor: ...

    def tokens(self, x: Tensor, dim: int, lengths: Sequence[int] | None = None) -> Tensor: ...


class FusedBlock(ABC):
    """A stock block's forward, written on the operators. It is bound afresh for each call and copies nothing."""

    stock: ClassVar[type[nn.Module]]
    processor: ClassVar[type]
    # The stock forward's parameters, in order, and those of them that it returns updated, in the order returned.
    parameters: ClassVar[tuple[str, ...]]
    streams: ClassVar[tuple[str, ...]] = ("encoder_hidden_states", "hidden_states")
    # The parameter that holds the RoPE tables, and those that stock hands on to its attention module.
    rope_argument: ClassVar[str | None] = None
    passed_to_attention: ClassVar[tuple[str, ...]] = ()
    activates_temb: ClassVar[bool] = True
    # The children that project the SiLU of the timestep's embedding.
    modulations: ClassVar[tuple[str, ...]] = ()
    # Blocks of one kind share a compiled graph and a first-call check.
    kind: str

    @abstractmethod
    def __init__(self, block: Any, bind: Binder) -> None: ...

    @abstractmethod
    def forward(self, step: Step, *streams: Any) -> Any:
        """The part that is compiled."""

    @staticmethod
    def obstacle(block: Any) -> str | None:
        """A setting of the block that only its stock forward honours."""
        return None

    @staticmethod
    def mask(arguments: Arguments) -> Tensor | None:
        return None

    @staticmethod
    def joint_mask(mask: Tensor, *streams: Tensor) -> Tensor:
        """Over all keys. Like `tables`, it runs once in each forward of the model."""
        return mask

    @staticmethod
    def tables(*given: Tensor) -> tuple[Tensor, Tensor]:
        """Real cosines and sines for all streams, shaped (tokens, head size) or (batch, tokens, head size)."""
        cos, sin = given
        return cos, sin

    @staticmethod
    def conditioning(arguments: Arguments) -> tuple[Tensor, Tensor | None]:
        """The timestep's embedding, and where tokens differ in it, the row that each takes."""
        return arguments["temb"], None

    @classmethod
    def attended(cls) -> tuple[str, ...]:
        """The streams, in the order in which attention joins them."""
        return cls.streams

    @staticmethod
    def cut(arguments: Arguments, split: Cutter, lengths: Sequence[int]) -> Arguments:
        """One rank's piece of each argument that is no stream. `lengths` are those of the `attended` streams."""
        return {"temb": split.batch(arguments["temb"])}

    def enter(self, arguments: Arguments) -> tuple[Tensor, ...]:
        """The streams for `forward`. Contiguous, because a graph is compiled again for other strides."""
        return tuple(arguments[name].contiguous() for name in self.streams)

    def leave(self, result: Any, arguments: Arguments) -> Any:
        """What the stock block returns, from what `forward` returned."""
        return result


class Preamble(ABC):
    """A child of the model that prepares something for its blocks, of which fused blocks need a cheaper form."""

    name: ClassVar[str]

    @classmethod
    @abstractmethod
    def run(cls, module: Any, *args: Any, **kwargs: Any) -> Any:
        """In place of the child's forward. It returns `Deferred` tensors, which stock code can use too."""

    @classmethod
    @abstractmethod
    def inline(cls, module: Any, given: Arguments) -> Callable[..., Any]:
        """What stands in for the child while the whole model is traced, for the model's arguments `given`."""


@dataclass(frozen=True)
class Family:
    name: str
    models: tuple[type[nn.Module], ...]  # the denoiser, then its ControlNets
    blocks: tuple[type[FusedBlock], ...]
    preamble: type[Preamble] | None = None
    overflows_in_fp16: bool = False
    # What a model hands its blocks as `temb`, from its `time_text_embed`, its arguments and a timestep.
    embed: Callable[[Any, Any, Arguments, Tensor], Tensor] | None = None
