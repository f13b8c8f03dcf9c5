"""Remembers what a pipeline's `encode_prompt` has returned, so that a prompt which comes again is not encoded again."""

from collections.abc import Hashable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from cachetools import LRUCache
from torch import Tensor
from torch.utils._pytree import TreeSpec, tree_flatten, tree_leaves

from ..interop.copies import PLAIN_VALUES, holds_objects
from .result_warnings import add_warning, collecting_warnings

PROMPT_CACHE_BYTES = 1 << 30


class _Kept(NamedTuple):
    """One result of `encode_prompt`, copied to the host so that it takes no room from a request."""

    leaves: list[Any]
    devices: list[torch.device | None]
    tree: TreeSpec
    warnings: list[str]

    @classmethod
    def of(cls, output: Any, warnings: list[str]) -> "_Kept":
        leaves, tree = tree_flatten(output)
        copies = [x.to("cpu", copy=True) if isinstance(x, Tensor) else x for x in leaves]
        return cls(copies, [x.device if isinstance(x, Tensor) else None for x in leaves], tree, warnings)

    def nbytes(self) -> int:
        return sum(getattr(x, "nbytes", 0) for x in self.leaves)

    def output(self) -> Any:
        for message in self.warnings:
            add_warning(message)
        places = zip(self.leaves, self.devices, strict=True)
        return self.tree.unflatten([x if device is None else x.to(device, copy=True) for x, device in places])


class PromptCache:
    def __init__(self, most_bytes: int) -> None:
        self.hits = 0
        self._kept: LRUCache[Any, _Kept] = LRUCache(most_bytes, _Kept.nbytes)
        self._adapters: Hashable = None

    @contextmanager
    def serving(self, pipe: Any, adapters: Hashable) -> Iterator[None]:
        """Answers the pipeline's `encode_prompt` from the cache, which is emptied when the encoders' LoRAs change."""
        if adapters != self._adapters:
            self._kept.clear()
            self._adapters = adapters
        if not self._kept.maxsize or not hasattr(type(pipe), "encode_prompt"):
            yield
            return
        vars(pipe)["encode_prompt"] = lambda *args, **kwargs: self._encode(pipe, args, kwargs)
        try:
            yield
        finally:
            del vars(pipe)["encode_prompt"]

    def _encode(self, pipe: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        is_text = all(isinstance(x, PLAIN_VALUES) for x in tree_leaves((args, kwargs)))  # not with an image
        if (key := (type(pipe), repr((args, kwargs))) if is_text else None) in self._kept:
            self.hits += 1
            return self._kept[key].output()
        with collecting_warnings() as told:
            output = type(pipe).encode_prompt(pipe, *args, **kwargs)
        kept = _Kept.of(output, told) if is_text and not holds_objects(output) else None
        if kept is not None and 0 < kept.nbytes() <= self._kept.maxsize:
            self._kept[key] = kept
        return output
