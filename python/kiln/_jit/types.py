"""Element types, compile-time values, and Triton's rules of promotion."""

import math
import operator
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple

_FLOAT_FIELDS = {
    "fp8e4nv": (3, 7),
    "fp8e5": (2, 15),
    "fp16": (10, 15),
    "bf16": (7, 127),
    "fp32": (23, 127),
    "fp64": (52, 1023),
}


@dataclass(frozen=True, repr=False)
class dtype:
    name: str
    mlir: str
    """The type in a kernel, where integers have no sign."""
    primitive_bitwidth: int

    def __repr__(self) -> str:
        return self.name

    @property
    def scalar(self) -> "dtype":
        return self

    @property
    def itemsize(self) -> int:
        return (self.primitive_bitwidth + 7) // 8

    @property
    def int_bitwidth(self) -> int:
        return self.primitive_bitwidth

    @property
    def stored(self) -> str:
        """The type in a buffer."""
        return "i8" if self.is_bool() else self.mlir

    @property
    def fp_mantissa_width(self) -> int:
        return _FLOAT_FIELDS[self.name][0]

    @property
    def exponent_bias(self) -> int:
        return _FLOAT_FIELDS[self.name][1]

    def is_floating(self) -> bool:
        return self.name.startswith(("fp", "bf"))

    def is_int(self) -> bool:
        return not self.is_floating() and not self.is_ptr()

    def is_bool(self) -> bool:
        return self.name == "int1"

    def is_int_unsigned(self) -> bool:
        return self.name.startswith("uint") or self.is_bool()

    def is_int_signed(self) -> bool:
        return self.is_int() and not self.is_int_unsigned()

    def is_fp8(self) -> bool:
        return self.name.startswith("fp8")

    def is_fp16(self) -> bool:
        return self.name == "fp16"

    def is_bf16(self) -> bool:
        return self.name == "bf16"

    def is_fp32(self) -> bool:
        return self.name == "fp32"

    def is_fp64(self) -> bool:
        return self.name == "fp64"

    def is_standard_floating(self) -> bool:
        return self.is_floating() and not self.is_fp8()

    def is_block(self) -> bool:
        return False

    def is_ptr(self) -> bool:
        return isinstance(self, pointer_type)

    def get_int_min_value(self) -> int:
        return -(2 ** (self.primitive_bitwidth - 1)) if self.is_int_signed() else 0

    def get_int_max_value(self) -> int:
        return self.get_int_min_value() + (1 << self.primitive_bitwidth) - 1


class pointer_type(dtype):
    element_ty: dtype

    def __init__(self, element_ty: dtype, address_space: int = 1, const: bool = False) -> None:
        super().__init__(f"pointer<{element_ty}>", "index", 64)
        object.__setattr__(self, "element_ty", element_ty)


class block_type(NamedTuple):
    element_ty: dtype
    shape: tuple[int, ...]

    @property
    def scalar(self) -> dtype:
        return self.element_ty

    @property
    def numel(self) -> int:
        return math.prod(self.shape)

    def is_block(self) -> bool:
        return True

    def is_ptr(self) -> bool:
        return False


class const:
    """Marks a parameter as a pointer that is only read. Kiln finds that out itself."""


int1 = dtype("int1", "i1", 1)
int8, int16, int32, int64 = (dtype(f"int{bits}", f"i{bits}", bits) for bits in (8, 16, 32, 64))
uint8, uint16, uint32, uint64 = (dtype(f"uint{bits}", f"i{bits}", bits) for bits in (8, 16, 32, 64))
float16, float32, float64 = (dtype(f"fp{bits}", f"f{bits}", bits) for bits in (16, 32, 64))
bfloat16 = dtype("bf16", "bf16", 16)
float8e4nv = dtype("fp8e4nv", "f8E4M3FN", 8)
pi32_t = pointer_type(int32)
float8e5 = dtype("fp8e5", "i8", 8)
"""The upper half of a `float16`. No target converts it, so the kernel sees its bits."""
index = dtype("index", "index", 64)
"""That of offsets from a pointer, which kernels do not name."""


INTEGERS = (int1, int8, int16, int32, int64, uint8, uint16, uint32, uint64)
FLOATS = (float8e4nv, float8e5, float16, bfloat16, float32, float64)


