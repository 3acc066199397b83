"""What lies between the call of a module and a run of its artifact.

The artifact cannot change its inputs or look around them. So a changed input is one more output of
it, and a view of an input's storage one more input.
"""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import sympy
import torch
from torch.export.graph_signature import OutputKind
from torch.fx import Node

from kiln._errors import Error
from kiln._model import Model
from kiln._torch import nodes, tensors
from kiln._torch.complexes import ComplexEdges
from kiln._torch.export import Trace
from kiln._torch.layouts import find_strided_inputs, is_plain, needs_storage
from kiln._torch.types import SYMBOLIC, expression, is_static


class Ports(NamedTuple):
    """The nodes of a trace that its artifact takes and gives, by name."""

    inputs: dict[str, Node]
    views: dict[str, Node]
    outputs: dict[str, Node]
    changed: dict[str, Node]
    """The new values of inputs."""

    @property
    def results(self) -> dict[str, Node]:
        return self.outputs | {name_new_value(name): node for name, node in self.changed.items()}


def name_new_value(input: str) -> str:
    return f"{input}'"


def find_ports(trace: Trace) -> Ports:
    inputs = {name: node for name, node in trace.inputs().items() if name not in trace.carried}
    returned = trace.results_of_kind(OutputKind.USER_OUTPUT)
    traced = [value for _, value in returned if _is_computed(value)]
    outputs = dict(zip(trace.output_names, traced[: len(traced) - len(trace.carried)], strict=True))

    by_placeholder = {node.name: name for name, node in inputs.items()}
    changed = {
        by_placeholder[target]: value
        for target, value in trace.results_of_kind(OutputKind.USER_INPUT_MUTATION)
        if target in by_placeholder
    }
    for name, value in changed.items():
        if _is_resized(inputs[name], value):
            raise Error(f"{trace.name}: error: it changes the shape of input '{name}'")
    if not (outputs or changed or trace.states()):
        raise Error(f"{trace.name}: error: it returns no tensor and changes none")
    return Ports(inputs, _find_storage_views(trace, changed), outputs, changed)


