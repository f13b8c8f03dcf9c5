"""Has the methods that need a model's stock weights refuse before they start, while a feature holds those."""

from collections.abc import Callable, Iterable
from functools import partial
from typing import Any

_NEED_WEIGHTS = ("save_pretrained", "fuse_lora", "unfuse_lora")
Refusal = Callable[..., None]  # raises; it is given the method's name, then its arguments


def refuse(owners: Iterable[Any], refusal: Refusal, is_final: bool = False) -> None:
    """Replaces the owners' methods that need stock weights with `refusal`.

    `owners` are a pipeline and its models. A final refusal takes the place of any other.
    """
    for owner in owners:
        for name in _NEED_WEIGHTS:
            if hasattr(owner, name) and (is_final or name not in vars(owner)):
                vars(owner)[name] = partial(refusal, name)


def allow(owner: Any, refusal: Refusal) -> None:
    for name in _NEED_WEIGHTS:
        if getattr(vars(owner).get(name), "func", None) is refusal:
            del vars(owner)[name]
