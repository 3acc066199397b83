"""Turns the nodes of a functional ATen graph into one function of the kiln dialect."""

import inspect
import operator
from collections.abc import Iterable, Mapping, Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.utils._sympy.functions import FloorDiv

from kiln._errors import Error
from kiln._options import Source
from kiln._torch import complexes, nodes
from kiln._torch.builder import Tensor
from kiln._torch.complexes import Complex
from kiln._torch.definitions import Definitions, lower_call
from kiln._torch.lowering import COMPLEX_LOWERINGS, Context, Lowering
from kiln._torch.ops import LOWERINGS
from kiln._torch.types import (
    SYMBOLIC,
    Scalar,
    Size,
    TensorType,
    UnsupportedError,
    expression,
    is_static,
    type_of,
)

_UNKNOWN = "this operator is not supported"


class Refusal(NamedTuple):
    node: Node
    """Of the outermost graph, so it may be a branch or loop that holds the culprit."""
    place: str
    reason: str


def refuse(name: str, refusals: Sequence[Refusal], graph: Graph) -> Error:
    width = max(len(refusal.place) for refusal in refusals)
    lines = (f"  {place:{width}}  {reason}" for _, place, reason in refusals)
    total = sum(node.op == "call_function" for node in nodes.walk(graph))
    heading = f"{name}: error: {len(refusals)} of {total} nodes cannot be compiled"
    is_unknown = any(refusal.reason.endswith(_UNKNOWN) for refusal in refusals)
    hint = ["Define an operator that Kiln lacks with operators={NAME: function or file}."]
    return Error("\n".join([heading, *lines, *hint * is_unknown]))


