"""Computes PyTorch's symbolic numbers when the model runs.

Integer arithmetic becomes `arith` on index values, which the compiler can reason about. Anything
else, such as a square root of a size, is computed on tensors of rank 0.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import reduce
from typing import Any

import sympy
import torch
from torch.utils._sympy.functions import FloorDiv

from kiln._compiler import DYNAMIC, Type, Value
from kiln._torch.ir import Function
from kiln._torch.types import Scalar, Size, UnsupportedError, expression, is_static
from kiln._torch.types import scalar_dtype as dtype_of
from kiln._torch.values import Tensor, TensorOps

_INDEX_OPS = {
    "Add": "addi",
    "Mul": "muli",
    "FloorDiv": "floordivsi",
    "CleanDiv": "floordivsi",
    "Min": "minsi",
    "Max": "maxsi",
}
_FLOAT_OPS = {
    "Add": "add",
    "Mul": "mul",
    "IntTrueDiv": "div",
    "FloatTrueDiv": "div",
    "Pow": "pow",
    "FloatPow": "pow",
    "PowByNatural": "pow",
    "Min": "min",
    "Max": "max",
}
_FLOAT_FUNCTIONS = {
    "FloorToInt": "math floor",
    "floor": "math floor",
    "CeilToInt": "math ceil",
    "ceiling": "math ceil",
    "RoundToInt": "math round",
    "Abs": "abs",
    **{f"OpaqueUnaryFn_{name}": name for name in ("sqrt", "exp", "log", "tanh")},
    **{f"OpaqueUnaryFn_{name}": f"math {name}" for name in ("sin", "cos", "tan")},
}
_RELATIONS = {"==": "eq", "!=": "ne", "<": "lt", "<=": "le", ">": "gt", ">=": "ge"}


class Sizes:
    def __init__(self, builder: TensorOps, ir: Function) -> None:
        self._builder, self._ir = builder, ir
        self._bool = self._ir.type(torch.bool)
        self._dimensions: dict[Size, tuple[Tensor, int]] = {}
        self._tensors: dict[Scalar, Tensor] = {}
        self._indices: dict[Size, Value] = {}

    def knows(self, size: Size) -> bool:
        return size in self._dimensions or size in self._tensors or size in self._indices

    def can_compute(self, size: Size) -> bool:
        return all(map(self.knows, sympy.sympify(size).free_symbols))

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Afterwards forgets what it has learned, as the values of a block end with it."""
        known = dict(self._dimensions), dict(self._tensors), dict(self._indices)
        try:
            yield
        finally:
            self._dimensions, self._tensors, self._indices = known

    def name(self, index: Value) -> Size:
        """A new symbol for an index value."""
        symbol = sympy.Dummy(integer=True)
        self._indices[symbol] = index
        return symbol

    def define(self, symbol: Size, size: Size) -> None:
        if not self.knows(symbol):
            self._indices[symbol] = self.index(size)

    def bind_dimension(self, size: Size, tensor: Tensor, axis: int) -> None:
        if not is_static(size) and not self.knows(size):
            self._dimensions[size] = (tensor, axis)

    def bind_value(self, number: Scalar, tensor: Tensor) -> None:
        """Makes `number` stand for the only element of `tensor`."""
        self._tensors.setdefault(number, self._builder.reshape(tensor, ()))

    def read(self, tensor: Tensor) -> Size:
        """A new symbol for the only element of an integer tensor."""
        symbol = sympy.Dummy(integer=True)
        self.bind_value(symbol, tensor)
        return symbol

    def mixed(self, sizes: Iterable[Size]) -> tuple[list[Value], list[int]]:
        """A list of sizes as ops take it: the dynamic ones, and all with a mark for those."""
        sizes = list(map(expression, sizes))
        dynamic = [self.index(size) for size in sizes if not is_static(size)]
        return dynamic, [int(size) if is_static(size) else DYNAMIC for size in sizes]

    def index(self, size: Size) -> Value:
        size = expression(size)
        if size not in self._indices:
            self._indices[size] = self._compute_index(size)
        return self._indices[size]

    def tensor(self, number: Scalar, dtype: torch.dtype) -> Tensor:
        """The value of a symbolic number, with rank 0."""
        g = self._builder
        if number in self._tensors:
            return g.cast(self._tensors[number], dtype)
        if dtype_of(number) == torch.float64:
            return g.cast(self._compute_float(number), dtype)
        if dtype_of(number) == torch.bool:
            number = sympy.Piecewise((1, number), (0, True))
        dynamic, static = self.mixed([number])
        vector = g.apply("sizes", [dynamic], (1,), torch.int64, static_sizes=static)
        return g.cast(g.reshape(vector, ()), dtype)

    def require(self, condition: Scalar, message: str, *values: Size) -> None:
        """Ends the run unless `condition` holds. In `message`, `{0}` is the first of `values`."""
        if expression(condition) is not True:
            operands = [self.condition(condition), *map(self.index, values)]
            self._ir.op("kiln.assert", operands, [], message=message)

    def _compute_index(self, size: Size) -> Value:
        g, index = self._builder, self._ir.index
        if is_static(size):
            return self._constant(size, index)
        if size in self._dimensions:
            tensor, axis = self._dimensions[size]
            return self._ir.op("tensor.dim", [tensor.value, self.index(axis)], [index])[0]
        name, operands = type(size).__name__, size.args
        if name in ("Pow", "PowByNatural") and operands[1].is_Integer and operands[1] > 0:
            name, operands = "Mul", [operands[0]] * int(operands[1])
        if name in _INDEX_OPS and all(operand.is_integer for operand in operands):
            return self._fold(_INDEX_OPS[name], map(self.index, operands), index)
        if name in ("Opaque", "Identity"):
            return self.index(operands[0])
        if name in ("Mod", "PythonMod"):
            return self.index(operands[0] - FloorDiv(*operands) * operands[1])
        if name == "Piecewise":
            (chosen, condition), *rest = operands
            choices = self.index(chosen), self.index(sympy.Piecewise(*rest))
            return self._ir.op("arith.select", [self.condition(condition), *choices], [index])[0]
        if (quotient := _as_quotient(size)) is not None:
            return self.index(quotient)
        value = g.cast(self._tensors.get(size) or self._compute_float(size), torch.int64)
        extracted = self._ir.op("tensor.extract", [value.value], [self._ir.type(value.dtype)])
        return self._ir.op("arith.index_cast", extracted, [index])[0]

    def _compute_float(self, number: Scalar) -> Tensor:
        g, name = self._builder, type(number).__name__
        if number.is_Symbol:
            raise UnsupportedError(f"the number {number} cannot be derived from the inputs")
        if name not in (*_FLOAT_OPS, *_FLOAT_FUNCTIONS, "ToFloat", "TruncToInt"):
            raise UnsupportedError(f"the size expression {number} is not supported")
        operands = [g.scalar(operand, torch.float64) for operand in number.args]
        if name in _FLOAT_OPS:
            return reduce(lambda a, b: g.binary(_FLOAT_OPS[name], a, b), operands)
        if name in _FLOAT_FUNCTIONS:
            return g.unary(_FLOAT_FUNCTIONS[name], operands[0])
        return g.cast(operands[0], torch.int64) if name == "TruncToInt" else operands[0]

    def condition(self, condition: Scalar) -> Value:
        g = self._builder
        if isinstance(constant := expression(condition), bool):
            return self._constant(constant, self._bool)
        if isinstance(condition, sympy.And | sympy.Or):
            op = "andi" if isinstance(condition, sympy.And) else "ori"
            return self._fold(op, map(self.condition, condition.args), self._bool)
        if isinstance(condition, sympy.Not):
            return self._fold("xori", map(self.condition, [condition.args[0], True]), self._bool)
        if not isinstance(condition, sympy.Rel):
            raise UnsupportedError(f"the condition {condition} is not supported")
        relation = _RELATIONS[condition.rel_op]
        if not all(side.is_integer for side in condition.args):
            sides = (g.scalar(side, torch.float64) for side in condition.args)
            return self.condition(self.read(g.compare(relation, *sides)) > 0)
        predicate = relation if relation in ("eq", "ne") else f"s{relation}"
        return self._fold("cmpi", map(self.index, condition.args), self._bool, predicate=predicate)

    def _constant(self, value: int, type: Type) -> Value:
        return self._ir.op("arith.constant", [], [type], value=self._ir.number(value, type))[0]

    def _fold(self, op: str, values: Iterable[Value], type: Type, **attributes: str) -> Value:
        return reduce(
            lambda *pair: self._ir.op(f"arith.{op}", pair, [type], **attributes)[0], values
        )


