"""Opens one forward of a model on several ranks."""

from collections.abc import Callable
from typing import Any

from diffusers.models.modeling_outputs import Transformer2DModelOutput
from torch import Tensor, nn

from ..cache.schedule import current_scheduler
from ..families.base import Arguments
from ..parallel.branches import Branches
from ..parallel.mesh import Mesh, require_same
from ..parallel.shards import Split, gathered
from .session import Setup

_COMPARED = {
    "hidden_states": "starting noise or latents",
    "encoder_hidden_states": "prompts",
    "pooled_projections": "pooled prompts",
    "timestep": "timesteps",
    "guidance": "guidance",
}


def forward_on_ranks(
    mesh: Mesh,
    branches: Branches,
    model: nn.Module,
    denoises: bool,
    given: Arguments,
    run: Callable[[Split | None], Any],
) -> Any:
    """`run` is the model's forward with its blocks split so. Every rank gets the whole result."""
    x: Tensor = given["hidden_states"]
    split = Split(mesh, len(x))

    def compute() -> Any:
        return gathered(run(split if split.token_parts * split.batch_parts > 1 else None))

    with mesh.in_step():
        if not branches.waiting:  # or the groups would wait for each other
            require_same({what: given.get(name) for name, what in _COMPARED.items()})
        if mesh.batch.size() == split.batch_parts or not denoises:
            return compute()
        if current_scheduler() is None:  # such a caller may use the result on one rank alone
            branches.nothing_to_split()
            return compute()
        output = branches.call((id(model), x.shape, Setup.of(x)), x.device, lambda: compute()[0])
    return Transformer2DModelOutput(sample=output) if given.get("return_dict", True) else (output,)
