"""Turns what a caller passes into the arrays that the runtime takes."""

from numbers import Integral
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from kiln import _dlpack, _runtime
from kiln._errors import Error

Input = tuple[str, int, NDArray[Any]]
"""A name, the code of an element type, and the elements."""

_NUMPY_TYPES: dict[str, np.dtype[Any]] = {
    "bool": np.dtype(bool),
    **{f"f{bits}": np.dtype(f"float{bits}") for bits in (16, 32, 64)},
    **{f"i{bits}": np.dtype(f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"u{bits}": np.dtype(f"uint{bits}") for bits in (8, 16, 32, 64)},
}
_TYPE_CODES = {dtype: _runtime.DTYPES[name] for name, dtype in _NUMPY_TYPES.items()}


def has_no_type(value: object) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, np.generic)
    return is_number or isinstance(value, list | tuple | range)


def as_array(name: str, dtype: np.dtype[Any], value: ArrayLike) -> NDArray[Any]:
    """Floats may be rounded, but no value may change in any other way."""
    given = _read_array(name, value)
    is_whole = dtype.kind in "biu"
    if given.dtype.kind == "b":
        return given.astype(dtype)
    if is_whole and given.dtype.kind == "f":
        # NumPy also reads integers as floats, if some need uint64 and others do not.
        exact = np.asarray(value, object)
        if not all(isinstance(item, Integral) for item in exact.flat):
            raise Error(f"input '{name}' must be {dtype}, not {given.dtype}")
        given = exact
    elif given.dtype.kind not in "biuf" and given.dtype != dtype:
        raise Error(f"input '{name}' must hold numbers of at most 64 bits, not {given.dtype}")
    with np.errstate(all="ignore"):
        if is_whole:
            low, high = _get_range(dtype)
            lost = (given < low) | (given > high)
        else:
            lost = np.isfinite(given) & ~np.isfinite(given.astype(dtype))
    if np.any(lost):
        first = given[lost].flat[0]
        raise Error(f"input '{name}' has the type {dtype}, which cannot hold {first}")
    return given.astype(dtype)


def _get_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    return (0, 1) if dtype.kind == "b" else (np.iinfo(dtype).min, np.iinfo(dtype).max)


def numpy_type(name: str) -> np.dtype[Any]:
    if name != "bf16":
        return _NUMPY_TYPES[name]
    try:
        import ml_dtypes
    except ImportError:
        raise Error("bfloat16 inputs and outputs need the ml_dtypes package") from None
    dtype: np.dtype[Any] = np.dtype(ml_dtypes.bfloat16)
    return dtype


def _read_array(name: str, value: ArrayLike) -> NDArray[Any]:
    try:
        return np.asarray(value, order="C")
    except (TypeError, ValueError, RuntimeError) as error:
        raise Error(f"input '{name}' is not an array: {error}") from None


def as_input(name: str, value: ArrayLike) -> Input:
    """Copies `value` only if its memory is not dense, row-major, aligned and in native order."""
    if _dlpack.is_on_host(value):
        try:
            type, bits = _dlpack.view(name, value)
            return str(name), type, np.require(bits, requirements="CA")
        except Error:
            if not hasattr(value, "__array__"):
                raise
    array = _read_array(name, value)
    if not (array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="))
    if (code := _TYPE_CODES.get(array.dtype)) is not None:
        return str(name), code, array
    if array.dtype.name == "bfloat16":
        return str(name), _runtime.DTYPES["bf16"], array.view(np.uint16)
    raise Error(f"input '{name}' has elements of type {array.dtype}, which Kiln does not support")
