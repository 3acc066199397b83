"""The commands that the wheel installs and, if KILN_TEST_WHEEL names one, that wheel itself."""

import os
import subprocess
import sys
import venv
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits/digits.onnx"


def run_tool(name, *arguments):
    code = f"import sys; from kiln import _tools; sys.exit(_tools.{name}())"
    environment = os.environ | {"PYTHONPATH": str(ROOT / "build/python")}
    command = [sys.executable, "-c", code, *arguments]
    return subprocess.run(command, capture_output=True, text=True, env=environment)


def test_the_commands_run_inside_the_module():
    assert "kernel conv" in run_tool("run_kiln", "inspect", DIGITS).stdout
    assert run_tool("run_kiln", "frobnicate").returncode == 2
    fused = run_tool("run_kiln_opt", ROOT / "examples/matmul.mlir", "--kiln-fuse")
    assert "kiln.launch" in fused.stdout


SCRIPT = """
import sys, numpy, kiln
kiln.load("cli.kiln")
assert "kiln._compiler" not in sys.modules
numpy.save("python.npy", kiln.compile(sys.argv[1])(numpy.load("image.npy")))
maps = open("/proc/self/maps").read()
assert not any(name in maps for name in ["libLLVM", "libMLIR", "/usr/lib/llvm"])
"""


@pytest.mark.skipif("KILN_TEST_WHEEL" not in os.environ, reason="KILN_TEST_WHEEL is not set")
def test_a_fresh_environment_with_nothing_on_its_path(tmp_path):
    venv.create(tmp_path / "env", with_pip=True)
    tools = tmp_path / "env/bin"
    outside = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    subprocess.run([tools / "pip", "install", outside["KILN_TEST_WHEEL"]], check=True, env=outside)

    def run(*command):
        bare = {"PATH": str(tools), "KILN_CACHE_SIZE": "0"}
        subprocess.run(command, check=True, cwd=tmp_path, env=bare)

    image = np.random.default_rng(0).random((3, 1, 28, 28), np.float32)
    np.save(tmp_path / "image.npy", image)
    run("kiln", "compile", DIGITS, "-o", "cli.kiln")
    run("kiln", "run", "cli.kiln", "--input", "image.npy", "--output", "cli.npz")
    run("kiln", "compile", DIGITS, "--emit", "shared", "-o", "libdigits.so")
    run("kiln", "check", DIGITS, "--target", "sm_80", "--device", "emulator")
    run("kiln-opt", ROOT / "examples/matmul.mlir", "--kiln-cpu-pipeline", "-o", "lowered.mlir")
    run("python", "-c", SCRIPT, DIGITS)
    (expected,) = onnxruntime.InferenceSession(DIGITS).run(None, {"image": image})
    for actual in [*np.load(tmp_path / "cli.npz").values(), np.load(tmp_path / "python.npy")]:
        np.testing.assert_allclose(actual, expected, atol=1e-4)
