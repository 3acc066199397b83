"""A random ONNX graph under construction, and the values that its nodes can choose from.

One model is run `RUNS` times. A dimension is the tuple of its sizes in those runs, so it is dynamic
where they differ, and working out a node's shape needs no symbols. It then runs as often again,
with outliers, infinities and NaN among the same inputs.
"""

import math
import random
from dataclasses import dataclass

import numpy as np
from onnx import helper, numpy_helper

RUNS = 3
MAX_ELEMENTS = 30_000
OPSET = 20
F16, F32, F64 = map(np.dtype, ["f2", "f4", "f8"])
I8, U8, I32, I64, BOOL = map(np.dtype, ["i1", "u1", "i4", "i8", "?"])
FLOATS = (F32, F16, F64)
NUMBERS = (*FLOATS, I32, I64)
TYPES = (*NUMBERS, I8, U8, BOOL)

SMALL_SIZES = [1, 1, 2, 2, 3, 3, 4, 5, 6, 7]
# Around the widths of vectors and register tiles.
LARGE_SIZES = [8, 9, 12, 13, 15, 16, 17, 24, 31, 32, 33, 48, 63, 64, 65, 97, 130]

# What the later runs put among their inputs: outliers, numbers near the limit, and the non-finite.
EXTREMES = [[-9999, 1e4, 1e6, -1e6], [1e20, -1e30, -3.4e38, 3.4e38], [np.inf, -np.inf, np.nan]]


def fixed(size):
    return (int(size),) * RUNS


ONE = fixed(1)


def is_static(*dims):
    return all(len(set(dim)) == 1 for dim in dims)


def each(function, *dims):
    """The dimension that `function` makes of the others' sizes."""
    return tuple(function(*sizes) for sizes in zip(*dims, strict=True))


def product(dims):
    return each(lambda *sizes: math.prod(sizes), ONE, *dims)


def broadcast(*shapes):
    """Raises ValueError if the shapes do not broadcast in some run."""
    runs = [np.broadcast_shapes(*(sizes_in(s, run) for s in shapes)) for run in range(RUNS)]
    return list(zip(*runs, strict=True))


def sizes_in(shape, run):
    return [dim[run] for dim in shape]


class UnsuitableError(Exception):
    """The step that was drawn does not apply to the values that it drew."""


def require(condition):
    if not condition:
        raise UnsuitableError


@dataclass(eq=False)
class Value:
    name: str
    dtype: np.dtype
    shape: list
    # No rounding lies behind it, so it is safe to compare, truncate or index with.
    exact: bool = True

    @property
    def rank(self):
        return len(self.shape)

    @property
    def is_ever_empty(self):
        return 0 in product(self.shape)


