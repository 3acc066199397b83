"""A compile resumes from every stage, and gives correct vector code for other CPUs."""

import platform
import re
import subprocess
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from mlir_support import FLOATS, TYPES, spell_ops

import kiln

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits/digits.onnx"
MATMUL = ROOT / "examples/matmul.mlir"
ATTENTION = ROOT / "examples/attention.mlir"
STAGES = ["import", "graph", "fusion", "linalg", "schedule", "tile", "loops", "host", "llvm"]


def compile_to(output, *arguments):
    command = [ROOT / "build/bin/kiln", "compile", *arguments, "-o", output]
    subprocess.run(command, check=True)
    return output


def check_digits(model):
    inputs = {"image": np.random.default_rng(0).random((3, 1, 28, 28), np.float32)}
    (expected,) = onnxruntime.InferenceSession(DIGITS).run(None, inputs)
    np.testing.assert_allclose(model(**inputs), expected, rtol=1e-4, atol=1e-6)


@pytest.mark.parametrize("flags", [[], ["-O0"]], ids=["optimised", "plain"])
def test_resuming_from_each_stage(flags, tmp_path):
    whole = kiln.load(compile_to(tmp_path / "whole.kiln", DIGITS, *flags))
    for stage in STAGES:
        text = compile_to(tmp_path / f"{stage}.mlir", DIGITS, "--stop-after", stage, *flags)
        assert f'kiln.stage = "{stage}"' in text.read_text()
        resumed = kiln.compile(text)
        assert resumed.kernels == whole.kernels
        check_digits(resumed)


def test_output_is_reproducible(tmp_path):
    first, second = (compile_to(tmp_path / name, DIGITS) for name in ("a.kiln", "b.kiln"))
    assert first.read_bytes() == second.read_bytes()


@pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86 code")
@pytest.mark.parametrize("target", ["x86-64", "nehalem", "sandybridge"])
def test_older_cpus(target):
    check_digits(kiln.compile(DIGITS, target=target))
    rng = np.random.default_rng(0)
    q, k, v = (rng.normal(size=(1, heads, 37, 64)).astype(np.float32) for heads in (8, 2, 2))
    expected = kiln.compile(ATTENTION, opt_level=0)(q, k, v)
    np.testing.assert_allclose(kiln.compile(ATTENTION, target=target)(q, k, v), expected, atol=1e-5)


@pytest.mark.parametrize(
    ("target", "instruction"),
    [
        ("avx2", r"vfmadd\d+ps.*%ymm"),
        ("avx512", r"vfmadd\d+ps.*%zmm"),
        ("cascadelake", r"vfmadd\d+ps.*%zmm"),
        ("neon", r"fmla\s+v\d+\.4s"),
        ("neoverse-v1", r"fmla\s+v\d+\.4s"),
    ],
)
def test_cross_compiling(target, instruction, tmp_path):
    assembly = compile_to(tmp_path / "a.s", MATMUL, "--target", target, "--emit", "asm")
    assert re.search(instruction, assembly.read_text())
    assert b"\x7fELF" in compile_to(tmp_path / "a.kiln", ATTENTION, "--target", target).read_bytes()


@pytest.mark.parametrize("target", ["avx512", "sapphirerapids", "neon", "neoverse-v1"])
def test_conversions_need_no_support_library(target, tmp_path):
    """Linking fails if a kernel calls anything outside libm."""
    arrays = {name: np.empty(0, TYPES[name]) for name in [*FLOATS, "ui64"]}
    casts = {f"cast %{source} to {to}": arrays[to] for source in arrays for to in arrays}
    (tmp_path / "casts.mlir").write_text(spell_ops(arrays, casts))
    artifact = compile_to(tmp_path / "a.kiln", tmp_path / "casts.mlir", "--target", target)
    assert b"kiln_cast" in artifact.read_bytes()
