"""What each operator of the random graphs means, in NumPy. Floats arrive as f64.

ONNX leaves some of this open, and Kiln's choice stands here: every maximum and minimum keeps a NaN,
and a cast to an integer saturates.
"""

import functools
import math

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from onnx import helper

erf = np.vectorize(math.erf, otypes=[float])


def cast(x, to):
    dtype = helper.tensor_dtype_to_np_dtype(to)
    if x.dtype.kind != "f" or dtype.kind not in "iu":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    inside = np.where(abs(x) < limits.max, x, 0).astype(dtype)
    return np.where(x >= limits.max, limits.max, np.where(x <= -limits.max, limits.min, inside))


def divide(a, b):
    return a / b if a.dtype.kind == "f" else (a - np.fmod(a, b)) // b


def reduction(function):
    return lambda x, axes, keepdims: function(x, tuple(axes), keepdims=bool(keepdims))


def position_of(find):
    def search(x, axis, select_last_index):
        if select_last_index:
            return x.shape[axis] - 1 - find(np.flip(x, axis), axis, keepdims=True)
        return find(x, axis, keepdims=True)

    return search


def log_softmax(x, axis):
    shifted = x - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


def running_sum(x, axis, reverse):
    return np.flip(np.flip(x, axis).cumsum(axis), axis) if reverse else x.cumsum(axis)


def per_channel(values, x):
    return values.reshape(-1, *[1] * (x.ndim - 2))


def spatial_axes(x):
    return tuple(range(2, x.ndim))


def normalize(x, axes, epsilon):
    centred = x - x.mean(axes, keepdims=True)
    return centred / np.sqrt(np.square(centred).mean(axes, keepdims=True) + epsilon)


def layer_norm(x, scale, bias=0, *, axis, epsilon):
    return normalize(x, tuple(range(axis % x.ndim, x.ndim)), epsilon) * scale + bias


def instance_norm(x, scale, bias, epsilon):
    return normalize(x, spatial_axes(x), epsilon) * per_channel(scale, x) + per_channel(bias, x)


def batch_norm(x, *parameters):
    scale, bias, mean, variance = (per_channel(values, x) for values in parameters)
    return (x - mean) / np.sqrt(variance + 1e-5) * scale + bias


def gemm(a, b, c=0, **given):
    product = (a.T if given["transA"] else a) @ (b.T if given["transB"] else b)
    return product * given["alpha"] + (c * given["beta"] if given["beta"] else 0)


def windows(x, border, kernel_shape, strides, dilations, pads):
    """[N, C, positions..., taps...]"""
    amounts = [(0, 0), (0, 0), *np.reshape(pads, (2, -1)).T]
    spans = [(size - 1) * step + 1 for size, step in zip(kernel_shape, dilations, strict=True)]
    view = sliding_window_view(np.pad(x, amounts, constant_values=border), spans, spatial_axes(x))
    return view[..., *(slice(None, None, step) for step in (*strides, *dilations))]


def convolve(x, weight, bias=None, *, group, **geometry):
    taps = np.moveaxis(windows(x, 0, **geometry), 1, x.ndim - 1)
    positions, depth = taps.shape[: x.ndim - 1], weight[0].size
    rows = taps.reshape(math.prod(positions), group, depth).swapaxes(0, 1)
    # Not `tensordot`, which skips a lone weight of 0, and so any NaN that it meets.
    sums = rows @ weight.reshape(group, -1, depth).swapaxes(1, 2)
    y = np.moveaxis(sums.swapaxes(0, 1).reshape(*positions, len(weight)), -1, 1)
    return y if bias is None else y + per_channel(bias, y)


def max_pool(x, **geometry):
    return windows(x, -np.inf, **geometry).max(tuple(range(2 - x.ndim, 0)))


