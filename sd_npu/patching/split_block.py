"""Runs a block on this rank's piece of the streams. Whatever decides between paths here is the same on all ranks."""

from collections import defaultdict
from collections.abc import Callable, Hashable
from typing import Any

from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from ..compiler.graph import Graph
from ..compiler.runners import GraphError
from ..errors import VerificationError, one_line
from ..families.base import Arguments, FusedBlock
from ..families.deferred import Rows, cheapest
from ..parallel.attention import RingOfOne
from ..parallel.mesh import largest
from ..parallel.shards import Split
from .check import BlockCheck, InconclusiveError
from .compare import Reference
from .session import CHECKED_BLOCKS, Route, Session
from .step import Forward

# A recompile may come at different times on the ranks, so checks follow the sizes: by the third, all are dynamic.
_CHECKED_SIZES = 3
_ELSEWHERE = "on another rank"


def key_mask(fused: type[FusedBlock], arguments: Arguments) -> tuple[Tensor | None, bool]:
    """As (batch or 1, 1, 1, keys), and whether it has that form: one for each query or head cannot be split."""
    if (given := fused.mask(arguments)) is None:
        return None, True
    mask = fused.joint_mask(given, *(arguments[name] for name in fused.streams))
    mask = mask[:, None, None] if mask.ndim == 2 and len(mask) == arguments["hidden_states"].shape[0] else mask
    mask = mask[(None,) * (4 - mask.ndim)]
    return mask, mask.shape[1:] == (1, 1, sum(arguments[name].shape[1] for name in fused.streams))


def local_arguments(fused: type[FusedBlock], arguments: Arguments, forward: Forward, split: Split) -> Arguments:
    """A call that the stock block could take too. What blocks share is cut once a forward."""
    shared = {name: x for name, x in arguments.items() if name not in fused.streams}
    compact = map(cheapest, tree_leaves(shared))
    leaves = (leaf for x in compact for leaf in ((x.rows, x.index) if isinstance(x, Rows) else (x,)))
    sources = tuple(x for x in leaves if isinstance(x, Tensor))
    lengths = [arguments[name].shape[1] for name in fused.attended()]
    cut = forward.once(f"cut {len(sources)} {lengths}", sources, lambda: fused.cut(arguments, split, lengths))
    return shared | cut | {name: split.stream(arguments[name]) for name in fused.streams}


class SplitBlock:
    """One call."""

    def __init__(self, session: Session, route: Route, block: FusedBlock, forward: Forward, split: Split) -> None:
        self.session, self.route, self.block, self.forward, self.split = session, route, block, forward, split

    def run(self, module: nn.Module, arguments: Arguments, local: Arguments) -> Any:
        """The block's output, or None if the ranks have agreed to run it stock."""
        route, block, like = self.route, self.block, local["hidden_states"]
        lengths = [arguments[name].shape[1] for name in block.attended()]
        given_mask = block.mask(arguments)

        def exchanges() -> tuple[Any, ...]:
            mask, image = key_mask(type(block), arguments)[0], [arguments["hidden_states"].shape[1]]
            return tuple(self.split.exchange(*x, route.kernels, like) for x in ((lengths, mask), (image, None)))

        sources = () if given_mask is None else (given_mask,)
        key = f"exchange {lengths} {len(sources)} {like.dtype} {route.kernels.name}"
        exchange = self.forward.once(key, sources, exchanges)

        def call(graph: Graph | None, given: Arguments = local) -> Any:
            return route.call(block, given, self.forward, graph, exchange)

        batched, checked = len(like) > 1, self._checked((len(like), *lengths))
        if checked is not None and len(checked) < CHECKED_BLOCKS and id(module) not in checked:
            self.forward.ran_check = True
            if self._check_operators(module, local):
                self._check_graph(call, local)
                checked.add(id(module))
        if route.left_stock:
            return None
        output = self.session.run(route, batched, call)
        route.passed[batched] |= checked or set()
        pieces = zip(output if len(block.streams) > 1 else [output], block.streams, strict=True)
        whole = tuple(None if x is None else self.split.whole(x, arguments[name].shape[1]) for x, name in pieces)
        return whole if len(whole) > 1 else whole[0]

    def _checked(self, sizes: Hashable) -> set[int] | None:
        """The modules that have passed at these sizes, or None if no check is due."""
        known = self.session.split_checks.setdefault(id(self.route), defaultdict(set))
        is_due = self.session.options.verify and not self.route.left_stock
        return known[sizes] if is_due and (sizes in known or len(known) < _CHECKED_SIZES) else None

    def _check_operators(self, module: nn.Module, local: Arguments) -> bool:
        """Against stock, with this rank's tokens taken for a whole sequence. Returns whether all ranks passed."""
        route, problem, is_inconclusive, exchange = self.route, None, False, None
        if self.split.mesh.ring.size() > 1:
            mask, like = key_mask(type(self.block), local)[0], local["hidden_states"]
            prepared = None if mask is None else route.kernels.prepare_mask(mask, like, mask.shape[3], mask.shape[3])
            exchange = RingOfOne(prepared), RingOfOne(None)
        try:
            problem = BlockCheck(self.session, route, module, local, Forward()).problem_of(self.block, exchange)
        except InconclusiveError as error:
            problem, is_inconclusive = (str(error), False) if error.lasting else (None, True)
        failed, is_unknown = largest([problem is not None, is_inconclusive], self.split.group)
        if failed:
            why = f"the {route.kernels.name} kernels failed the first-call check: {problem or _ELSEWHERE}"
            self.session.refuse_stock_if_named(route.label, why, VerificationError)
            self.session.leave_stock(route, why)
        return not failed and not is_unknown

    def _check_graph(self, call: Callable[..., Any], local: Arguments) -> None:
        """Against the uncompiled block, collectives and all. Each rank runs the block three times, come what may."""
        route, problem = self.route, None
        if largest([route.graph is None], self.split.group)[0]:
            if route.graph is not None:
                self.session.drop_graph(route, "compiler", f"compiling failed {_ELSEWHERE}")
            return
        reference = Reference(lambda x: call(None, x), local, self.block.streams, self.session.precision(route.setup))
        reference.measure_noise()
        try:
            problem = reference.mismatch(call(route.graph))
        except GraphError as error:
            problem = f"compiling failed: {one_line(error)}"
            call(None)
        if largest([problem is not None], self.split.group)[0]:
            why = f"the graph failed the first-call check: {problem or _ELSEWHERE}"
            self.session.drop_graph(route, "check", why, VerificationError)
