"""The differences from eager that are no faults."""

import torch

_UNINITIALISED = "empty empty_like empty_permuted empty_strided new_empty new_empty_strided"

KERNEL_LIMITS = (
    "Expected X.is_contiguous",
    "must have a last dimension with stride 1",
    "Expected out tensor to have dtype",
    "doesn't apply to a 'int' object",
)
"""Parts of eager's errors for calls that have a plain meaning, which tracing gives them."""


def is_traced_wrongly(sample, error):
    """Dynamo bounds the result of `masked_select` by its input's size before broadcasting."""
    if sample.operator != "masked_select" or "Runtime assertion failed" not in str(error):
        return False
    x, mask = sample.arguments[0]
    return x.shape != torch.broadcast_shapes(x.shape, mask.shape)


def find_excuse(sample, actual, expected):
    """Why PyTorch leaves the result open. The lists hold the results, and then the inputs."""
    name, (positional, named) = sample.operator, sample.arguments
    if name in _UNINITIALISED.split() and actual[0].shape == expected[0].shape:
        return "the memory is not initialised"
    if name in ("topk", "sort") and not named.get("stable"):
        axis = named.get("dim", (*positional, -1, -1)[2 if name == "topk" else 1])
        values, positions = actual[:2]
        is_same = torch.equal(values.sort(axis).values, expected[0].sort(axis).values)
        if is_same and torch.equal(positional[0].gather(axis, positions), values):
            return "equal elements come in any order"
    if name in ("kthvalue", "mode") and torch.equal(actual[0], expected[0]):
        x, axis = positional[0], named.get("dim", (*positional, -1, -1)[1 if name == "mode" else 2])
        values, positions = (y if y.dim() == x.dim() else y.unsqueeze(axis) for y in actual[:2])
        if torch.equal(x.gather(axis, positions), values):
            return "any of the equal elements may be chosen"
    return None
