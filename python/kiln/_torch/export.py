"""Traces a module, or takes an `ExportedProgram`, into a functional graph of known operators."""

import inspect
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

import numpy as np
import sympy
import torch
from torch._C import _functorch
from torch._dynamo import config as dynamo_config
from torch.export import Dim, ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx.experimental import _config as shape_config
from torch.utils import _pytree as pytree

from kiln._errors import Error
from kiln._options import Shapes
from kiln._torch import nodes
from kiln._torch.call import FlatCall, flatten_results
from kiln._torch.decompositions import decompositions
from kiln._torch.encoders import traceable_encoders
from kiln._torch.failures import explain
from kiln._torch.hints import find_traced, find_typical, split_hints
from kiln._torch.layouts import Layout, find_layouts, is_plain
from kiln._torch.ops.recurrent import refuse_packing
from kiln._torch.overrides import OVERRIDES, overriding
from kiln._torch.snapshot import describe
from kiln._torch.structure import Structure
from kiln._torch.subgraphs import bounded_loops, decompose, varying_carries
from kiln._torch.types import SYMBOLIC, Scalar, UnsupportedError, equals, expression
from kiln._torch.vision import traceable_vision


class State(NamedTuple):
    """A tensor that each call updates."""

    initial: torch.Tensor
    old: torch.fx.Node
    new: torch.fx.Node


@dataclass
class Trace:
    """A program, and how its flat inputs and outputs relate to the call of the module."""

    name: str
    program: ExportedProgram
    arguments: dict[str, Structure]
    input_names: list[str]
    results: Structure
    output_names: list[str]
    dims: Mapping[str, Sequence[int | str]] = field(default_factory=dict)
    carried: Mapping[str, torch.Tensor] = field(default_factory=dict)
    """The first value of each tensor that a call replaces. These are the last inputs, and their
    next values follow the outputs."""
    layouts: Mapping[str, Layout] = field(default_factory=dict)
    guards: list[tuple[Scalar, str]] = field(default_factory=list)
    """What tracing assumed about sizes, each with its error message."""
    call: FlatCall | None = None
    """Runs the module itself. A program has none."""
    typical: Mapping[str, Sequence[int]] = field(default_factory=dict)
    """For each dimension of an input, the size to expect, or 0."""

    def inputs(self) -> dict[str, torch.fx.Node]:
        specs = self.program.graph_signature.input_specs
        placeholders = self.program.graph.find_nodes(op="placeholder")
        given = [
            node
            for node, spec in zip(placeholders, specs, strict=True)
            if spec.kind == InputKind.USER_INPUT and _is_traced(node)
        ]
        return dict(zip(self.input_names, given, strict=True))

    def results_of_kind(self, *kinds: OutputKind) -> list[tuple[Any, Any]]:
        """The target and the value of each of the graph's results of these kinds."""
        specs, values = self.program.graph_signature.output_specs, _results(self.program)
        pairs = zip(specs, values, strict=True)
        return [(spec.target, value) for spec, value in pairs if spec.kind in kinds]

    def state(self, target: str) -> Any:
        """A parameter, buffer or other constant."""
        return self.program.state_dict.get(target, self.program.constants.get(target))

    def states(self) -> dict[str, State]:
        """The buffers and parameters that a call changes in place, and the tensors it replaces."""
        specs = self.program.graph_signature.input_specs
        placeholders = self.program.graph.find_nodes(op="placeholder")
        old = {spec.target: node for node, spec in zip(placeholders, specs, strict=True)}
        changed = self.results_of_kind(OutputKind.BUFFER_MUTATION, OutputKind.PARAMETER_MUTATION)
        states = {
            f"self.{key.removeprefix(nodes.ROOT + '.')}": State(self.state(key), old[key], new)
            for key, new in changed
        }
        inputs, last = self.inputs(), reversed(_results(self.program))
        for name, new in zip(reversed(list(self.carried)), last, strict=False):
            states[name] = State(self.carried[name], inputs[name], new)
        return states


