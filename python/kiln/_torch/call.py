"""The call of a user's module as a function from tensors to tensors, with its state among them.

A tensor that `forward` replaces by another of its type is carried: it becomes one more input and
one more output. Any other change of Python state is allowed only if the next call cannot tell.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from itertools import product
from typing import Any

import torch
from torch.export import ExportedProgram
from torch.export.graph_signature import InputKind, OutputKind
from torch.fx import Node
from torch.overrides import TorchFunctionMode

from kiln._torch import nodes
from kiln._torch.hidden_state import GLOBAL_GENERATORS, refuse_change
from kiln._torch.snapshot import Path, Snapshot, describe
from kiln._torch.structure import LEAVES, Kinds, Structure
from kiln._torch.subgraphs import decompose
from kiln._torch.tensors import overlap
from kiln._torch.types import UnsupportedError, have_one_type

Tensors = list[torch.Tensor]


@dataclass
class FlatCall:
    module: torch.nn.Module
    arguments: dict[str, Structure]
    positional: int
    carried: dict[Path, torch.Tensor] = field(default_factory=dict)
    """The first value of each. They follow the arguments' tensors, and the results'."""
    results: Structure = field(init=False)
    output_names: list[str] = field(init=False)
    _changes: dict[Path, bool] = field(init=False)
    """What the last trace changed, and whether that could be carried."""
    _written: list[Path] = field(init=False)
    """What it changed in place."""

    def export(self, tensors: Tensors, dynamic: Any = None) -> ExportedProgram:
        return _export(self.module, self._trace, tensors, dynamic)

    def run(self, tensors: Tensors, kinds: Kinds) -> dict[str, Any]:
        """The results and the next state, by name. The module's own state stays as it was."""
        copies = self._copy_written()
        with self._isolated(tensors, copies):
            _, outputs, after = self._call(tensors, kinds)
        return outputs | {describe(path): after.leaves[path] for path in (*copies, *self.carried)}

    def choose_state(self, tensors: Tensors) -> bool:
        """Looks at what the last export changed. Returns whether anything is now carried."""
        changes = self._changes
        if not (changes or self._written):
            return False
        values = _get_tensors(self._take_snapshot())
        _check_apart([path for path in self._written if path in values], values)
        if not changes or self._repeats(tensors):
            return False
        self.carried = {
            path: values[path].detach().clone(memory_format=torch.contiguous_format)
            for path, can_carry in changes.items()
            if can_carry and path in values
        }
        others = [path for path in changes if path not in self.carried]
        if others and not (self.carried and self._repeats([*tensors, *self.carried.values()])):
            raise refuse_change(describe(others[0]))
        return True

    def _trace(self, tensors: Tensors) -> list[Any]:
        with self._isolated(tensors) as before:
            versions = _get_versions(before)
            with _WriteGuard(_get_tensors(before)):
                self.results, outputs, after = self._call(tensors)
            self._written = [p for p, now in _get_versions(before).items() if now != versions[p]]
            self._changes = {
                path: have_one_type(before.leaves.get(path), after.leaves.get(path))
                for path in before.find_changes(after)
            }
        self.output_names = list(outputs)
        return [*outputs.values(), *(after.leaves[path] for path in self.carried)]

    def _copy_written(self) -> dict[Path, torch.Tensor]:
        values = _get_tensors(self._take_snapshot())
        return {path: values[path].detach().clone() for path in self._written if path in values}

    def _take_snapshot(self, substitutes: Mapping[Path, Any] | None = None) -> Snapshot:
        return Snapshot({"self": self.module, **GLOBAL_GENERATORS}, substitutes)

    @contextmanager
    def _isolated(self, tensors: Tensors, copies: Mapping[Path, Any] = {}) -> Iterator[Snapshot]:
        state = tensors[len(tensors) - len(self.carried) :]
        snapshot = self._take_snapshot(dict(zip(self.carried, state, strict=True)) | dict(copies))
        try:
            yield snapshot
        finally:
            snapshot.restore()

    def _call(
        self, tensors: Tensors, kinds: Kinds = LEAVES
    ) -> tuple[Structure, dict[str, Any], Snapshot]:
        leaves = iter(tensors)
        named = {key: structure.build(leaves) for key, structure in self.arguments.items()}
        values, given = list(named.items()), Snapshot({"arguments": named})
        # A layer would notice its new weights by itself, but in a branch or loop it may not.
        for layer in self.module.modules():
            if isinstance(layer, torch.nn.RNNBase):
                layer._update_flat_weights()
        try:
            args = (value for _, value in values[: self.positional])
            result = self.module(*args, **dict(values[self.positional :]))
            structure, outputs = flatten_results(result, kinds)
            _check_arguments(given, Snapshot({"arguments": named}), [*tensors, *outputs.values()])
            return structure, outputs, self._take_snapshot()
        finally:
            given.restore()

    def _repeats(self, tensors: Tensors) -> bool:
        """Whether a second call computes what a first one would, and leaves the same state.

        Then every call does. So it is with a table that is filled on demand, a weight that a hook
        derives, or an activation that is kept only for inspection.
        """
        # What is only changed in place is state already, so each call gets a copy as an input.
        written = {p: x for p, x in self._copy_written().items() if p not in self._changes}
        tensors, is_steady = [*written.values(), *tensors], False

        def call_twice(both: Tensors) -> list[Any]:
            nonlocal is_steady
            a, b = both[: len(tensors)], both[len(tensors) :]
            with self._isolated(a, dict(zip(written, a, strict=False))) as start:
                structure, first, once = self._call(a[len(written) :])
                with self._isolated(b, dict(zip(written, b, strict=False))):
                    again, second, twice = self._call(b[len(written) :])
            changed = {*start.find_changes(once), *once.find_changes(twice)}
            held = [p for p in changed if have_one_type(once.leaves.get(p), twice.leaves.get(p))]
            # A library may draw a number that only training uses, so only the results can tell.
            draws = [(name,) for name in GLOBAL_GENERATORS]
            is_steady = set(once.find_changes(twice)) <= {*held, *draws} and (
                structure.match(again.build(iter(second.values()))) is not None
            )
            if not is_steady:
                return []
            return [
                value
                for outputs, state in ((first, once), (second, twice))
                for value in (*outputs.values(), *(state.leaves[path] for path in held))
            ]

        program = _export(self.module, call_twice, [x.clone() for x in (*tensors, *tensors)])
        return is_steady and _halves_agree(decompose(program, {}))


