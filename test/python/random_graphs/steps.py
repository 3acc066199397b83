"""The steps that random graphs are made of. Each is an operator or a spelled-out formula.

Ordinary values stay near 1 and away from poles. Only exact values reach a discontinuous operator.
"""

import math

import numpy as np

from random_graphs.graph import (
    BOOL,
    F16,
    F32,
    F64,
    FLOATS,
    I32,
    I64,
    NUMBERS,
    ONE,
    TYPES,
    Graph,
    broadcast,
    each,
    fixed,
    is_static,
    product,
    require,
    sizes_in,
)

# ONNX Runtime has few f64 kernels.
SHORT_FLOATS = (F32, F16)
STEPS = {}


def step(weight):
    def register(function):
        STEPS[function] = weight
        return function

    return register


def generate(seed):
    g = Graph(seed)
    for _ in range(g.randint(2, 7)):
        while not g.attempt(g.choices(list(STEPS), list(STEPS.values()))[0]):
            pass
    g.add_extreme_feeds()
    return g


def replaced(shape, axis, *dims):
    axis %= len(shape)
    return [*shape[:axis], *dims, *shape[axis + 1 :]]


def partner(g, x):
    """A second operand for `x`: often an earlier result, as in a residual connection."""
    for y in g.sample(g.pool, len(g.pool)):
        if y.dtype == x.dtype and g.chance(0.15 if y is x else 0.6):
            try:
                broadcast(x.shape, y.shape)
            except ValueError:
                continue
            return y
    shape = [g.dim() if dim == ONE and g.chance(0.2) else dim for dim in x.shape]
    return g.operand(x.dtype, g.broadcastable(shape))


def positive(g, x):
    return g.op("Add", g.move("Abs", x), 0.5)


# Elementwise operators


@step(6)
def activation(g):
    x = g.pick(SHORT_FLOATS)
    kind = g.choice(
        [
            "Relu",
            "Relu",
            "Clip",
            "Sigmoid",
            "Tanh",
            "Erf",
            "Gelu",
            "LeakyRelu",
            "HardSwish",
            "Softplus",
            "Elu",
        ]
    )
    if kind == "Clip":
        return g.move(kind, x, g.choice([-1, 0]), g.choice([0.5, 6]))
    return g.op(kind, x, rounds=kind != "Relu")


@step(3)
def function(g):
    x = g.pick(FLOATS)
    kind = g.choice(["Exp", "Log", "Sqrt", "Reciprocal", "Pow", "Sin", "Tanh", "Sigmoid"])
    if kind == "Exp":
        return g.op(kind, g.move("Min", x, 2))
    if kind == "Pow":
        return g.op(kind, positive(g, g.op("Tanh", x)), g.choice([-1, -0.5, 0, 0.5, 1, 2, 3, 1.7]))
    return g.op(kind, positive(g, x) if kind in ("Log", "Sqrt", "Reciprocal") else x)


@step(1)
def sign_change(g):
    return g.move(g.choice(["Neg", "Abs"]), g.pick(NUMBERS))


@step(10)
def arithmetic(g):
    x = g.pick(NUMBERS)
    kind = g.choice(["Add", "Add", "Add", "Sub", "Mul", "Mul", "Div", "Max", "Min"])
    y = partner(g, x)
    if kind == "Div" and x.dtype in FLOATS:
        return g.op(kind, x, g.choice([-4, 3]) if g.chance(0.4) else positive(g, y))
    if kind == "Div":
        return g.op(g.choice(["Div", "Mod"]), x, g.choice([-3, -1, 1, 2, 4, 7]))
    return g.op(kind, *g.sample([x, y], 2), rounds=kind not in ("Max", "Min"))


@step(1)
def variadic(g):
    x = g.pick(SHORT_FLOATS)
    terms = [g.operand(x.dtype, x.shape) for _ in range(g.randint(1, 3))]
    return g.op(g.choice(["Sum", "Mean"]), x, *terms)


@step(1)
def discontinuous(g):
    return g.move(g.choice(["Floor", "Ceil", "Round", "Sign"]), g.pick(SHORT_FLOATS, exact=True))


@step(1)
def compare(g):
    x = g.pick(NUMBERS, exact=True)
    y = partner(g, x)
    require(y.exact)
    kind = g.choice(["Less", "LessOrEqual", "Greater", "Equal"])
    result = g.move(kind, x, y, dtype=BOOL)
    if g.chance(0.3):
        return g.move(g.choice(["And", "Or", "Xor"]), g.move("Not", result), partner(g, result))
    return (
        g.move("Where", result, y, partner(g, y), dtype=x.dtype) if x.shape == y.shape else result
    )


