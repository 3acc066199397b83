"""Checks that the optimised build, -O0 and ONNX Runtime agree on a random graph.

Values that no rounding lies behind must be equal. For the others, the tolerance is measured: it is
how far the output moves when every node that rounds has its operands and result disturbed by a
little more than a sound implementation would.
"""

import numpy as np
import onnx
from onnx import helper, numpy_helper
from onnx_support import run_reference

import kiln
from random_graphs.graph import F16, F32, F64, sizes_in

# Relative to 1 + |x|. Sums are long and reordered in f32 and f64, but 16-bit floats sum in f32.
NOISE = {F16: 2**-10, F32: 16 * 2**-23, F64: 16 * 2**-52}
TRIALS = 6
# The largest of a few trials underestimates the worst case.
MARGIN = 3


def with_noise(graph, model, trial):
    """A copy of `model` that disturbs what goes into and comes out of each node that rounds."""
    noisy = onnx.ModelProto()
    noisy.CopyFrom(model)
    nodes = noisy.graph.node
    del nodes[:]

    def add(kind, *inputs, **attributes):
        name = f"n{len(nodes)}"
        nodes.append(helper.make_node(kind, inputs, [name], **attributes))
        return name

    def disturb(name, dtype, keep_wide=False):
        level = NOISE[dtype]
        x = add("Cast", name, to=onnx.TensorProto.DOUBLE)
        seed = float(trial * 10_000 + len(nodes))
        noise = add("RandomUniformLike", x, low=-level, high=level, seed=seed)
        # The cap keeps an infinite mask from turning into NaN.
        size = add("Min", add("Add", add("Abs", x), "one"), "cap")
        to = helper.np_dtype_to_tensor_dtype(F64 if keep_wide else dtype)
        return add("Cast", add("Add", x, add("Mul", size, noise)), to=to)

    for name, value in (("one", 1), ("cap", 1e30)):
        noisy.graph.initializer.append(numpy_helper.from_array(np.float64(value), name))
    for node in model.graph.node:
        result = graph.values[node.output[0]]
        if result.name not in graph.rounding:
            nodes.append(node)
            continue
        inputs = list(node.input)
        # One operand is enough, and the others may be exponents or bounds.
        if graph.values[inputs[0]].dtype in NOISE:
            # The reference sums in order, and drifts on a long sum. Summing these copies in f64
            # makes that error of its own part of the measurement.
            is_sum = node.op_type in ("ReduceSum", "ReduceMean")
            inputs[0] = disturb(inputs[0], graph.values[inputs[0]].dtype, is_sum)
        computed = add(node.op_type, *inputs)
        nodes[-1].attribute.extend(node.attribute)
        nodes.append(helper.make_node("Identity", [disturb(computed, result.dtype)], node.output))
    return noisy


def distance(a, b):
    """Elementwise. Equal infinities and NaNs are 0 apart, and a lone NaN is infinitely far."""
    with np.errstate(invalid="ignore", over="ignore"):
        apart = np.abs(a.astype(np.float64) - b)
    same = (a == b) | (np.isnan(a) & np.isnan(b))
    return np.where(same, 0, np.where(np.isnan(apart), np.inf, apart))


def measure_tolerance(graph, model, feed, index, expected):
    trials = (run_reference(with_noise(graph, model, n), feed)[index] for n in range(TRIALS))
    moved = np.stack([distance(trial, expected) for trial in trials])
    return MARGIN * moved[np.isfinite(moved)].max(initial=0)


def find_mismatch(graph, model, target="native"):
    """Describes the first disagreement, if there is one."""
    builds = {
        "optimised": kiln.compile(model, target=target, threads=2),
        "-O0": kiln.compile(model, target=target, threads=1, opt_level=0),
    }
    for run, feed in enumerate(graph.feeds):
        results = {name: list(build.run(feed).values()) for name, build in builds.items()}
        results["ONNX Runtime"] = run_reference(model, feed)
        for index, output in enumerate(model.graph.output):
            value = graph.values[output.name]
            for left, right in PAIRS:
                a, b = results[left][index], results[right][index]
                where = f"{value.name} in run {run}, {left} against {right}"
                if (a.dtype, list(a.shape)) != (value.dtype, sizes_in(value.shape, run)):
                    return f"{where}: it is {a.dtype}{list(a.shape)}, not {b.dtype}{list(b.shape)}"
                if value.exact:
                    if not np.array_equal(a, b):
                        return f"{where}: {np.sum(a != b)} of {a.size} exact values differ"
                    continue
                apart = distance(a, b)
                # The last rounding alone usually explains the difference.
                last = NOISE[value.dtype] * (1 + np.abs(np.nan_to_num(b.astype(np.float64))))
                if np.all(apart <= last):
                    continue
                reference = results["ONNX Runtime"][index]
                tolerance = measure_tolerance(graph, model, feed, index, reference)
                if np.any(apart > np.maximum(last, tolerance)):
                    return f"{where}: off by {apart.max():.3g}, where {tolerance:.3g} is allowed"
    return None


PAIRS = [("-O0", "ONNX Runtime"), ("optimised", "ONNX Runtime"), ("optimised", "-O0")]
