"""What a family declares: its models, and a fused twin for each kind of block."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any, ClassVar

from torch import Tensor, nn

from .binding import Binder
from .parts import Step

Arguments = dict[str, Any]


class FusedBlock(ABC):
    """A stock block's forward, written on the operators. It is bound afresh for each call and copies nothing."""

    stock: ClassVar[type[nn.Module]]
    processor: ClassVar[type]
    # The stock forward's parameters, in order, and those of them that it returns updated, in the order returned.
    parameters: ClassVar[tuple[str, ...]]
    streams: ClassVar[tuple[str, ...]] = ("encoder_hidden_states", "hidden_states")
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

    def enter(self, arguments: Arguments) -> tuple[Tensor, ...]:
        """The streams for `forward`. Contiguous, because a graph is compiled again for other strides."""
        return tuple(arguments[name].contiguous() for name in self.streams)

    def leave(self, result: Any, arguments: Arguments) -> Any:
        """What the stock block returns, from what `forward` returned."""
        return result


@dataclass(frozen=True)
class Family:
    name: str
    models: tuple[type[nn.Module], ...]
    blocks: tuple[type[FusedBlock], ...]
