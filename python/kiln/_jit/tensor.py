"""The values of a kernel: tensors of numbers, and tensors of pointers.

Tiles in the IR are matrices. A tensor's first `row_axes` axes make up the rows of its tile, and the
others its columns. So a vector is a row or, as a reduction along rows leaves it, a column.
"""

import math
import struct
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, Any, NamedTuple

from kiln._jit import types
from kiln._jit.affine import Affine, Bounds, Shape
from kiln._jit.emitter import Buffer, Index, emit

_NOT_FINITE = {
    "f16": (0x7C00, 0x7E00),
    "bf16": (0x7F80, 0x7FC0),
    "f32": (0x7F800000, 0x7FC00000),
    "f64": (0x7FF << 52, 0xFFF << 51),
    "f8E4M3FN": (0x7F, 0x7F),
}
"""The bits of infinity and of NaN."""


def _get_operation(name: str) -> Any:
    return getattr(import_module("kiln.language"), name)


class Value:
    """`x.f(...)` is `tl.f(x, ...)`."""

    shape: Shape
    dtype: types.dtype

    if TYPE_CHECKING:
        # `arithmetic` defines the operators.
        def _binary(self, other: Any) -> Any: ...
        def _unary(self) -> Any: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary
        __and__ = __or__ = __xor__ = __lshift__ = __rshift__ = _binary
        __lt__ = __le__ = __gt__ = __ge__ = _binary
        __neg__ = __invert__ = _unary

        def __eq__(self, other: object) -> Any: ...
        def __hash__(self) -> int: ...

    def __getattr__(self, name: str) -> Callable[..., Any]:
        operation = "cast" if name == "to" else name
        if name.startswith("_") or not hasattr(import_module("kiln.language"), operation):
            raise AttributeError(f"{self} has no attribute '{name}'")
        return partial(_get_operation(operation), self)

    def __getitem__(self, key: Any) -> Any:
        result = self
        for axis, part in enumerate(key if isinstance(key, tuple) else (key,)):
            if part is None:
                result = _get_operation("expand_dims")(result, axis)
            elif not isinstance(part, slice) or part != slice(None):
                raise IndexError(f"{self} takes a `:` for each axis and `None`, and no other index")
        return result

    def __bool__(self) -> bool:
        raise TypeError(f"{self} is not known when the kernel is compiled")

    def __repr__(self) -> str:
        return f"{self.dtype}{list(self.shape)}" if self.shape else f"a scalar of {self.dtype}"

    @property
    def type(self) -> types.dtype | types.block_type:
        return types.block_type(self.dtype, self.shape) if self.shape else self.dtype

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    @property
    def T(self) -> Any:
        return _get_operation("trans")(self)


@dataclass(eq=False, repr=False)
class tensor(Value):
    name: str
    dtype: types.dtype
    shape: Shape = ()
    row_axes: int = 0
    constant: float | None = None
    """Every element, if that is known."""
    affine: Affine | None = None
    bounds: Bounds | None = None
    offsets: "tensor | None" = None
    """The same as indices, in a form that shows which are neighbours."""
    factors: "tuple[tensor, tensor, bool] | None" = None
    """If it is their matrix product, and whether that may round them to TF32."""
    is_position: bool = False
    """Whether it is made of `arange`s, program ids, loop counters and constants alone."""

    @property
    def matrix(self) -> tuple[int, int]:
        return math.prod(self.shape[: self.row_axes]), math.prod(self.shape[self.row_axes :])

    @property
    def mlir(self) -> str:
        return self.mlir_of(self.dtype)

    def mlir_of(self, element: types.dtype) -> str:
        return spell_type(element, self.matrix) if self.shape else element.mlir

    def like(self, op: str, element: types.dtype | None = None) -> "tensor":
        """Emits an op whose result has this shape."""
        return tensor(emit(op), element or self.dtype, self.shape, self.row_axes)

    def __index__(self) -> int:
        if not isinstance(self.constant, int) or self.shape:
            raise TypeError(f"{self} is not known when the kernel is compiled; use a tl.constexpr")
        return self.constant


