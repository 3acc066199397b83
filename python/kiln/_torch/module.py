"""`kiln.compile` for a PyTorch module, function or program, and the model that it returns."""

import warnings
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node

from kiln._errors import Error
from kiln._model import Layer, Model, StrPath, TensorInfo
from kiln._options import Options, Shapes, Source
from kiln._torch import nodes
from kiln._torch.boundary import Boundary, Ports, find_ports
from kiln._torch.export import Trace, split_examples, trace_module, trace_program
from kiln._torch.fake_quantize import frozen_quantizers
from kiln._torch.function import FunctionModule, get_name
from kiln._torch.importer import Importer, refuse
from kiln._torch.types import UnsupportedError


def compile_module(source: Any, examples: object, shapes: Shapes, options: Options) -> Model:
    return TorchModel(trace_source(source, examples, shapes), options)


def trace_source(source: Any, examples: object, shapes: Shapes) -> Trace:
    if not isinstance(source, ExportedProgram):
        name = get_name(source)
        parts = source.modules() if isinstance(source, torch.nn.Module) else ()
        if any(isinstance(part, torch.jit.ScriptModule) for part in parts):
            raise Error(
                f"{name}: error: TorchScript is not supported; give the module that it was made "
                "from, or the file of torch.onnx.export(..., dynamo=False)"
            )
        module = source if isinstance(source, torch.nn.Module) else FunctionModule(source)
        with frozen_quantizers(module):
            trace = trace_module(module, examples, shapes, name)
        if any(root.training for root in ([module] if module is source else module.children())):
            _warn_of_training(trace, nodes.is_random)
        return trace
    if shapes:
        raise Error(
            "an ExportedProgram has its shapes already; give dynamic_shapes to torch.export"
        )
    trace = trace_program(source)
    _warn_of_training(trace, _is_dropout)
    return trace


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
    results = dict(zip(trace.output_names, values, strict=True))
    # The examples were Kiln's own, and say nothing of the user's sizes.
    return _import(replace(trace, typical={}), {}, results, **properties)


class TorchModel(Model):
    """Is called as the module is, and does what an artifact alone cannot."""

    def __init__(self, trace: Trace, options: Options) -> None:
        ports = find_ports(trace)
        self._boundary = Boundary(trace, ports)
        report: list[Layer] = []
        with options.compile(import_with_ports(trace, ports), report=report) as fd:
            super().__init__(fd, trace.name, options.device, options.threads, None)
        self.quantization = tuple(report)
        if not self._boundary.is_pure:
            self._direct = None

    @cached_property
    def inputs(self) -> list[TensorInfo]:
        return super().inputs[: len(self._boundary.input_names)]

    @cached_property
    def outputs(self) -> list[TensorInfo]:
        return super().outputs[: self._boundary.output_count]

    def __call__(self, /, *positional: Any, **named: Any) -> Any:
        """Takes tensors or NumPy arrays, and returns the same kind in the module's structure."""
        boundary = self._boundary
        inputs = boundary.bind(positional, named)
        if inputs and not any(isinstance(value, torch.Tensor) for value in inputs.values()):
            return boundary.results.build(iter(self._run(inputs)))
        return boundary.results.build(iter(boundary.run(self, inputs)))

    def save(self, path: StrPath) -> None:
        self._boundary.check_can_be_saved()
        super().save(path)

    def _name_inputs(self, given: Any) -> dict[str, Any]:
        return self._boundary.flatten(self._boundary.bind(*split_examples(self._name, given)))

    def _run(self, inputs: Mapping[str, Any]) -> list[Any]:
        if self._boundary.is_pure:
            return super()._run(inputs)
        shared = {
            name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value
            for name, value in inputs.items()
        }
        results = self._boundary.run(self, shared)
        return [x.numpy(force=True) if torch.is_tensor(x) else np.asarray(x) for x in results]


def import_with_ports(trace: Trace, ports: Ports) -> Source:
    return _import(trace, ports.views, ports.results)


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
            importer.add_input(node, name, dims, typical=trace.typical.get(name, ()))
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
