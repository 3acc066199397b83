"""Matrix products, norms, softmax and attention, each kept whole."""

import math
from collections.abc import Iterable, Sequence

import torch

from kiln._torch.builder import Tensor, broadcast_shapes
from kiln._torch.lowering import Context, lowers
from kiln._torch.ops.elementwise import checked
from kiln._torch.types import (
    Scalar,
    Size,
    UnsupportedError,
    compute_dtype,
    is_static,
    product,
)


def _widen(x: Tensor) -> Tensor:
    return x.to(compute_dtype(x.dtype))


def per_channel(g: Context, values: Tensor, x: Tensor) -> Tensor:
    """One value for each channel, ready to combine with `x`."""
    return g.reshape(values.to(x.dtype), (values.count, *[1] * (x.rank - 2)))


# Matrix products


@lowers("mm", "bmm", "matmul")
def _matmul(g: Context, a: Tensor, b: Tensor) -> Tensor:
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else ()
    a = a if rows else g.reshape(a, (1, *a.shape))
    b = b if columns else g.reshape(b, (*b.shape, 1))
    batch = broadcast_shapes(a.shape[:-2], b.shape[:-2])
    result = g.apply("matmul", [a, b], (*batch, a.shape[-2], b.shape[-1]))
    return g.reshape(result, (*batch, *rows, *columns))


