"""The `torch.compile` backend: registration, live weights, eager fallback and threads."""

import ctypes
import gc
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch
from torch import nn
from torch_support import assert_same, build

import kiln
from kiln._torch import frozen, partition
from kiln._torch.ops import LOWERINGS

ROOT = Path(__file__).parents[2]
PACKAGE = str(Path(kiln.__file__).parents[1])


def run_python(*arguments, path=PACKAGE):
    environment = os.environ | {"PYTHONPATH": path}
    command = [sys.executable, *arguments]
    return subprocess.check_output(command, env=environment, cwd=ROOT, text=True)


USE = "assert torch.compile(lambda x: x * 2, backend='kiln')(torch.ones(1)) == 2"


def test_found_by_entry_point():
    run_python("-c", f"import torch; {USE}")


def test_found_when_imported_after_dynamo_has_looked():
    looked = "import sys, torch; assert 'kiln' not in torch.compiler.list_backends()"
    run_python("-c", f"{looked}; sys.path.append({PACKAGE!r}); import kiln; {USE}", path="")


def test_importing_kiln_does_not_import_torch():
    run_python("-c", "import sys, kiln; assert 'torch' not in sys.modules")


def test_nothing_is_printed_at_exit():
    """Dynamo keeps the globals of a compiled function for ever, and so every model in them."""
    script = """
import torch, kiln
def function(x): return x * 2
torch.compile(function, backend="kiln")(torch.ones(4))
model = kiln.compile(torch.nn.ReLU(), (torch.ones(4),))"""
    environment = os.environ | {"PYTHONPATH": PACKAGE}
    result = subprocess.run([sys.executable, "-c", script], env=environment, capture_output=True)
    assert (result.returncode, result.stderr) == (0, b"")


@pytest.mark.parametrize("options", [{}, {"quantize": "w8"}])
@torch.no_grad()
def test_models_are_freed_with_the_graphs_of_dynamo(options):
    def count_models():
        gc.collect()
        return sum(type(item) is kiln.Model for item in gc.get_objects())

    before = count_models()
    torch.compile(nn.Linear(8, 8), backend="kiln", options=options)(torch.ones(8))
    torch.compiler.reset()
    assert count_models() <= before


def test_follows_changes_to_weights():
    def network():
        return nn.Sequential(nn.Conv1d(3, 4, 2), nn.BatchNorm1d(4), nn.Linear(5, 20)).eval()

    module, x = network(), torch.randn(2, 3, 6)
    model = build("torch.compile", module, (x,))
    changes = [
        lambda: module[2].weight.mul_(2),
        lambda: module[0].weight.data.add_(1),
        lambda: setattr(module[2].weight, "data", torch.randn(20, 5)),
        lambda: module[1].running_mean.add_(1),
        lambda: module.load_state_dict(network().state_dict()),
    ]
    with torch.no_grad():
        model(x)
        for change in changes:
            change()
            assert_same(model(x), module(x))


@torch.no_grad()
def test_filters_are_constants_while_they_stay_the_same(monkeypatch):
    constants, compile = [], partition._Segment._compile
    monkeypatch.setattr(frozen, "STEADY_CALLS", 2)
    monkeypatch.setattr(
        partition._Segment,
        "_compile",
        lambda *given: constants.append(len(given[-1])) or compile(*given),
    )
    module = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Linear(4, 2, False)).eval()
    module, x = module.to(memory_format=torch.channels_last), torch.randn(2, 3, 6, 6)
    last = ctypes.c_float.from_address(module[0].weight.data_ptr() + 4 * (4 * 3 * 3 * 3 - 1))
    model = build("torch.compile", module, (x,))

    def call(times):
        for _ in range(times):
            assert_same(model(x), module(x))
        return constants

    module[2].weight.add_(1)
    assert call(1) == [6]
    module[2].weight.add_(1)
    assert call(3) == [6]
    for _ in range(3):
        last.value += 1
        assert call(2) == [6, 0]
    assert call(2) == [6, 0, 6]


@pytest.mark.parametrize("options", [{}, {"quantize": "w8"}])
@torch.no_grad()
def test_weights_can_be_swapped(options):
    module, x = nn.Sequential(nn.Conv2d(4, 4, 3)), torch.randn(1, 4, 7, 7)
    model = torch.compile(module, backend="kiln", options=options)
    model(x)
    torch.utils.swap_tensors(module[0].weight, nn.Parameter(torch.zeros(4, 4, 3, 3)))
    assert_same(model(x), module(x))


@pytest.mark.parametrize("options", [{}, {"quantize": "w8"}])
@torch.no_grad()
def test_a_write_during_a_compile_is_not_kept(monkeypatch, options):
    module, x = nn.Sequential(nn.Conv2d(4, 4, 3)), torch.randn(1, 4, 7, 7)
    weight, compile = module[0].weight.zero_(), partition._Segment._compile

    def compile_while_changed(*given):
        weight.data.fill_(1)
        run = compile(*given)
        weight.data.zero_()
        return run

    monkeypatch.setattr(partition._Segment, "_compile", compile_while_changed)
    model = torch.compile(module, backend="kiln", options=options)
    model(x)
    assert_same(model(x), module(x))


