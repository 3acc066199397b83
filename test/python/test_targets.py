"""Several CPUs in one file. Other x86 CPUs than this one are emulated by qemu-user."""

import json
import platform
import shutil
import subprocess
from pathlib import Path

import numpy as np
import onnx
import pytest
import toys
from kernels import Program, runnable_targets
from toys import kiln_cli

import kiln

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the targets are x86's")
needs_qemu = pytest.mark.skipif(not shutil.which("qemu-x86_64"), reason="./dev test installs qemu")


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(toys.dense(), "dense.onnx")
    np.savez("in.npz", **toys.dense_inputs())


def inspect(*arguments):
    return json.loads(kiln_cli("inspect", *arguments, "--json").stdout)


def kiln_on(cpu, *arguments):
    command = ["qemu-x86_64", "-cpu", cpu, toys.ROOT / "build/bin/kiln", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=False)


@pytest.mark.parametrize(
    ("targets", "expected"),
    [
        ("avx2,avx512", ["avx512", "avx2"]),
        ("avx512, x86-64, avx2", ["avx512", "avx2", "x86-64"]),
        ("avx512,icelake-server", ["icelake-server", "avx512"]),
        ("avx2,haswell,avx2", ["avx2"]),
    ],
)
def test_the_best_target_comes_first(targets, expected):
    variants = inspect("dense.onnx", "--target", targets)["variants"]
    assert [variant["target"] for variant in variants] == expected


@pytest.mark.parametrize("spell", [",".join, list, tuple])
def test_this_machine_takes_the_best_that_it_can_run(spell):
    kiln.compile("dense.onnx", target=spell(["neon", "x86-64", "avx2", "avx512"])).save("all.kiln")
    inputs = toys.dense_inputs(batch=9)
    toys.assert_dense_outputs(kiln.load("all.kiln").run(inputs), inputs)
    report = inspect("all.kiln")
    assert report["target"] == runnable_targets()[-1]
    assert {v["target"] for v in report["variants"] if v["runnable"]} == set(runnable_targets())


@needs_qemu
@pytest.mark.parametrize(("cpu", "expected"), [("Haswell", "avx2"), ("Nehalem", "x86-64")])
def test_each_cpu_takes_the_best_that_it_can_run(cpu, expected):
    kiln_cli("compile", "dense.onnx", "-o", "all.kiln", "--target", "x86-64,avx2,avx512")
    assert json.loads(kiln_on(cpu, "inspect", "all.kiln", "--json").stdout)["target"] == expected
    kiln_on(cpu, "run", "all.kiln", "--input", "in.npz", "--output", "out.npz").check_returncode()
    toys.assert_dense_outputs(np.load("out.npz"), toys.dense_inputs())


@needs_qemu
def test_a_cpu_that_has_neither_is_told_what_it_lacks():
    kiln_cli("compile", "dense.onnx", "-o", "two.kiln", "--target", "avx2,avx512")
    result = kiln_on("Nehalem", "run", "two.kiln")
    assert result.returncode == 1
    for part in ("two.kiln: error: the code for 'avx512' needs", "'avx2' needs", "fma", "lacks"):
        assert part in result.stderr


@needs_qemu
def test_native_is_cached_for_each_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path))
    monkeypatch.delenv("KILN_CACHE_SIZE", raising=False)
    kiln_cli("compile", "dense.onnx", "-o", "here.kiln")
    result = kiln_on("Nehalem", "run", "dense.onnx", "--input", "in.npz", "--output", "out.npz")
    result.check_returncode()
    toys.assert_dense_outputs(np.load("out.npz"), toys.dense_inputs())
    assert len(list(tmp_path.glob("artifacts/*"))) == 2


def test_code_for_another_machine_can_be_inspected_but_not_loaded():
    kiln_cli("compile", "dense.onnx", "-o", "arm.kiln", "--target", "neon")
    text = kiln_cli("inspect", "arm.kiln").stdout
    assert "neon (aarch64)" in text and "this machine cannot run it" in text and "project" in text
    with pytest.raises(kiln.Error, match="the code for 'neon' is aarch64 code"):
        kiln.load("arm.kiln")


def test_equal_weights_are_stored_once():
    p = Program()
    x, bias = p.input(p.random(50, 64)), p.constant(p.random(50, 64))
    p.output(p.op("add {0}, {1}", [x, bias], x.data + bias.data), "sum")
    p.run(Path(), target="x86-64,avx2,avx512").save("three.kiln")
    assert inspect("three.kiln")["weight_bytes"] == bias.data.nbytes


def test_each_target_reads_weights_that_are_packed_for_it():
    p = Program()
    x, weight = p.input(p.random(50, 64)), p.constant(p.random(64, 256))
    p.output(p.op("matmul {0}, {1}", [x, weight], x.data @ weight.data), "product")
    p.run(Path(), target="x86-64,avx512,neon").save("three.kiln")
    assert inspect("three.kiln")["weight_bytes"] >= 2 * weight.data.nbytes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "avx2,z80"], "unknown target 'z80'"),
        (["--target", "avx2,"], "unknown target ''"),
        (["--target", "avx2,avx512", "--emit", "asm"], "only a .kiln file can hold several"),
        (["--target", "avx2,avx512", "--stop-after", "graph"], "only a .kiln file"),
    ],
)
def test_bad_lists(options, message):
    assert message in kiln_cli("compile", "dense.onnx", "-o", "out", *options, status=1).stderr


def test_a_partly_compiled_model_takes_no_other_target():
    kiln_cli("compile", "dense.onnx", "-o", "m.mlir", "--target", "avx2", "--stop-after", "loops")
    result = kiln_cli("compile", "m.mlir", "-o", "out", "--target", "avx2,avx512", status=1)
    assert "partly compiled for 'avx2', not for 'avx512'" in result.stderr
