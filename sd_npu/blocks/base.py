"""`FusedBlock`: a stock block's forward, written on the operators."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, ClassVar, Protocol

import torch.nn.functional as F
from torch import Tensor, nn

from ..interop.lazy import compact_form
from ..ops.reference import Kernels
from .adapters import BlockAdapters
from .attention import DENSE, Attention
from .binding import Binder
from .context import BlockContext, ForwardContext

Arguments = dict[str, Any]


class Splitter(Protocol):
    """Gives this rank's shard of a tensor."""

    def batch(self, x: Tensor) -> Tensor: ...

    def tokens(self, x: Tensor, dim: int, lengths: Sequence[int] | None = None) -> Tensor: ...


def run_block(block: "FusedBlock", ctx: BlockContext, streams: tuple[Tensor, ...]) -> Any:
    """Runs a fused block's forward: the function that is compiled.

    Weights arrive inside `block`, as inputs of the graph.
    """
    return block.forward(replace(ctx, normed=[]), *streams)  # a copy, or the graph would return what is kept in it


class FusedBlock(ABC):
    """A stock block's forward, written on the fused operators.

    Binding one copies no weights. Its class names each stock argument by its role.
    """

    stock: ClassVar[type[nn.Module]]
    processor: ClassVar[type]
    parameters: ClassVar[tuple[str, ...]]  # of the stock forward, in order
    latent: ClassVar[str]  # the stream of the image's tokens
    streams: ClassVar[tuple[str, ...]]  # all that the block returns updated, in the order returned
    contexts: ClassVar[tuple[str, ...]] = ()  # tokens that it reads and does not update
    embedding: ClassVar[str]  # of the timestep
    rope_tables: ClassVar[str | None] = None
    extras: ClassVar[str | None] = None  # the keyword arguments for its attention processor
    kept_extras: ClassVar[tuple[str, ...]] = ()  # those of them that the stock processor reads
    passed_to_attention: ClassVar[tuple[str, ...]] = ()
    activates_embedding: ClassVar[bool] = True
    modulations: ClassVar[tuple[str, ...]] = ()  # the children that project the SiLU of the embedding
    read_by_model: ClassVar[tuple[str, ...]] = ()  # attributes that the model's loop reads
    kind: str  # blocks of one kind share a compiled graph and a first-call check

    @abstractmethod
    def __init__(self, block: Any, bind: Binder) -> None: ...

    @abstractmethod
    def forward(self, ctx: BlockContext, *streams: Any) -> Any:
        """Computes the updated streams. This is the part that is compiled."""

    @staticmethod
    def unsupported_reason(block: Any) -> str | None:
        """Why the block must run stock: a setting that only its stock forward honours. None if it has none."""
        return None

    @staticmethod
    def mask(arguments: Arguments) -> Tensor | None:
        return None

    @staticmethod
    def joint_mask(mask: Tensor, *streams: Tensor) -> Tensor:
        """The mask over all keys. Like `real_rope`, it runs once in each forward of the model."""
        return mask

    @staticmethod
    def real_rope(*given: Tensor) -> tuple[Tensor, Tensor]:
        """Cosines and sines for all streams, shaped (tokens, head size) or (batch, tokens, head size)."""
        cos, sin = given
        return cos, sin

    @classmethod
    def conditioning(cls, arguments: Arguments) -> tuple[Tensor, Tensor | None]:
        """The timestep's embedding, and where tokens differ in it, the row that each takes."""
        return arguments[cls.embedding], None

    @classmethod
    def attended(cls) -> tuple[str, ...]:
        """The streams, in the order in which attention joins them."""
        return cls.streams

    @classmethod
    def split_arguments(cls, arguments: Arguments, split: Splitter, lengths: Sequence[int]) -> Arguments:
        """One rank's shard of each argument that is no stream. `lengths` are those of the `attended` streams."""
        return {cls.embedding: split.batch(arguments[cls.embedding])}

    def enter(self, arguments: Arguments) -> tuple[Tensor, ...]:
        """The inputs of `forward`. Contiguous, because a graph is compiled again for other strides."""
        return tuple([arguments[name].contiguous() for name in (*self.streams, *self.contexts)])

    def leave(self, result: Any, arguments: Arguments) -> Any:
        """What the stock block returns, from what `forward` returned."""
        return result

    @classmethod
    def activations(cls) -> tuple[str, ...]:
        return *cls.streams, *cls.contexts, cls.embedding

    @classmethod
    def by_name(cls, args: tuple[Any, ...], kwargs: Arguments) -> Arguments | None:
        """A call's arguments, or None if they do not fit the signature that the block was written for."""
        arguments = dict(zip(cls.parameters, args, strict=False)) | kwargs
        unknown = [x for name, x in arguments.items() if x is not None and name not in cls.parameters]
        lacking = [name for name in cls.activations() if not isinstance(arguments.get(name), Tensor)]
        return None if len(arguments) != len(args) + len(kwargs) or unknown or lacking else arguments

    @classmethod
    def binding_key(cls, arguments: Arguments) -> tuple[tuple[str, ...], bool]:
        """What a binding takes from a call: the names of the processor's arguments, and whether there is RoPE.

        Arguments without the streams stand for a call to come from the block's own model.
        """
        rotates = cls.rope_tables is not None and (cls.latent not in arguments or bool(arguments.get(cls.rope_tables)))
        return tuple(arguments.get(cls.extras or "") or ()), rotates

    @classmethod
    def bind(
        cls, module: nn.Module, arguments: Arguments, modulation: Callable[..., Tensor] | None = None
    ) -> tuple["FusedBlock", Binder]:
        binder = Binder(BlockAdapters(module), *cls.binding_key(arguments), modulation)
        binder.stands_in_for(module)
        return cls(module, binder), binder

    def call(
        self,
        arguments: Arguments,
        kernels: Kernels,
        fast_gelu: bool,
        forward: ForwardContext,
        graph: Callable[..., Any] | None = None,
        attention: Attention = DENSE,
    ) -> Any:
        """Runs the block on a stock block's arguments.

        RoPE tables and masks are prepared once for all blocks of `forward`.
        """
        streams = self.enter(arguments)
        if graph is not None:  # it would be compiled again for a stream that is a view
            streams = tuple([stream.detach() for stream in streams])
        like = streams[0]
        attention_kwargs = dict(arguments.get(self.extras or "") or {})
        attention_kwargs |= {name: arguments.get(name) for name in self.passed_to_attention}
        given_tables, given_mask = arguments.get(self.rope_tables or ""), self.mask(arguments)
        rope, mask, form = None, None, (kernels.dropped, kernels.label, like.dtype, like.device)
        if given_tables is not None:
            tables = tuple(map(compact_form, given_tables))
            rope = forward.once(
                ("rope", *form), tables, lambda: kernels.rope_tables(*self.real_rope(*tables), like, "interleaved")
            )
        if given_mask is not None:
            tokens = sum([stream.shape[1] for stream in streams])
            mask = forward.once(
                ("mask", *form),
                (given_mask,),
                lambda: kernels.prepare_mask(self.joint_mask(given_mask, *streams), like, tokens, tokens),
            )
        embedding, rows = self.conditioning(arguments)
        silu = None
        if self.activates_embedding and (graph is not None or not forward.meets_other_code):
            silu = forward.once("silu", (embedding,), lambda: F.silu(embedding))
        ctx = BlockContext(kernels, fast_gelu, embedding, silu, rows, rope, mask, attention_kwargs, attention)
        return self.leave(self.forward(ctx, *streams) if graph is None else graph(self, ctx, streams), arguments)
