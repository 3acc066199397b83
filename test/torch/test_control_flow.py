"""Compares `torch.cond`, `while_loop`, `scan` and `map` with eager PyTorch."""

import pytest
import torch
from torch import cond, nn, while_loop
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops import scan
from torch_support import ROUTES, assert_same, build

import kiln
from kiln._options import Options
from kiln._torch.export import trace_module
from kiln._torch.module import TorchModel


class Gated(nn.Module):
    """Has weights in its branches, one of which both use."""

    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(4, 4), nn.Linear(4, 4)

    def forward(self, x):
        scale = x.abs() + 1
        return cond(
            x.sum() > 0,
            lambda x: {"y": self.up(x).relu() * scale, "z": x.sum(0)},
            lambda x: {"y": self.down(self.up(x)), "z": x.sum(0) - x.shape[0]},
            (x,),
        )


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.cell = nn.Linear(4, 4)

    def forward(self, x):
        def step(carry, row):
            h = torch.tanh(self.cell(carry[0]) + row)
            return (h, carry[1] + 1), (h * 2, h.argmax())

        return scan(step, (x.new_zeros(4), torch.tensor(0)), x, reverse=True)


def other_sizes(x):
    y, n = cond(x.sum() > 0, lambda: (x.repeat(2, 1), 3), lambda: (x.new_ones(3, 4), 4))
    return y + n, y.shape[0]


def on_a_size(x):
    return cond(x.shape[0] > 3, lambda: x.cos(), lambda: x.sin())


def search_in_a_branch(x):
    return cond(x.sum() > 0, lambda: x[x > 0], lambda: x[x < 1] * 2).exp()


def doubling(x):
    return while_loop(
        lambda x, n: x.abs().sum() < 50, lambda x, n: (x * 2, n + 1), (x, torch.tensor(0))
    )


def counting(x):
    def body(i, total, a, b):
        return i + 1, total + i, b + i, a.clone()

    last = x.shape[0] - 2
    i, total, a, b = while_loop(lambda i, *_: i < last, body, (0, 10, x * 2, -x))
    return a * total, b, i


def indexing(x):
    def body(i, total):
        return i + 1, total * torch.tensor([0.5, 1, 2, 3]) + x[i.item()]

    return while_loop(lambda i, _: i < x.shape[0], body, (torch.tensor(0), x.new_zeros(4)))[1]


def nested(x):
    def step(total, row):
        def halve(y):
            return while_loop(lambda y: y.max() > 0.3, lambda y: (y / 2,), (y * 1,))[0]

        y = cond(row.sum() > 0, halve, lambda y: y + x.sum(0), (row,))
        return total + y, y.clone()

    return scan(step, x.new_zeros(4), x)


def rotating(x):
    z = torch.complex(x, x.cos())
    return scan(lambda h, row: (h * z[0].conj() / 30 + row, h.abs()), z[1] * 1, z)


def mapping(x):
    return map_rows(lambda row, x: (x @ row).softmax(0), x, x * 2)


class Everything(nn.Module):
    """Tracing is slow, so it is done once for each route."""

    def __init__(self):
        super().__init__()
        self.gated, self.recurrent = Gated(), Recurrent()

    def forward(self, x):
        return {
            "gated": self.gated(x),
            "recurrent": self.recurrent(x),
            "other_sizes": other_sizes(x),
            "on_a_size": on_a_size(x),
            "search_in_a_branch": search_in_a_branch(x),
            "doubling": doubling(x),
            "counting": counting(x),
            "indexing": indexing(x),
            "nested": nested(x),
            "rotating": rotating(x),
            "mapping": mapping(x),
        }


@pytest.fixture(scope="module")
def everything():
    """The module, and inputs with their results. Each branch is taken, and some loops are not."""
    torch.manual_seed(0)
    module = Everything()
    inputs = [torch.rand(5, 4), -torch.rand(7, 4), torch.randn(2, 4), torch.randn(6, 4) * 20]
    with torch.no_grad():
        reference = torch.compile(module, backend="eager", dynamic=True, fullgraph=True)
        return module, [(x, reference(x)) for x in inputs]


@pytest.fixture(scope="module")
def trace(everything):
    return trace_module(everything[0], torch.ones(3, 4), {"x": ("n", 4)})


@pytest.mark.parametrize(
    "options", [{}, {"opt_level": 0}, {"target": "sm_80", "device": "emulator"}]
)
def test_ahead_of_time(everything, trace, options):
    model = TorchModel(trace, Options(**options))
    for x, expected in everything[1]:
        assert_same(model(x), expected, rtol=1e-4, atol=1e-4)


def test_just_in_time(everything):
    model = build("torch.compile", everything[0], (), dynamic=True, fullgraph=True)
    for x, expected in everything[1]:
        assert_same(model(x), expected, rtol=1e-4, atol=1e-4)