def _as_quotient(size: Size) -> Size | None:
    """A rounded multiple of sizes, such as `int(0.5 * height)`, as an integer division."""
    name = type(size).__name__
    if name not in ("FloorToInt", "floor", "CeilToInt", "ceiling", "TruncToInt"):
        return None
    # One division rounds correctly, but its result is no longer exact for further arithmetic.
    number = size.args[0]
    is_division = type(number).__name__ == "IntTrueDiv"
    exact = number.args[0] / number.args[1] if is_division else _as_rational(number)
    top, bottom = sympy.fraction(sympy.together(exact))
    if not (top.is_integer and bottom.is_integer) or (
        name == "TruncToInt" and not (top * bottom).is_nonnegative
    ):
        return None
    return -FloorDiv(-top, bottom) if name in ("CeilToInt", "ceiling") else FloorDiv(top, bottom)


def _as_rational(number: Any) -> Any:
    """Removes the floats from `number` wherever their arithmetic is exact."""
    name = type(number).__name__
    if number.is_Float and sympy.Rational(number).q <= 2**16:
        return sympy.Rational(number)
    if name in ("Add", "Mul"):
        return number.func(*map(_as_rational, number.args))
    if name == "IntTrueDiv" and number.args[1].is_Integer and int(number.args[1]).bit_count() == 1:
        return number.args[0] / number.args[1]
    return number.args[0] if name == "ToFloat" else number
