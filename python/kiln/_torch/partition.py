"""Splits a graph into the runs of nodes that Kiln computes, with the others in eager between them.

Views and size arithmetic belong to neither side. Each is repeated wherever it is needed, so a view
that leaves the graph has exactly the strides and the base that eager gives it.
"""

import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any

import sympy
import torch
from torch.fx import Graph, GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from kiln._model import Model
from kiln._options import Options
from kiln._torch import nodes
from kiln._torch.complexes import ComplexEdges
from kiln._torch.definitions import Definitions
from kiln._torch.frozen import Run, find_filters, freeze, freeze_parameters
from kiln._torch.hints import find_traced
from kiln._torch.importer import Importer, Refusal
from kiln._torch.types import SYMBOLIC, expression


def find_refusals(module: GraphModule, eager: Iterable[Node]) -> list[Refusal]:
    """Of the nodes that are not in `eager` already."""
    importer = Importer()
    for node in (*module.graph.find_nodes(op="placeholder"), *eager):
        if isinstance(nodes.example(node), (torch.Tensor, *SYMBOLIC)):
            importer.add_input(node, node.name)
    importer.add_nodes(module.graph.nodes)
    # An input or constant that Kiln cannot take shows as the nodes that read it.
    return [refusal for refusal in importer.refusals if refusal.node.op == "call_function"]


def partition(
    module: GraphModule, eager: set[Node], name: str, options: Options, own: set[Node]
) -> GraphModule:
    """A module that calls compiled models in the place of every node that is not in `eager`.

    `own` holds the parameters and buffers that the graph only reads.
    """
    return _Partitioner(module, eager).build(name, options, own)


class _Segment:
    def __init__(self) -> None:
        self.members: set[Node] = set()
        self.repeated: set[Node] = set()
        self.inputs: dict[Node, None] = {}
        self.outputs: dict[Node, None] = {}

    def compile(self, name: str, options: Options, own: set[Node]) -> Run:
        inputs, compile = list(self.inputs), partial(self._compile, name, options)
        if options.quantize:
            return freeze_parameters(inputs, compile)
        filters = find_filters(inputs, self.members, own)
        return freeze(inputs, filters, compile) if filters else compile({})

    def _compile(self, name: str, options: Options, weights: Mapping[Node, torch.Tensor]) -> Run:
        with Definitions(options.operators).in_force():
            importer, inputs = Importer(), {}
        for node in self.inputs:
            if node in weights:
                importer.add_weight(node, weights[node])
            else:
                inputs[node.name] = nodes.memory_order(nodes.example(node))
                importer.add_input(
                    node, node.name, order=inputs[node.name], typical=find_traced(node)
                )
        importer.add_nodes(sorted(self.members | self.repeated))
        assert not importer.refusals, importer.refusals
        orders = {node: nodes.memory_order(nodes.example(node)) for node in self.outputs}
        results = {node.name: importer.output(node, order) for node, order in orders.items()}
        results = results or {"unused": importer.zero()}  # A run of checks alone has no result.
        with options.compile(importer.finish(name, results)) as fd:
            model = Model(fd, name, options.device, options.threads, None)

        # Tensors cross with their axes in the order of memory, which needs no copy.
        entering = [_permutation(order) for order in inputs.values()]
        leaving = [
            _restoration(order, nodes.example(node).device, model)
            if isinstance(nodes.example(node), torch.Tensor)
            else torch.Tensor.item
            for node, order in orders.items()
        ]

        edges = ComplexEdges({n.name: n for n in self.inputs if n not in weights}, self.outputs)

        is_random = model._model.is_random()

        def run_kiln(*values: Any) -> list[Any]:
            dense = map(operator.call, entering, values)
            if is_random:
                model.reseed(int(torch.randint(2**63 - 1, (), device="cpu")))
            with torch.no_grad():
                outputs = edges.run(model, dict(zip(inputs, dense, strict=True)))
            return list(map(operator.call, leaving, outputs))

        return run_kiln


def _permutation(order: Sequence[int]) -> Callable[[Any], Any]:
    return (lambda x: x) if list(order) == sorted(order) else (lambda x: x.permute(order))


def _restoration(order: Sequence[int], device: torch.device, model: Model) -> Callable[[Any], Any]:
    """Gives an output its axes back, and the device that it has in eager."""
    restore = _permutation([order.index(axis) for axis in range(len(order))])
    return restore if device.type == model.device == "cpu" else lambda x: restore(x).to(device)


