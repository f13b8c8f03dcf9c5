"""What the core asks of a feature while a model runs. It never looks at a feature's option."""

from collections.abc import Callable, Iterable
from typing import Any, ClassVar

from torch import nn

from ..blocks.attention import LocalAttention
from ..ops.reference import Kernels
from .calls import BlockCall, DenoiserCall


class FeatureHooks:
    """The core asks only the features that are on. Each default is that of a feature that has nothing to say."""

    # Why it needs each block to be called, which rules out one graph for a whole model.
    needs_blocks: ClassVar[str | None] = None
    # What it puts in a block's graph that calls back into Python, which Ascend's graphs cannot do.
    runs_python_in_graphs: ClassVar[str | None] = None
    # Whether other processes run the same request, and must make the same choices.
    spans_processes: ClassVar[bool] = False

    @property
    def is_on(self) -> bool:
        raise NotImplementedError

    @property
    def attention(self) -> LocalAttention | None:
        """What takes the place of dense attention in every block, fused or traced."""
        return None

    @property
    def needs_layers(self) -> bool:
        """Whether the layers of text encoders must pass through `around_part`."""
        return False

    @property
    def rounds_activations(self) -> bool:
        """Whether the least change of an input moves some values by a whole step, so that the check must allow more."""
        return False

    def has_free_gelu(self, kernels: Kernels) -> bool:
        """Whether its products have the model's own GELU built in, so that fast_gelu would gain nothing."""
        return False

    def around_denoiser(self, call: DenoiserCall, inner: Callable[[DenoiserCall], Any]) -> Any:
        return inner(call)

    def around_block(self, call: BlockCall, inner: Callable[[BlockCall], Any]) -> Any:
        return inner(call)

    def around_part(self, call: BlockCall, inner: Callable[[BlockCall], Any]) -> Any:
        """Wraps the call of a layer of a model that is no denoiser, such as a text encoder."""
        return inner(call)

    def weight_group(self) -> Any:
        """The process group among which the weights are sharded, if this feature has one."""

    def all_reduce_max(self, values: list[float]) -> list[float]:
        """The largest of each value over the processes that this feature spreads a request on."""
        return values

    def has_seen(self, blocks: Iterable[nn.Module]) -> bool:
        """Whether the feature has looked at the first call of each of these blocks that it needs to."""
        return True