@lowers("linear")
def _linear(g: Context, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    y = _matmul(g, x, g.transpose(weight, reversed(range(weight.rank))))
    return y + bias if bias else y


@lowers("addmm", "addmv", "baddbmm")
def _addmm(g: Context, c: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar) -> Tensor:
    y = _matmul(g, a, b)
    if alpha != 1 or beta != 1:
        y, c = _widen(y), _widen(c)
    y = y if alpha == 1 else y * checked(g, alpha)
    return y if beta == 0 else y + (c if beta == 1 else c * checked(g, beta))


@lowers("addbmm")
def _addbmm(g: Context, c: Tensor, a: Tensor, b: Tensor, *, beta: Scalar, alpha: Scalar) -> Tensor:
    """The sum over the batch is part of one longer product."""
    depth = a.shape[0] * a.shape[2]
    a = g.reshape(g.transpose(a, [1, 0, 2]), (a.shape[1], depth))
    return _addmm(g, c, a, g.reshape(b, (depth, b.shape[2])), beta=beta, alpha=alpha)


# Norms


def _normalize(g: Context, op: str, x: Tensor, axes: Iterable[int], epsilon: Scalar) -> Tensor:
    return g.unary(op, x, axes=list(axes), epsilon=epsilon)


def _statistics(
    g: Context, x: Tensor, axes: Sequence[int], epsilon: Scalar
) -> tuple[Tensor | None, Tensor | None]:
    """The mean and reciprocal deviation that a norm also returns, if anything reads them."""
    if not (g.is_used(1) or g.is_used(2)):
        return None, None
    mean = g.reduce("mean", x, axes)
    return mean, 1 / g.unary("sqrt", g.reduce("mean", (x - mean) * (x - mean), axes) + epsilon)


@lowers("native_layer_norm")
def _layer_norm(
    g: Context,
    x: Tensor,
    shape: Sequence[Size],
    weight: Tensor | None,
    bias: Tensor | None,
    epsilon: Scalar,
) -> tuple[Tensor | None, ...]:
    x, axes = _widen(x), range(x.rank - len(shape), x.rank)
    y = _normalize(g, "layer_norm", x, axes, epsilon)
    y = y * weight.to(y.dtype) if weight else y
    return y + bias.to(y.dtype) if bias else y, *_statistics(g, x, axes, epsilon)


@lowers("rms_norm")
def _rms_norm(
    g: Context, x: Tensor, shape: Sequence[Size], weight: Tensor | None, epsilon: Scalar
) -> Tensor:
    x = _widen(x)
    epsilon = torch.finfo(x.dtype).eps if epsilon is None else epsilon
    y = _normalize(g, "rms_norm", x, range(x.rank - len(shape), x.rank), epsilon)
    return y * weight.to(y.dtype) if weight else y


@lowers("native_group_norm")
def _group_norm(
    g: Context,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    batch: Size,
    channels: Size,
    pixels: Size,
    groups: int,
    epsilon: Scalar,
) -> tuple[Tensor | None, ...]:
    grouped = g.reshape(_widen(x), (batch, groups, channels // groups * product(x.shape[2:])))
    y = g.reshape(_normalize(g, "layer_norm", grouped, [2], epsilon), x.shape)
    y = y * per_channel(g, weight, y) if weight else y
    return y + per_channel(g, bias, y) if bias else y, *_statistics(g, grouped, [2], epsilon)


@lowers("_native_batch_norm_legit_no_training")
def _batch_norm(
    g: Context,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    mean: Tensor,
    variance: Tensor,
    momentum: Scalar,
    epsilon: Scalar,
) -> tuple[Tensor, ...]:
    x = _widen(x)
    weight, bias = weight or g.full(mean.shape, 1, x.dtype), bias or g.full(mean.shape, 0, x.dtype)
    parameters = [value.to(x.dtype) for value in (weight, bias, mean, variance)]
    empty = g.full((0,), 0, x.dtype)
    return g.apply("batch_norm", [x, *parameters], x.shape, epsilon=epsilon), empty, empty


# Softmax and attention


@lowers("_softmax")
def _softmax(g: Context, x: Tensor, dim: int, *_: object) -> Tensor:
    x = g.reshape(x.to(compute_dtype(g.result.dtype)), x.shape or (1,))
    return g.unary("softmax", x, axis=x.axis(dim))


@lowers("_safe_softmax")
def _safe_softmax(g: Context, x: Tensor, dim: int, *_: object) -> Tensor:
    x = g.reshape(x, x.shape or (1,))
    is_masked = g.compare("eq", g.reduce("max", x, [x.axis(dim)]), -math.inf)
    return g.select(is_masked, 0, _softmax(g, x, dim))


@lowers("_log_softmax")
def _log_softmax(g: Context, x: Tensor, dim: int, half_to_float: bool) -> Tensor:
    x = g.reshape(_widen(x), x.shape or (1,))
    shifted = x - g.reduce("max", x, [x.axis(dim)])
    return shifted - g.unary("log", g.reduce("sum", g.unary("exp", shifted), [x.axis(dim)]))


@lowers("scaled_dot_product_attention")
def _attention(
    g: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    dropout: Scalar,
    is_causal: bool,
    *,
    scale: Scalar,
) -> Tensor:
    if dropout != 0:
        raise UnsupportedError("this kernel's dropout is not supported; call .eval() on the module")
    features = query.shape[-1]
    if scale is None and is_static(features):
        scale = 1 / math.sqrt(max(features, 1))
    elif not isinstance(scale, int | float):
        # The op's own scale is a constant, and a scaled query may not fit 16 bits.
        query, key, value = map(_widen, (query, key, value))
        if scale is None:
            scale = 1 / g.unary("sqrt", g.scalar(features, query.dtype))
        query, scale = query * scale, 1

    *batch, heads, length, width = (1, 1, *g.result.shape)[-max(g.result.rank, 4) :]

    def to_rank_4(x: Tensor, heads: Size) -> Tensor:
        x = g.broadcast(x, (*batch, heads, *x.shape[-2:]))
        return g.reshape(x, (product(batch), *x.shape[-3:]))

    # Grouped heads stay as they are, and a single one is a group of all.
    groups = broadcast_shapes(key.shape[-3:-2], value.shape[-3:-2], (1,))[0]
    if not (is_static(groups) and is_static(heads)) and groups == 1:
        groups = heads
    operands = [to_rank_4(query, heads), to_rank_4(key, groups), to_rank_4(value, groups)]
    if mask:
        mask = mask if mask.dtype == torch.bool else mask.to(query.dtype)
        operands.append(to_rank_4(mask, heads) if len(batch) > 1 and mask.rank > 3 else mask)
    shape = (product(batch), heads, length, width)
    return g.apply("attention", operands, shape, scale=scale, causal=is_causal, zero_rows="masked")


@lowers("_scaled_dot_product_flash_attention_for_cpu")
def _flash_attention(
    g: Context,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    dropout: Scalar,
    is_causal: bool,
    *,
    attn_mask: Tensor | None,
    scale: Scalar,
) -> tuple[Tensor, None]:
    if g.is_used(1):
        raise UnsupportedError("the logsumexp of attention is not supported")
    return _attention(g, query, key, value, attn_mask, dropout, is_causal, scale=scale), None
