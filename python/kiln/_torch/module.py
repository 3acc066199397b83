"""`kiln.compile` for a PyTorch module, function or program, and the model that it returns."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any

import numpy as np
import sympy
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from kiln._errors import Error
from kiln._model import Layer, Model, StrPath, TensorInfo
from kiln._options import Options, Shapes, Source
from kiln._torch import nodes, tensors
from kiln._torch.complexes import ComplexEdges
from kiln._torch.export import Trace, trace_module, trace_program
from kiln._torch.fake_quantize import frozen_quantizers
from kiln._torch.function import FunctionModule, get_name
from kiln._torch.importer import Importer, refuse
from kiln._torch.layouts import find_strided_inputs, is_plain, needs_storage
from kiln._torch.types import SYMBOLIC, UnsupportedError, expression, is_static


def compile_module(source: Any, examples: object, shapes: Shapes, options: Options) -> Model:
    if not isinstance(source, ExportedProgram):
        name = get_name(source)
        module = source if isinstance(source, torch.nn.Module) else FunctionModule(source)
        with frozen_quantizers(module):
            trace = trace_module(module, examples, shapes, name)
        if any(root.training for root in ([module] if module is source else module.children())):
            _warn_of_training(trace, nodes.is_random)
        return TorchModel(trace, options)
    if shapes:
        raise Error(
            "an ExportedProgram has its shapes already; give dynamic_shapes to torch.export"
        )
    trace = trace_program(source)
    _warn_of_training(trace, _is_dropout)
    return TorchModel(trace, options)


def _is_dropout(node: Node) -> bool:
    return nodes.is_random(node) and "dropout" in str(node.meta.get("torch_fn", node.target))


def _warn_of_training(trace: Trace, shows_training: Callable[[Node], bool]) -> None:
    if node := next(filter(shows_training, nodes.walk(trace.program.graph)), None):
        warnings.warn(
            f"kiln: {trace.name} is in training mode, and {nodes.describe(node)} draws random "
            "numbers on every call; call .eval() on the module, and then .train() on any part "
            "that should stay so",
            stacklevel=1,
        )


def import_function(trace: Trace, properties: Mapping[str, str]) -> Source:
    """The source of a module that returns tensors and changes none."""
    if trace.states() or trace.results_of_kind(OutputKind.USER_INPUT_MUTATION):
        raise Error(f"{trace.name}: error: each call changes a tensor of its own")
    values = (value for _, value in trace.results_of_kind(OutputKind.USER_OUTPUT))
    return _import(trace, {}, dict(zip(trace.output_names, values, strict=True)), **properties)


class TorchModel(Model):
    """Is called as the module is, and does what an artifact alone cannot.

    The artifact cannot change its inputs or look around them. So a changed input is one more output
    of it, and a view of an input's storage one more input.
    """

    def __init__(self, trace: Trace, options: Options) -> None:
        self._arguments, self._results = trace.arguments, trace.results
        self._layouts = {k: v for k, v in trace.layouts.items() if k not in trace.carried}
        inputs = {name: node for name, node in trace.inputs().items() if name not in trace.carried}
        self._leaf_names = list(inputs)
        returned = trace.results_of_kind(OutputKind.USER_OUTPUT)
        traced = [value for _, value in returned if _is_computed(value)]
        outputs = dict(
            zip(trace.output_names, traced[: len(traced) - len(trace.carried)], strict=True)
        )

        by_placeholder = {node.name: name for name, node in inputs.items()}
        changed = {
            by_placeholder[target]: value
            for target, value in trace.results_of_kind(OutputKind.USER_INPUT_MUTATION)
            if target in by_placeholder
        }
        for name, value in changed.items():
            if _is_resized(inputs[name], value):
                raise Error(f"{trace.name}: error: it changes the shape of input '{name}'")
        self._changed = list(changed)
        self._numbers = [not isinstance(nodes.example(n), torch.Tensor) for n in outputs.values()]
        views = _find_storage_views(trace, changed)
        self._views = {name: _find_steps(node, inputs) for name, node in views.items()}
        self._aliases = _find_aliases(inputs | views, changed, list(outputs.values()))
        self._sizes = {
            expression(size): (name, axis)
            for name, node in inputs.items()
            for axis, size in enumerate(getattr(nodes.example(node), "shape", ()))
            if isinstance(size, torch.SymInt)
        }

        results = outputs | {f"{name}'": value for name, value in changed.items()}
        if not (results or trace.states()):
            raise Error(f"{trace.name}: error: it returns no tensor and changes none")
        self._edges = ComplexEdges(inputs | views | changed, results.values())
        report: list[Layer] = []
        with options.compile(_import(trace, views, results), report=report) as fd:
            super().__init__(fd, trace.name, options.device, options.threads, None)
        self.quantization = tuple(report)
        self._is_pure = not (self._changed or self._layouts or self._edges)
        if not self._is_pure:
            self._direct = None

    @cached_property
    def inputs(self) -> list[TensorInfo]:
        return super().inputs[: len(self._leaf_names)]

    @cached_property
    def outputs(self) -> list[TensorInfo]:
        return super().outputs[: len(self._numbers)]

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Takes tensors or NumPy arrays, and returns the same kind in the module's structure."""
        inputs = self._bind(positional, named)
        if inputs and not any(isinstance(value, torch.Tensor) for value in inputs.values()):
            return self._results.build(iter(self._run(inputs)))
        return self._results.build(iter(self._run_tensors(inputs)))

    def save(self, path: StrPath) -> None:
        if self._changed:
            names = ", ".join(f"'{name}'" for name in self._changed)
            raise Error(f"the model changes {names} in place, which a saved model cannot do")
        if self._views:
            name, _ = next(iter(self._views.values()))
            raise Error(
                f"the model reads the storage around input '{name}' with as_strided, "
                "which a saved model cannot do; compile with a contiguous example"
            )
        super().save(path)

    def _bind(self, positional: Sequence[Any], named: dict[str, Any]) -> dict[str, Any]:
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
        return dict(zip(self._leaf_names, leaves, strict=True))

    def _run(self, inputs: Mapping[str, Any]) -> list[Any]:
        if self._is_pure:
            return super()._run(inputs)
        shared = {
            name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
            for name, value in inputs.items()
        }
        results = self._run_tensors(shared)
        return [x.numpy(force=True) if torch.is_tensor(x) else np.asarray(x) for x in results]

    def _run_tensors(self, inputs: Mapping[str, Any]) -> list[Any]:
        inputs = dict(inputs)
        for name in self._changed:
            _check_changeable(name, inputs)
        for name, layout in self._layouts.items():
            if isinstance(inputs.get(name), torch.Tensor):
                layout.check(name, inputs[name])
        for name, (owner, steps) in self._views.items():
            inputs[name] = _replay(steps, inputs.get(owner), self._read_sizes(inputs))
            if inputs[name] is None:
                raise Error(f"as_strided reads beyond the storage of input '{owner}'")
        results = self._edges.run(self, inputs)
        outputs = results[: len(self._numbers)]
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


