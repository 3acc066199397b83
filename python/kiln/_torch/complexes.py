"""Complex tensors, which the compiler never sees.

While a graph is lowered, one is a real and an imaginary tensor. As an input, a result or a weight
it is one tensor of pairs: it has a last dimension of 2, as `torch.view_as_real` gives it.
"""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from kiln._dlpack import is_on_host
from kiln._errors import Error
from kiln._model import Model
from kiln._torch import nodes, tensors
from kiln._torch.builder import Builder, Tensor
from kiln._torch.types import TensorType, type_of


@dataclass(frozen=True, eq=False)
class Complex:
    real: Tensor
    imag: Tensor
    pairs: Tensor | None = None
    """The same numbers, if they are at hand in that form."""

    def map(self, step: Callable[[Tensor], Tensor]) -> "Complex":
        return Complex(step(self.real), step(self.imag))

    def __add__(self, other: "Complex") -> "Complex":
        return Complex(self.real + other.real, self.imag + other.imag)

    def __sub__(self, other: "Complex") -> "Complex":
        return Complex(self.real - other.real, self.imag - other.imag)

    def __mul__(self, other: "Complex") -> "Complex":
        return multiply(Tensor.__mul__, self, other)


def multiply(product: Callable[[Tensor, Tensor], Tensor], a: Complex, b: Complex) -> Complex:
    """Extends a product of real tensors, such as a matmul, to complex ones."""
    return Complex(
        product(a.real, b.real) - product(a.imag, b.imag),
        product(a.real, b.imag) + product(a.imag, b.real),
    )


def is_complex(example: Any) -> bool:
    return isinstance(example, torch.Tensor) and example.is_complex()


def is_involved(node: Node) -> bool:
    """Whether a node reads or makes a complex tensor."""
    return any(
        x.is_complex() for each in (node, *node.all_input_nodes) for x in nodes.tensors(each)
    )


def stored_type(type: TensorType) -> TensorType:
    return TensorType((*type.shape, 2), type.dtype.to_real()) if type.dtype.is_complex else type


def from_pairs(g: Builder, pairs: Tensor) -> Complex:
    if pairs.rank == 1:
        real, imag = (g.reshape(g.slice(pairs, 0, part, 1), ()) for part in (0, 1))
        return Complex(real, imag, pairs)
    # A kernel reads a strided slice in place, but not one that is reshaped afterwards.
    axis, length = pairs.rank - 2, pairs.shape[-2]
    numbers = g.reshape(pairs, (*pairs.shape[:axis], 2 * length))
    real, imag = (g.slice(numbers, axis, part, length, 2) for part in (0, 1))
    return Complex(real, imag, pairs)


def to_pairs(g: Builder, z: Complex) -> Tensor:
    if z.pairs is not None:
        return z.pairs
    # Joining the parts along a last dimension of 2 would use two lanes of each vector.
    shape = z.real.shape or (1,)
    axis, length = len(shape) - 1, shape[-1]
    halves = g.concat([g.reshape(z.real, shape), g.reshape(z.imag, shape)], axis)
    order = g.reshape(g.transpose(g.iota(2, length), [1, 0]), [2 * length])
    return g.reshape(g.gather(halves, order, axis), (*z.real.shape, 2))


def load(g: Builder, stored: Tensor, type: TensorType, order: Iterable[int] = ()) -> Any:
    """The value of `type` that `stored` holds, with its axes then put in `order`."""
    return permute(g, from_pairs(g, stored) if type.dtype.is_complex else stored, order)


def load_weight(g: Builder, tensor: torch.Tensor) -> Any:
    type = type_of(tensor)
    return load(g, g.weight(_as_pairs(tensor.cpu()) if tensor.is_complex() else tensor), type)


def load_state(g: Builder, name: str, initial: torch.Tensor) -> Any:
    type = type_of(initial)
    return load(
        g, g.state_from(name, _as_pairs(initial) if initial.is_complex() else initial), type
    )


def store(g: Builder, value: Tensor | Complex, order: Iterable[int] = ()) -> Tensor:
    value = permute(g, value, order)
    return to_pairs(g, value) if isinstance(value, Complex) else value


def pack(g: Builder, values: list[Any]) -> list[Any]:
    """Nested values as they enter or leave a branch or loop, which carries pairs."""
    return list(torch.utils._pytree.tree_map_only(Complex, lambda z: to_pairs(g, z), values))


def unpack(g: Builder, value: Any, example: Any) -> Any:
    return from_pairs(g, value) if is_complex(example) else value


def permute(g: Builder, value: Any, order: Iterable[int]) -> Any:
    if (order := list(order)) == sorted(order):
        return value
    if isinstance(value, Complex):
        return value.map(lambda part: g.transpose(part, order))
    return g.transpose(value, order)


def conform(z: Complex, type: TensorType, fit: Callable[[Tensor, TensorType], Tensor]) -> Any:
    """`z` as a value of `type`, which may be real. `fit` does the same for a real tensor."""
    part = TensorType(type.shape, type.dtype.to_real())
    real, imag = fit(z.real, part), fit(z.imag, part)
    if not type.dtype.is_complex:
        return real | imag if type.dtype == torch.bool else real
    return Complex(real, imag, z.pairs if real.value is z.real.value else None)


def _as_pairs(tensor: torch.Tensor) -> torch.Tensor:
    return torch.view_as_real(tensor.resolve_conj().contiguous())


class ComplexEdges:
    """Runs a model on tensors, of which those that were traced as complex cross as pairs."""

    def __init__(self, inputs: Mapping[str, Node], results: Iterable[Node]) -> None:
        self._inputs = [name for name, node in inputs.items() if is_complex(nodes.example(node))]
        self._results = [i for i, node in enumerate(results) if is_complex(nodes.example(node))]

    def __bool__(self) -> bool:
        return bool(self._inputs or self._results)

    def to_pairs(self, inputs: Mapping[str, Any]) -> Mapping[str, Any]:
        for name in self._inputs:
            z: Any = inputs.get(name)
            z = torch.from_dlpack(z) if not torch.is_tensor(z) and is_on_host(z) else z
            if not is_complex(z):
                raise Error(f"input '{name}' must be a complex tensor, as its example is")
            inputs = {**inputs, name: _as_pairs(z)}
        return inputs

    def run(self, model: Model, inputs: Mapping[str, Any]) -> list[torch.Tensor]:
        results = tensors.run(model, self.to_pairs(inputs))
        for position in self._results:
            pairs = results[position]
            # NumPy gives an empty array strides that a complex view cannot have.
            pairs = pairs if pairs.numel() else pairs.new_empty(pairs.shape)
            results[position] = torch.view_as_complex(pairs)
        return results