def flatten_results(value: Any, kinds: Kinds = LEAVES) -> tuple[Structure, dict[str, Any]]:
    leaves: dict[str, Any] = {}
    structure = Structure(value, leaves, kinds=kinds)
    return structure, {
        key if key and not key[0].isdigit() else f"output{key}": leaf
        for key, leaf in leaves.items()
    }


class _Root(torch.nn.Module):
    """What is exported. It keeps no notes itself, as `torch.export` would undo them."""

    def __init__(self, module: torch.nn.Module, call: Callable[[Tensors], list[Any]]) -> None:
        super().__init__()
        self.add_module(nodes.ROOT, module)
        self.call = call

    def forward(self, tensors: Tensors) -> list[Any]:
        return self.call(tensors)


def _export(
    module: torch.nn.Module,
    call: Callable[[Tensors], list[Any]],
    tensors: Tensors,
    dynamic: Any = None,
) -> ExportedProgram:
    return torch.export.export(_Root(module, call), (tensors,), dynamic_shapes=dynamic)


def _check_arguments(before: Snapshot, after: Snapshot, known: Sequence[Any]) -> None:
    """The caller's containers are never changed, so nothing may be found only there."""
    for path in before.find_changes(after):
        value = after.leaves.get(path)
        if isinstance(value, torch.Tensor) and not any(value is tensor for tensor in known):
            raise UnsupportedError(
                f"it stores a tensor in its argument '{describe(path[1:])}', "
                "which a compiled model cannot do; return the tensor"
            )


# Writes that tracing would lose


def _get_tensors(state: Snapshot) -> dict[Path, torch.Tensor]:
    leaves = state.leaves.items()
    return {path: x for path, x in leaves if torch.is_tensor(x) and x.layout == torch.strided}


def _get_versions(state: Snapshot) -> dict[Path, int]:
    return {path: x._version for path, x in _get_tensors(state).items() if not x.is_inference()}


