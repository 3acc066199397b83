"""What `as_strided` needs: it reads a tensor's storage, and so sees how the inputs are laid out."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Graph, Node

from kiln._errors import Error
from kiln._torch import nodes
from kiln._torch.types import UnsupportedError, expression, is_static

_AS_STRIDED = torch.ops.aten.as_strided.default
_CONTROL_FLOW = ("cond", "while_loop", "scan", "map_impl")
NESTED_STRIDES = ("as_strided inside a branch or loop is not supported", "call it outside")
"""The reason and the way out."""


@dataclass
class Layout:
    """What a call's input must have in common with the traced one."""

    order: list[int]
    """Of the axes in memory, which every result inherits."""
    is_read: bool = False
    """Whether the input's own storage is read, so that its strides matter."""
    strides: tuple[int, ...] | None = None
    """None for those of a contiguous tensor."""
    offset: int | None = None
    """None if any will do."""

    def check(self, name: str, x: torch.Tensor) -> None:
        if self.is_read:
            fits = x.is_contiguous() if self.strides is None else x.stride() == self.strides
        else:
            steps = [x.stride(axis) for axis in self.order if x.shape[axis] > 1 and x.stride(axis)]
            fits = steps == sorted(steps, reverse=True)
        if not fits or self.offset not in (None, x.storage_offset()):
            raise Error(
                f"the module calls as_strided, so input '{name}' must lie in memory as its example "
                f"does, but it has strides {x.stride()} and offset {x.storage_offset()}; "
                "compile with such an example, or use torch.compile"
            )

    def imitate(self, example: torch.Tensor) -> torch.Tensor:
        """A tensor to trace with, whose layout is the example's as far as that matters."""
        if not self.is_read:
            return example.detach().clone()
        start = example.storage_offset()
        storage = example.new_empty(_find_end(example))
        return storage.as_strided(example.shape, example.stride(), start).detach()


def find_layouts(graph: Graph, inputs: Mapping[str, Node]) -> dict[str, Layout]:
    """`graph` is not decomposed yet, as decompositions use `as_strided` whatever the layout."""
    if has_nested_strides(graph):
        raise UnsupportedError("; ".join(NESTED_STRIDES))
    names = {node: name for name, node in inputs.items()}
    layouts: dict[str, Layout] = {}
    calls = [node for node in graph.nodes if _is_strided_call(node)]
    for node in _find_sources([call.args[0] for call in calls]):
        if node in names and isinstance(example := nodes.example(node), torch.Tensor):
            layouts[names[node]] = Layout(nodes.memory_order(example))
    for call in calls:
        if (base := _find_owner(call.args[0])) in names:
            layout, example = layouts[names[base]], nodes.example(base)
            layout.is_read = True
            layout.strides = None if _is_row_major(example) else tuple(example.stride())
            formals = (formal.name for formal in call.target._schema.arguments)
            given = dict(zip(formals, call.args, strict=False)) | call.kwargs
            if given.get("storage_offset") is not None:
                layout.offset = nodes.hint(example.storage_offset())
    return layouts


def has_nested_strides(graph: Graph) -> bool:
    """A subgraph is traced with copies, whose storage is not that of eager's tensors."""
    control_flow = (node for node in nodes.walk(graph) if str(node.target) in _CONTROL_FLOW)
    operands = (operand for node in control_flow for operand in node.all_input_nodes)
    return any(_is_strided_call(node) for operand in operands for node in nodes.walk_into(operand))


def find_strided_inputs(graph: Graph) -> list[Node]:
    """The `as_strided` nodes that read the storage of an input."""
    calls = graph.find_nodes(op="call_function", target=_AS_STRIDED)
    return [node for node in calls if nodes.view_base(node).op == "placeholder"]


def needs_storage(node: Node) -> bool:
    """Whether a contiguous copy of its input is not enough for an `as_strided` node."""
    base, result = nodes.example(nodes.view_base(node)), nodes.example(node)
    end, count = expression(_find_end(result)), expression(base.numel())
    return not is_plain(base) or (is_static(end) and is_static(count) and end > count)


def is_plain(x: torch.Tensor) -> bool:
    return _is_row_major(x) and nodes.hint(x.storage_offset()) == 0


def reads_input_storage(graph: Graph) -> bool:
    """For a graph of Dynamo's, whose example values share storage as the real ones do."""

    def find_storages(among: Iterable[Node]) -> set[Any]:
        values = (node.meta.get("example_value") for node in among)
        return {x.untyped_storage() for x in values if torch.is_tensor(x) and not x.is_sparse}

    operands = (call.all_input_nodes[0] for call in graph.nodes if _is_strided_call(call))
    read = find_storages(operands)
    return bool(read and read & find_storages(graph.find_nodes(op="placeholder")))


def _is_strided_call(node: Node) -> bool:
    return node.op in ("call_function", "call_method") and "as_strided" in str(node.target)


def _find_owner(node: Node) -> Node:
    """Looks through views, and through operators that return the operand that they change."""
    node = nodes.view_base(node)
    schema = getattr(node.target, "_schema", None)
    is_in_place = schema and schema.returns and schema.name.endswith("_")
    return _find_owner(node.args[0]) if is_in_place else node


def _is_row_major(x: torch.Tensor) -> bool:
    return nodes.is_dense(x, anywhere=True) and nodes.memory_order(x) == list(range(x.dim()))


def _find_end(x: torch.Tensor) -> Any:
    steps = zip(x.shape, x.stride(), strict=True)
    return x.storage_offset() + sum(torch.sym_max(n - 1, 0) * stride for n, stride in steps) + 1


def _find_sources(pending: list[Node]) -> set[Node]:
    found = set()
    while pending:
        if (node := pending.pop()) not in found:
            found.add(node)
            pending += node.all_input_nodes
    return found
