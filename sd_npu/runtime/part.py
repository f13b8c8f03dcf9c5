"""The patch on a layer of a text encoder, or of any other model that is no denoiser. The layer itself runs stock."""

from typing import Any

from torch import nn

from ..blocks.context import ForwardContext
from .calls import BlockCall
from .patch import Patch


class PartPatch(Patch):
    def __call__(self, module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        call = BlockCall(self, module, args, kwargs, ForwardContext())
        return self.session.wrapped("around_part", BlockCall.stock)(call)

    def dry_run(self, call: BlockCall) -> None:
        """Does nothing: the layer cannot run unnoticed, since it may write to a cache."""
