"""Checks that the optimised build and -O0 agree with the reference on a random graph.

Values that no rounding lies behind must be equal, and each of the others must be within its own
tolerance. ONNX Runtime vouches for the reference, but only on ordinary inputs, since its maxima
drop a NaN or keep it by where in a vector it lies.
"""

import numpy as np
from onnx_support import run_reference

import kiln
from random_graphs.reference import Reference, distance


def compare(reference, value, actual, *, loosely=False):
    """Describes how `actual` is wrong, if it is. `loosely` gives all elements one tolerance."""
    exact = reference.values[value.name]
    if (actual.dtype, actual.shape) != (value.dtype, exact.shape):
        return f"it is {actual.dtype}{list(actual.shape)}, not {value.dtype}{list(exact.shape)}"
    if value.exact:
        is_wrong, tolerance = (actual != exact) & ~(np.isnan(actual) & np.isnan(exact)), 0
    else:
        apart = distance(actual, exact)
        for tolerance in reference.tolerances(value.name):
            is_wrong = apart > (np.max(tolerance, initial=0) if loosely else tolerance)
            if not is_wrong.any():
                break
    if not is_wrong.any():
        return None
    at = tuple(np.argwhere(is_wrong)[0].tolist())
    return (
        f"{is_wrong.sum()} of {exact.size} values differ; {list(at)} is {actual[at]:.9g}, "
        f"not {exact[at]:.9g} ± {np.broadcast_to(tolerance, exact.shape)[at]:.3g}"
    )


def find_mismatch(graph, model, target="native"):
    """Describes the first disagreement, if there is one."""
    builds = {
        "-O0": kiln.compile(model, target=target, threads=1, opt_level=0),
        "optimised": kiln.compile(model, target=target, threads=2),
    }
    for run, feed in enumerate(graph.feeds + graph.extreme_feeds):
        reference = Reference(graph, feed)
        results = {"ONNX Runtime": run_reference(model, feed)} if run < len(graph.feeds) else {}
        results |= {name: build.run(feed).values() for name, build in builds.items()}
        for name, outputs in results.items():
            for output, actual in zip(model.graph.output, outputs, strict=True):
                value = graph.values[output.name]
                # ONNX Runtime sums in order, and drifts on a long sum.
                if fault := compare(reference, value, actual, loosely=name not in builds):
                    return f"{value.name} in run {run}, {name}: {fault}"
    return None