class Graph(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.numbers = np.random.default_rng(seed)
        self.nodes, self.inputs, self.weights = [], [], []
        self.feeds, self.extreme_feeds = [{} for _ in range(RUNS)], []
        # Every value by name, the outputs of the nodes that round, and the results of whole steps.
        self.values, self.rounding, self.pool = {}, set(), []
        self.dynamism = self.choice([0, 0, 0.3, 0.7])
        self.emptiness = self.choice([0] * 9 + [0.2])
        self.main_type = self.choice([F32] * 12 + [F16, F16, F64, I32, I64])

    def chance(self, probability):
        return self.random() < probability

    def size(self, large=0.35):
        return self.choice(LARGE_SIZES if self.chance(large) else SMALL_SIZES)

    def dim(self, large=0.35):
        runs = RUNS if self.chance(self.dynamism) else 1
        sizes = [0 if self.chance(self.emptiness) else self.size(large) for _ in range(runs)]
        return tuple(sizes) * (RUNS // runs)

    def shape(self, rank):
        while True:
            shape = [self.dim() for _ in range(rank)]
            if max(product(shape)) <= MAX_ELEMENTS // 4:
                return shape

    def axis(self, x):
        """An axis of `x`, counted from either end."""
        require(x.rank)
        return self.randrange(-x.rank, x.rank)

    def _add(self, prefix, dtype, shape, exact=True):
        require(max(product(shape)) <= MAX_ELEMENTS and len(shape) <= 6)
        name = f"{prefix}{len(self.values)}"
        self.values[name] = Value(name, np.dtype(dtype), list(shape), exact)
        return self.values[name]

    def _sample(self, dtype, sizes, scale=1.0):
        values = self.numbers.standard_normal(sizes)
        if dtype == BOOL:
            return np.asarray(values > 0)
        if dtype.kind != "f":
            return np.asarray(np.abs(values * 4) if dtype == U8 else values * 4).astype(dtype)
        # Coarse values make ties, zeros and halves.
        return np.asarray((np.round(values * 2) / 2 if self.chance(0.1) else values) * scale, dtype)

    def input(self, dtype, shape, make=None, scale=1.0):
        """`make(sizes, run)` gives its values; they are about `scale` in size without it."""
        x = self._add("x", dtype, shape)
        for run, feed in enumerate(self.feeds):
            sizes = sizes_in(shape, run)
            values = make(sizes, run) if make else self._sample(x.dtype, sizes, scale)
            feed[x.name] = np.asarray(values, dtype)
        dims = [dim[0] if is_static(dim) else "n" + "_".join(map(str, dim)) for dim in shape]
        # Sizes that the model leaves unstated, except the length of a shape.
        dims = [None if self.chance(self.dynamism / 5) and not make else dim for dim in dims]
        element = helper.np_dtype_to_tensor_dtype(x.dtype)
        self.inputs.append(helper.make_tensor_value_info(x.name, element, dims))
        return x

    def constant(self, values, dtype=I64):
        values = np.asarray(values, dtype)
        x = self._add("c", dtype, [fixed(size) for size in values.shape])
        self.weights.append(numpy_helper.from_array(values, x.name))
        return x

    def operand(self, dtype, shape, scale=1.0, constant=0.6):
        """A constant, a splat, an input, or a value that other nodes use too."""
        require(max(product(shape)) <= MAX_ELEMENTS)
        known = [x for x in self.values.values() if (x.dtype, x.shape) == (dtype, list(shape))]
        if known and self.chance(0.3):
            return self.choice(known)
        if not is_static(*shape) or not self.chance(constant):
            return self.input(dtype, shape, scale=scale)
        sizes = sizes_in(shape, 0)
        if self.chance(0.15):
            splat = self.choice([0, 1, 1, 2, scale / 2 if dtype.kind == "f" else 3])
            return self.constant(np.full(sizes, splat), dtype)
        return self.constant(self._sample(dtype, sizes, scale), dtype)

    def broadcastable(self, shape):
        """A shape that broadcasts to `shape`, at times by being 1 only in some runs."""
        style = self.choice(["same", "same", "scalar", "one axis", "any", "any"])
        if style == "same" or not shape:
            return shape
        if style == "scalar":
            return [ONE] * self.choice([0, 0, 1])
        if style == "one axis":
            axis = self.randrange(len(shape))
            return [shape[axis]] + [ONE] * (len(shape) - axis - 1)
        dims = [self.choice([dim, dim, ONE]) for dim in shape[self.randrange(len(shape)) :]]
        if self.chance(self.dynamism / 2):
            dims[0] = each(lambda size: self.choice([1, size]), dims[0])
        return dims

    def pick(self, types=TYPES, ranks=range(6), *, exact=False, empty=True):
        """An operand for a new step: mostly the last result, so that chains form."""
        fitting = [
            x
            for x in self.pool
            if x.rank in ranks and (x.exact or not exact) and (empty or not x.is_ever_empty)
        ]
        dtype = self.main_type if self.main_type in types else types[0]
        if not fitting:
            require(len(self.pool) < 3 or self.chance(0.2))
            rank = self.choice([r for r in [0, 1, 2, 2, 2, 3, 3, 3, 4, 4, 4, 5] if r in ranks])
            x = self.operand(dtype, self.shape(rank), constant=0.08)
            require(empty or not x.is_ever_empty)
            self.pool.append(x)
            return x
        x = fitting[-1] if self.chance(0.75) else self.choice(fitting)
        x = x if x.dtype in types else self.cast(x, dtype)
        require(x.exact or not exact)
        return x

    def cast(self, x, dtype):
        require(x.exact or dtype in FLOATS)
        # A negative float has no defined unsigned value, nor has a large one an 8-bit value.
        if x.dtype in FLOATS and dtype in (I8, U8):
            x = self.cast(x, I32)
        narrows = dtype in FLOATS and not np.can_cast(x.dtype, dtype)
        to = helper.np_dtype_to_tensor_dtype(dtype)
        return self.op("Cast", x, dtype=dtype, rounds=narrows, to=to)

    def op(self, kind, *operands, shape=None, dtype=None, rounds=True, **attributes):
        """Adds a node. A number is a constant of the first value's type, a list one of int64.

        The result has that value's type too, and by default the operands' broadcast shape.
        """
        first = next(x for x in operands if isinstance(x, Value))
        operands = [
            x if isinstance(x, Value) else self.constant(x, I64 if type(x) is list else first.dtype)
            for x in operands
        ]
        dtype = first.dtype if dtype is None else dtype
        shape = broadcast(*(x.shape for x in operands)) if shape is None else shape
        rounds = rounds and dtype in FLOATS
        y = self._add(kind.lower(), dtype, shape, not rounds and all(x.exact for x in operands))
        names = [x.name for x in operands]
        self.nodes.append(helper.make_node(kind, names, [y.name], y.name, **attributes))
        if rounds:
            self.rounding.add(y.name)
        return y

    def move(self, kind, *operands, **settings):
        """Adds a node that only selects or rearranges elements."""
        return self.op(kind, *operands, rounds=False, **settings)

    def sizes_of(self, shape):
        """`shape` as a tensor, with dynamic sizes read from values that have them."""
        if is_static(*shape) and (not shape or self.chance(0.8)):
            return self.constant(sizes_in(shape, 0))
        parts = [self._size_of(dim) for dim in shape]
        return self.move("Concat", *parts, shape=[fixed(len(shape))], axis=0)

    def _size_of(self, dim):
        if is_static(dim):
            return self.constant(dim[:1])
        holders = [x for x in self.values.values() if dim in x.shape]
        if not holders:
            return self.input(I64, [ONE], lambda _, run: [dim[run]])
        x = self.choice(holders)
        sizes = self.move("Shape", x, shape=[fixed(x.rank)], dtype=I64)
        sizes.exact = True
        return self.move("Gather", sizes, [x.shape.index(dim)], shape=[ONE])

    def reshape(self, x, shape):
        dynamic = [dim for dim in shape if not is_static(dim)]
        if shape and len(dynamic) <= 1 and not x.is_ever_empty and self.chance(0.6):
            sizes = sizes_in(shape, 0)
            sizes[shape.index(dynamic[0] if dynamic else self.choice(shape))] = -1
            return self.move("Reshape", x, sizes, shape=shape)
        return self.move("Reshape", x, self.sizes_of(shape), shape=shape, allowzero=1)

    def transpose(self, x, order):
        return self.move("Transpose", x, shape=[x.shape[axis] for axis in order], perm=order)

    def attempt(self, step):
        """Adds what `step` builds, or nothing if it turns out not to apply."""
        lists = [self.nodes, self.inputs, self.weights, self.pool]
        lengths, values = [len(items) for items in lists], dict(self.values)
        try:
            self.pool.append(step(self))
        except UnsuitableError:
            for items, length in zip(lists, lengths, strict=True):
                del items[length:]
            self.values = values
            self.rounding &= values.keys()
            self.feeds = [{k: v for k, v in feed.items() if k in values} for feed in self.feeds]
            return False
        return True

    def add_extreme_feeds(self):
        """Copies each feed with a few floats replaced: so few that most results stay finite."""
        for feed, extremes in zip(self.feeds, self.sample(EXTREMES, RUNS), strict=True):
            floats = [name for name, x in feed.items() if x.dtype in FLOATS and x.size]
            changed = {name: feed[name].copy() for name in floats}
            for name in self.choices(floats, k=self.choice([1, 1, 2, 3, 6])) if floats else []:
                x, value = changed[name], self.choice(extremes)
                limit = float(np.finfo(x.dtype).max) if np.isfinite(value) else np.inf
                start = self.randrange(x.size)
                x.flat[start : start + self.choice([1, 1, 1, 2, 9])] = np.clip(value, -limit, limit)
            self.extreme_feeds.append(feed | changed)

    def finish(self):
        """The model. Its outputs are the results that nothing uses, and some that are used."""
        used = {name for node in self.nodes for name in node.input}
        names = [node.output[0] for node in self.nodes]
        outputs = [n for n in names if n not in used or self.chance(0.05)]
        declared = [helper.make_empty_tensor_value_info(name) for name in outputs]
        graph = helper.make_graph(self.nodes, "random", self.inputs, declared, self.weights)
        opsets = [helper.make_opsetid("", OPSET)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)
