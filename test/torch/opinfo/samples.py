"""Draws calls from PyTorch's OpInfo database: any element type, layout and route, and errors."""

import copy
import random
from dataclasses import dataclass
from itertools import product

import torch
from torch.testing._internal import common_methods_invocations as database
from torch.utils import _pytree as pytree
from torch_support import ROUTES

OPERATORS = {op.full_name: op for op in database.op_db}

# Operators that may be random, such as attention, are called through a seeding that Dynamo refuses.
database.wrapper_set_seed = lambda op, *positional, **named: op(*positional, **named)


@dataclass
class Sample:
    operator: str
    label: str
    route: str
    arguments: tuple
    """The positional arguments, and the named ones."""
    is_dynamic: bool = False
    """Whether sizes are left open, wherever PyTorch can trace the call with them."""

    def __str__(self):
        return f"{self.operator} [{self.label}, {self.route}]"

    @property
    def is_f32(self):
        return self.label.startswith("float32")

    def describe(self):
        def brief(x):
            return f"{str(x.dtype).removeprefix('torch.')}{list(x.shape)}"

        return str(pytree.tree_map_only(torch.Tensor, brief, self.arguments, _is_size))

    def copy_tensors(self):
        """Each copy keeps its strides, and its place in the storage."""
        leaves = pytree.tree_leaves(self.arguments, _is_size)
        tensors = (x.detach() for x in leaves if isinstance(x, torch.Tensor))
        return [copy.deepcopy(x) if x.layout == torch.strided else x.clone() for x in tensors]

    def as_function(self):
        """The call, as a function of its tensors alone."""
        leaves, structure = pytree.tree_flatten(self.arguments, _is_size)
        places = [place for place, x in enumerate(leaves) if isinstance(x, torch.Tensor)]
        constants = [None if isinstance(x, torch.Tensor) else x for x in leaves]
        operator = OPERATORS[self.operator].op

        def function(*tensors):
            given = list(constants)
            for place, tensor in zip(places, tensors, strict=True):
                given[place] = tensor
            positional, named = pytree.tree_unflatten(given, structure)
            return operator(*positional, **named)

        return function


def _is_size(value):
    return isinstance(value, torch.Size)


def draw(name, seed, count=None, dtypes=(), routes=ROUTES, errors=None):
    """At most `count` samples of one operator and `errors` that eager refuses. None means all."""
    op, rng = OPERATORS[name], random.Random(f"{seed} {name}")
    supported = sorted(op.supported_dtypes("cpu"), key=str)
    # Many operators refuse complex numbers, so a few samples include those only on request.
    dtypes = dtypes or [dtype for dtype in supported if count is None or not dtype.is_complex]
    dtypes = [dtype for dtype in supported if dtype in dtypes]
    calls = [
        (dtype, index, call)
        for dtype in _choose(rng, dtypes, count)
        for index, call in enumerate(_generate(seed, op.sample_inputs, dtype))
    ]
    choices = list(product(calls, ("dense", "strided"), routes))
    for (dtype, index, call), layout, route in _choose(rng, choices, count):
        label = f"{str(dtype).removeprefix('torch.')} #{index}, {layout}"
        yield _as_sample(name, label, route, call if layout == "dense" else _spread(call))

    calls = _generate(seed, op.error_inputs) if op.error_inputs_func and errors != 0 else []
    for (index, call), route in _choose(rng, list(product(enumerate(calls), routes)), errors):
        yield _as_sample(name, f"error #{index}", route, call.sample_input)


def _spread(call):
    leaves = pytree.tree_leaves((call.input, call.args, call.kwargs))
    is_sparse = any(isinstance(x, torch.Tensor) and x.layout != torch.strided for x in leaves)
    return call if is_sparse else call.noncontiguous()


def _choose(rng, items, count):
    return items if count is None else rng.sample(items, min(count, len(items)))


def _generate(seed, generator, *dtype):
    torch.manual_seed(seed)
    return list(generator("cpu", *dtype, set_seed=False))


def _as_sample(name, label, route, call):
    return Sample(name, label, route, ((call.input, *call.args), call.kwargs))
