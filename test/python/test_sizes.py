"""Typical sizes, the variants of kernels for few rows, and tasks for many threads."""

import json
import re

import numpy as np
import pytest
from kernels import Program, runnable_targets
from test_matmul import matmul
from toys import kiln_cli

import kiln

GENERAL = ["matmul_relu", "pack_matmul_relu"]
ROWS = [0, 1, 2, 3, 4, 5, 16, 17, 70]
needs_avx512 = pytest.mark.skipif("avx512" not in runnable_targets(), reason="needs AVX-512")


def layer(rows, depth=128, columns=250, dtype=np.float32, constant=False):
    p = Program()
    w, x = p.random(depth, columns, dtype=dtype), p.random(rows, depth, dtype=dtype)
    y = matmul(p, p.input(x, {0}), (p.constant if constant else p.input)(w), {0})
    p.output(p.op("relu {0}", [y], np.maximum(y.data, 0), {0}, same_type=True), "y")
    return p


@pytest.fixture
def source(tmp_path):
    """Its variants need not pack the weights when they run, which pays on any CPU."""
    path = tmp_path / "layer.mlir"
    path.write_text(layer(1).text())
    return path


def get_variants(model):
    return [kernel.name for kernel in model.kernels if "_rows" in kernel.name]


def profile(*arguments):
    """The names of the kernels that run."""
    report = json.loads(kiln_cli("profile", *arguments, "--threads", 1, "--json").stdout)
    return sorted(kernel["name"] for kernel in report["kernels"])


@pytest.mark.parametrize("constant", [pytest.param(True, marks=needs_avx512), False])
@pytest.mark.parametrize("typical", ["n", "n~1", "n~3"])
def test_variants_are_right_on_both_sides_of_their_limits(tmp_path, constant, typical):
    options = {"target": runnable_targets()[-1], "shapes": {"in0": (typical, 128)}}
    model = layer(1, constant=constant).compile(tmp_path, **options)
    assert get_variants(model)
    for rows in ROWS:
        layer(rows, constant=constant).check(model)


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_variants_on_a_gpu(tmp_path, dtype):
    options = {"target": "sm_80", "device": "emulator", "shapes": {"in0": ("n~1", 1024)}}
    model = layer(1, 1024, 72, dtype, constant=True).compile(tmp_path, **options)
    assert "task = [1, " in model.kernels[0].schedule
    for rows in (0, 1, 2, 17):
        layer(rows, 1024, 72, dtype, constant=True).check(
            model, 1e-3 if dtype == np.float16 else 2e-5
        )


@needs_avx512
@pytest.mark.parametrize("quantize", [None, "w4", "int8"])
def test_a_variant_shares_its_weights_and_its_results(tmp_path, quantize):
    x, results, weights = layer(2).inputs[0].data, [], []
    for typical in (2, 256):
        options = {"shapes": {"in0": (f"n~{typical}", 128)}, "quantize": quantize}
        model = layer(1, constant=True).compile(tmp_path, target="avx512", **options)
        assert bool(get_variants(model)) == (typical == 2)
        model.save(tmp_path / "model.kiln")
        inspected = kiln_cli("inspect", tmp_path / "model.kiln", "--json")
        weights.append(json.loads(inspected.stdout)["weight_bytes"])
        results.append(model(x))
    assert weights[0] < 1.1 * weights[1]
    np.testing.assert_allclose(*results, rtol=0, atol=1e-4)


def test_only_the_chosen_kernel_runs(tmp_path, source):
    path = tmp_path / "model.kiln"
    kiln_cli("compile", source, "-o", path, "--shape", "in0=n~2,128")
    assert profile(path, "--shape", "in0=n~2,128") == ["matmul_relu_rows2"]
    assert profile(path, "--shape", "in0=30,128") == GENERAL


def test_inputs_of_a_command_are_typical(tmp_path, source):
    inputs = {value.name[1:]: value.data for value in layer(3).inputs}
    np.savez(tmp_path / "x.npz", **inputs)
    assert "matmul_relu_rows3" in str(kiln.profile(source, tuple(inputs.values()), threads=1))
    assert profile(source, "--input", tmp_path / "x.npz") == ["matmul_relu_rows3"]
    stated = ["--shape", "in0=n~500,128"]
    assert profile(source, "--input", tmp_path / "x.npz", *stated) == GENERAL


@pytest.mark.parametrize("stage", ["import", "fusion", "linalg", "schedule"])
def test_a_compile_resumes_with_its_sizes(tmp_path, source, stage):
    path = tmp_path / "stopped.mlir"
    kiln_cli("compile", source, "--shape", "in0=n~3,128", "--stop-after", stage, "-o", path)
    model = kiln.compile(path)
    assert model.kernels == kiln.compile(source, shapes={"in0": ("n~3", 128)}).kernels
    layer(3).check(model)


def test_the_cache_tells_typical_sizes_apart(tmp_path, source, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KILN_CACHE_SIZE", raising=False)
    for typical in (5000, 5001, 5000):
        kiln.compile(source, shapes={"in0": (f"n~{typical}", 128)})
    assert len(list((tmp_path / "cache/artifacts").iterdir())) == 2


def test_a_tuning_record_holds_for_other_typical_sizes(tmp_path, source):
    path = tmp_path / "records.jsonl"
    kiln_cli("tune", source, "--shape", "in0=n~40,128", "--budget", 0.001, "--tuning", path)
    record = json.loads(path.read_text())
    record["schedule"] = re.sub(r"unroll = \d+", "unroll = 3", record["schedule"])
    path.write_text(json.dumps(record))
    assert kiln.compile(source, tuning=path).kernels[-1].schedule == record["schedule"]


@pytest.mark.parametrize(
    ("dims", "message"),
    [
        (("n~0", 128), "'n~0' needs a typical size of 1 or more"),
        (("n~", 128), "'n~' needs a typical size of 1 or more"),
        (("n~many", 128), "'n~many' needs a typical size of 1 or more"),
        (("~8", 128), "'~8' needs the name of a dynamic size"),
        (("n", "128~8"), "'128~8' needs the name of a dynamic size"),
        (("n~8", "n~9"), "'n' is given two typical sizes, 8 and 9"),
    ],
)
def test_bad_hints(source, dims, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.compile(source, shapes={"in0": dims})


def test_an_absurd_hint_does_no_harm(source):
    layer(5).check(kiln.compile(source, shapes={"in0": (f"n~{2**63 - 1}", 128)}))


@pytest.mark.parametrize("target", ["avx2", "avx512"])
@pytest.mark.parametrize("sizes", [(512, 768, 768), (128, 768, 3072)])
def test_many_threads_find_tasks(tmp_path, target, sizes):
    m, k, n = sizes
    a, b, c = (f"tensor<{rows}x{columns}xf32>" for rows, columns in [(m, k), (k, n), (m, n)])
    path = tmp_path / "matmul.mlir"
    path.write_text(f"""func.func @main(%a: {a}) -> {c} {{
        %b = kiln.constant dense<0.5> : {b}
        %c = kiln.matmul %a, %b : ({a}, {b}) -> {c}
        return %c : {c}
    }}""")
    text = kiln_cli("compile", path, "--target", target, "--stop-after", "schedule").stdout
    rows, columns = map(int, re.search(r"task = \[(\d+), (\d+)\]", text).groups())
    assert -(-m // rows) * -(-n // columns) >= 64
