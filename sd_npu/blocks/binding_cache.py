"""Keeps a block's binding for as long as nothing that the binder could have read has changed.

Binding costs more Python than stock's whole block. This comparison runs in C, on every call.
"""

import weakref
from collections.abc import Hashable, Iterable
from itertools import chain
from operator import attrgetter, is_, itemgetter, methodcaller
from typing import Any

from torch import nn

from ..interop.attention import BACKEND_REGISTRY
from ..interop.copies import descendants
from .base import FusedBlock
from .binding import Binder
from .host_linear import HostLinear

_values, _revision = methodcaller("values"), attrgetter("revision")
_containers = itemgetter("_modules", "_parameters", "_buffers", "_forward_hooks", "_forward_pre_hooks")


def _all_values(mappings: Iterable[Any]) -> list[Any]:
    return list(chain.from_iterable(map(_values, mappings)))


class BindingCache:
    """A block's cached binding, with what is needed to tell whether it still holds.

    It holds no large weight and no module, so whatever is offloaded or replaced is freed at once.
    """

    def __init__(self, module: nn.Module, key: Hashable, block: FusedBlock, binder: Binder) -> None:
        modules = descendants(module)
        self._processors = [vars(x)["processor"] for x in modules if "processor" in vars(x)]
        self._code = binder.snapshot()
        self._on_host = [index for index, x in enumerate(modules) if isinstance(x, HostLinear)]
        # One list, which is emptied when a module dies.
        self._kept = kept = [(block, binder, key, *self._read(modules))]
        self._modules = [weakref.ref(x, lambda _: kept.clear()) for x in modules]

    def _read(self, modules: list[Any]) -> tuple[list[Any], list[Any]]:
        """A snapshot of the modules: what must stay the same object, and what must stay equal.

        Children, weights and hooks go by address and type.
        """
        attributes, others = list(map(vars, modules)), (*self._processors, BACKEND_REGISTRY)
        containers = list(chain.from_iterable(map(_containers, attributes)))
        members = _all_values(containers)
        sizes = map(len, chain(attributes, containers))
        revisions = map(_revision, map(modules.__getitem__, self._on_host))
        equal = [*sizes, *map(id, members), *map(type, chain(members, modules[:1], self._processors)), *revisions]
        return _all_values(chain(attributes, map(vars, others))), equal

    def get(self, module: nn.Module, key: Hashable) -> tuple[FusedBlock, Binder] | None:
        """The binding, if it is this module's, for this kind of call, and still true."""
        modules, kept = list(map(weakref.ref.__call__, self._modules)), self._kept[:]
        if not kept or modules[0] is not module or not self._code.is_current():
            return None
        (block, binder, own_key, same, equal), (now_same, now_equal) = kept[0], self._read(modules)
        is_true = (key, now_equal, len(now_same)) == (own_key, equal, len(same)) and all(map(is_, now_same, same))
        return (block, binder) if is_true else None
