"""Compiles a function or module by each route, and compares it with eager PyTorch."""

import torch
from torch import nn
from torch.utils import _pytree as pytree

import kiln

ROUTES = ["kiln.compile", "torch.compile"]
BUILDS = {
    "optimised": {},
    "plain": {"opt_level": 0},
    "gpu": {"target": "sm_80", "device": "emulator"},
}


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *x):
        return self.function(*x)


def build(route, module, examples, **options):
    module = module if isinstance(module, nn.Module) else Function(module)
    if route == "kiln.compile":
        return kiln.compile(module, examples, **options)
    compiled = torch.compile(module, backend="kiln", options={"strict": True}, **options)
    return torch.no_grad()(compiled.forward)


def assert_same(actual, expected, **tolerances):
    actual, actual_structure = pytree.tree_flatten_with_path(actual)
    expected, structure = pytree.tree_flatten_with_path(expected)
    assert actual_structure == structure
    problems = []
    for (path, got), (_, wanted) in zip(actual, expected, strict=True):
        try:
            torch.testing.assert_close(got, wanted, equal_nan=True, **tolerances)
        except AssertionError as error:
            problems.append(f"{pytree.keystr(path)}: {error}")
    assert not problems, "\n".join(problems)


def check(module, *inputs, route="kiln.compile", **tolerances):
    with torch.no_grad():
        assert_same(build(route, module, inputs)(*inputs), module(*inputs), **tolerances)


def check_sizes(function, shapes, make, sizes, **options):
    """One compile must serve the inputs that `make` gives for each of `sizes`."""
    shapes = {f"x{position}": shape for position, shape in enumerate(shapes)}
    model = kiln.compile(Function(function), make(*sizes[0]), shapes=shapes, **options)
    for size in sizes:
        inputs = make(*size)
        assert_same(model(*inputs), function(*inputs))