@pytest.mark.parametrize("dynamic", [False, True])
@torch.no_grad()
def test_few_rows_read_their_weights_in_place(dynamic):
    module = nn.Sequential(nn.Linear(101, 203), nn.GELU(), nn.Linear(203, 77)).eval()
    model = build("torch.compile", module, (), dynamic=dynamic)
    for x in (torch.randn(2, 5, 101), torch.randn(3, 67, 101)):
        assert_same(model(x), module(x))
        module[0].weight.data.mul_(-1)


def test_outputs_have_the_strides_of_eager():
    def layouts(x):
        return x.relu(), nn.functional.max_pool2d(x, 2), (x + 1).mT, x.sum(0).expand(2, 3, 4, 6)

    x = torch.randn(2, 3, 4, 6).to(memory_format=torch.channels_last)
    assert_same(build("torch.compile", layouts, ())(x), layouts(x), check_stride=True)


def test_overlapping_inputs_change_in_place():
    def step(a, b):
        a.add_(1)
        return a * b

    x = torch.randn(6)
    y = x.clone()
    assert_same((build("torch.compile", step, ())(x[:4], x[2:]), x), (step(y[:4], y[2:]), y))


def test_dynamic_sizes_and_numbers():
    def function(x, count, scale):
        return x[:count].flatten() * (1 / scale) + x.shape[0], x.shape[1] // 2

    model = build("torch.compile", function, (), dynamic=True)
    for size, count, scale in [((5, 4), 3, 0.5), ((9, 7), 2, 1.5), ((1, 7), 4, 2.5)]:
        x = torch.randn(size)
        assert_same(model(x, count, scale), function(x, count, scale))


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_missing_operator_runs_in_eager_with_one_warning(dynamic):
    def function(x):
        y = x.exp().T
        z = torch.special.bessel_j0(y[1:]).view(-1, 1) + y.sum()
        return torch.special.bessel_j0(z).cos() * x.shape[0], y

    model = torch.compile(function, backend="kiln", dynamic=dynamic)
    x = torch.rand(2, 1).expand(2, 2).contiguous()[:, :2].T.contiguous().T
    with pytest.warns(UserWarning, match=r"test_backend.py:\d+.*aten.special_bessel_j0") as caught:
        results = [model(x), model(x)]
    assert sum("kiln" in str(warning.message) for warning in caught) == 1
    assert_same(results, [function(x)] * 2)


def test_complex_tensors_cross_to_eager_and_back():
    def function(x):
        return torch.fft.rfft(x * 2).T.atanh().abs() + 1

    x = torch.randn(3, 8)
    with pytest.warns(UserWarning, match="runs in eager"):
        assert_same(torch.compile(function, backend="kiln")(x), function(x))


def test_gradients_run_in_eager_unless_strict():
    module, x = nn.Linear(3, 1), torch.randn(2, 3)
    with pytest.warns(UserWarning, match=r"torch\.inference_mode\(\)"):
        torch.compile(module, backend="kiln")(x).sum().backward()
    assert_same(module.weight.grad, x.sum(0, keepdim=True))

    strict = torch.compile(module, backend="kiln", options={"strict": True})
    with pytest.raises(kiln.Error, match="needs gradients"):
        strict(x)
    with torch.inference_mode():
        assert_same(strict(x), module(x))


@pytest.mark.parametrize(
    "options", [{"fast": True}, {"threads": 0}, {"target": "z80"}, {"tuning": "missing.jsonl"}]
)
def test_bad_options(options):
    with pytest.raises(kiln.Error, match=f"{next(iter(options))}|z80"):
        torch.compile(lambda x: x + 1, backend="kiln", options=options)(torch.ones(1))


def test_borrows_the_threads_of_pytorch():
    def count_threads():
        return len(list(Path("/proc/self/task").iterdir()))

    module, x = nn.Linear(256, 256).requires_grad_(False), torch.randn(512, 256)
    shared, own = kiln.compile(module, (x,)), kiln.compile(module, (x,), threads=3)
    original = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        expected = module(x).relu().sub(module(x).neg().relu())
        before = count_threads()
        assert_same(shared(x), expected)
        assert count_threads() <= before
        assert_same(own(x), expected)
        assert count_threads() > before
    finally:
        torch.set_num_threads(original)


def test_custom_operator_example():
    assert "nn.Conv2d" in run_python("examples/custom_op.py", "--runs=1")


def test_eager_nodes_that_make_sizes_or_only_feed_checks(monkeypatch):
    monkeypatch.delitem(LOWERINGS, torch.ops.aten._unique2.default)

    def function(x):
        values = torch.unique(x.round()) * 2
        order = torch.special.bessel_j0(values.sum() + 100)
        torch._assert_async(order > 0)
        return values.sum(), order

    x = torch.randn(9)
    with pytest.warns(UserWarning, match="runs in eager"):
        assert_same(torch.compile(function, backend="kiln", fullgraph=True)(x), function(x))


def test_a_second_compile_comes_from_the_cache(tmp_path, monkeypatch, capfd):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KILN_TIMING", "1")
    x = torch.randn(3, 20)
    for is_first in (True, False):
        torch.compiler.reset()
        module = torch.nn.Sequential(torch.nn.Linear(20, 30), torch.nn.GELU())
        with torch.inference_mode():
            torch.testing.assert_close(torch.compile(module, backend="kiln")(x), module(x))
        assert ("Generate machine code" in capfd.readouterr().err) == is_first