def test_a_loop_that_would_never_end_on_an_empty_input(tmp_path):
    """Kiln tries the function on such an input, to see whether the trace serves it."""
    kiln.compile(doubling, torch.ones(3), shapes={"x": ("n",)}).save(tmp_path / "loop.kiln")
    y, trips = kiln.load(tmp_path / "loop.kiln")(torch.tensor([2.0**-30]))
    assert (y.item(), trips.item()) == (64, 36)


@pytest.mark.parametrize("route", ROUTES)
def test_a_carry_that_starts_as_a_literal_is_not_constant(route):
    def weigh(x):
        count, y = scan(lambda i, row: (i + 1, row * i.item()), torch.tensor(0), x)
        (trips,) = while_loop(lambda i: i < 5, lambda i: (i + 1,), (torch.tensor(0),))
        return y + count.item() * trips.item()

    x, options = torch.ones(3), {"fullgraph": True} if route == "torch.compile" else {}
    assert build(route, weigh, (x,), **options)(x).tolist() == [15, 16, 17]


@pytest.mark.filterwarnings("error::UserWarning")
@torch.no_grad()
def test_recurrent_layers_in_a_branch_of_a_loop():
    lstm, gru = nn.LSTM(4, 5).eval(), nn.GRU(4, 5).eval()

    def choose(chunks):
        return map_rows(lambda x: cond(x.sum() > 0, lambda: lstm(x)[0], lambda: gru(x)[0]), chunks)

    model = kiln.compile(choose, torch.ones(2, 3, 4), shapes={"chunks": (2, "steps", 4)})
    x = torch.stack([torch.rand(7, 4), -torch.rand(7, 4)])
    assert_same(model(x), torch.stack([lstm(x[0])[0], gru(x[1])[0]]))


@torch.no_grad()
def test_a_norm_in_a_branch_with_dynamic_sizes():
    norm, x = nn.LayerNorm(4), torch.rand(3, 4)
    model = build(
        "torch.compile", lambda x: cond(x.sum() > 0, lambda: norm(x), lambda: -x), (), dynamic=True
    )
    for norm.eps in (1e-5, 1.0):
        assert_same(model(x), norm(x))


class Tally(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("total", torch.zeros(2))

    def in_place(self, x):
        return cond(x.sum() > 0, lambda: self.total.add_(x) * 1, lambda: -x)

    def by_assignment(self, x):
        def add():
            self.total = self.total + x
            return x * 2

        return cond(x.sum() > 0, add, lambda: -x)


def counts_outside(x):
    count = (x > 0).sum().item()
    return while_loop(lambda i: i < count, lambda i: (i + 1,), (torch.tensor(0),))


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (Tally().in_place, "changes a tensor or an attribute from outside it"),
        (Tally().by_assignment, "changes a tensor or an attribute from outside it"),
        (counts_outside, r"give it the tensor, and call .item\(\) inside"),
        (lambda x: cond(x.sum() > 0, lambda: x.sum(), lambda: -x), "same dim"),
    ],
)
def test_what_pytorch_cannot_trace_is_explained(function, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.compile(function, torch.ones(2))


def test_a_check_runs_only_in_the_branch_that_is_taken():
    def look_up(x, i):
        return cond(i < len(x), lambda: x[i[None]] * 2, lambda: x.new_zeros(1))

    x = torch.arange(3.0)
    model = kiln.compile(look_up, (x, torch.tensor(1)))
    assert [model(x, torch.tensor(i)).item() for i in (2, 3)] == [4, 0]
    with pytest.raises(kiln.Error, match="out of range"):
        model(x, torch.tensor(-4))


def airy_if_positive(x):
    return cond(x.sum() > 0, lambda: torch.special.airy_ai(x), lambda: -x) + 1


def test_a_refusal_names_the_operator_in_the_branch():
    with pytest.raises(kiln.Error, match=r"1 of \d nodes.*\n.*airy_ai"):
        kiln.compile(airy_if_positive, torch.ones(2))


@torch.no_grad()
def test_the_whole_branch_then_runs_in_eager():
    model, x = torch.compile(airy_if_positive, backend="kiln"), torch.ones(2)
    with pytest.warns(UserWarning, match="airy_ai.*runs in eager"):
        assert_same([model(x), model(-x)], [torch.special.airy_ai(x) + 1, x + 1])


@pytest.mark.parametrize("route", ROUTES)
def test_as_strided_in_a_branch_is_refused(route):
    def peek(x):
        return cond(x.sum() > 0, lambda: x.as_strided((2,), (1,), 0) * 2, lambda: -x)

    x = torch.arange(4.0)[2:]
    with pytest.raises(kiln.Error, match="as_strided inside a branch or loop"):
        build(route, peek, (x,))(x)
