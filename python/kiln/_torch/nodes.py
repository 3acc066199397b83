"""What an FX node says about itself: its traced value, its layout and its place in the source."""

import operator
import re
from collections.abc import Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from kiln._torch.types import SYMBOLIC

_TORCH = str(Path(torch.__file__).parent)
_MACHINERY = (
    str(Path(__file__).parent),
    str(Path(__file__).parents[1] / "_jit"),
    "<eval_with_key>",
)

ROOT = "kiln_root"
"""The attribute under which `kiln.compile` holds the user's module while it is traced."""


def example(node: Node) -> Any:
    return node.meta.get("val")


def tensors(node: Node) -> list[torch.Tensor]:
    """The traced tensors among the node's results."""
    pending, found = [example(node)], []
    for value in pending:
        if isinstance(value, (tuple, list)):
            pending += value
        elif isinstance(value, torch.Tensor):
            found.append(value)
    return found


def attribute(node: Node) -> Any:
    """What a `get_attr` node reads: a tensor, or the subgraph of a branch or loop."""
    return operator.attrgetter(node.target)(node.graph.owning_module)


def walk(graph: Graph) -> Iterator[Node]:
    """The nodes of a graph and of its subgraphs."""
    for node in graph.nodes:
        yield node
        yield from walk_into(node)


def walk_into(node: Node) -> Iterator[Node]:
    """The nodes of the subgraph that `node` reads, if it reads one."""
    if node.op == "get_attr" and isinstance(subgraph := attribute(node), GraphModule):
        yield from walk(subgraph.graph)


def arguments(node: Node) -> dict[str, Any]:
    """Those of an ATen operator by name, with its defaults."""
    defaults = {formal.name: formal.default_value for formal in node.target._schema.arguments}
    return defaults | dict(zip(defaults, node.args, strict=False)) | dict(node.kwargs)


def is_random(node: Node) -> bool:
    """PyTorch's tag is also on operators that draw only in training."""
    if torch.Tag.nondeterministic_seeded not in getattr(node.target, "tags", ()):
        return False
    given = arguments(node)
    return all(given.get(name) != 0 for name in ("train", "training", "dropout", "dropout_p"))


def is_size_arithmetic(node: Node) -> bool:
    """Such a node needs no lowering, as its SymPy expression says all."""
    if node.op != "call_function" or not isinstance(example(node), (*SYMBOLIC, int, float)):
        return False
    if isinstance(node.target, torch._ops.OpOverload):
        return bool(node.target.name().startswith("aten::sym_"))
    return node.target is not operator.getitem


def is_view(node: Node) -> bool:
    """Whether the node's result shares the memory of its first operand."""
    if node.target is operator.getitem:
        return is_view(node.args[0])
    return isinstance(node.target, torch._ops.OpOverload) and bool(node.target.is_view)


def view_base(node: Node) -> Node:
    while is_view(node):
        node = node.args[0]
    return node


def memory_order(tensor: Any) -> list[int]:
    """The axes of a traced value from the outermost in memory to the innermost."""
    if not isinstance(tensor, torch.Tensor):
        return []
    order = list(range(tensor.dim()))
    sizes, strides = (list(map(hint, values)) for values in (tensor.shape, tensor.stride()))
    if not all(strides) or not all(sizes):
        return order
    # Dimensions of size 1 have arbitrary strides, and stay where they are.
    moved = iter(sorted((a for a in order if sizes[a] != 1), key=lambda axis: -strides[axis]))
    return [axis if sizes[axis] == 1 else next(moved) for axis in order]


def is_dense(tensor: torch.Tensor, anywhere: bool = False) -> bool:
    """Whether the elements fill the start of the storage, or any stretch of it, in any order."""
    expected = 1
    for axis in reversed(memory_order(tensor)):
        if (size := hint(tensor.shape[axis])) != 1 and hint(tensor.stride(axis)) != expected:
            return False
        expected *= size
    return anywhere or hint(tensor.storage_offset()) == 0


def describe(node: Node) -> str:
    """The module that ran the node and its line, as in `encoder.fc (model.py:12)`."""
    line = _find_line(node.meta.get("stack_trace") or "")
    paths = [path for path, _ in (node.meta.get("nn_module_stack") or {}).values()]
    # Dynamo starts a path with a variable, as in L['self'].encoder.fc.
    path = re.sub(rf"^([LG]\['\w+'\]|{ROOT})\.?", "", paths[-1]) if paths else ""
    return f"{path} ({line})" if path and line else path or line or str(node.name)


@lru_cache(1024)
def _find_line(stack: str) -> str:
    """The innermost line that is the user's, or else PyTorch's. Layers repeat their stacks."""
    frames = re.findall(r'File "(.*)", line (\d+)', stack)
    frames = [frame for frame in frames if not frame[0].startswith(_MACHINERY)]
    frames = [frame for frame in frames if not frame[0].startswith(_TORCH)] or frames
    return f"{Path(frames[-1][0]).name}:{frames[-1][1]}" if frames else ""


def hint(size: Any) -> int:
    """The size in the example that was traced, or 0 if it depends on data."""
    return int((size.node.hint or 0) if isinstance(size, torch.SymInt) else size)
