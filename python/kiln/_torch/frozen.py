"""Compiles the weights of a `torch.compile` graph as constants, for as long as they stay the same.

Only constants can be folded, packed ahead of time or quantised. One graph serves every module of a
class, so each module is known by where its first weight lies.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from kiln._torch import nodes
from kiln._torch.fingerprints import get_fingerprint
from kiln._torch.tensors import hash_memory, measure_span

Run = Callable[..., list[Any]]
Compile = Callable[[Mapping[Node, torch.Tensor]], Run]
"""Takes the inputs that become constants. Its result takes the others."""

STEADY_CALLS = 32
"""Weights that have changed are compiled again after so many calls without a change. Until then
they are inputs, so a training loop does not compile at every step."""


def find_filters(inputs: Sequence[Node], members: Collection[Node], own: set[Node]) -> list[Node]:
    """Those of the module's `own` tensors that are worth reading once more in each call.

    A convolution gains from constant filters and from the batch norm that folds into them. A
    product does as well with its matrix as an input, and then needs no copy of it.
    """
    if not any(node.target is torch.ops.aten.convolution.default for node in members):
        return []

    def suits(x: Any) -> bool:
        is_dense = isinstance(x, torch.Tensor) and x.layout == torch.strided
        return is_dense and x.is_cpu and x.is_floating_point() and x.dim() != 2

    examples = {node: nodes.example(node) for node in inputs if node in own}
    return [node for node, x in examples.items() if suits(x) and not free_symbols(x)]


@dataclass
class _Build:
    digest: object
    calls_to_wait: int = 0
    run: Run | None = None


class _Builds:
    """One for each module. A weak reference to a tensor would make `swap_tensors` refuse it."""

    def __init__(self) -> None:
        self._all: WeakKeyDictionary[torch.UntypedStorage, dict[Any, _Build]] = WeakKeyDictionary()

    def get(self, first: torch.Tensor) -> _Build | None:
        return self._all.get(first.untyped_storage(), {}).get(first.storage_offset())

    def put(self, first: torch.Tensor, build: _Build) -> _Build:
        self._all.setdefault(first.untyped_storage(), {})[first.storage_offset()] = build
        return build


def _take_snapshot(x: torch.Tensor) -> torch.Tensor:
    """A copy with the same strides. Another thread may write to `x` while the compiler reads it,
    so a build gets its digest from the copy that it is made from."""
    memory = x.detach().as_strided([measure_span(x) // x.element_size()], [1])
    return memory.to("cpu", copy=True).as_strided(x.shape, x.stride())


def freeze(inputs: Sequence[Node], weights: Sequence[Node], compile: Compile) -> Run:
    """Hashes `weights` in every call, which sees a change however it was made."""
    chosen = [inputs.index(node) for node in weights]
    others = sorted(set(range(len(inputs))) - set(chosen))
    # Dynamo checks the types, sizes and strides.
    spans = [measure_span(nodes.example(node)) for node in weights]
    builds, general = _Builds(), cache(lambda: compile({}))
    is_first = True

    def run_frozen(*values: Any) -> list[Any]:
        nonlocal is_first
        tensors = [values[i] for i in chosen]
        digest, build = hash_memory(tensors, spans), builds.get(tensors[0])
        if build is None or build.digest != digest:
            build = builds.put(tensors[0], _Build(digest, 0 if is_first else STEADY_CALLS))
            is_first = False
        if build.calls_to_wait > 0:
            build.calls_to_wait -= 1
            return general()(*values)
        if (run := build.run) is None:
            copies = dict(zip(weights, map(_take_snapshot, tensors), strict=True))
            run = compile(copies)
            builds.put(tensors[0], _Build(hash_memory(copies.values(), spans), run=run))
        return run(*(values[i] for i in others))

    return run_frozen


def freeze_parameters(inputs: Sequence[Node], compile: Compile) -> Run:
    """For the quantiser, which needs every parameter as a constant in every call."""
    builds, plain = _Builds(), cache(lambda: compile({}))

    def run_quantized(*values: Any) -> list[Any]:
        weights: dict[Node, torch.Tensor] = {
            node: value
            for node, value in zip(inputs, values, strict=True)
            if isinstance(value, torch.nn.Parameter)
        }
        if not weights:
            return plain()(*values)
        first, current = next(iter(weights.values())), [*map(get_fingerprint, weights.values())]
        build = builds.get(first)
        run = build.run if build and build.digest == current else None
        if run is None:
            copies = {node: _take_snapshot(x) for node, x in weights.items()}
            run = compile(copies)
            builds.put(first, _Build([*map(get_fingerprint, copies.values())], run=run))
        return run(*(x for x in values if not isinstance(x, torch.nn.Parameter)))

    return run_quantized