def trace_module(
    module: torch.nn.Module, examples: object, shapes: Shapes, name: str = ""
) -> Trace:
    name = name or type(module).__name__
    args, kwargs = split_examples(name, examples)
    inputs: dict[str, torch.Tensor] = {}
    named = _name_arguments(name, module, args, kwargs)
    arguments = {key: Structure(value, inputs, key) for key, value in named.items()}
    if not inputs and any(isinstance(x, np.ndarray) for x in pytree.tree_leaves(named)):
        raise Error(f"{name}: error: example_inputs must be tensors; use torch.from_numpy")
    shapes, stated = split_hints(name, shapes)
    _check_shapes(name, shapes, inputs)
    call = FlatCall(module, arguments, len(args))
    dynamic = [
        {axis: Dim.DYNAMIC for axis, dim in enumerate(shapes.get(key, ())) if isinstance(dim, str)}
        for key in inputs
    ]

    def export() -> Trace:
        carried = {describe(path): value for path, value in call.carried.items()}
        sizes = ([*dynamic, *[None] * len(carried)],) if shapes else None
        program = call.export([*tensors.values(), *carried.values()], sizes)
        names, results = [*inputs, *carried], (call.results, call.output_names)
        trace = Trace(name, program, arguments, names, *results, shapes, carried, call=call)
        trace.layouts = find_layouts(program.graph, trace.inputs())
        return trace

    with _tracing(name, list(inputs)), _with_ordinary_weights(module):
        tensors = dict(zip(inputs, _fit(inputs, shapes, _trace_sizes(inputs, shapes)), strict=True))
        trace = export()
        has_state = call.choose_state(list(tensors.values()))
        imitations = {
            key: layout.imitate(inputs[key])
            for key, layout in trace.layouts.items()
            if inputs[key].shape == tensors[key].shape
            and not (is_plain(inputs[key]) or any(isinstance(n, str) for n in shapes.get(key, ())))
        }
        if has_state or imitations:
            tensors |= imitations
            trace = export()
        trace.program = decompose(trace.program, decompositions())
        symbols = _symbol_names(trace)
        with bounded_loops():
            guards = _admit_small_sizes(trace, call, inputs, symbols)
    trace.guards = [(wider, _guard_message(guard, symbols)) for guard, wider in guards.items()]
    trace.typical = {key: find_typical(dims, inputs[key], stated) for key, dims in shapes.items()}
    return trace


def trace_program(program: ExportedProgram) -> Trace:
    name, original = "ExportedProgram", program
    with _tracing(name):
        program = decompose(program, decompositions())
    signature = program.graph_signature
    placeholders = zip(
        program.graph.find_nodes(op="placeholder"), signature.input_specs, strict=True
    )
    given = [node for node, spec in placeholders if spec.kind == InputKind.USER_INPUT]
    args, kwargs = pytree.tree_unflatten(map(nodes.example, given), program.call_spec.in_spec)
    call = program.module_call_graph[0].signature
    names = [key for key in call.forward_arg_names or () if key not in kwargs]
    names += [f"input{position}" for position in range(len(names), len(args))]
    inputs: dict[str, Any] = {}
    named = dict(zip(names, args, strict=False)) | kwargs
    arguments = {key: Structure(value, inputs, key) for key, value in named.items()}

    returned = [
        nodes.example(value) if isinstance(value, torch.fx.Node) else value
        for value, spec in zip(_results(program), signature.output_specs, strict=True)
        if spec.kind == OutputKind.USER_OUTPUT
    ]
    results, outputs = flatten_results(pytree.tree_unflatten(returned, program.call_spec.out_spec))
    trace = Trace(name, program, arguments, list(inputs), results, list(outputs))
    trace.typical = {key: find_traced(node) for key, node in trace.inputs().items()}
    with _tracing(name):
        trace.layouts = find_layouts(original.graph, replace(trace, program=original).inputs())
    symbols = _symbol_names(trace)
    for guard in _guards(trace, symbols):
        # By PyTorch's convention, a program traced for sizes from 2 also serves 0 and 1.
        is_small = (symbol <= 1 for symbol in guard.free_symbols)
        admitted = guard if _is_upper_bound(guard) else sympy.Or(guard, *is_small)
        trace.guards.append((admitted, _guard_message(guard, symbols)))
    return trace


