"""`kiln.compile` of callables that are not modules."""

from functools import partial

import numpy as np
import pytest
import torch
from torch import nn
from torch_support import assert_same

import kiln


def scaled(x, /, y, *, by=2):
    return {"sum": (x + y) * by, "rows": x.sum(1)}


class Counter(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(3, 3)
        self.register_buffer("total", torch.zeros(3))

    def forward(self, x):
        return self.linear(x)

    def add(self, row):
        return self.total.add_(self(row)) * 1


class Holder:
    def __init__(self):
        self.linear = nn.Linear(3, 2)

    def __call__(self, features):
        return self.linear(features)


def test_a_function_is_saved_with_its_names_and_dynamic_sizes(tmp_path):
    x, y = torch.randn(2, 5, 3)
    model = kiln.compile(scaled, (x[:2], y[:2]), shapes={"x": ("n", 3), "y": ("n", 3)})
    assert_same(model(x, y=y), scaled(x, y))
    model.save(tmp_path / "f.kiln")
    outputs = kiln.load(tmp_path / "f.kiln").run({"x": x.numpy(), "y": y.numpy()})
    np.testing.assert_allclose(outputs["sum"], 2 * (x + y))


@pytest.mark.parametrize(
    ("make", "name"),
    [
        (lambda: lambda image: image.exp(), "image"),
        (lambda: partial(scaled, torch.randn(2, 3), by=3), "y"),
        (lambda: partial(nn.functional.linear, weight=torch.randn(4, 3)), "input0"),
        (lambda: partial(nn.Linear(3, 2)), "input"),
        (lambda: nn.Linear(3, 2).forward, "input"),
        (lambda: torch.no_grad()(lambda a: a + 1), "a"),
        (lambda: torch.tanh, "input0"),
        (lambda: torch.Tensor.tanh, "input0"),
        (Holder, "features"),
        (lambda: torch.vmap(lambda row: 1 - row * 2), "row"),
    ],
)
def test_other_callables(make, name):
    function, x = make(), torch.randn(2, 3)
    model = kiln.compile(function, x)
    assert [info.name for info in model.inputs] == [name]
    assert_same(model(-x), function(-x))


@pytest.mark.parametrize("wrap", [lambda m: m.add, lambda m: lambda row: m.add(row)])
@torch.no_grad()
def test_a_module_that_it_uses_keeps_its_state_apart(wrap):
    module, row = Counter(), torch.randn(3)
    model = kiln.compile(wrap(module), {"row": row})
    outputs = [model(row) for _ in range(3)]
    assert not module.total.any()
    assert_same(outputs, [module.add(row) for _ in range(3)])


@pytest.mark.parametrize(
    ("source", "examples", "message"),
    [
        (scaled, None, "scaled: error: it needs example_inputs"),
        (scaled, (torch.ones(2),), "do not fit scaled: missing a required argument: 'y'"),
        (lambda x: x + 1, (np.ones(2),), "torch.from_numpy"),
        (lambda x: x if x.sum() > 0 else -x, (torch.ones(2),), "use torch.where, torch.cond"),
        (lambda x: torch.special.airy_ai(x), (torch.ones(2),), r"test_functions.py:\d+ +aten"),
        (Counter, (torch.ones(3),), "cannot compile a type"),
    ],
)
def test_bad_compiles(source, examples, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.compile(source, examples)


def test_a_failure_within_vmap_leaves_pytorch_usable():
    with pytest.raises(kiln.Error, match="cannot trace"):
        kiln.compile(torch.vmap(lambda row: row @ row[1:]), torch.ones(2, 3))
    assert torch.ones(1).requires_grad_().requires_grad


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_torchscript_is_refused():
    with pytest.raises(kiln.Error, match="TorchScript is not supported"):
        kiln.compile(torch.jit.trace(nn.ReLU(), x := torch.ones(2)), x)


def test_a_result_of_uint64():
    x = torch.arange(3)
    assert torch.equal(kiln.compile(lambda x: x.to(torch.uint64), (x,))(x), x.to(torch.uint64))
