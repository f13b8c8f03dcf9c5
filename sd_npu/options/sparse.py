"""`Sparse`. Free of torch, like the other options."""

import math
from dataclasses import dataclass
from typing import Literal

from .checks import check_number

AttentionChoice = Literal["dense", "sparse"]


@dataclass(frozen=True, kw_only=True)
class Sparse:
    """How much `accelerate(pipe, attention=...)` may approximate. The defaults are those of "sparse".

    Args:
        density: The fraction of the image's query-key pairs that are computed exactly, at the least.
        tolerance: The relative error of a head above which it gets more density. None leaves `density` as it is.
        dense: The fraction of the steps, from the start, whose attention is dense.
        dense_tokens: Attention over no more tokens of the image than this is dense. None leaves dense
            whatever would be no faster sparse.
        reuse: The fraction of the steps for which a layer keeps its order of tokens and its choice of blocks.
    """

    density: float = 0.25
    tolerance: float | None = 0.1
    dense: float = 0.2
    dense_tokens: int | None = None
    reuse: float = 0.2

    def __post_init__(self) -> None:
        check_number("Sparse(density)", self.density, 0, 1, low_is_open=True)
        check_number("Sparse(tolerance)", 0 if self.tolerance is None else self.tolerance, 0, math.inf)
        check_number("Sparse(dense)", self.dense, 0, 1)
        check_number("Sparse(dense_tokens)", 0 if self.dense_tokens is None else self.dense_tokens, 0, math.inf)
        check_number("Sparse(reuse)", self.reuse, 0, 1)
