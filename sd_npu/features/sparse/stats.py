"""What attention did during one request. Its sums stay on the device until a report reads them."""

from typing import Any

import torch
from torch import Tensor

from ...ops.sparse.attention import Attended


class SparsityStats:
    def __init__(self) -> None:
        self.sparse = self.dense = 0
        self.why_dense: dict[str, None] = {}
        self._sums: dict[torch.device, tuple[Tensor, Tensor]] = {}  # of the densities, and the largest error

    def add_dense(self, why: str | None) -> None:
        self.dense += 1
        self.why_dense |= {} if why is None else {why: None}

    def add(self, attended: Attended) -> None:
        density = attended.density.mean()
        error = torch.full_like(density, -1) if attended.error is None else attended.error.max()
        before, worst = self._sums.get(density.device, (0, error))
        self._sums[density.device] = before + density, torch.maximum(worst, error)
        self.sparse += 1

    def stats(self) -> dict[str, Any]:
        sums = [(density.item(), error.item()) for density, error in self._sums.values()]
        error = max((error for _, error in sums), default=-1)
        return {
            "density": sum(density for density, _ in sums) / self.sparse if self.sparse else 1.0,
            "error": error if error >= 0 else None,
            "sparse_calls": self.sparse,
            "dense_calls": self.dense,
        }
