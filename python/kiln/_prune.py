"""`kiln.prune`: zeroes the least weights, in the patterns that Kiln's kernels can skip."""

import copy
import sys
from collections.abc import Callable
from functools import partial
from numbers import Integral, Real
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from kiln._errors import Error

T = TypeVar("T")
Array = NDArray[Any]
Chooser = Callable[[Array], Array]
"""From the magnitudes of `[window, outputs, inputs]` weights to whether each is kept."""


def prune(
    source: T, pattern: str, *, sparsity: float | None = None, block: tuple[int, int] = (16, 1)
) -> T:
    """Returns a pruned copy of an `onnx.ModelProto`, an `nn.Module` or one weight.

    A weight is an array of `[outputs, inputs, window...]`. In a model, those of all matrix
    products and convolutions are pruned, except a convolution in groups and a shared table.
    "2:4" keeps the greater two of every four consecutive inputs. "block" zeroes the share
    `sparsity` of each weight's blocks of `block = (outputs, inputs)`, those of least norm.
    """
    choose = _read_pattern(pattern, sparsity, block)
    result: Any = copy.deepcopy(source)
    torch = sys.modules.get("torch")
    if isinstance(result, np.ndarray) and result.ndim >= 2:
        result[~_find_kept(result, choose)] = 0
    elif torch and isinstance(result, torch.nn.Module):
        _prune_module(result, choose)
    elif getattr(getattr(result, "DESCRIPTOR", None), "full_name", None) == "onnx.ModelProto":
        _prune_graph(result.graph, choose)
    else:
        raise Error(
            f"cannot prune a {type(source).__name__}; give an onnx.ModelProto, "
            "a torch.nn.Module, or an array of two or more dimensions"
        )
    pruned: T = result
    return pruned


def _read_pattern(pattern: str, sparsity: Any, block: Any) -> Chooser:
    if pattern not in ("2:4", "block"):
        raise Error(f"pattern must be '2:4' or 'block', not {pattern!r}")
    if pattern == "2:4":
        if sparsity not in (None, 0.5):
            raise Error(f"the pattern 2:4 has a sparsity of 0.5, not {sparsity!r}")
        return _choose_pairs
    if not isinstance(sparsity, Real) or not 0 <= float(sparsity) <= 1:
        raise Error(f"sparsity must be a number from 0 to 1, not {sparsity!r}")
    if np.shape(block) != (2,) or not all(isinstance(n, Integral) and int(n) > 0 for n in block):
        raise Error(f"block must be two positive sizes, not {block!r}")
    return partial(_choose_blocks, float(sparsity), *block)


def _find_kept(weight: Array, choose: Chooser) -> Array:
    if weight.size == 0:
        return np.ones(weight.shape, bool)
    magnitudes = np.abs(weight.astype(np.float32)).reshape(*weight.shape[:2], -1)
    return np.moveaxis(choose(np.moveaxis(magnitudes, 2, 0)), 0, 2).reshape(weight.shape)


def _choose_pairs(magnitudes: Array) -> Array:
    *outer, inputs = magnitudes.shape
    fours = np.pad(magnitudes, [(0, 0), (0, 0), (0, -inputs % 4)]).reshape(*outer, -1, 4)
    kept = np.ones(fours.shape, bool)
    np.put_along_axis(kept, fours.argsort(-1)[..., :2], False, -1)
    return kept.reshape(*outer, -1)[..., :inputs]


def _choose_blocks(sparsity: float, height: int, width: int, magnitudes: Array) -> Array:
    _, outputs, inputs = magnitudes.shape

    def sum_blocks(x: Array) -> Array:
        rows = np.add.reduceat(x, np.arange(0, outputs, height), 1)
        return np.add.reduceat(rows, np.arange(0, inputs, width), 2)

    # Means, so that the smaller blocks at the edges are not the first to go.
    scores = sum_blocks(np.square(magnitudes, dtype=float)) / sum_blocks(np.ones_like(magnitudes))
    kept = np.ones(scores.shape, bool)
    kept.flat[scores.argsort(axis=None)[: round(sparsity * scores.size)]] = False
    return kept.repeat(height, 1).repeat(width, 2)[:, :outputs, :inputs]


def _prune_module(root: Any, choose: Chooser) -> None:
    import torch
    from torch import nn

    tables = {module.weight for module in root.modules() if isinstance(module, nn.Embedding)}
    weights = {
        module.weight
        for module in root.modules()
        if isinstance(module, nn.Linear | nn.Conv1d | nn.Conv2d | nn.Conv3d)
        and getattr(module, "groups", 1) == 1
    }
    with torch.no_grad():
        for weight in weights - tables:
            kept = _find_kept(weight.float().numpy(force=True), choose)
            weight.masked_fill_(torch.from_numpy(~kept).to(weight.device), 0)


def _prune_graph(graph: Any, choose: Chooser) -> None:
    from onnx import numpy_helper

    tables = {node.input[0] for node in graph.node if node.op_type == "Gather"}
    remaining = {tensor.name: tensor for tensor in graph.initializer if tensor.name not in tables}
    for node in graph.node:
        numbers = {attribute.name: attribute.i for attribute in node.attribute}
        is_dense = node.op_type in ("MatMul", "Gemm", "Conv") and numbers.get("group", 1) == 1
        if not is_dense or (tensor := remaining.pop(node.input[1], None)) is None:
            continue
        weight = numpy_helper.to_array(tensor).copy()
        if node.op_type == "Conv" or weight.ndim == 2:
            view = weight if node.op_type == "Conv" or numbers.get("transB") else weight.T
            view[~_find_kept(view, choose)] = 0
            tensor.CopyFrom(numpy_helper.from_array(weight, tensor.name))