@contextmanager
def _tracing(name: str, inputs: Sequence[str] = ()) -> Iterator[None]:
    """Sizes stay symbolic even where they might be 0 or 1."""
    transforms = _functorch.get_dynamic_layer_stack_depth()
    try:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            overriding(OVERRIDES | {torch.ops.aten._pack_padded_sequence.default: refuse_packing}),
            traceable_encoders(),
            varying_carries(),
            traceable_vision(),
            dynamo_config.patch(allow_rnn=True),  # Dynamo traces the branches and loops.
            shape_config.patch(backed_size_oblivious=True),
            warnings.catch_warnings(action="ignore", category=FutureWarning),
        ):
            yield
    except UnsupportedError as error:
        raise Error(f"{name}: error: {error.reason}") from None
    except Exception as error:
        # A failure within `torch.vmap` would leave the whole thread inside it.
        _functorch.pop_dynamic_layer_stack_and_undo_to_depth(transforms)
        reason = explain(error, inputs)
        raise Error(f"{name}: error: torch.export cannot trace it: {reason}") from error


@contextmanager
def _with_ordinary_weights(root: torch.nn.Module) -> Iterator[None]:
    """Tensors that were made under `inference_mode` cannot be traced, but their memory can."""
    with ExitStack() as stack:
        ordinary: dict[torch.Tensor, torch.Tensor] = {}
        for held in (d for module in root.modules() for d in (module._parameters, module._buffers)):
            for key, x in held.items():
                if x is None or not x.is_inference():
                    continue
                view = x.new_empty(0).set_(
                    x.untyped_storage(), x.storage_offset(), x.shape, x.stride()
                )
                is_parameter = isinstance(x, torch.nn.Parameter)
                held[key] = ordinary.setdefault(
                    x, torch.nn.Parameter(view, False) if is_parameter else view
                )
                stack.callback(held.__setitem__, key, x)
        yield


def _is_traced(node: Any) -> bool:
    return isinstance(node, torch.fx.Node) and isinstance(
        nodes.example(node), (torch.Tensor, *SYMBOLIC)
    )


def _results(program: ExportedProgram) -> Sequence[Any]:
    return tuple(program.graph.output_node().args[0])


# Example inputs


def split_examples(name: str, examples: object) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(examples, Mapping):
        return (), dict(examples)
    if isinstance(examples, tuple | list):
        return tuple(examples), {}
    if isinstance(examples, torch.Tensor):
        return (examples,), {}
    raise Error(f"{name}: error: it needs example_inputs, as a tuple or a dict of tensors")


