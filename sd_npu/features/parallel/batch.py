"""Splits any denoiser's batch at its boundary: each rank calls the model with its own samples.

Which arguments have a batch axis is inferred, and some models mix their samples. So the split is checked.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map, tree_map_only

from ...devices.config import DeviceConfig
from ...interop.copies import hookless_copy, is_repeatable
from ...ops.reference import TORCH
from ...runtime.calls import DenoiserCall
from ...runtime.session import Session
from ...verify.checked_call import CallKey, CheckedCall
from ...verify.compare import reference_on
from ...verify.fallback import CheckPolicy
from .mesh import all_reduce_max
from .shards import Split


def _is_listed(call: DenoiserCall) -> bool:
    """Whether the model takes and returns its samples as a list, not along an axis."""
    return isinstance(call.arguments.get(call.spec.latents[0]), list)


def samples_of(call: DenoiserCall) -> int:
    return len(call.arguments[call.spec.latents[0]] if _is_listed(call) else call.latent)


def _own_samples(tree: Any, split: Split) -> Any:
    def is_batched(x: Any) -> bool:
        return isinstance(x, Tensor) and x.ndim > 0 and len(x) == split.samples

    def has_an_entry_a_sample(x: Any) -> bool:
        return isinstance(x, list) and len(x) == split.samples and not all(map(is_batched, x))

    def own(x: Any) -> Any:
        if has_an_entry_a_sample(x):
            return [x[index] for index in split.batch(torch.arange(len(x), device="cpu")).tolist()]
        return split.batch(x) if is_batched(x) else x

    return tree_map(own, tree, is_leaf=has_an_entry_a_sample)


def _own_call(call: DenoiserCall, split: Split) -> DenoiserCall:
    own = {name: x if name in call.spec.unbatched else _own_samples(x, split) for name, x in call.arguments.items()}
    args = tuple(own[name] for name in call.spec.parameters[: len(call.args)])
    return replace(call, args=args, kwargs={name: own[name] for name in call.kwargs})


def _all_samples(call: DenoiserCall, output: Any, split: Split) -> Any:
    def gather(x: Any) -> Any:
        if isinstance(x, list):
            return list(split.gather_samples(torch.stack(x)))
        return split.gather_samples(x) if isinstance(x, Tensor) else x

    return tree_map(gather, output, is_leaf=lambda x: _is_listed(call) and isinstance(x, list))


def _stock(call: DenoiserCall, latent: Tensor | None = None) -> Any:
    """The output of the model's hookless copy, with `latent` in place of the call's."""
    swap = lambda x: (latent if x is call.latent and latent is not None else x).clone()  # noqa: E731
    args, kwargs = tree_map_only(Tensor, swap, (call.args, call.kwargs))
    return hookless_copy(call.module)(*args, **kwargs)


def run_own_samples(session: Session, call: DenoiserCall, split: Split, inner: Callable[[DenoiserCall], Any]) -> Any:
    """The model's output for the whole batch, of which this rank has computed its share."""
    name, latent, own = type(call.module).__name__, call.latent, _own_call(call, split)
    config, sizes = DeviceConfig.of(latent), {x.shape for x in tree_leaves(call.arguments.get(call.spec.latents[0]))}
    if len(sizes) > 1 or not is_repeatable(call.module, call.arguments):
        why = "samples of several sizes" if len(sizes) > 1 else "an attention processor or a cache that may need all"
        session.log.fall_back("parallel", f"Every rank computes the whole batch of a {name} that has {why}")
        return inner(call)
    policy = CheckPolicy(modules=1, subject="a part of its batch", substitute="whole on every rank")
    chain = session.chain(f"{name}'s batch", config, id(call.module), kernels=TORCH, policy=policy)
    references = [
        lambda: reference_on(lambda x: _own_samples(_stock(call, x), split), latent, session.precision(config))
    ]
    key = CallKey(case=(split.samples, *(name for name, x in call.arguments.items() if x is not None)))
    chain.verify(CheckedCall(lambda *_: _stock(own), lambda: None, references, key, all_reduce_max=all_reduce_max))
    return inner(call) if chain.left_stock else _all_samples(call, inner(own), split)
