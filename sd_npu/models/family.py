"""Families: the models whose blocks are written out by hand, and the lookup that imports each only when it is met."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from importlib import import_module
from typing import Any, ClassVar

from torch import Tensor, nn

from ..blocks.base import Arguments, FusedBlock
from ..errors import UnsupportedError, one_line
from ..interop.digests import diffusers_name

# For each module of this package, the stock blocks that it has fused ones for.
FAMILY_BLOCKS = {
    "flux": ("FluxTransformerBlock", "FluxSingleTransformerBlock"),
    "sd3": ("JointTransformerBlock", "SD3SingleTransformerBlock"),
    "qwen_image": ("QwenImageTransformerBlock",),
    "wan": ("WanTransformerBlock", "WanVACETransformerBlock"),
}


class InputEmbedder(ABC):
    """Stands in for a child of the model that prepares an input of its blocks, where fused ones need a cheaper form."""

    name: ClassVar[str]  # of that child

    @abstractmethod
    def run(self, module: Any, *args: Any, **kwargs: Any) -> Any:
        """Runs in place of the child's forward. It returns lazy tensors, which stock code can use too."""

    @abstractmethod
    def inline(self, module: Any, given: Arguments) -> Callable[..., Any]:
        """What stands in for the child while the whole model is traced, for the model's arguments `given`."""


@dataclass(frozen=True)
class Family:
    name: str
    blocks: tuple[type[FusedBlock], ...]
    input_embedder: type[InputEmbedder] | None = None
    # The child that embeds the timestep, and a function of (model, that child, the model's arguments, a timestep) that
    # gives the blocks' embedding. With it, modulations can be computed ahead.
    timestep_embedder: tuple[str, Callable[[Any, Any, Arguments, Tensor], Tensor]] | None = None


@functools.cache
def load_family(module: str) -> Family:
    try:
        return import_module(f".{module}", __package__).FAMILY
    except (ImportError, AttributeError, RuntimeError) as error:  # diffusers has renamed something
        raise UnsupportedError(f"the fused blocks of {module} do not fit this diffusers ({one_line(error)})") from error


def _families_of(block: nn.Module) -> list[str]:
    names = set(map(diffusers_name, type(block).__mro__))
    return [module for module, blocks in FAMILY_BLOCKS.items() if not names.isdisjoint(blocks)]


def is_family_block(module: nn.Module) -> bool:
    return bool(_families_of(module))


def fused_block_for(block: nn.Module) -> tuple[Family, type[FusedBlock]] | None:
    """The fused form of a stock block or of a subclass, in whatever model it is."""
    families = map(load_family, _families_of(block))
    return next(((family, x) for family in families for x in family.blocks if isinstance(block, x.stock)), None)