class _Partitioner:
    def __init__(self, module: GraphModule, eager: set[Node]) -> None:
        self._module, self._eager = module, eager
        self._owners: dict[Node, _Segment] = {}
        self._steps: list[Node | _Segment] = []
        self._providers = _find_providers(module.graph)
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        for node in module.graph.nodes:
            self._assign(node)
        for step in self._steps:
            if isinstance(step, _Segment):
                self._find_inputs(step)
            else:
                self._expose(step.all_input_nodes)

    def build(self, name: str, options: Options, own: set[Node]) -> GraphModule:
        for step in self._steps:
            if isinstance(step, Node):
                self._copy(step)
                continue
            inputs = tuple(map(self._copy, step.inputs))
            call = self._graph.call_function(step.compile(name, options, own), inputs)
            for position, node in enumerate(step.outputs):
                self._copies[node] = self._graph.call_function(operator.getitem, (call, position))
        return GraphModule(self._module, self._graph)

    def _is_repeatable(self, node: Node) -> bool:
        if node.target is operator.getitem:
            return self._is_repeatable(node.args[0])
        is_free = node.op == "get_attr" or nodes.is_view(node) or nodes.is_size_arithmetic(node)
        return is_free and node not in self._eager

    def _assign(self, node: Node) -> None:
        if (
            self._is_repeatable(node)
            or node.target is torch.ops.aten._assert_tensor_metadata.default
        ):
            return
        if node.target is operator.getitem:
            segment = self._owners.get(node.args[0])
        elif node.op != "call_function" or node in self._eager:
            segment = None
        elif self._steps and isinstance(self._steps[-1], _Segment):
            segment = self._steps[-1]
        else:
            self._steps.append(segment := _Segment())
        if segment is None:
            self._steps.append(node)
        else:
            segment.members.add(node)
            self._owners[node] = segment

    def _find_inputs(self, segment: _Segment) -> None:
        pending, symbols = sorted(segment.members), set()
        while pending:
            node = pending.pop()
            symbols |= _symbols(node)
            for operand in node.all_input_nodes:
                if not isinstance(nodes.example(operand), torch.Tensor | tuple | list):
                    symbols |= _symbols(operand)
                elif operand in segment.members or operand in segment.repeated:
                    continue
                elif self._is_repeatable(operand):
                    segment.repeated.add(operand)
                    pending.append(operand)
                else:
                    segment.inputs[operand] = None
                    symbols |= _symbols(operand)
        known = {size for node in segment.inputs for size in _sizes(node)}
        for symbol in sorted(symbols - known, key=str):
            provider = self._providers.get(symbol)
            if provider is not None and provider not in segment.members:
                segment.inputs[provider] = None
        self._expose(segment.inputs)

    def _expose(self, needed: Iterable[Node]) -> None:
        """Makes these values available in eager."""
        for node in needed:
            if node in self._owners:
                self._owners[node].outputs[node] = None
            elif self._is_repeatable(node):
                self._expose(node.all_input_nodes)

    def _copy(self, node: Node) -> Node:
        if node not in self._copies:
            self._copies[node] = self._graph.node_copy(node, self._copy)
        return self._copies[node]


def _sizes(node: Node) -> list[Any]:
    """The dimensions of a tensor, or a number itself."""
    example = nodes.example(node)
    if isinstance(example, torch.Tensor):
        return list(map(expression, example.shape))
    return [expression(example)] if isinstance(example, SYMBOLIC) else []


def _symbols(node: Node) -> set[sympy.Symbol]:
    example = nodes.example(node)
    if node.target is torch.ops.aten.as_strided.default:
        return set(free_symbols(example))
    return {symbol for size in _sizes(node) for symbol in sympy.sympify(size).free_symbols}


def _find_providers(graph: Graph) -> dict[sympy.Symbol, Node]:
    """The first node that has each symbol, preferring an input's shape to a number beside it."""
    providers: dict[sympy.Symbol, Node] = {}
    tensor_inputs = [
        node
        for node in graph.find_nodes(op="placeholder")
        if isinstance(nodes.example(node), torch.Tensor)
    ]
    for node in (*tensor_inputs, *graph.nodes):
        for size in _sizes(node):
            if isinstance(size, sympy.Symbol):
                providers.setdefault(size, node)
    return providers
