"""Lowers fake quantisation, PyTorch's decomposed quantisation, and Kiln's own two operators."""

from typing import Any

import torch
import torch.ao.quantization.fx._decomposed  # Defines the `quantized_decomposed` operators.

from kiln._torch.builder import Builder, Tensor, broadcast_shapes
from kiln._torch.lowering import Context, lowers
from kiln._torch.types import Scalar, UnsupportedError, replace

_LIBRARY = torch.library.Library("kiln", "FRAGMENT")
_LEVEL_TYPES = [torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32]


def _define(schema: str, function: Any) -> None:
    """An operator that Kiln lowers whole, and that anything else sees as `function`."""
    _LIBRARY.impl(_LIBRARY.define(schema), function, "CompositeImplicitAutograd")


def round_rows(x: torch.Tensor) -> torch.Tensor:
    """Each row in 8 bits, as Kiln's kernels see it."""
    scale = (x.abs().amax(-1, keepdim=True) * (1 / 127)).clamp(min=torch.finfo(x.dtype).tiny)
    return (x / scale).round() * scale


def _ternary_linear(x: torch.Tensor, levels: torch.Tensor, scale: torch.Tensor) -> torch.Tensor:
    return round_rows(x) @ (levels.to(x.dtype) * scale).T


def _fake_quantize(x: Any, scale: Any, zero: Any, axis: int, least: int, most: int) -> Any:
    shape = () if scale.numel() == 1 else replace([1] * x.dim(), axis % x.dim(), -1)
    scale, zero = scale.reshape(shape), zero.reshape(shape)
    return ((((x / scale).round() + zero).clamp(least, most) - zero) * scale).to(x.dtype)


_define("ternary_linear(Tensor x, Tensor levels, Tensor scale) -> Tensor", _ternary_linear)
_define(
    "fake_quantize(Tensor x, Tensor scale, Tensor zero, int axis, int least, int most) -> Tensor",
    _fake_quantize,
)


def _parameter(g: Context, value: Scalar, dtype: torch.dtype, x: Tensor, axis: int) -> Tensor:
    """A scale or zero point, one for all or one along `axis`, ready to broadcast."""
    tensor = g.scalar(value, dtype)
    shape = () if tensor.count == 1 else replace([1] * x.rank, x.axis(axis), tensor.count)
    return g.reshape(tensor, shape)


def _quantize(
    g: Context,
    x: Tensor,
    scale: Scalar,
    zero: Scalar,
    axis: int,
    least: Scalar,
    most: Scalar,
    dtype: torch.dtype,
) -> Tensor:
    if dtype not in _LEVEL_TYPES:
        raise UnsupportedError(f"quantising to {dtype} is not supported")
    x = x.to(torch.float32)
    scale, zero = _parameter(g, scale, x.dtype, x, axis), _parameter(g, zero, dtype, x, axis)
    levels = g.apply("quantize", [x, scale, zero], x.shape, dtype, to=dtype)
    limits = torch.iinfo(dtype)
    for kind, bound, own in ("max", least, limits.min), ("min", most, limits.max):
        if isinstance(bound, Tensor) or bound != own:
            levels = g.binary(kind, levels, _parameter(g, bound, dtype, x, axis))
    return levels


def _dequantize(g: Context, x: Tensor, scale: Scalar, zero: Scalar, axis: int) -> Tensor:
    if x.dtype not in _LEVEL_TYPES:
        raise UnsupportedError(f"dequantising {x.dtype} is not supported")
    scale = _parameter(g, scale, torch.float32, x, axis)
    zero = _parameter(g, 0 if zero is None else zero, x.dtype, x, axis)
    shape = broadcast_shapes(x.shape, scale.shape)
    return g.apply("dequantize", [x, scale, zero], shape, torch.float32)


@lowers(
    "quantized_decomposed::quantize_per_tensor",
    "quantized_decomposed::quantize_per_tensor.tensor",
    "quantized_decomposed::quantize_per_tensor.tensor2",
)
def quantize_per_tensor(g: Context, x: Tensor, scale: Scalar, zero: Scalar, *rest: Any) -> Tensor:
    return _quantize(g, x, scale, zero, 0, *rest)


@lowers(
    "quantized_decomposed::dequantize_per_tensor",
    "quantized_decomposed::dequantize_per_tensor.tensor",
    "quantized_decomposed::dequantize_per_tensor.tensor2",
)
def dequantize_per_tensor(g: Context, x: Tensor, scale: Scalar, zero: Scalar, *_: Any) -> Tensor:
    return _dequantize(g, x, scale, zero, 0)


lowers("quantized_decomposed::quantize_per_channel")(_quantize)


@lowers("quantized_decomposed::dequantize_per_channel")
def dequantize_per_channel(
    g: Context, x: Tensor, scale: Tensor, zero: Tensor | None, axis: int, *_: Any
) -> Tensor:
    return _dequantize(g, x, scale, zero, axis)


@lowers("kiln::fake_quantize")
def fake_quantize(
    g: Context, x: Tensor, scale: Scalar, zero: Scalar, axis: int, least: int, most: int
) -> Tensor:
    if isinstance(zero, Tensor) and zero.is_float:
        raise UnsupportedError("a zero point must be an integer")
    fitting = (t for t in _LEVEL_TYPES if torch.iinfo(t).min <= least <= most <= torch.iinfo(t).max)
    levels = _quantize(g, x, scale, zero, axis, least, most, next(fitting, torch.int64))
    return _dequantize(g, levels, scale, zero, axis)


@lowers("fake_quantize_per_channel_affine_cachemask")
def fake_quantize_channels(g: Context, x: Tensor, *parameters: Any) -> list[Tensor | None]:
    """The second result serves only gradients."""
    if g.is_used(1):
        raise UnsupportedError("the mask is not supported")
    return [fake_quantize(g, x, *parameters), None]


@lowers(
    "fake_quantize_per_tensor_affine_cachemask",
    "_fake_quantize_per_tensor_affine_cachemask_tensor_qparams",
)
def fake_quantize_tensor(
    g: Context, x: Tensor, scale: Scalar, zero: Scalar, *rest: Any
) -> list[Tensor | None]:
    """With tensors for parameters, a flag that PyTorch always sets precedes the range."""
    return fake_quantize_channels(g, x, scale, zero, 0, *rest[-2:])


@lowers("kiln::ternary_linear")
def ternary_linear(g: Builder, x: Tensor, levels: Tensor, scale: Tensor) -> Tensor:
    levels = g.transpose(levels, [1, 0])
    activations = {"kiln.activations": "i8"}
    weight = g.apply("dequantize", [levels, scale], levels.shape, scale.dtype, **activations)
    rows = x if x.rank > 1 else g.reshape(x, (1, *x.shape))
    return g.apply("matmul", [rows, weight], (*rows.shape[:-1], levels.shape[1]))
