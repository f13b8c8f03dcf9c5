"""Which calls of a kind of module have passed the check, and so which are still due."""

import functools
import math
from collections.abc import Hashable
from typing import Any, NamedTuple

from torch import Tensor
from torch.utils._pytree import tree_leaves

Shapes = tuple[tuple[int, ...], ...]
_MOST_REMEMBERED = 4096


def shapes_in(tree: Any) -> Shapes:
    return tuple(x.shape for x in tree_leaves(tree) if isinstance(x, Tensor))


class _Size(NamedTuple):
    whole: int
    sample: int

    def covers(self, other: "_Size") -> bool:
        return self.whole >= other.whole and self.sample >= other.sample


@functools.lru_cache(maxsize=1024)
def _size_of(shapes: Shapes) -> _Size:
    return _Size(sum(map(math.prod, shapes)), sum(math.prod(shape[1:]) for shape in shapes))


class Coverage:
    """Records which calls have passed the check.

    A pass speaks for calls of its case that are no larger: a kernel may go wrong only beyond some size.
    """

    def __init__(self) -> None:
        self._tried: dict[Hashable, dict[Hashable, list[_Size]]] = {}  # by case and module
        self._covered: set[Hashable] = set()  # the calls that were found not due, which they stay
        self._proven: dict[Hashable, dict[Hashable, list[_Size]]] = {}  # those of them that could have failed

    @property
    def has_proof(self) -> bool:
        return bool(self._proven)

    def add(self, case: Hashable, module: Hashable, shapes: Shapes, is_proof: bool) -> None:
        for passes in (self._tried, self._proven) if is_proof else (self._tried,):
            passes.setdefault(case, {}).setdefault(module, []).append(_size_of(shapes))

    def forget(self, case: Hashable) -> None:
        self._covered.clear()
        self._tried.pop(case, None)
        self._proven.pop(case, None)

    def lacks(self, case: Hashable, module: Hashable, shapes: Shapes, modules: float, cases: float) -> bool:
        """Whether this call is due a check, if `modules` modules are to be proven in each of `cases` cases."""
        if (call := (case, module, shapes, modules, cases)) in self._covered:
            return False
        if not (is_due := self._lacks(*call)):
            self._covered = self._covered if len(self._covered) < _MOST_REMEMBERED else set()
            self._covered.add(call)
        return is_due

    def _lacks(self, case: Hashable, module: Hashable, shapes: Shapes, modules: float, cases: float) -> bool:
        size = _size_of(shapes)
        if case not in self._tried:
            sizes = (x for tried in self._tried.values() for own in tried.values() for x in own)
            return len(self._tried) < cases or (cases > 0 and not any(x.covers(size) for x in sizes))
        if any(x.covers(size) for x in self._tried[case].get(module, ())):
            return False
        return sum(any(x.covers(size) for x in own) for own in self._proven.get(case, {}).values()) < modules