@step(2)
def select(g):
    x = g.pick(NUMBERS)
    other = g.operand(x.dtype, g.broadcastable(x.shape))
    condition = g.operand(BOOL, g.broadcastable(x.shape))
    return g.move("Where", condition, *g.sample([x, other], 2), dtype=x.dtype)


@step(2)
def cast(g):
    return g.cast(g.pick(), g.choice(TYPES))


@step(1)
def spelled_gelu(g):
    x = g.pick(SHORT_FLOATS)
    # Near misses must not be taken for the formula.
    half, root = g.choice([(0.5, math.sqrt(2))] * 3 + [(0.25, math.sqrt(2)), (0.5, 1.5)])
    gate = g.op("Add", g.op("Erf", g.op("Div", x, root)), 1)
    if g.chance(0.5):
        return g.op("Mul", g.op("Mul", x, half), gate)
    return g.op("Mul", g.op("Mul", x, gate), half)


# Reductions and norms


def reduced(g, kind, x, axes, keep=True):
    dropped = {axis % x.rank for axis in axes}
    shape = [ONE if i in dropped else d for i, d in enumerate(x.shape) if keep or i not in dropped]
    rounds = kind not in ("ReduceMax", "ReduceMin")
    return g.op(kind, x, axes, shape=shape, rounds=rounds, keepdims=int(keep))


def some_axes(g, x):
    if g.chance(0.4):
        return [-1]
    return g.sample(range(x.rank), g.randint(1, x.rank))


