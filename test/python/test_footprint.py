"""What a model with large weights costs in memory, and that its artifact does not vary."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
import toys
from checkout import shell_environment

import kiln

ROWS, COLUMNS, LAYERS = 1021, 1019, 16
MEASURE = """
import re, sys, numpy, kiln
def resident():
    return int(re.search(r"VmRSS:\\s+(\\d+)", open("/proc/self/status").read())[1]) << 10
open_model = getattr(kiln, sys.argv[1])
open_model(sys.argv[2])  # Brings in the code, which for a compile is LLVM's.
before = resident()
model = open_model(sys.argv[3])
model(numpy.ones((1, model.inputs[0].shape[1]), "f"))
print(resident() - before)
"""


def weight(layer):
    return np.random.default_rng(layer).integers(-9, 9, (ROWS, COLUMNS)).astype(np.float32)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Holds a small model and one of 64 MB, each as its source and as its artifact."""
    folder = tmp_path_factory.mktemp("footprint")
    products = " ".join(f"p{i} = MatMul(x, w{i})" for i in range(LAYERS))
    total = f"y = Sum({', '.join(f'p{i}' for i in range(LAYERS))})"
    large = toys.parse(f"g (float[1, {ROWS}] x) => (float[1, {COLUMNS}] y) {{{products} {total}}}")
    for layer in range(LAYERS):
        large.graph.initializer.append(onnx.numpy_helper.from_array(weight(layer), f"w{layer}"))
    for name, model in (("small", toys.dense()), ("large", large)):
        onnx.save(model, folder / f"{name}.onnx")
        kiln.compile(model).save(folder / f"{name}.kiln")
    return folder


@pytest.mark.parametrize(("function", "suffix"), [("load", "kiln"), ("compile", "onnx")])
def test_weights_are_resident_once(folder, function, suffix):
    files = [folder / f"{name}.{suffix}" for name in ("small", "large")]
    command = [sys.executable, "-c", MEASURE, function, *files]
    growth = int(subprocess.check_output(command, env=shell_environment()))
    assert growth < (folder / "large.kiln").stat().st_size + 30e6


def test_a_large_model_is_right_after_a_miss_a_hit_and_a_save(folder, tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("KILN_CACHE_SIZE", "1G")
    x = np.float32(np.random.default_rng(0).integers(-9, 9, (1, ROWS)))
    expected = x @ sum(map(weight, range(LAYERS)))
    for _ in range(2):
        np.testing.assert_array_equal(kiln.compile(folder / "large.onnx")(x), expected)
    np.testing.assert_array_equal(kiln.load(folder / "large.kiln")(x), expected)


def test_one_core_compiles_the_same_bytes(folder):
    core = str(min(os.sched_getaffinity(0)))
    command = [toys.ROOT / "build/bin/kiln", "compile", folder / "large.onnx", "-o", "-"]
    alone = subprocess.check_output(["taskset", "-c", core, *command])
    is_same = alone == (folder / "large.kiln").read_bytes()  # Too long for pytest to compare.
    assert is_same
