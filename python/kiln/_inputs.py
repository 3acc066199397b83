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
ML_TYPES = {
    "bf16": "bfloat16",
    **{f"f8{layout}": f"float8_{layout}" for layout in ("e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz")},
    "f8e8m0": "float8_e8m0fnu",
    "f6e2m3": "float6_e2m3fn",
    "f6e3m2": "float6_e3m2fn",
    "f4e2m1": "float4_e2m1fn",
    **{f"i{bits}": f"int{bits}" for bits in (2, 4)},
    **{f"u{bits}": f"uint{bits}" for bits in (2, 4)},
}
"""The types that NumPy lacks, by their names in `ml_dtypes`."""
_ML_TYPE_CODES = {theirs: _runtime.DTYPES[name] for name, theirs in ML_TYPES.items()}


def has_no_type(value: object) -> bool:
    is_number = isinstance(value, int | float) and not isinstance(value, np.generic)
    return is_number or isinstance(value, list | tuple | range)


def as_array(name: str, dtype: np.dtype[Any], value: ArrayLike) -> NDArray[Any]:
    """Floats may be rounded, but no value may change in any other way."""
    given = _read_array(name, value)
    is_whole = dtype.name.startswith(("bool", "int", "uint"))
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
            lost = np.isfinite(given) != np.isfinite(given.astype(dtype))
            if dtype.itemsize == 1:
                # Some of these saturate.
                largest = float(_import_ml_dtypes(dtype.name).finfo(dtype).max)
                lost |= np.isfinite(given) & (np.abs(given) > largest)
    if np.any(lost):
        first = given[lost].flat[0]
        raise Error(f"input '{name}' has the type {dtype}, which cannot hold {first}")
    return given.astype(dtype)


def _get_range(dtype: np.dtype[Any]) -> tuple[int, int]:
    if dtype.kind == "b":
        return 0, 1
    limits = (_import_ml_dtypes(dtype.name) if dtype.name in _ML_TYPE_CODES else np).iinfo(dtype)
    return limits.min, limits.max


def numpy_type(name: str) -> np.dtype[Any]:
    if name in _NUMPY_TYPES:
        return _NUMPY_TYPES[name]
    dtype: np.dtype[Any] = np.dtype(getattr(_import_ml_dtypes(ML_TYPES[name]), ML_TYPES[name]))
    return dtype


def _import_ml_dtypes(type: str) -> Any:
    try:
        import ml_dtypes
    except ImportError:
        raise Error(f"{type} inputs and outputs need the ml_dtypes package") from None
    return ml_dtypes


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
            return str(name), type, np.require(bits, requirements=["C", "A"])
        except Error:
            if not hasattr(value, "__array__"):
                raise
    array = _read_array(name, value)
    if not (array.flags.aligned and array.dtype.isnative):
        array = array.astype(array.dtype.newbyteorder("="))
    if (code := _TYPE_CODES.get(array.dtype)) is not None:
        return str(name), code, array
    if (code := _ML_TYPE_CODES.get(array.dtype.name)) is not None:
        return str(name), code, array.view(f"u{array.itemsize}")
    raise Error(f"input '{name}' has elements of type {array.dtype}, which Kiln does not support")