def _name_arguments(
    name: str, module: torch.nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> dict[str, Any]:
    """The arguments in the order of the parameters of `forward`."""
    signature = inspect.signature(module.forward)
    try:
        bound = signature.bind(*args, **kwargs)
    except TypeError as error:
        callee = getattr(module.forward, "__name__", name)
        raise Error(f"{name}: error: example_inputs do not fit {callee}: {error}") from None
    named: dict[str, Any] = {}
    for key, value in bound.arguments.items():
        kind = signature.parameters[key].kind
        if kind == inspect.Parameter.VAR_POSITIONAL:
            named |= {f"{key}{position}": item for position, item in enumerate(value)}
        else:
            named |= value if kind == inspect.Parameter.VAR_KEYWORD else {key: value}
    return named


def _check_shapes(name: str, shapes: Shapes, inputs: Mapping[str, torch.Tensor]) -> None:
    for key, dims in shapes.items():
        if key not in inputs:
            raise Error(
                f"{name}: error: a shape is given for '{key}', "
                f"but the model's inputs are: {', '.join(inputs)}"
            )
        if len(dims) != inputs[key].dim():
            raise Error(
                f"{name}: error: input '{key}' has {inputs[key].dim()} dimensions, "
                f"but the given shape has {len(dims)}"
            )


def _trace_sizes(inputs: Mapping[str, torch.Tensor], shapes: Shapes) -> dict[str, int]:
    """A size for each name. One of 0 or 1 would broadcast, and so tell nothing about others."""
    sizes: dict[str, int] = {}
    for key, dims in shapes.items():
        for dim, size in zip(dims, inputs[key].shape, strict=True):
            if isinstance(dim, str):
                sizes.setdefault(dim, max(size, 2))
    return sizes


def _fit(
    inputs: Mapping[str, torch.Tensor], shapes: Shapes, sizes: Mapping[str, int]
) -> list[torch.Tensor]:
    """Dense copies of the examples, cut or repeated to `shapes`."""
    tensors = []
    for key, example in inputs.items():
        tensor = example.detach().clone(memory_format=torch.contiguous_format)
        shape = [
            sizes[dim] if isinstance(dim, str) else dim for dim in shapes.get(key, tensor.shape)
        ]
        if tensor.numel() == 0:
            tensor = tensor.new_zeros(shape)
        for axis, size in enumerate(shape):
            if size != tensor.shape[axis]:
                tensor = tensor.index_select(axis, torch.arange(size) % tensor.shape[axis])
        tensors.append(tensor)
    return tensors


# What tracing assumed about sizes


def _symbol_names(trace: Trace) -> dict[sympy.Symbol, str]:
    names: dict[sympy.Symbol, str] = {}
    for key, node in trace.inputs().items():
        example = nodes.example(node)
        is_tensor = isinstance(example, torch.Tensor)
        for axis, size in enumerate(map(expression, example.shape if is_tensor else [example])):
            for symbol in sympy.sympify(size).free_symbols:
                is_named = key in trace.dims and size == symbol
                names.setdefault(symbol, str(trace.dims[key][axis] if is_named else symbol))
    return names


def _guards(trace: Trace, symbols: Mapping[sympy.Symbol, str]) -> list[Scalar]:
    if not symbols:
        return []
    sizes = pytree.tree_leaves(
        [getattr(v, "shape", v) for v in map(nodes.example, trace.inputs().values())]
    )
    sizes = [size for item in sizes for size in (item if isinstance(item, torch.Size) else [item])]
    environment = next(size.node.shape_env for size in sizes if isinstance(size, SYMBOLIC))
    guards = [environment.replace(guard.expr) for guard in environment.guards]
    for symbol, limits in trace.program.range_constraints.items():
        guards += [symbol >= limits.lower] if limits.lower.is_Integer else []
        guards += [symbol <= limits.upper] if limits.upper.is_Integer else []
    return [g for g in dict.fromkeys(guards) if g.free_symbols and g.free_symbols <= set(symbols)]


def _is_upper_bound(guard: Scalar) -> bool:
    return bool(guard.subs(dict.fromkeys(guard.free_symbols, 1)))


def _admit_small_sizes(
    trace: Trace, call: FlatCall, inputs: Mapping[str, torch.Tensor], symbols: Mapping[Any, str]
) -> dict[Scalar, Scalar]:
    """Widens each guard by the cases of a size of 0 or 1 in which the graph is right after all.

    Library code often branches on such a size only to take a short cut. Running the graph beside
    the module tells that from a branch that changes the result.
    """
    guards, sizes = _guards(trace, symbols), _trace_sizes(inputs, trace.dims)
    # PyTorch records no guard for a branch on whether a size is 0.
    guards += [sympy.Not(equals(symbol, 0)) for symbol in symbols]
    cases = [{dim: small} for dim in sizes for small in (0, 1)] + [dict.fromkeys(sizes, 1)]
    admitted = {guard: [guard] for guard in guards}
    for case in cases:
        values = {symbol: (sizes | case)[dim] for symbol, dim in symbols.items()}
        broken = [guard for guard in guards if not _holds(guard, values)]
        if not broken or _crashes_eager(trace, values):
            continue
        examples = _fit(inputs, trace.dims, sizes | case)
        if _find_bags(trace):  # The example's offsets may lie past the indices that are left.
            examples = [x if x.is_floating_point() else torch.zeros_like(x) for x in examples]
        # An example of zeros or ones would hide many a difference.
        if _agrees(trace, call, examples) and _agrees(trace, call, _scramble(examples)):
            pinned = (equals(symbol, case[dim]) for symbol, dim in symbols.items() if dim in case)
            is_case = sympy.And(*pinned)
            for guard in broken:
                admitted[guard].append(is_case)
    return {guard: sympy.Or(*choices) for guard, choices in admitted.items()}


def _find_bags(trace: Trace) -> list[torch.fx.Node]:
    ops = torch.ops.aten._embedding_bag.default, torch.ops.aten._embedding_bag_forward_only.default
    return [node for node in trace.program.graph.nodes if node.target in ops]


def _crashes_eager(trace: Trace, values: Mapping[Any, int]) -> bool:
    """`embedding_bag` writes out of bounds if it is given indices but no bag for them."""

    def is_empty(x: torch.Tensor) -> bool:
        return _holds(sympy.sympify(equals(expression(x.shape[0]), 0)), values)

    return any(
        is_empty(nodes.example(node)[0]) and not is_empty(nodes.example(node.args[1]))
        for node in _find_bags(trace)
    )


def _scramble(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """Integers stay, as they may be indices."""
    generator = torch.Generator().manual_seed(0)
    return [
        torch.rand(x.shape, generator=generator).to(x) if x.is_floating_point() else x
        for x in tensors
    ]


def _holds(guard: Scalar, values: Mapping[Any, int]) -> bool:
    try:
        return bool(guard.xreplace({key: sympy.Integer(value) for key, value in values.items()}))
    except (ZeroDivisionError, AssertionError):
        return False


def _agrees(trace: Trace, call: FlatCall, tensors: list[torch.Tensor]) -> bool:
    if trace.results_of_kind(OutputKind.USER_INPUT_MUTATION):
        return False  # Running it would change its inputs.
    specs = trace.program.graph_signature.input_specs
    weights = [trace.state(spec.target) for spec in specs if spec.kind != InputKind.USER_INPUT]
    changed = [name for name in trace.states() if name not in trace.carried]
    try:
        tensors = [*tensors, *trace.carried.values()]
        # Both sides draw the same random numbers, and the user's generator stays where it was.
        with torch.random.fork_rng(devices=[]):
            values = trace.program.graph_module(*weights, *tensors)
        traced = dict(zip([*changed, *trace.output_names, *trace.carried], values, strict=True))
        with torch.random.fork_rng(devices=[]):
            # A size that the graph returns, such as a cache's length, is a plain number in eager.
            returned = call.run(tensors, (torch.Tensor, int, float))
        eager = {k: v for k, v in returned.items() if k in traced or isinstance(v, torch.Tensor)}
        torch.testing.assert_close(traced, eager, rtol=1e-4, atol=1e-4, equal_nan=True)
    except Exception:
        return False
    return True


def _guard_message(guard: Scalar, symbols: Mapping[Any, str]) -> str:
    names = {str(symbol): name for symbol, name in symbols.items()}
    text = re.sub(r"\w+", lambda word: names.get(word[0], word[0]), str(guard))
    return f"the module was traced only for sizes where {text}".replace("{", "(").replace("}", ")")