class Argument(NamedTuple):
    """One of the tensors of a launch, and where it lies in its buffer."""

    name: str
    number: int
    buffer: Buffer
    start: Index
    length: Index


@dataclass(eq=False, repr=False)
class pointer(Value):
    """`base + offsets` elements into an argument. A loop usually changes the base alone."""

    argument: Argument
    base: tensor
    offsets: tensor
    others: tuple[Argument, ...] = ()
    choice: tensor | None = None
    """The number of the argument, if it may also be one of the `others`."""

    @property
    def targets(self) -> tuple[Argument, ...]:
        return (self.argument, *self.others)

    @property
    def shape(self) -> Shape:  # type: ignore[override]
        return self.offsets.shape

    @property
    def dtype(self) -> types.pointer_type:  # type: ignore[override]
        return types.pointer_type(self.argument.buffer.dtype)


def spell_type(element: types.dtype, matrix: tuple[int, int]) -> str:
    return f"tensor<{matrix[0]}x{matrix[1]}x{element.mlir}>"


def get_row_axes(shape: Shape) -> int:
    """The usual ones."""
    return max(len(shape) - 1, 0)


def _spell_number(number: float, element: types.dtype) -> str:
    if element.is_bool():
        return "true" if number else "false"
    if element.is_int():
        half = 1 << (element.primitive_bitwidth - 1)
        return str((int(number) + half) % (2 * half) - half)
    if element == types.float8e5:
        if math.isfinite(number):
            unit = 2.0 ** max(math.frexp(number)[1] - 3, -16)
            number = math.copysign(min(round(abs(number) / unit) * unit, 57344), number)
        return str(struct.pack("<e", number)[1])
    if math.isfinite(number):
        return f"{number:.17e}"
    infinity, nan = _NOT_FINITE[element.mlir]
    sign = (number < 0) << (element.primitive_bitwidth - 1)
    return hex(nan if math.isnan(number) else infinity | sign)


def create_constant(
    number: float, element: types.dtype, shape: Shape = (), row_axes: int | None = None
) -> tensor:
    if element.is_floating():
        number = float(number)
    elif element.is_bool():
        number = bool(number)
    elif not element.get_int_min_value() <= (number := int(number)) <= element.get_int_max_value():
        raise OverflowError(f"{number} does not fit in {element}")
    result = tensor("", element, shape, get_row_axes(shape) if row_axes is None else row_axes)
    literal = _spell_number(number, element)
    if shape:
        result.name = emit(f"arith.constant dense<{literal}> : {result.mlir}")
    else:
        result.name = emit(
            f"arith.constant {literal}" + f" : {result.mlir}" * (element.mlir != "i1")
        )
    result.constant = number
    if shape and has_indices(result):
        result.affine = Affine(int(number), (0,) * len(shape))
    return result


def to_tensor(value: Any) -> tensor:
    value = types.unwrap(value)
    if isinstance(value, tensor):
        return value
    if isinstance(value, int | float):
        return create_constant(value, types.type_of_number(value))
    raise TypeError(f"expected a number or a tensor of numbers, not {value!r}")


def has_indices(value: tensor) -> bool:
    """Whether its arithmetic is taken not to overflow."""
    return value.dtype in (types.int32, types.int64, types.index)


def to_index(scalar: tensor) -> Index:
    if isinstance(scalar.constant, int):
        return (int(scalar.constant) + 2**63) % 2**64 - 2**63
    if scalar.dtype == types.index:
        return scalar.name
    op = "index_castui" if scalar.dtype.is_int_unsigned() else "index_cast"
    return emit(f"arith.{op} {scalar.name} : {scalar.mlir} to index")


def from_index(value: Index, element: types.dtype = types.index) -> tensor:
    if isinstance(value, int):
        return create_constant(value, element)
    if element != types.index:
        value = emit(f"arith.index_cast {value} : index to {element.mlir}")
    return tensor(value, element)
