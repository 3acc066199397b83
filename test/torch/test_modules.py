"""`kiln.compile` on modules and exported programs: calls, dynamic sizes, saving and errors."""

import itertools
import threading
import tracemalloc

import numpy as np
import pytest
import torch
from torch import nn
from torch_support import Function, assert_same

import kiln


class Nested(nn.Module):
    def __init__(self):
        super().__init__()
        self.project = nn.Linear(20, 5)

    def forward(self, x, pair, scale=1.0, *, bias=None):
        y = self.project(x) * scale + bias
        return {"y": y, "parts": [pair[0] + pair[1], None], "rows": x.shape[0]}


@pytest.fixture(scope="module")
def nested():
    module = Nested().requires_grad_(False)
    batch = {"bias": torch.randn(5), "x": torch.randn(3, 20), "scale": 2.0}
    batch["pair"] = (torch.randn(2), torch.randn(2))
    return module, batch, kiln.compile(module, batch, shapes={"x": ("rows", 20)})


def test_is_called_as_the_module_is(nested):
    module, batch, model = nested
    assert [info.name for info in model.inputs] == ["x", "pair.0", "pair.1", "bias"]
    assert model.inputs[0].shape == ("rows", 20)
    assert [info.name for info in model.outputs] == ["y", "parts.0", "rows"]
    assert any("project" in node for kernel in model.kernels for node in kernel.nodes)
    assert_same(model(**batch), module(**batch))
    assert_same(model(batch["x"], batch["pair"], bias=batch["bias"]), module(**batch))


def test_numpy_in_numpy_out(nested):
    module, batch, model = nested
    arrays = torch.utils._pytree.tree_map_only(torch.Tensor, torch.Tensor.numpy, batch)
    result = model(**arrays)["y"]
    assert isinstance(result, np.ndarray)
    assert_same(torch.from_numpy(result), module(**batch)["y"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale": 3.0}, "'scale' differs from its example"),
        ({"pair": (torch.ones(2),)}, "'pair' differs from its example"),
        ({"extra": 1}, "no input 'extra'"),
        ({"x": torch.ones(3, 20).double()}, "'x' has type f64"),
        ({"x": torch.ones(3, 21)}, r"'x' has shape \[3, 21\]"),
        ({"x": torch.ones(3, 20, requires_grad=True)}, r"torch\.inference_mode\(\)"),
        ({"x": torch.ones(3, 20, device="meta")}, "not on the CPU"),
    ],
)
def test_bad_calls(nested, change, message):
    _, batch, model = nested
    with pytest.raises(kiln.Error, match=message):
        model(**batch | change)


def test_a_saved_model_keeps_the_weights_it_was_compiled_with(tmp_path):
    module, x = nn.Linear(40, 30).bfloat16().requires_grad_(False), torch.randn(2, 40).bfloat16()
    model = kiln.compile(module, (x,))
    expected = model(x)
    assert_same(expected, module(x), rtol=0.02, atol=0.01)
    module.weight.zero_()
    model.save(tmp_path / "linear.kiln")
    assert torch.equal(model(x), expected)
    assert torch.equal(kiln.load(tmp_path / "linear.kiln")(x), expected)


def test_a_module_that_trains_meanwhile_leaves_the_cache_right(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    module, x = nn.Linear(256, 256, bias=False).requires_grad_(False), torch.ones(1, 256)
    weight, done = module.weight, threading.Event()

    def train():
        for value in itertools.cycle([1.0, 2.0]):
            weight.fill_(value)
            if done.wait(0.002):
                break

    (trainer := threading.Thread(target=train)).start()
    try:
        for _ in range(4):
            kiln.compile(module, (x,))
    finally:
        done.set()
        trainer.join()
    for value in (1.0, 2.0):
        weight.fill_(value)
        assert_same(kiln.compile(module, (x,))(x), module(x))


@torch.inference_mode()
def test_a_module_that_was_made_under_inference_mode():
    module, x = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3)).eval(), torch.randn(2, 4)
    assert_same(kiln.compile(module, (x,))(x), module(x))
    assert module[0].weight.is_inference()


def test_dense_tensors_are_not_copied():
    x = torch.ones(1 << 20, dtype=torch.bfloat16)
    model = kiln.compile(nn.ReLU(), (x,))
    model(x)
    tracemalloc.start()  # It sees what NumPy allocates.
    model(x)
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes / 10


def test_changing_an_input_forbids_saving_and_overlap(tmp_path):
    x = torch.ones(4)
    model = kiln.compile(Function(torch.Tensor.add_), (x, x))
    with pytest.raises(kiln.Error, match="changes 'x0' in place"):
        model.save(tmp_path / "add.kiln")
    with pytest.raises(kiln.Error, match="overlaps 'x1'"):
        model(x, x)


def test_dynamic_sizes_include_0_and_1():
    def text(x, mask):
        batch, length, _ = x.shape
        heads = x.view(batch, length, 2, 3).transpose(1, 2)
        y = nn.functional.scaled_dot_product_attention(heads, heads, heads, mask[:, None, None])
        ramp = torch.arange(length) / (length + 1) ** 0.5
        return y.transpose(1, 2).reshape(batch, length, 6), x[:, 1:].flatten(1), x[:, -2:], ramp

    shapes = {"x0": ("batch", "length", 6), "x1": ("batch", "length")}
    model = kiln.compile(Function(text), (torch.ones(1, 4, 6), torch.ones(1, 4) > 0), shapes=shapes)
    for size in [(2, 5), (1, 1), (3, 1), (1, 9), (0, 3)]:
        inputs = torch.randn(*size, 6), torch.rand(size) > 0.3
        assert_same(model(*inputs), text(*inputs))