def _check_apart(written: Sequence[Path], values: Mapping[Path, torch.Tensor]) -> None:
    """The model's copy of a tensor shares nothing with its copy of another."""
    for path, other in product(written, values):
        if path != other and overlap(values[path], values[other]):
            raise UnsupportedError(
                f"it changes '{describe(path)}' in place, which shares its memory with "
                f"'{describe(other)}'; keep one of them, and derive the other in forward"
            )


class _WriteGuard(TorchFunctionMode):
    """Stops such a write before it reaches the user's own tensor."""

    def __init__(self, tensors: Mapping[Path, torch.Tensor]) -> None:
        super().__init__()
        self._untraced = {
            x.untyped_storage(): path for path, x in tensors.items() if _is_untraced(x)
        }

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        name = getattr(function, "__name__", "")
        is_data = name == "__set__" and function.__self__ is torch.Tensor.data
        if is_data and args[1] is not args[0]:
            raise UnsupportedError(
                "it assigns to a tensor's .data; use copy_, or assign the tensor"
            )
        is_in_place = name == "__setitem__" or (name.endswith("_") and not name.endswith("__"))
        target: Any = args[0] if is_in_place and args else None
        if _is_untraced(target) and (path := self._untraced.get(target.untyped_storage())):
            raise UnsupportedError(
                f"it changes '{describe(path)}' in place; register that tensor as a buffer"
            )
        return function(*args, **kwargs or {})


def _is_untraced(x: Any) -> bool:
    """Parameters, buffers and inputs are fake while they are traced. Other tensors are real."""
    return type(x) in (torch.Tensor, torch.nn.Parameter) and x.layout == torch.strided


# Comparing two calls in one graph


def _halves_agree(program: ExportedProgram) -> bool:
    """Whether the two halves of the outputs are one function of their halves of the inputs."""
    signature, graph = program.graph_signature, program.graph
    specs = dict(zip(graph.find_nodes(op="placeholder"), signature.input_specs, strict=True))
    inputs = [node for node, spec in specs.items() if spec.kind == InputKind.USER_INPUT]
    results = zip(graph.output_node().args[0], signature.output_specs, strict=True)
    outputs = [value for value, spec in results if spec.kind == OutputKind.USER_OUTPUT]
    # Each call has its own copy of a tensor that the code spells out.
    literals = {
        node: (nodes.example(node).dtype, str(program.constants[spec.target].tolist()))
        for node, spec in specs.items()
        if (spec.target or "").startswith("lifted_tensor")
    }
    numbers: dict[Any, str] = {}

    def number(own: Sequence[Node], values: Sequence[Any]) -> Any:
        """Gives equal expressions equal numbers."""
        known = literals | {node: position for position, node in enumerate(own)}
        forms: dict[Node, str] = {}
        for node in graph.nodes:
            form = known.get(node, _spell(node, forms))
            forms[node] = numbers.setdefault(form, f"%{len(numbers)}")
        return torch.fx.map_arg(values, forms.__getitem__)

    middle, half = len(inputs) // 2, len(outputs) // 2
    if set(_find_draws(outputs[:half])) & set(_find_draws(outputs[half:])):
        return False  # The first call has kept random numbers for the second.
    return bool(number(inputs[:middle], outputs[:half]) == number(inputs[middle:], outputs[half:]))


def _find_draws(values: Sequence[Any]) -> list[Node]:
    """The nodes that draw the random numbers on which `values` depend."""
    pending, seen = [value for value in values if isinstance(value, Node)], set()
    while pending:
        if (node := pending.pop()) not in seen:
            seen.add(node)
            pending += node.all_input_nodes
    return sorted(n for n in seen if any(map(nodes.is_random, (n, *nodes.walk_into(n)))))


def _spell(node: Node, forms: Mapping[Node, str]) -> Any:
    if node.op != "call_function":
        return node.target
    args, kwargs = torch.fx.map_arg((node.args, node.kwargs), forms.__getitem__)
    name = node.target.__name__.partition(".")[0]
    if name.endswith("_like") or name.startswith("new_"):
        result = nodes.example(node)
        args = result.shape, result.dtype, *args[1:]  # Only the operand's type is read.
    return node.target, repr((args, kwargs))
