"""State that `forward` changes carries over to the next call, or is refused."""

import copy
import itertools
import random
import subprocess
import sys
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
import torch
from checkout import shell_environment
from torch import nn
from torch_support import BUILDS, ROUTES, Function, assert_same, build

import kiln

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


class Stateful(nn.Module):
    def __init__(self, step, buffers=(), **attributes):
        super().__init__()
        self.step = step
        for name, value in attributes.items():
            if name in buffers:
                self.register_buffer(name, value)
            else:
                setattr(self, name, value)

    def forward(self, x):
        return self.step(self, x)


def assign(self, x):
    self.total = self.total + x
    return self.total


def add_in_place(self, x):
    self.total += x
    return getattr(self, "other", self.total) * 2


def delay(self, x):
    oldest, self.old, self.new = self.old, self.new, x * 2
    return oldest


def recur(self, x):
    self.pair = self.cell(x[None], self.pair)
    return self.pair[0]


def scan(self, x):
    output, self.pair = self.layer(x[None], self.pair)
    return output


def slide(self, x):
    self.held.window.append(x + 1)
    return self.held.window[0] - x


def fill_table(self, x):
    if self.table is None:
        self.table = torch.ones_like(x).cumsum(0) * torch.tensor([1.0, 2.0, 3.0, 4.0])
    self.latest = x * self.table
    return self.latest + 1


def zeros():
    return torch.zeros(4)


CARRIED = {
    "buffer": lambda: Stateful(assign, ["total"], total=zeros()),
    "attribute": lambda: Stateful(assign, total=zeros()),
    "submodule": lambda: nn.Sequential(nn.ReLU(), Stateful(assign, ["total"], total=zeros())),
    "delay": lambda: Stateful(delay, old=zeros(), new=zeros()),
    "tuple": lambda: Stateful(recur, cell=nn.LSTMCell(4, 2), pair=tuple(torch.zeros(2, 1, 2))),
    "layer": lambda: Stateful(scan, layer=nn.LSTM(4, 2), pair=tuple(torch.ones(2, 1, 2))),
    "object": lambda: Stateful(slide, held=SimpleNamespace(window=deque([zeros(), zeros()], 2))),
}


@torch.no_grad()
def check_calls(route, module, **options):
    reference, inputs = copy.deepcopy(module), torch.randn(4, 4)
    model = build(route, module, (inputs[0],), **options)
    # All are compared at the end, as a later call must not change an earlier result.
    assert_same([model(x) for x in inputs], [reference(x) for x in inputs])
    return model


@pytest.mark.parametrize("kind", CARRIED)
def test_an_assigned_tensor_carries_over(kind):
    check_calls("kiln.compile", CARRIED[kind]())


@pytest.mark.parametrize("kind", ["buffer", "attribute"])
def test_the_backend_assigns_too(kind):
    check_calls("torch.compile", CARRIED[kind]())


def test_the_state_is_the_models_own():
    module = CARRIED["attribute"]()
    model = check_calls("kiln.compile", module)
    assert_same(module.total, zeros())
    assert ([x.name for x in model.inputs], [x.name for x in model.outputs]) == (["x"], ["output"])


class Mixed(nn.Module):
    """Has state of several types, none of it zero, and updates it in each way."""

    def __init__(self):
        super().__init__()
        self.register_buffer("steps", torch.tensor(5))
        self.register_buffer("flags", torch.tensor([True, False, True]))
        self.register_buffer("table", torch.randn(40, 4).t())
        self.register_buffer("nothing", torch.ones(0))
        self.scale = nn.Parameter(torch.ones(4), requires_grad=False)
        self.phase, self.coarse = torch.tensor([1 + 2j]), torch.ones(4, dtype=torch.bfloat16)

    def forward(self, x):
        self.steps += 1
        self.flags.logical_not_()
        self.nothing.add_(1)
        self.scale.mul_(0.5)
        self.table[:, 0] += x.sum(0)
        self.phase, self.coarse = self.phase * 1j, self.coarse * 2
        return (
            self.table[:, :2].sum(1) * self.scale + self.coarse,
            self.flags * self.steps,
            self.phase.real * 1,
        )