@step(5)
def reduce(g):
    x = g.pick(NUMBERS, range(1, 6))
    kinds = ["Sum", "Max", "Min"] + ["Mean", "Mean", "L2"] * (x.dtype in FLOATS)
    kind = "Sum" if x.is_ever_empty else g.choice(kinds)
    axes = some_axes(g, x)
    y = reduced(g, "Reduce" + kind, x, axes, g.chance(0.6))
    count = max(product([x.shape[axis] for axis in axes]))
    if kind in ("Sum", "L2") and count > 16:
        return g.op("Div", y, count // 4)
    return y


@step(1)
def running_sum(g):
    x = g.pick((F32, F64, I32, I64), range(1, 6))
    axis = g.axis(x)
    y = g.op("CumSum", x, g.constant(axis), reverse=g.randint(0, 1))
    return g.op("Div", y, max(x.shape[axis]) // 16 + 1)


@step(1)
def arg_extreme(g):
    x = g.pick((F32, I32), range(1, 6), exact=True, empty=False)
    axis, kind = g.axis(x), g.choice(["ArgMax", "ArgMin"])
    shape = replaced(x.shape, axis, ONE)
    return g.move(kind, x, shape=shape, dtype=I64, axis=axis, select_last_index=g.randint(0, 1))


@step(3)
def softmax(g):
    x = g.pick(FLOATS, range(1, 6))
    axis = g.choice([-1, g.axis(x)])
    if x.is_ever_empty or g.chance(0.7):
        return g.op(g.choice(["Softmax", "Softmax", "LogSoftmax"]), x, axis=axis)
    powers = g.op("Exp", g.op("Sub", x, reduced(g, "ReduceMax", x, [axis])))
    return g.op("Div", powers, reduced(g, "ReduceSum", powers, [axis]))


@step(2)
def layer_norm(g):
    x = g.pick(SHORT_FLOATS, range(1, 6), empty=False)
    axis = g.choice([-1, g.axis(x)])
    weights = [g.operand(x.dtype, x.shape[axis:], constant=0.9) for _ in range(g.randint(1, 2))]
    return g.op("LayerNormalization", x, *weights, axis=axis, epsilon=g.choice([1e-2, 0.1]))


@step(2)
def spelled_norm(g):
    x = g.pick(FLOATS, range(1, 6), empty=False)
    axes = some_axes(g, x)
    if g.chance(0.6):
        x = g.op("Sub", x, reduced(g, "ReduceMean", x, axes if g.chance(0.9) else some_axes(g, x)))
    squares = g.op("Pow", x, 2) if g.chance(0.5) else g.op("Mul", x, x)
    root = g.op("Sqrt", g.op("Add", reduced(g, "ReduceMean", squares, axes), 0.05))
    y = g.op("Div", x, root) if g.chance(0.6) else g.op("Mul", x, g.op("Reciprocal", root))
    for kind in ["Mul", "Add"][: g.randint(0, 2)]:
        y = g.op(kind, y, g.operand(x.dtype, g.choice([x.shape[-1:], g.broadcastable(x.shape)])))
    return y


def batch_norm(g, x):
    channels = x.shape[1]
    require(is_static(channels))
    weights = [g.operand(x.dtype, [channels], constant=0.95) for _ in range(3)]
    variance = g.constant(g.numbers.uniform(0.5, 2, channels[0]), x.dtype)
    return g.op("BatchNormalization", x, *weights, variance, shape=x.shape)


@step(2)
def channel_norm(g):
    x = g.pick(SHORT_FLOATS, range(2, 6), empty=False)
    if x.rank == 2 or g.chance(0.7):
        return batch_norm(g, x)
    weights = [g.operand(x.dtype, x.shape[1:2]) for _ in range(2)]
    return g.op("InstanceNormalization", x, *weights, shape=x.shape, epsilon=0.05)


# Contractions and windows


def matmul_of(g, a, b):
    rows, columns = a.shape[-2:-1], b.shape[-1:] if b.rank > 1 else []
    return g.op("MatMul", a, b, shape=[*broadcast(a.shape[:-2], b.shape[:-2]), *rows, *columns])


def weight_scale(*dims):
    return max(*product(dims), 1) ** -0.5


def swap_last(g, x):
    return g.transpose(x, [*range(x.rank - 2), x.rank - 1, x.rank - 2])


@step(8)
def matmul(g):
    x = g.pick(NUMBERS, range(1, 6))
    batch = g.broadcastable(x.shape[:-2]) if g.chance(0.4) else []
    on_right = x.rank > 1 and g.chance(0.2)
    depth = x.shape[-2 if on_right else -1]
    shape = [*batch, g.dim(0.6), depth] if on_right else [*batch, depth, g.dim(0.6)]
    if g.chance(0.08):
        other = g.operand(x.dtype, [depth], weight_scale(depth))
    elif g.chance(0.2):
        other = swap_last(g, g.operand(x.dtype, batch + shape[:-3:-1], weight_scale(depth)))
    else:
        other = g.operand(x.dtype, shape, weight_scale(depth))
    # ONNX Runtime leaves some empty sums unwritten.
    require(0 not in depth or (x.rank == other.rank == 2 and x.dtype == F32))
    require((other.rank > 1 and x.rank > 1) or not x.is_ever_empty)
    y = matmul_of(g, other, x) if on_right else matmul_of(g, x, other)
    return g.op("Add", y, g.operand(y.dtype, y.shape[-1:])) if g.chance(0.3) else y


@step(2)
def gemm(g):
    x = g.pick(FLOATS, [2], empty=False)
    flip_a, flip_b = g.randint(0, 1), g.randint(0, 1)
    rows, depth = x.shape[::-1] if flip_a else x.shape
    columns = fixed(g.size(0.6))
    weights = g.operand(
        x.dtype, [columns, depth] if flip_b else [depth, columns], weight_scale(depth)
    )
    bias = [g.operand(x.dtype, g.broadcastable([rows, columns])) for _ in range(g.randint(0, 1))]
    scales = {"alpha": g.choice([1.0, -0.5]), "beta": g.choice([1.0, 0.0, 2.0])}
    shape = [rows, columns]
    return g.op("Gemm", x, weights, *bias, shape=shape, transA=flip_a, transB=flip_b, **scales)


def attention_mask(g, scores):
    queries, keys = scores.shape[-2:]
    style = g.choice(["none", "bias", "padding", "causal"])
    if style == "none":
        return scores
    if style == "bias":
        return g.op("Add", scores, g.operand(scores.dtype, g.broadcastable(scores.shape)))
    # Every row keeps its first key.
    if style == "padding":
        shape = [*g.broadcastable(scores.shape[:-1]), keys]
        keep = g.input(BOOL, shape, lambda s, _: g.numbers.random(s) * np.arange(s[-1]) < s[-1] / 3)
    else:
        ones = g.move("Expand", g.constant(True, BOOL), g.sizes_of([queries, keys]),
                      shape=[queries, keys])  # fmt: skip
        keep = g.move("Trilu", ones, g.constant(g.choice([0, 0, 1])), upper=0)
    low = g.constant(g.choice([-np.inf, np.finfo(scores.dtype).min / 2, -1e4]), scores.dtype)
    if g.chance(0.5):
        return g.move("Where", keep, scores, low, dtype=scores.dtype)
    bias = g.move("Where", keep, g.constant(0, scores.dtype), low, dtype=scores.dtype)
    return g.op("Add", scores, bias)


@step(3)
def attention(g):
    q = g.pick(SHORT_FLOATS, [2, 3, 4], empty=False)
    *batch, queries, depth = q.shape
    batch = g.broadcastable(batch) if g.chance(0.3) else batch
    keys = g.choice([queries, g.dim(0.6)])
    require(0 not in keys)
    k = g.operand(q.dtype, [*batch, keys, depth], constant=0.1)
    v = g.operand(q.dtype, [*batch, keys, g.choice([depth, fixed(g.size())])], constant=0.1)
    scale, early = weight_scale(depth), g.chance(0.3)
    scores = matmul_of(g, g.op("Mul", q, scale) if early else q, swap_last(g, k))
    scores = attention_mask(g, scores if early else g.op("Div", scores, 1 / scale))
    return matmul_of(g, g.op("Softmax", scores, axis=-1 if g.chance(0.9) else 0), v)


def image(g):
    x = g.pick(SHORT_FLOATS, g.choice([[4], [4], [3, 4, 5]]))
    require(0 not in product(x.shape[1:]))
    return x


def window(g, x, dilate=True):
    """The attributes of a window that fits `x` in every run, and the sizes of its result."""
    kernel, strides, dilations, before, after, shape = [], [], [], [], [], []
    pointwise = g.chance(0.2)
    for dim in x.shape[2:]:
        size = 1 if pointwise else g.choice([1, 2, 3, 3, 3, 5])
        stride, dilation = g.choice([1, 1, 1, 2, 3]), g.choice([1, 1, 1, 2]) if dilate else 1
        pads = [size // 2] * 2 if g.chance(0.5) else [g.randrange(size), g.randrange(size)]
        slack = sum(pads) - (size - 1) * dilation - 1
        require(min(dim) + slack >= 0)
        shape.append(tuple((n + slack) // stride + 1 for n in dim))
        for items, item in zip(
            (kernel, strides, dilations, before, after),
            (size, stride, dilation, *pads),
            strict=True,
        ):
            items.append(item)
    attributes = {"kernel_shape": kernel, "strides": strides, "dilations": dilations}
    return attributes | {"pads": before + after}, shape


@step(14)
def convolution(g):
    x = image(g)
    require(is_static(x.shape[1]))
    if g.chance(0.15):
        x = padded(g, x, [0, 0] + [g.randint(0, 2) for _ in x.shape[2:]], "constant", 0)
    channels = x.shape[1][0]
    groups = g.choice([1, 1, channels, g.choice([n for n in range(1, 9) if channels % n == 0])])
    filters = fixed(groups * (g.size(0.6) if groups == 1 else g.choice([1, 1, 1, 2, 3, 8])))
    attributes, sizes = window(g, x)
    taps = [fixed(n) for n in (channels // groups, *attributes["kernel_shape"])]
    shape, scale = [filters, *taps], weight_scale(*taps)
    weights = [g.operand(x.dtype, shape, scale, constant=0.85)]
    weights += [g.operand(x.dtype, [filters], constant=0.85) for _ in range(g.randint(0, 1))]
    y = g.op("Conv", x, *weights, shape=[x.shape[0], filters, *sizes], group=groups, **attributes)
    return batch_norm(g, y) if g.chance(0.25) and not y.is_ever_empty else y


@step(4)
def pool(g):
    x = image(g)
    require(not x.is_ever_empty)
    if g.chance(0.2):
        kind = g.choice(["GlobalAveragePool", "GlobalMaxPool"])
        return g.op(kind, x, shape=x.shape[:2] + [ONE] * (x.rank - 2))
    # A dilated window could hold nothing but padding.
    attributes, sizes = window(g, x, dilate=False)
    if g.chance(0.5):
        return g.move("MaxPool", x, shape=x.shape[:2] + sizes, **attributes)
    attributes["count_include_pad"] = g.randint(0, 1)
    return g.op("AveragePool", x, shape=x.shape[:2] + sizes, **attributes)


# Data movement


@step(5)
def transpose(g):
    x = g.pick(ranks=range(2, 6))
    return g.transpose(x, g.sample(range(x.rank), x.rank))


@step(5)
def reshape(g):
    x = g.pick()
    shape = list(x.shape)
    for _ in range(g.randint(1, 2)):
        at = g.randint(0, len(shape))
        if at + 1 < len(shape) and g.chance(0.5):
            shape[at : at + 2] = [product(shape[at : at + 2])]
        elif at < len(shape):
            factor = g.choice([n for n in range(1, 17) if math.gcd(*shape[at]) % n == 0])
            shape[at : at + 1] = g.sample([fixed(factor), tuple(n // factor for n in shape[at])], 2)
        else:
            shape = [dim for dim in shape if dim != ONE] if ONE in shape else [ONE, *shape]
    return g.reshape(x, shape)


@step(4)
def slice_(g):
    x = g.pick(ranks=range(1, 6))
    axes, shape, bounds = g.sample(range(x.rank), g.randint(1, min(2, x.rank))), list(x.shape), []
    for axis in axes:
        size, stride = max(shape[axis]), g.choice([1, 1, 1, 2, 3, -1, -2])
        start, end = g.choice([0, 1, size // 2, -2]), g.choice([2**62, size, -1, size // 2 + 1])
        if stride < 0:
            start, end = g.choice([-1, size]), g.choice([-(2**62), 0])
        shape[axis] = tuple(len(range(n)[start:end:stride]) for n in shape[axis])
        bounds.append((start, end, stride))
    require(0 not in product(shape) or g.emptiness)
    starts, ends, strides = map(list, zip(*bounds, strict=True))
    return g.move("Slice", x, starts, ends, axes, strides, shape=shape)


def padded(g, x, before, mode, value):
    after = [g.choice([n, n, 0, 1]) if n else 0 for n in before]
    shape = [tuple(n + a + b for n in d) for d, a, b in zip(x.shape, before, after, strict=True)]
    if mode == "reflect":
        require(all(min(d) > max(a, b) for d, a, b in zip(x.shape, before, after, strict=True)))
    require(all(min(dim) > 0 for dim in shape))
    return g.move("Pad", x, before + after, value, shape=shape, mode=mode)


@step(3)
def pad(g):
    x = g.pick(NUMBERS, range(1, 6), empty=False)
    mode = g.choice(["constant"] * 3 + ["edge", "reflect"])
    amounts = [0, 0, 1, 2, 3] + [-1] * (mode == "constant")
    before = [g.choice(amounts if min(dim) > 2 else amounts[:5]) for dim in x.shape]
    return padded(g, x, before, mode, g.choice([0, 0, -2]))


@step(3)
def concat(g):
    x = g.pick(ranks=range(1, 6))
    axis = g.axis(x)
    dims = [g.choice([x.shape[axis], g.dim()]) for _ in range(g.randint(1, 2))]
    parts = [x, *(g.operand(x.dtype, replaced(x.shape, axis, dim)) for dim in dims)]
    shape = replaced(x.shape, axis, each(lambda *sizes: sum(sizes), x.shape[axis], *dims))
    return g.move("Concat", *g.sample(parts, len(parts)), shape=shape, axis=axis)


@step(3)
def gather(g):
    x = g.pick(ranks=range(1, 6), empty=False)
    axis = g.axis(x)
    limit, dtype = x.shape[axis], g.choice([I64, I32])
    elementwise = g.chance(0.25)
    shape = replaced(x.shape, axis, g.dim()) if elementwise else g.shape(g.choice([0, 1, 1, 2]))
    require(max(product(shape)) < 5000)
    if is_static(*shape) and g.chance(0.5):
        indices = g.constant(g.numbers.integers(-min(limit), min(limit), sizes_in(shape, 0)), dtype)
    else:
        indices = g.input(dtype, shape, lambda s, i: g.numbers.integers(-limit[i], limit[i], s))
    if elementwise:
        return g.move("GatherElements", x, indices, shape=shape, axis=axis)
    return g.move("Gather", x, indices, shape=replaced(x.shape, axis, *shape), axis=axis)


@step(2)
def expand(g):
    x = g.pick()
    if x.rank and g.chance(0.25):
        repeats = [g.choice([1, 1, 2, 3]) for _ in x.shape]
        shape = [product([dim, fixed(n)]) for dim, n in zip(x.shape, repeats, strict=True)]
        return g.move("Tile", x, repeats, shape=shape)
    target = [g.dim() if dim == ONE else g.choice([dim, ONE]) for dim in x.shape]
    target = g.shape(g.randint(0, 1)) + target
    shape = broadcast(x.shape, target)
    require(0 not in product(shape))
    return g.move("Expand", x, g.sizes_of(target), shape=shape)
