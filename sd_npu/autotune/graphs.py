"""Decides, at the first call of each shape, whether it gets a static graph or runs on fused operators."""

from functools import partial
from typing import Any

from ..compiler.static import StaticGraphs
from ..devices.runtime import seconds_of
from ..verify.checked_call import CheckedCall
from ..verify.fallback import FallbackChain

_ROUNDS = 3


def run_new_shape(chain: FallbackChain, static: StaticGraphs, call: CheckedCall) -> Any:
    """Runs the first call at a shape, and compiles a graph for it if it may have one."""
    key = call.key
    why = None if chain.graph is None else static.why_not(key.shapes)
    if why is not None:
        chain.log.note(f"Some shapes run on fused operators, because {why}")
    elif chain.graph is not None and (unsupported := static.backend.unsupported_reason(chain.config.device)):
        chain.drop_graph("compiler", unsupported)
    if call.on_any_rank(why is not None or chain.graph is None)[0]:
        static.decline(key.shapes, key.scalars, for_good=False)
        return chain.run(call)
    chain.check_again(key)
    with static.compiling(key.shapes, key.scalars):
        if call.compile and (problem := chain.attempt(partial(call.compile, chain.graph_for(key)))[1]):
            chain.drop_graph("compiler", problem)
        output = chain.run(call)
        can_run = chain.graph is not None and chain.graph_for(key).has_run
        if static.backend.is_on_trial and chain.policy.cases and not call.on_any_rank(not can_run)[0]:
            _keep_the_faster(chain, static, call)
    return output


def _keep_the_faster(chain: FallbackChain, static: StaticGraphs, call: CheckedCall) -> None:
    key = call.key
    runs = [partial(call.run_again, chain.kernels, graph) for graph in (chain.graph_for(key), None)]
    rounds = [[seconds_of(x, chain.config.device) for x in runs] for _ in range(_ROUNDS)]
    best = [min(times) for times in zip(*rounds, strict=True)]
    compiled, fused = best if call.all_reduce_max is None else call.all_reduce_max(best)
    if compiled >= fused:
        static.decline(key.shapes, key.scalars, for_good=True)
        chain.record(key)
    size = " and ".join("x".join(map(str, shape)) for shape in key.shapes[:2])
    chain.log.note(
        f"{chain.label} at {size}: {'the graph is' if compiled < fused else 'the fused operators are'} kept. "
        f"Measured here: {1000 * compiled:.2f} ms for {static.name}, {1000 * fused:.2f} ms without"
    )