@pytest.mark.parametrize("options", BUILDS.values(), ids=BUILDS)
def test_state_is_saved_and_reset(options, tmp_path):
    module, inputs = Mixed(), [torch.randn(n, 4) for n in (2, 1, 0, 3)]
    model = kiln.compile(module, (inputs[0],), shapes={"x": ("n", 4)}, **options)
    expected = [module(x) for x in inputs]
    assert_same([model(x) for x in inputs[:2]], expected[:2])
    model.save(tmp_path / "model.kiln")
    for same in (model, kiln.load(tmp_path / "model.kiln", model.device)):
        # Arrays and tensors run on different threads, and the state follows them.
        assert_same(tuple(map(torch.from_numpy, same(inputs[2].numpy()))), expected[2])
        assert_same(same(inputs[3]), expected[3])
        same.reset_state()
        assert_same([same(x) for x in inputs], expected)


class Stream(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.head = nn.GRU(16, 32, 2, batch_first=True), nn.Linear(32, 4)
        self.register_buffer("hidden", torch.randn(2, 1, 32))

    def forward(self, chunk):
        output, hidden = self.gru(chunk, self.hidden)
        self.hidden.copy_(hidden)
        return self.head(output)


STREAM = """
import sys
import numpy as np
import kiln
model, chunks = kiln.load("stream.kiln"), np.load("chunks.npz")
np.save("outputs.npy", np.concatenate([model(chunk) for chunk in chunks.values()], 1))
assert "torch" not in sys.modules
"""


@torch.no_grad()
def test_a_saved_gru_streams_without_torch(tmp_path):
    module, chunks = Stream().eval(), [torch.randn(1, 1 + n % 8, 16) for n in range(1000)]
    model = kiln.compile(module, (chunks[3],), shapes={"chunk": (1, "time", 16)})
    model.save(tmp_path / "stream.kiln")
    np.savez(tmp_path / "chunks.npz", *chunks)
    subprocess.run(
        [sys.executable, "-c", STREAM], cwd=tmp_path, env=shell_environment(), check=True
    )
    expected = torch.cat([module(chunk) for chunk in chunks], 1)
    assert_same(torch.from_numpy(np.load(tmp_path / "outputs.npy")), expected)


def test_a_call_that_fails_changes_no_state():
    def look_up(self, x):
        self.total += 1
        return self.total[x]

    model = kiln.compile(Stateful(look_up, ["total"], total=zeros()), (torch.tensor([0]),))
    with pytest.raises(kiln.Error, match="out of range"):
        model(torch.tensor([4]))
    assert model(torch.tensor([3])) == 1


def test_a_module_may_only_change_its_state():
    def add(self, x):
        self.total += x

    assert kiln.compile(Stateful(add, ["total"], total=zeros()), (zeros(),))(zeros()) is None


def test_a_variable_of_a_closure_carries_over():
    total = zeros()

    def accumulate(x):
        nonlocal total
        total = total + x.sum(0)
        return total * 2

    model = kiln.compile(Function(accumulate), (torch.ones(2, 4),), shapes={"x0": ("n", 4)})
    assert [model(torch.ones(n, 4))[0] for n in (1, 0, 3)] == [2, 2, 8]
    assert_same(total, zeros())


@dataclass(slots=True)
class Slots:
    total: torch.Tensor


def add_to(held, x):
    held.total = held.total + x
    return held.total * 1


def keep_in_default():
    default = Slots(zeros())

    class Adder:
        @staticmethod
        def add(x, held=default):
            return add_to(held, x)

    return lambda x: Adder.add(x)


def keep_in_function():
    def add(x):
        return add_to(add, x)

    add.total = zeros()
    return add


def keep_in_module():
    helpers = ModuleType("helpers")
    helpers.total = zeros()

    def add(x):
        helpers.total = helpers.total + x
        return helpers.total * 1

    return add


@pytest.mark.parametrize(
    "make",
    [lambda: partial(add_to, Slots(zeros())), keep_in_default, keep_in_function, keep_in_module],
)
def test_a_tensor_carries_over_wherever_it_is_held(make):
    module, x = Function(make()), torch.ones(4)
    model = kiln.compile(module, (x,))
    assert [model(x)[0] for _ in range(3)] == [1, 2, 3]
    assert_same(module(x), x)


def increment(items):
    items[0] += 1
    return int(items[0])


@pytest.mark.parametrize(
    ("make", "draw"),
    [
        (lambda: itertools.count(1), next),
        (lambda: itertools.cycle([1, 1, 2]), next),
        (lambda: (n for n in range(1, 9)), next),
        (lambda: itertools.count(1).__next__, lambda source: source()),
        (lambda: partial(next, itertools.count(1)), lambda source: source()),
        (lambda: bytearray(1), increment),
        (lambda: np.zeros(1), increment),
        (lambda: random.Random(0), lambda source: source.uniform(1, 2)),
        (lambda: np.random.RandomState(0), lambda source: source.uniform()),
        (lambda: np.random.default_rng(0), lambda source: source.uniform()),
    ],
)
def test_hidden_state_is_refused_and_left_alone(make, draw):
    module, x = Stateful(lambda self, x: x * draw(self.source), source=make()), torch.ones(4)
    with pytest.raises(kiln.Error, match=r"each call changes 'self\.source"):
        kiln.compile(module, (x,))
    assert_same(module(x), x * draw(make()))


@pytest.mark.parametrize(
    ("library", "step"),
    [
        (random, lambda x: x * (1 + (random.random() < 1e-9))),
        (np.random, lambda x: x * np.random.rand()),
    ],
)
def test_a_global_generator_is_refused_and_left_alone(library, step):
    library.seed(0)
    first = library.random()
    library.seed(0)
    with pytest.raises(kiln.Error, match=f"each call changes '{library.__name__}'"):
        kiln.compile(Function(step), (torch.ones(4),))
    assert library.random() == first


def test_a_library_may_draw_a_number_that_it_does_not_use():
    def drop_layer(x, is_training):
        number = random.random()
        return x * number if is_training else x * 2

    drop_layer.__module__, x = "torch", torch.ones(4)
    assert_same(kiln.compile(Function(lambda x: drop_layer(x, False)), (x,))(x), x * 2)
    with pytest.raises(kiln.Error, match="each call changes 'random'"):
        kiln.compile(Function(lambda x: drop_layer(x, True)), (x,))


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.parametrize("kind", ["table", "hook"])
def test_what_no_later_call_can_tell_is_no_state(kind, tmp_path):
    module = Stateful(fill_table, table=None)
    if kind == "hook":
        with torch.no_grad():
            module = nn.utils.weight_norm(nn.Linear(4, 3))
    check_calls("kiln.compile", module).save(tmp_path / "model.kiln")


def count(self, x):
    self.calls += 1
    return x if self.calls < 100 else -x


def grow(self, x):
    self.total = torch.cat([self.total, x])
    return self.total.sum()


def remember_first(self, x):
    if self.first is None:
        self.first = x * 1
    return x - self.first


def warm_up(self, x):
    was_warm, self.is_warm = self.is_warm, True
    return x * 2 if was_warm else x * 3


def assign_data(self, x):
    self.total.data = self.total + x
    return self.total * 2


def tick(self, x):
    self.total += 1
    return x * self.total


def sharing(view):
    total = zeros()
    return Stateful(add_in_place, ["total", "other"], total=total, other=view(total))


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: Stateful(count, calls=0), "each call changes 'self.calls'"),
        (lambda: Stateful(grow, total=zeros()), "each call changes 'self.total'"),
        (lambda: Stateful(remember_first, first=None), "each call changes 'self.first'"),
        (lambda: Stateful(warm_up, is_warm=False), "each call changes 'self.is_warm'"),
        (lambda: Stateful(assign_data, ["total"], total=zeros()), r"assigns to a tensor's \.data"),
        (lambda: Stateful(tick, total=zeros()), "'self.total' in place; register"),
        (lambda: sharing(lambda x: x), "shares its memory with 'self.other'"),
        (lambda: sharing(lambda x: x[:2]), "shares its memory with 'self.other'"),
    ],
)
def test_other_state_is_refused_and_left_alone(make, message):
    module, x = make(), torch.ones(4)
    with pytest.raises(kiln.Error, match=message):
        kiln.compile(module, (x,))
    assert_same(module(x), make()(x))


@pytest.mark.parametrize("route", ROUTES)
def test_a_buffer_that_is_added_to(route):
    check_calls(route, Stateful(add_in_place, ["total"], total=zeros()))


def test_a_tensor_stored_in_an_argument_must_be_returned():
    def store(x, state):
        state["total"] = state["total"] + x
        return x * 2

    examples = torch.ones(4), {"total": zeros()}
    with pytest.raises(kiln.Error, match=r"its argument 'x1\.total'"):
        kiln.compile(Function(store), examples)
    model = kiln.compile(Function(lambda x, state: (store(x, state), state)), examples)
    assert_same(model(*examples)[1], {"total": torch.ones(4)})


def test_threads_share_one_state():
    def count(self, x):
        self.total = self.total + x
        return self.total * 1

    ones = torch.ones(100000)
    model = kiln.compile(Stateful(count, total=0 * ones), (ones,))
    with ThreadPoolExecutor(4) as pool:
        assert sorted(pool.map(lambda _: model(ones)[-1].item(), range(100))) == [*range(1, 101)]
