"""Kernels in Python as parts of a compiled model, by both routes."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn
from torch_support import BUILDS, ROUTES, Function, assert_same

import kiln
import kiln.language as tl
from kiln._tools import run_command
from kiln.language.descriptors import TensorDescriptor

each_route = pytest.mark.parametrize("route", ROUTES)


@kiln.jit
def norm_rows(x, weight, y, rstd, stride, n, eps, BLOCK: tl.constexpr):
    row, i = tl.program_id(0), tl.arange(0, BLOCK)
    values = tl.load(x + row * stride + i, i < n).to(tl.float32)
    factor = tl.rsqrt(tl.sum(values * values) / n + eps)
    tl.store(rstd + row, factor)
    tl.store(y + row * n + i, values * factor * tl.load(weight + i, i < n), i < n)


@kiln.jit
def axpy(x, y, a, n, x_stride, y_stride, BLOCK: tl.constexpr = 16):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = a * tl.load(x + i * x_stride, i < n) + tl.load(y + i * y_stride, i < n)
    tl.store(y + i * y_stride, total, i < n)


def add_to(y, x, a=2.0):
    n = y.shape[0]
    axpy[lambda given: (kiln.cdiv(n, given["BLOCK"]),)](x, y, a, n, x.stride(0), y.stride(0))
    return y


class Normalise(torch.autograd.Function):
    @staticmethod
    def forward(context, x, weight):
        rows = x.reshape(-1, n := x.shape[-1])
        y, rstd = torch.empty_like(rows), rows.new_empty(rows.shape[0], dtype=torch.float32)
        block = kiln.next_power_of_2(n)
        norm_rows[(rows.shape[0],)](rows, weight, y, rstd, rows.stride(0), n, 1e-5, BLOCK=block)
        context.save_for_backward(rstd)
        return y.view(x.shape)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 24), nn.Linear(24, 5)
        self.weight = nn.Parameter(torch.randn(24))

    def forward(self, x, norm=Normalise.apply):
        return self.second(norm(self.first(x).relu(), self.weight).tanh())

    def reference(self, x):
        return self(x, lambda x, weight: nn.functional.rms_norm(x, (24,), weight, 1e-5))


def build(route, module, examples, shapes=None, **options):
    module = module if isinstance(module, nn.Module) else Function(module)
    if route == "kiln.compile":
        return kiln.compile(module, examples, shapes=shapes, **options)
    options |= {"strict": True}
    dynamic = shapes is not None
    compiled = torch.compile(
        module, backend="kiln", fullgraph=True, dynamic=dynamic, options=options
    )
    return torch.inference_mode()(compiled.forward)


def check(route, function, *inputs, **options):
    """Compares the results, and what has become of the inputs."""
    copies = [x.clone() for x in inputs]
    actual = build(route, function, inputs, **options)(*copies)
    assert_same([actual, copies], [function(*inputs), list(inputs)])


@each_route
@pytest.mark.parametrize("options", BUILDS.values(), ids=BUILDS)
def test_a_kernel_between_ordinary_layers(route, options):
    module, x = Block().requires_grad_(False), torch.randn(2, 7, 8)
    assert_same(build(route, module, (x,), **options)(x), module.reference(x))


@each_route
@pytest.mark.parametrize("build_name", ["optimised", "gpu"])
def test_dynamic_sizes_give_the_grid_and_the_arguments(route, build_name):
    def function(x):
        y = x.sum(0)
        return add_to(y, x[1], 1 / x.shape[0]) * 3

    shapes = {"x0": ("rows", "columns")}
    model = build(route, function, (torch.randn(3, 40),), shapes, **BUILDS[build_name])
    with torch._dynamo.config.patch(error_on_recompile=True):
        for shape in [(3, 40), (5, 17), (2, 70)]:
            x = torch.randn(shape)
            assert_same(model(x), 3 * (x.sum(0) + x[1] / shape[0]))


def test_a_constexpr_from_a_dynamic_size_holds_within_its_power_of_two():
    x, weight = torch.randn(3, 20), torch.randn(20)
    shapes = {"x0": ("rows", "n"), "x1": ("n",)}
    model = kiln.compile(Function(Normalise.apply), (x, weight), shapes=shapes)
    for rows, n in [(1, 17), (0, 20), (5, 32)]:
        x, weight = torch.randn(rows, n), torch.randn(n)
        assert_same(model(x, weight), nn.functional.rms_norm(x, (n,), weight, 1e-5))
    with pytest.raises(kiln.Error, match="traced only for sizes where n <= 32"):
        model(torch.randn(3, 33), torch.randn(33))


def keeps_the_rest(x, y):
    z = y * 2
    before = z + 1
    add_to(z[3:20], x[:17, 0])
    return z, before


def transposed(x, y):
    z = x.t() + 1
    add_to(z[2], y)
    return add_to(z[:, 1], z[:, 0])


def twice(x, y):
    z = y.exp()
    return add_to(z, z), add_to(torch.zeros(2000), y[:1].expand(2000))


def changes_an_input(x, y):
    add_to(x[:, 2], y)
    return x.sum(0)


def reads_what_it_must_keep(x, y):
    z = y.sin()
    return add_to(z.clone(), y), z, add_to(z.detach()[::2].clone(), z.detach()[1::2])


@each_route
@pytest.mark.parametrize(
    "function", [keeps_the_rest, transposed, twice, changes_an_input, reads_what_it_must_keep]
)
def test_memory_is_as_in_eager(route, function):
    check(route, function, torch.randn(30, 4), torch.randn(30))


def test_strided_inputs_of_torch_compile():
    x, y = torch.randn(30, 4), torch.randn(60)
    expected = y.clone()
    expected[::2] += 2 * x[:, 1]
    build("torch.compile", add_to, ())(y[::2], x[:, 1])
    assert_same(y, expected)


@each_route
def test_a_kernel_updates_a_buffer(route):
    class Total(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("sums", torch.ones(2, 20))

        def forward(self, x):
            add_to(self.sums[1], x, 1.0)
            return self.sums.sum(0)

    x = torch.randn(20)
    model = build(route, Total(), (x,))
    for calls in (1, 2, 3):
        assert_same(model(x), 2 + calls * x)


@kiln.jit
def look_up(table, indices, y, BLOCK: tl.constexpr):
    i = tl.load(indices + tl.arange(0, BLOCK))
    tl.device_assert(i != 1, "no ones")
    tl.store(y + tl.arange(0, BLOCK), tl.load(table + i))


@each_route
def test_a_fault_ends_the_run_and_names_its_line(route):
    def function(table, indices):
        y = torch.empty(4)
        look_up[(1,)]((table * 2)[2:8], indices, y, 4)
        return y + 1

    table, indices = torch.arange(10.0), torch.tensor([0, 5, 2, 3])
    model = build(route, function, (table, indices))
    place = r"test_jit_in_models.py:\d+: error: "
    access = r"look_up reads 'table' at element 6, but it has 6\n +tl.store\(y \+ tl.arange"
    with pytest.raises(kiln.Error, match=place + access):
        model(table, torch.tensor([0, 6, 2, 3]))
    with pytest.raises(kiln.Error, match=place + "the assertion failed: no ones"):
        model(table, torch.tensor([0, 1, 2, 3]))
    assert model(table, indices).tolist() == [5, 15, 9, 11]


@each_route
def test_a_mistake_in_a_kernel_is_an_error(route):
    def function(x):
        look_up[(1,)](x, x, x + 1, 3)
        return x * 2

    with pytest.raises(
        kiln.Error, match=r"test_jit_in_models.py:\d+: error: .*powers of two.*\n.*BLOCK\)\)$"
    ):
        build(route, function, (torch.ones(4),))(torch.ones(4))


@kiln.jit
def talk(x):
    tl.device_print("x", tl.load(x))


@kiln.jit
def follow(x):
    tl.store(tl.load(x).to(tl.pointer_type(tl.int64)), 1)


@each_route
@pytest.mark.parametrize(("kernel", "reason"), [(talk, "prints"), (follow, "outside any model")])
def test_what_only_a_launch_can_do_is_an_error(route, kernel, reason):
    def function(x):
        kernel[(1,)](x)
        return x + 1

    x = torch.ones(1, dtype=torch.int64)
    with pytest.raises(kiln.Error, match=reason):
        build(route, function, (x,))(x)


def test_a_dynamic_float_keeps_the_precision_of_its_parameter():
    @kiln.jit
    def store(y, single, double: tl.float64):
        tl.store(y, single)
        tl.store(y + 1, double)

    def function(x):
        store[(1,)](y := x.new_empty(2), 1 / x.shape[0], 1 / x.shape[0])
        return y

    x = torch.ones(7, dtype=torch.float64)
    model = kiln.compile(function, (x[:3],), shapes={"x": ("n",)})
    assert model(x).tolist() == [float(np.float32(1 / 7)), 1 / 7]


def test_a_kernel_cannot_write_to_a_tensor_that_the_model_does_not_own():
    outside = torch.zeros(4)
    with pytest.raises(kiln.Error, match="register that tensor as a buffer"):
        kiln.compile(Function(lambda x: add_to(outside, x) + x), (torch.ones(4),))
    assert not outside.any()


@each_route
def test_autotune_and_heuristics(route, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))

    def set_block(given):
        given["x"].block_shape = [1, given["BLOCK"]]

    configs = [kiln.Config({"BLOCK": size}, pre_hook=set_block) for size in (3, 8, 32)]

    @kiln.autotune(configs, key=["n"])
    @kiln.heuristics({"IS_EVEN": lambda given: given["n"] % given["BLOCK"] == 0})
    @kiln.jit
    def accumulate(x, y, n, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
        first = tl.program_id(0) * BLOCK
        i = first + tl.arange(0, BLOCK)
        mask = None if IS_EVEN else i < n
        tl.store(y + i, tl.load(y + i, mask) + x.load([1, first]).reshape(BLOCK), mask)

    def function(x):
        y, rows = x[0] * 2, TensorDescriptor.from_tensor(x, [1, 1])
        accumulate[lambda given: (kiln.cdiv(given["n"], given["BLOCK"]),)](rows, y, x.shape[1])
        return y

    x = torch.randn(2, 40)
    assert_same(build(route, function, (x,))(x), 2 * x[0] + x[1])
    (record,) = (tmp_path / "tuning/records.jsonl").read_text().splitlines()
    assert f"BLOCK={accumulate.best_config.kwargs['BLOCK']}," in record


@each_route
def test_a_config_serves_only_the_sizes_for_which_pruning_keeps_it(route, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))

    def keep_first_that_covers(configs, given, **named):
        return [config for config in configs if config.kwargs["BLOCK"] >= given["n"]][:1]

    configs = [kiln.Config({"BLOCK": size}) for size in (8, 32)]
    pruning = {"early_config_prune": keep_first_that_covers}
    in_one_block = kiln.autotune(configs, ["n"], prune_configs_by=pruning)(axpy)

    def function(x):
        in_one_block[(1,)](x, y := x * 2, 1.0, x.shape[0], 1, 1)
        return y

    model = build(route, function, (torch.ones(5),), {"x0": ("n",)})
    assert model(torch.ones(5)).tolist() == [3] * 5
    if route == "torch.compile":
        assert model(torch.ones(20)).tolist() == [3] * 20
    else:
        with pytest.raises(kiln.Error, match="traced only for sizes where"):
            model(torch.ones(20))


SHIFT = tl.constexpr(1)


@kiln.jit
def shift(x):
    tl.store(x, tl.load(x) + SHIFT)


def test_a_changed_kernel_is_compiled_again(monkeypatch):
    def function(x):
        shift[(1,)](y := x * 2)
        return y

    x = torch.ones(1)
    compiled = build("torch.compile", function, ())
    for amount in (1, 5):
        monkeypatch.setitem(globals(), "SHIFT", tl.constexpr(amount))
        assert compiled(x).item() == build("kiln.compile", function, (x,))(x).item() == 2 + amount


def test_a_kernel_in_a_branch():
    def function(x):
        return torch.cond(x.sum() > 0, lambda x: add_to(x * 3, x), lambda x: x - 1, (x,))

    model, x = kiln.compile(function, (torch.ones(20),)), torch.rand(20)
    assert_same([model(x), model(-x)], [5 * x, -x - 1])


@pytest.mark.parametrize("options", BUILDS.values(), ids=BUILDS)
def test_kernels_stand_for_onnx_operators(options):
    model = onnx.parser.parse_model("""
        <ir_version: 10, opset_import: ["": 21, "com.acme": 1]>
        graph (float[rows, 24] x, float[24] w) => (float[rows, 24] y) {
          a = Relu(x)
          b = com.acme.Norm(a, w)
          c = com.acme.Axpy<a = 3.0>(b, x)
          y = com.acme.Axpy<a = -1.0>(c, a)
        }""")

    def add(y, x, a):
        return add_to(y.flatten().clone(), x.flatten(), a).view(y.shape)

    operators = {"com.acme.Norm": Normalise.apply, "com.acme.Axpy": add}
    compiled = kiln.compile(model, operators=operators, **options)
    for rows in (1, 5):
        x, w = torch.randn(rows, 24), torch.randn(24)
        expected = nn.functional.rms_norm(x.relu(), (24,), w, 1e-5) + 3 * x - x.relu()
        assert_same(compiled(x, w), expected)


@each_route
def test_a_kernel_stands_for_an_operator_of_pytorch(route):
    def sine(x):
        return add_to(torch.ones_like(x), x)

    x = torch.randn(20)
    model = build(route, lambda x: x.sin() * 2, (x,), operators={"aten::sin": sine})
    assert_same(model(x), 2 + 4 * x)


def test_the_saved_model_and_the_tools(tmp_path):
    module, x = Block().requires_grad_(False), torch.randn(7, 8)
    kiln.compile(module, (x,)).save(path := tmp_path / "block.kiln")
    np.savez(tmp_path / "in.npz", x=x.numpy())
    command = ["run", path, "--input", tmp_path / "in.npz", "--output", tmp_path / "out.npz"]
    run_command(*command)
    (result,) = np.load(tmp_path / "out.npz").values()
    assert_same(torch.from_numpy(result), module.reference(x))
    run_command("inspect", path)
    assert "norm_rows" in str(kiln.profile(module, (x,)))
    assert kiln.check(module, (x,))