class Importer:
    """Takes inputs and weights, then nodes in order, then outputs.

    A node that cannot be lowered joins `refusals`, and importing goes on to find the others.
    """

    def __init__(self) -> None:
        self.refusals: list[Refusal] = []
        self._g = Context()
        self._values = self._g.values
        self._enclosing: list[Node] = []
        self._definitions = Definitions.current()
        self._operators: dict[str, Source] = {}
        self._derived_sizes: list[tuple[str, Tensor, int]] = []

    def add_input(
        self,
        node: Node,
        name: str,
        dims: Sequence[str] = (),
        order: Sequence[int] = (),
        typical: Sequence[int] = (),
    ) -> None:
        """`dims` names the dimensions, and `order` is that in which the caller passes the axes.

        `typical` has the size to expect for each of the node's own axes, or 0.
        """
        g, example = self._g, nodes.example(node)
        try:
            type = type_of(example)
        except UnsupportedError as error:
            self._refuse(node, f"input '{name}': {error}")
            return
        order = order or range(type.rank)
        shape = tuple(type.shape[axis] for axis in order)
        dims = dims or [str(size) if isinstance(size, sympy.Symbol) else "" for size in shape]
        stored = complexes.stored_type(TensorType(shape, type.dtype))
        sizes = [int(typical[axis]) for axis in order] if any(typical) else []
        hints = {"kiln.typical": [*sizes, 0][: stored.rank]} if sizes else {}
        argument = g.argument(name, stored, [*dims, ""][: stored.rank], **hints)
        if isinstance(example, SYMBOLIC):
            g.sizes.bind_value(expression(example), argument)
        for axis, size in enumerate(shape):
            if isinstance(size, sympy.Symbol) and not g.sizes.knows(size):
                g.sizes.bind_dimension(size, argument, axis)
            elif not is_static(size):
                self._derived_sizes.append((name, argument, axis))
        self._values[node] = complexes.load(g, argument, type, map(order.index, range(type.rank)))

    def add_weight(self, node: Node, tensor: torch.Tensor) -> None:
        try:
            self._values[node] = complexes.load_weight(self._g, tensor)
        except UnsupportedError as error:
            self._refuse(node, str(error))

    def add_state(self, node: Node, name: str, initial: torch.Tensor) -> None:
        try:
            self._values[node] = complexes.load_state(self._g, name, initial)
        except UnsupportedError as error:
            self._refuse(node, f"'{name}': {error}")

    def store_state(self, name: str, node: Node) -> None:
        self._g.next_state[name] = self.output(node)

    def check_inputs(self) -> None:
        """Checks the sizes that follow from others, such as `2 * half`."""
        sizes = self._g.sizes
        for name, argument, axis in self._derived_sizes:
            actual, size = sympy.Dummy(integer=True), argument.shape[axis]
            sizes.bind_dimension(actual, argument, axis)
            for symbol in size.free_symbols:
                if not sizes.knows(symbol):
                    sizes.define(
                        symbol, FloorDiv(actual - size.subs(symbol, 0), size.coeff(symbol))
                    )
            message = f"dimension {axis} of input '{name}' must be {{0}}, not {{1}}"
            sizes.require(sympy.Eq(actual, size), message, size, actual)

    def require(self, condition: Scalar, message: str) -> None:
        self._g.sizes.require(condition, message)

    def add_nodes(self, graph_nodes: Iterable[Node]) -> None:
        for node in graph_nodes:
            if node in self._values:
                continue  # The caller computes it, and passes it as an input.
            if node.op == "get_attr":
                value = nodes.attribute(node)
                if isinstance(value, torch.Tensor):
                    self.add_weight(node, value)
            elif node.op == "call_function" and not nodes.is_size_arithmetic(node):
                self._g.node, self._g.ir.location = node, nodes.describe(node)
                try:
                    self._values[node] = self._conform(self._lower(node), nodes.example(node))
                except UnsupportedError as error:
                    self._refuse(node, f"{_operator_name(node)}: {error}")
        self._g.ir.location = ""

    def output(self, node: Node, order: Sequence[int] = ()) -> Tensor:
        """The value of `node`, with its axes in `order`. A number becomes a tensor of rank 0."""
        value = self._argument(node)
        if not isinstance(value, Tensor | Complex):
            return self._g.scalar(value, type_of(nodes.example(node)).dtype)
        return complexes.store(self._g, value, order)

    def zero(self) -> Tensor:
        return self._g.scalar(0, torch.int64)

    def finish(self, name: str, outputs: Mapping[str, Tensor], **properties: str) -> Source:
        return self._g.finish(name, outputs, **properties)._replace(operators=self._operators)

    def _lower(self, node: Node) -> Any:
        if node.target is operator.getitem:
            return self._values[node.args[0]][node.args[1]]
        if node.target in self._definitions.sources:
            self._operators[node.target.name()] = self._definitions.use(node.target)
            return lower_call(self._g, self._argument)
        has_subgraphs = isinstance(node.target, torch._ops.HigherOrderOperator)
        table = (
            COMPLEX_LOWERINGS if complexes.is_involved(node) and not has_subgraphs else LOWERINGS
        )
        lowering = table.get(node.target) or table.get(str(node.target))
        if lowering is None:
            raise UnsupportedError(_why_missing(node.target))
        for value in nodes.tensors(node):
            type_of(value)
        if has_subgraphs:
            results = lowering(self._g, *complexes.pack(self._g, self._argument(node.args)))
            return list(map(partial(complexes.unpack, self._g), results, nodes.example(node)))
        if nodes.arguments(node).get("generator") is not None:
            raise UnsupportedError(
                "a torch.Generator is not supported; leave it out, and set a seed"
            )
        positional, named = [], {}
        for position, formal in enumerate(node.target._schema.arguments):
            is_positional = position < len(node.args)
            given = node.args[position] if is_positional else node.kwargs.get(formal.name)
            value = formal.default_value if given is None else self._argument(given)
            if not formal.kwarg_only:
                positional.append(value)
            elif formal.name in _parameters(lowering):
                named[formal.name] = value
        return lowering(self._g, *positional, **named)

    def _inline(self, graph: Graph, *arguments: Any) -> list[Any]:
        """Builds a subgraph of the current node, and returns those results that are not None."""
        g, outer, location = self._g, self._g.node, self._g.ir.location
        self._enclosing.append(outer)
        try:
            for node, value in zip(graph.find_nodes(op="placeholder"), arguments, strict=True):
                example = nodes.example(node)
                self._values[node] = self._conform(complexes.unpack(g, value, example), example)
                if isinstance(example, torch.SymInt):
                    g.sizes.define(expression(example), value)
            self.add_nodes(graph.nodes)
            results = torch.utils._pytree.tree_leaves(graph.output_node().args)
            return complexes.pack(g, [self._argument(x) for x in results if x is not None])
        finally:
            g.node, g.ir.location = self._enclosing.pop(), location
            for node in graph.nodes:
                self._values.pop(node, None)

    def _argument(self, value: Any) -> Any:
        if isinstance(value, list | tuple):
            return [self._argument(item) for item in value]
        if not isinstance(value, Node):
            return expression(value)
        if value.op == "get_attr" and isinstance(held := nodes.attribute(value), GraphModule):
            return partial(self._inline, held.graph)
        example = nodes.example(value)
        if isinstance(example, (*SYMBOLIC, int, float)):
            return expression(example)
        if isinstance(example, torch.Tensor) and self._values.get(value) is None:
            type_of(example)  # Says why it has no stand-in.
        return self._values[value]

    def _conform(self, value: Any, example: Any) -> Any:
        """Gives `value` the type that PyTorch traced, and learns any new sizes from it."""
        if isinstance(example, tuple | list):
            return [self._conform(*pair) for pair in zip(value, example, strict=True)]
        if isinstance(value, Complex):
            return complexes.conform(value, type_of(example), self._fit)
        return self._fit(value, type_of(example)) if isinstance(value, Tensor) else value

    def _fit(self, value: Tensor, type: TensorType) -> Tensor:
        g = self._g
        value = g.cast(value, type.dtype)
        if value.static_shape != type.static_shape:
            return g.reshape(value, type.shape)
        for axis, size in enumerate(type.shape):
            if _is_opaque(size):
                g.sizes.bind_dimension(size, value, axis)
        return (
            value if value.shape == type.shape else Tensor(type.shape, type.dtype, value.value, g)
        )

    def _refuse(self, node: Node, reason: str) -> None:
        outermost = self._enclosing[0] if self._enclosing else node
        self.refusals.append(Refusal(outermost, nodes.describe(node), reason))
        self._values[node] = self._stand_in(nodes.example(node))

    def _stand_in(self, example: Any) -> Any:
        """Lets later nodes be checked. The function is of no use once a node is refused."""
        if isinstance(example, tuple | list):
            return [self._stand_in(item) for item in example]
        if isinstance(example, SYMBOLIC):
            for symbol in example.node.expr.free_symbols:
                self._g.sizes.bind_value(symbol, self.zero())
        if not isinstance(example, torch.Tensor):
            return None
        try:
            type = TensorType(type_of(example).shape, example.dtype.to_real())
            (part,) = self._g.op("builtin.unrealized_conversion_cast", [], [type])
            value = Complex(part, part) if example.is_complex() else part
        except UnsupportedError:
            value = None  # Whatever reads it is refused for its type.
        for size in map(expression, example.shape):
            for symbol in sympy.sympify(size).free_symbols:
                self._g.sizes.define(symbol, 0)
        return value


def _is_opaque(size: Size) -> bool:
    """Whether a size is best read from a tensor, as the compiler may spell it differently."""
    return not is_static(size) and (size.is_Symbol or not size.is_polynomial())


@cache
def _parameters(lowering: Lowering) -> frozenset[str]:
    return frozenset(inspect.signature(lowering).parameters)


def _operator_name(node: Node) -> str:
    if isinstance(node.target, torch._ops.OpOverload):
        return str(node.target).removesuffix(".default")
    return str(getattr(node.target, "__name__", node.target))


def _why_missing(target: Any) -> str:
    if target in LOWERINGS:
        return "complex tensors are not supported here; work on their .real and .imag"
    return _UNKNOWN
