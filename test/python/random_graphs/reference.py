"""Evaluates a random graph in f64, and measures how far a sound implementation may be from that.

Each element has a tolerance of its own: how far it moves when every node that rounds has its first
operand and its result disturbed by a little more than such an implementation would. So an outlier
excuses only the elements that are computed from it.
"""

import functools
import warnings

import numpy as np
from onnx import helper, numpy_helper

from random_graphs.graph import F16, F32, F64
from random_graphs.operators import OPERATORS

# Relative to 1 + |x|. Sums are long and reordered in f32 and f64, but 16-bit floats sum in f32.
NOISE = {F16: 2**-10, F32: 16 * 2**-23, F64: 16 * 2**-52}
# The largest of a few trials underestimates the worst case.
MARGIN = 3
MAX_TRIALS = 32

# The operators whose partial sums may overflow where their result does not.
SUMS = {"Conv", "CumSum", "Gemm", "MatMul", "ReduceSum", "Sum"}
MEANS = {"AveragePool", "GlobalAveragePool", "Mean", "ReduceMean"}
NORMS = {"InstanceNormalization", "LayerNormalization"}
SQUARES = {*NORMS, "ReduceL2"}


def evaluate(graph, feed, compute=None):
    """Every value by name. `compute(node, function, operands)` does the nodes that round."""
    arrays = {x.name: numpy_helper.to_array(x) for x in graph.weights} | feed
    arrays = {name: x.astype(F64) if x.dtype in NOISE else x for name, x in arrays.items()}
    for node in graph.nodes:
        attributes = {x.name: helper.get_attribute_value(x) for x in node.attribute}

        def function(*operands, node=node, attributes=attributes):
            return np.asarray(OPERATORS[node.op_type](*operands, **attributes))

        operands, result = [arrays[name] for name in node.input], graph.values[node.output[0]]
        with warnings.catch_warnings(action="ignore", category=RuntimeWarning):
            if compute and result.name in graph.rounding:
                y = compute(node, function, operands)
            else:
                y = function(*operands)
            arrays[result.name] = y.astype(F64 if result.dtype in NOISE else result.dtype)
    return arrays


def evaluate_with_noise(graph, feed, seed):
    rng = np.random.default_rng(seed)

    def noise(x, name):
        level = NOISE.get(graph.values[name].dtype, 0)
        return rng.uniform(-level, level, x.shape) * (1 + np.where(np.isfinite(x), abs(x), 0))

    def compute(node, function, operands):
        # One operand is enough, and the others may be exponents or bounds. Its zeros stay, as
        # their product with an infinity is NaN in any implementation.
        x, *others = operands
        if node.op_type in NORMS:
            # Normalising can cancel the noise of `x`, but it also rounds before it scales.
            others[0] = others[0] * (1 + noise(np.zeros_like(others[0]), node.input[1]))
        y = function(np.where(x == 0, x, x + noise(x, node.input[0])), *others)
        return y + noise(y, node.output[0])

    return evaluate(graph, feed, compute)


def evaluate_rounded(graph, feed):
    """Rounds each result to its type. Unlike noise, that makes neighbours equal and the tiny 0."""

    def compute(node, function, operands):
        y = function(*operands).astype(graph.values[node.output[0]].dtype)
        return np.where(abs(y.astype(F64)) < 2 * np.finfo(F32).tiny, 0, y)

    return evaluate(graph, feed, compute)


def evaluate_without_overflow(graph, feed):
    """Gives NaN for what rests on an overflow, which depends on the order of the steps."""

    def compute(node, function, operands):
        dtype, y = graph.values[node.output[0]].dtype, function(*operands)
        overflows = np.isfinite(y) & (abs(y) > np.finfo(dtype).max * (1 - 4 * NOISE[dtype]))
        # Another order of summing or scaling needs this much room.
        limit = float(np.finfo(np.promote_types(dtype, F32)).max) / 4
        sizes = [np.where(np.isfinite(x), abs(x), 0) if x.dtype == F64 else x for x in operands]
        if node.op_type in SUMS | MEANS:
            terms = max(operands[0].size, len(operands)) if node.op_type in MEANS else 1
            overflows |= abs(function(*sizes)) > limit / terms
        elif node.op_type == "BatchNormalization":
            x, scale, bias, mean, variance = sizes
            overflows |= function(np.maximum(x, 1), scale, bias, -mean, variance) > limit
        elif node.op_type in SQUARES:
            bound = (limit / max(sizes[0].size, 1)) ** 0.5
            marked = [np.where(x > bound, np.nan, 0) if x.dtype == F64 else x for x in sizes]
            overflows |= np.isnan(function(*marked))
        return np.where(overflows, np.nan, y)

    return evaluate(graph, feed, compute)


def distance(a, b):
    """Elementwise. Equal infinities and NaNs are 0 apart, and a lone NaN is infinitely far."""
    with np.errstate(invalid="ignore", over="ignore"):
        apart = np.abs(a.astype(F64) - b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


class Reference:
    """The values of a graph for one feed, and tolerances that are measured as they are needed."""

    def __init__(self, graph, feed):
        self.graph, self.feed = graph, feed
        self.values = evaluate(graph, feed)
        self.trials = []

    def trial(self, number):
        if number == len(self.trials):
            noisy = functools.partial(evaluate_with_noise, seed=number)
            run = {0: evaluate_without_overflow, 1: evaluate_rounded}.get(number, noisy)
            self.trials.append(run(self.graph, self.feed))
        return self.trials[number]

    def tolerances(self, name):
        """Ever wider tolerances, from that of the last rounding, which is usually enough."""
        exact = self.values[name]
        size = np.where(np.isfinite(exact), abs(exact), 0)
        yield (tolerance := NOISE[self.graph.values[name].dtype] * (1 + size))
        for number in range(MAX_TRIALS):
            moved = distance(self.trial(number)[name], exact)
            yield (tolerance := np.maximum(tolerance, MARGIN * moved))