def test_dynamic_image_sizes():
    module = nn.Sequential(
        nn.Conv2d(3, 4, 3, stride=2),
        nn.MaxPool2d(3, 2, ceil_mode=True),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.ConvTranspose2d(4, 2, 2, stride=2),
    ).requires_grad_(False)
    model = kiln.compile(module, (torch.ones(1, 3, 32, 32),), shapes={"input": ("n", 3, "h", "w")})
    for size in [(1, 3, 32, 32), (2, 3, 21, 46), (17, 3, 15, 18)]:
        x = torch.randn(size)
        assert_same(model(x), module(x))


@pytest.mark.parametrize(("least", "refused"), [(2, 1), (4, 3)])
def test_a_branch_on_a_size_holds_only_where_it_was_taken(least, refused):
    module = Function(lambda x: x + 1 if x.shape[0] >= least else x - 1)
    model = kiln.compile(module, (torch.ones(5),), shapes={"x0": ("n",)})
    assert_same(model(torch.ones(least)), torch.full([least], 2.0))
    with pytest.raises(kiln.Error, match=f"traced only for sizes where n >= {least}"):
        model(torch.ones(refused))


def test_an_example_of_zeros_hides_no_branch():
    module = Function(lambda x: x * 2 if x.shape[0] == 1 else x * 3)
    model = kiln.compile(module, (torch.zeros(5),), shapes={"x0": ("n",)})
    with pytest.raises(kiln.Error, match="traced only for sizes where"):
        model(torch.ones(1))


def test_a_branch_on_an_empty_input_is_not_lost():
    module = Function(lambda x: x.sum() if x.shape[0] != 0 else torch.tensor(-1.0))
    model = kiln.compile(module, (torch.ones(5),), shapes={"x0": ("n",)})
    with pytest.raises(kiln.Error, match=r"traced only for sizes where Ne\(n, 0\)"):
        model(torch.ones(0))


@pytest.mark.parametrize("extra", [0, 1])
def test_a_returned_size_counts_in_admitting_a_short_cut(extra):
    module = Function(lambda x: (x + 1, x.shape[0] + (extra if x.shape[0] == 1 else 0)))
    model = kiln.compile(module, (torch.ones(5),), shapes={"x0": ("n",)})
    if extra:
        with pytest.raises(kiln.Error, match="traced only for sizes where"):
            model(torch.ones(1))
    else:
        assert model(torch.ones(1))[1] == 1


def test_exported_program():
    class Pairs(nn.Module):
        def forward(self, x, y):
            return {"sum": x.view(-1, 2).sum(1) + y[1:]}

    half = torch.export.Dim("half", max=50)
    sizes = {"x": {0: 2 * half}, "y": {0: half + 1}}
    program = torch.export.export(Pairs(), (torch.ones(8), torch.ones(5)), dynamic_shapes=sizes)
    model = kiln.compile(program)
    for count in (1, 7):
        x, y = torch.randn(2 * count), torch.randn(count + 1)
        assert_same(model(x, y=y), Pairs()(x, y))
    for sizes, message in [((7, 4), "must be 6, not 7"), ((8, 4), "'y'"), ((102, 52), "<= 100")]:
        with pytest.raises(kiln.Error, match=message):
            model(*map(torch.ones, sizes))


@pytest.mark.parametrize(
    ("examples", "shapes", "message"),
    [
        (None, None, "needs example_inputs"),
        ({"x": torch.ones(2)}, None, "do not fit forward"),
        ((torch.ones(3),), None, "cannot trace"),
        ((torch.ones(2),), {"x": ("n",)}, "inputs are: input"),
        ((torch.ones(2),), {"input": ("n", 2)}, "has 1 dimensions"),
        ((torch.ones(2),), {"input": ("n",)}, "fixes dimension 0 of input 'input' at 2"),
    ],
)
def test_bad_compiles(examples, shapes, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.compile(nn.Linear(2, 2), examples, shapes=shapes)


def test_typical_sizes_come_from_examples_unless_they_are_stated():
    class Product(nn.Module):
        def forward(self, x, w):
            return x @ w

    module, x, w = Product(), torch.randn(3, 128), torch.randn(128, 250) / 8

    def get_limits(model):
        for rows in (3, 4):
            assert_same(model(other := torch.randn(rows, 128), w), other @ w)
        return [k.name.rpartition("_rows")[2] for k in model.kernels if "_rows" in k.name]

    program = torch.export.export(module, (x, w), dynamic_shapes=({0: torch.export.Dim("n")}, {}))
    assert get_limits(kiln.compile(program)) == ["3"]
    for dim, limits in {"n": ["3"], "n~2": ["2"], "n~500": []}.items():
        model = kiln.compile(module, (x, w), shapes={"x": (dim, 128)})
        assert get_limits(model) == limits
        assert model.inputs[0].shape == ("n", 128)
    with pytest.raises(kiln.Error, match="'n~0' needs a typical size of 1 or more"):
        kiln.compile(module, (x, w), shapes={"x": ("n~0", 128)})
