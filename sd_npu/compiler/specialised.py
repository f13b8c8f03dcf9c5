"""Compiles a traced graph for the sizes and numbers of one call, whatever Dynamo has left symbolic in it."""

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn
from torch._guards import TracingContext, tracing
from torch._subclasses import FakeTensorMode
from torch.fx import GraphModule, Interpreter, Node
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from ..errors import GraphError, is_out_of_memory, one_line
from . import aten
from .backends.base import GraphBackend, limit_of
from .dumps import Dump


def scalar_inputs(graph: GraphModule) -> list[int]:
    """The places of the inputs that are Python numbers.

    Dynamo passes a float as a tensor on the host, and reads it back.
    """
    inputs = enumerate(graph.graph.find_nodes(op="placeholder"))
    values = ((index, node.meta.get("val", node.meta.get("example_value"))) for index, node in inputs)
    return [index for index, x in values if not isinstance(x, Tensor) or (x.is_cpu and x.ndim == 0 and x.item_memo)]  # type: ignore[attr-defined]


def number(x: Any) -> Any:
    return x.item() if isinstance(x, Tensor) else x


class _WithNumbers(Interpreter):
    def run_node(self, n: Node) -> Any:
        reads_back = getattr(n.target, "overloadpacket", None) in (aten.aten.item, aten.aten._local_scalar_dense)
        if reads_back and not isinstance(value := self.env[n.all_input_nodes[0]], Tensor):
            return value
        return super().run_node(n)


class Specialised:
    """A traced graph, compiled for the sizes and numbers of one call.

    `known` has what the graph's other traces have compiled, by its code.
    """

    def __init__(self, graph: GraphModule, backend: GraphBackend, dump: Dump, known: dict[str, Any]) -> None:
        self.name, self.compiles = backend.name, 0
        self._graph, self._backend, self._dump, self._known = graph, backend, dump, known
        self._scalars = set(scalar_inputs(graph))
        self._lowered: Callable[..., Any] | None = None

    @property
    def has_run(self) -> bool:
        return self._lowered is not None

    @property
    def limit(self) -> str | None:
        return self._lowered and limit_of(self._lowered)

    def _tensors(self, inputs: Sequence[Any]) -> list[Any]:
        return [x for index, x in enumerate(inputs) if index not in self._scalars]

    def _lower(self, inputs: Sequence[Any]) -> Callable[..., Any]:
        numbers, tensors = {index: number(inputs[index]) for index in self._scalars}, self._tensors(inputs)

        def run(*stand_ins: Tensor) -> Any:
            rest = iter(stand_ins)
            return _WithNumbers(self._graph).run(
                *(numbers[x] if x in numbers else next(rest) for x in range(len(inputs)))
            )

        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True, static_shapes=True)
        with tracing(TracingContext(mode)):
            graph = aten.copy_of(aten.trace(run, stand_ins := list(map(mode.from_tensor, tensors))))
            forms = [(x.shape, x.stride(), x.dtype, x.device, isinstance(x, nn.Parameter)) for x in tensors]
            if (key_parts := repr((graph.code, forms))) in self._known and not dict(graph.named_buffers()):
                return self._known[key_parts]
            aten.with_inputs_of(self._graph, graph, self._tensors)
            self._known[key_parts] = self._backend.lower(graph, stand_ins, self._dump)
        self.compiles += 1
        return self._known[key_parts]

    def compile(self, inputs: Sequence[Any]) -> None:
        try:
            self._lowered = self._lower(inputs)
        except Exception as error:
            if is_out_of_memory(error):
                raise
            raise GraphError(one_line(getattr(error, "inner_exception", error))) from error

    def run(self, *inputs: Any) -> Any:
        return self._lowered(*self._tensors(inputs))  # type: ignore[misc]