class Boundary:
    """Keeps nothing of the trace, and so none of the module's weights."""

    def __init__(self, trace: Trace, ports: Ports) -> None:
        inputs, views, outputs, changed = ports
        self._arguments, self.results = trace.arguments, trace.results
        self.input_names, self.output_count = list(inputs), len(outputs)
        self._layouts = {k: v for k, v in trace.layouts.items() if k not in trace.carried}
        self._changed = list(changed)
        self._numbers = [not isinstance(nodes.example(n), torch.Tensor) for n in outputs.values()]
        self._views = {name: _find_steps(node, inputs) for name, node in views.items()}
        self._aliases = _find_aliases(inputs | views, changed, list(outputs.values()))
        self._sizes = {
            expression(size): (name, axis)
            for name, node in inputs.items()
            for axis, size in enumerate(getattr(nodes.example(node), "shape", ()))
            if isinstance(size, torch.SymInt)
        }
        self._edges = ComplexEdges(inputs | views | changed, ports.results.values())
        self.is_pure = not (self._changed or self._layouts or self._edges)

    def check_can_be_saved(self) -> None:
        if self._changed:
            names = ", ".join(f"'{name}'" for name in self._changed)
            raise Error(f"the model changes {names} in place, which a saved model cannot do")
        if self._views:
            name, _ = next(iter(self._views.values()))
            raise Error(
                f"the model reads the storage around input '{name}' with as_strided, "
                "which a saved model cannot do; compile with a contiguous example"
            )

    def bind(self, positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
        takes = f"the model takes {', '.join(self._arguments) or 'no arguments'}"
        if len(positional) > len(self._arguments):
            raise Error(f"got {len(positional)} arguments, but {takes}")
        for name, value in zip(self._arguments, positional, strict=False):
            if name in named:
                raise Error(f"input '{name}' is given both by position and by name")
            named[name] = value
        if unknown := [name for name in named if name not in self._arguments]:
            raise Error(f"there is no input '{unknown[0]}'; {takes}")
        leaves = []
        for name, structure in self._arguments.items():
            if name not in named and not structure.is_constant:
                raise Error(f"input '{name}' is missing")
            if (matched := structure.match(named[name]) if name in named else []) is None:
                raise Error(f"input '{name}' differs from its example in more than its tensors")
            leaves += matched
        return dict(zip(self.input_names, leaves, strict=True))

    def flatten(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        """All that the artifact takes, for the tensors that `bind` gives."""
        return dict(self._edges.to_pairs(self._add_views(inputs)))

    def run(self, model: Model, inputs: Mapping[str, Any]) -> list[Any]:
        for name in self._changed:
            _check_changeable(name, inputs)
        inputs = self._add_views(inputs)
        results = self._edges.run(model, inputs)
        outputs = results[: self.output_count]
        for name, value in zip(self._changed, results[len(outputs) :], strict=True):
            inputs[name].copy_(value)
        for position, (base, steps) in self._aliases.items():
            tensor = inputs[base] if isinstance(base, str) else outputs[base]
            if isinstance(view := _replay(steps, tensor, self._read_sizes(inputs)), torch.Tensor):
                outputs[position] = view
        return [
            x.item() if is_number else x
            for x, is_number in zip(outputs, self._numbers, strict=True)
        ]

    def _add_views(self, inputs: Mapping[str, Any]) -> dict[str, Any]:
        inputs = dict(inputs)
        for name, layout in self._layouts.items():
            if isinstance(inputs.get(name), torch.Tensor):
                layout.check(name, inputs[name])
        for name, (owner, steps) in self._views.items():
            inputs[name] = _replay(steps, inputs.get(owner), self._read_sizes(inputs))
            if inputs[name] is None:
                raise Error(f"as_strided reads beyond the storage of input '{owner}'")
        return inputs

    def _read_sizes(self, inputs: Mapping[str, Any]) -> dict[Any, int]:
        return {size: inputs[name].shape[axis] for size, (name, axis) in self._sizes.items()}


def _is_computed(value: Any) -> bool:
    return isinstance(value, Node) and isinstance(nodes.example(value), (torch.Tensor, *SYMBOLIC))


def _is_resized(old: Node, new: Node) -> bool:
    """Dynamic sizes are left out, as equal ones may be spelled differently."""
    a, b = ([*map(expression, nodes.example(node).shape)] for node in (old, new))
    pairs = zip(a, b, strict=False)
    return len(a) != len(b) or any(is_static(m) and is_static(n) and m != n for m, n in pairs)


def _find_storage_views(trace: Trace, changed: Mapping[str, Node]) -> dict[str, Node]:
    """The `as_strided` nodes that only the caller's own tensor can serve."""
    inputs = trace.inputs()
    read = {
        inputs[name]: name
        for name, layout in trace.layouts.items()
        if layout.is_read and name not in trace.carried
    }
    views = {
        f"{read[nodes.view_base(node)]}.{node.name}": node
        for node in find_strided_inputs(trace.program.graph)
        if nodes.view_base(node) in read and needs_storage(node)
    }
    for node, name in read.items():
        is_outside = any(nodes.view_base(view) is node for view in views.values())
        if name in changed and (is_outside or not is_plain(nodes.example(node))):
            raise Error(
                f"{trace.name}: error: it changes input '{name}' in place and reads it with "
                "as_strided, so that input must be contiguous and fill its storage"
            )
    return views


def _check_changeable(name: str, inputs: Mapping[str, Any]) -> None:
    tensor = inputs.get(name)
    if not isinstance(tensor, torch.Tensor):
        raise Error(f"the model changes input '{name}' in place, so it must be a tensor")
    for other, value in inputs.items():
        if other != name and isinstance(value, torch.Tensor) and tensors.overlap(tensor, value):
            raise Error(f"the model changes input '{name}' in place, but it overlaps '{other}'")


# Outputs that share memory with an input or with each other

Step = tuple[Any, tuple[Any, ...], dict[str, Any]]


def _find_aliases(
    inputs: Mapping[str, Node], changed: Mapping[str, Node], outputs: Sequence[Node]
) -> dict[int, tuple[str | int, list[Step]]]:
    """For each output that is a view: its base, by input name or output position, and the views."""
    bases: dict[Node, str | int] = {node: outputs.index(node) for node in outputs}
    bases |= {node: name for name, node in (*inputs.items(), *changed.items())}
    aliases = {}
    for position, node in enumerate(outputs):
        steps: list[Step] = []
        while bases.get(node, position) == position and nodes.is_view(node):
            steps.insert(0, _as_step(node))
            node = node.args[0]
        # What `as_strided` reads depends on a layout that the inputs need not have again.
        is_portable = all(view is not torch.ops.aten.as_strided.default for view, _, _ in steps)
        if bases.get(node, position) != position and is_portable:
            aliases[position] = (bases[node], steps)
    # A view of another output comes after that output's own step.
    return dict(sorted(aliases.items(), key=lambda item: outputs[item[0]]))


def _find_steps(node: Node, inputs: Mapping[str, Node]) -> tuple[str, list[Step]]:
    """The input of which `node` is a view, and the views."""
    steps: list[Step] = []
    while nodes.is_view(node):
        steps.insert(0, _as_step(node))
        node = node.args[0]
    return next(name for name, given in inputs.items() if given is node), steps


def _as_step(node: Node) -> Step:
    return node.target, *torch.fx.map_arg(
        (node.args[1:], node.kwargs), lambda size: expression(nodes.example(size))
    )


def _replay(steps: Sequence[Step], base: Any, sizes: Mapping[Any, int]) -> torch.Tensor | None:
    """None where eager would copy too, as in reshaping a strided input."""

    def evaluate(value: Any) -> Any:
        return expression(value.subs(sizes)) if isinstance(value, sympy.Basic) else value

    try:
        for view, *arguments in steps:
            args, kwargs = torch.fx.node.map_aggregate(arguments, evaluate)
            base = view(base, *args, **kwargs)
    except RuntimeError:
        return None
    return base