def _import(
    trace: Trace,
    views: Mapping[str, Node],
    results: Mapping[str, Node],
    **properties: str,
) -> Source:
    importer, graph = Importer(), trace.program.graph
    for name, node in {**trace.inputs(), **views}.items():
        if name not in trace.carried:
            dims = [dim if isinstance(dim, str) else "" for dim in trace.dims.get(name, ())]
            importer.add_input(node, name, dims)
    states = trace.states()
    for name, state in states.items():
        importer.add_state(state.old, name, state.initial)
    kept = {state.old for state in states.values()}
    specs = trace.program.graph_signature.input_specs
    for node, spec in zip(graph.find_nodes(op="placeholder"), specs, strict=True):
        if spec.kind in (InputKind.USER_INPUT, InputKind.TOKEN) or node in kept:
            continue
        if node.users and isinstance(nodes.example(node), torch.Tensor):
            importer.add_weight(node, trace.state(spec.target))
    try:
        if not importer.refusals:
            importer.check_inputs()
            for guard, message in trace.guards:
                importer.require(guard, message)
        importer.add_nodes(graph.nodes)
        if importer.refusals:
            raise refuse(trace.name, importer.refusals, graph)
        for name, state in states.items():
            importer.store_state(name, state.new)
        outputs = {name: importer.output(node) for name, node in results.items()}
        return importer.finish(trace.name, outputs, **properties)
    except UnsupportedError as error:
        raise Error(f"{trace.name}: error: {error}") from None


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