def average_pool(x, count_include_pad, **geometry):
    taps = tuple(range(2 - x.ndim, 0))
    counts = windows(np.ones_like(x), count_include_pad, **geometry).sum(taps)
    return windows(x, 0, **geometry).sum(taps) / counts


def slice_(x, *bounds):
    index = [slice(None)] * x.ndim
    for start, end, axis, stride in zip(*bounds, strict=True):
        index[axis] = slice(start, end, stride)
    return x[*index]


def pad(x, amounts, value, mode):
    amounts = amounts.reshape(2, -1).T
    fill = {"constant_values": value} if mode == b"constant" else {}
    x = np.pad(x, np.maximum(amounts, 0), mode.decode(), **fill)
    return x[*(slice(max(-low, 0), high if high < 0 else None) for low, high in amounts)]


OPERATORS = {
    "Abs": np.abs,
    "Add": np.add,
    "And": np.logical_and,
    "ArgMax": position_of(np.argmax),
    "ArgMin": position_of(np.argmin),
    "AveragePool": average_pool,
    "BatchNormalization": batch_norm,
    "Cast": cast,
    "Ceil": np.ceil,
    "Clip": np.clip,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Conv": convolve,
    "CumSum": running_sum,
    "Div": divide,
    "Elu": lambda x: np.where(x < 0, np.expm1(x), x),
    "Equal": np.equal,
    "Erf": erf,
    "Exp": np.exp,
    "Expand": lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, shape)),
    "Floor": np.floor,
    "Gather": lambda x, indices, axis=0: np.take(x, indices, axis),
    "GatherElements": np.take_along_axis,
    "Gelu": lambda x: x / 2 * (1 + erf(x / math.sqrt(2))),
    "Gemm": gemm,
    "GlobalAveragePool": lambda x: x.mean(spatial_axes(x), keepdims=True),
    "GlobalMaxPool": lambda x: x.max(spatial_axes(x), keepdims=True),
    "Greater": np.greater,
    "HardSwish": lambda x: x * np.clip(x / 6 + 0.5, 0, 1),
    "InstanceNormalization": instance_norm,
    "LayerNormalization": layer_norm,
    "LeakyRelu": lambda x: np.where(x < 0, x * 0.01, x),
    "Less": np.less,
    "LessOrEqual": np.less_equal,
    "Log": np.log,
    "LogSoftmax": log_softmax,
    "MatMul": np.matmul,
    "Max": np.maximum,
    "MaxPool": max_pool,
    "Mean": lambda *terms: sum(terms) / len(terms),
    "Min": np.minimum,
    "Mod": np.mod,
    "Mul": np.multiply,
    "Neg": np.negative,
    "Not": np.logical_not,
    "Or": np.logical_or,
    "Pad": pad,
    "Pow": np.power,
    "Reciprocal": np.reciprocal,
    "ReduceL2": reduction(lambda x, *axes, **keep: np.sqrt(np.sum(x * x, *axes, **keep))),
    "ReduceMax": reduction(np.max),
    "ReduceMean": reduction(np.mean),
    "ReduceMin": reduction(np.min),
    "ReduceSum": reduction(np.sum),
    "Relu": functools.partial(np.maximum, 0),
    "Reshape": lambda x, shape, allowzero=0: x.reshape(shape),
    "Round": np.rint,
    "Shape": np.shape,
    "Sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "Sign": np.sign,
    "Sin": np.sin,
    "Slice": slice_,
    "Softmax": lambda x, axis: np.exp(log_softmax(x, axis)),
    "Softplus": functools.partial(np.logaddexp, 0),
    "Sqrt": np.sqrt,
    "Sub": np.subtract,
    "Sum": lambda *terms: sum(terms),
    "Tanh": np.tanh,
    "Tile": np.tile,
    "Transpose": lambda x, perm: x.transpose(perm),
    "Trilu": lambda x, diagonal, upper: np.tril(x, diagonal),
    "Where": np.where,
    "Xor": np.logical_xor,
}