def parse(name: str) -> dtype | None:
    """Takes `int64` or `i64`, and `float32` or `fp32`."""
    for long, short in (("bfloat", "bf"), ("float", "fp"), ("uint", "u"), ("int", "i")):
        name = name.replace(long, short)
    shorts = {t.name.replace("uint", "u").replace("int", "i"): t for t in (*INTEGERS, *FLOATS)}
    return shorts.get(name)


def get_int_dtype(bitwidth: int, signed: bool) -> dtype:
    if found := parse(f"{'i' if signed or bitwidth == 1 else 'u'}{unwrap(bitwidth)}"):
        return found
    raise ValueError(f"no integer has {bitwidth} bits")


def get_unsigned(like: dtype) -> dtype:
    return {1: int1, 8: uint8, 16: uint16, 32: uint32, 64: uint64}[like.primitive_bitwidth]


class constexpr:
    """Marks a parameter whose value is part of the kernel's code, or wraps such a global."""

    def __init__(self, value: Any) -> None:
        self.value = unwrap(value)

    def __repr__(self) -> str:
        return f"constexpr[{self.value!r}]"

    def __hash__(self) -> int:
        return hash(self.value)

    def __eq__(self, other: object) -> bool:
        return bool(self.value == unwrap(other))

    def __bool__(self) -> bool:
        return bool(self.value)

    def __index__(self) -> int:
        return operator.index(self.value)

    def __float__(self) -> float:
        return float(self.value)

    if TYPE_CHECKING:
        # `_forward` defines the operators.
        def _binary(self, other: Any) -> Any: ...

        __add__ = __sub__ = __mul__ = __truediv__ = __floordiv__ = __mod__ = _binary
        __radd__ = __rsub__ = __rmul__ = __rtruediv__ = __rfloordiv__ = __rmod__ = _binary


def unwrap(value: Any) -> Any:
    return value.value if isinstance(value, constexpr) else value


def _forward(name: str) -> None:
    apply = getattr(operator, f"__{name}__")
    setattr(constexpr, f"__{name}__", lambda self, other: apply(self.value, unwrap(other)))
    setattr(constexpr, f"__r{name}__", lambda self, other: apply(other, self.value))


for _name in ("add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "lt", "le", "gt", "ge"):
    _forward(_name)


def _define_test(name: str) -> None:
    setattr(dtype, f"is_{name}", lambda self: self.name == name)


for _type in (*INTEGERS, float8e4nv, float8e5):
    _define_test(_type.name)


def type_of_number(number: float) -> dtype:
    if isinstance(number, bool):
        return int1
    if isinstance(number, float):
        size = abs(number)
        fits = not math.isfinite(size) or size == 0 or 2**-126 <= size <= (2 - 2**-23) * 2**127
        return float32 if fits else float64
    for type in (int32, uint32, int64, uint64):
        if type.get_int_min_value() <= number <= type.get_int_max_value():
            return type
    raise OverflowError(f"{number} does not fit in 64 bits")


def promote(types: tuple[dtype, dtype], weak: tuple[bool, bool], divides: bool) -> dtype:
    """The type in which two operands meet. One that is `weak`, a Python number, takes the type of
    the other, unless that would make a float an integer, or an integer a boolean."""
    lhs, rhs = types
    if weak[0] != weak[1]:
        number, other = types if weak[0] else (rhs, lhs)
        if _get_kind(number) <= _get_kind(other):
            lhs = rhs = other
    both = {lhs, rhs}
    if float64 in both:
        return float64
    if lhs.is_floating() or rhs.is_floating():
        if divides or float32 in both:
            return float32
        if lhs == rhs:
            return lhs
        return float16 if float16 in both or (lhs.is_fp8() and rhs.is_fp8()) else float32
    if divides and lhs.is_int_signed() != rhs.is_int_signed():
        raise TypeError(f"cannot divide {lhs} by {rhs}; cast both to signed, or both to unsigned")
    return max(lhs, rhs, key=lambda t: (t == index, t.primitive_bitwidth, t.is_int_unsigned()))


def _get_kind(type: dtype) -> int:
    return 2 if type.is_floating() else 0 if type.is_bool() else 1
