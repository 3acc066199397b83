"""What each release wrote and offered must keep working. docs/compatibility.md lists the files."""

import json
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from checkout import shell_environment
from emulation import EmulatedModel, require_qemu
from toys import ROOT, kiln_cli

import kiln

CLANG = "/usr/lib/llvm-22/bin/clang"
RELEASES = sorted((ROOT / "test/compatibility").iterdir())
on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="the code is for x86-64")


@pytest.fixture(autouse=True, params=RELEASES, ids=lambda folder: folder.name)
def in_a_copy_of_the_release(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(request.param, tmp_path / "release"))


def assert_computes_expected(model):
    outputs, expected = model.run(dict(np.load("inputs.npz"))), np.load("expected.npz")
    assert list(outputs) == list(expected)
    for name, array in outputs.items():
        np.testing.assert_allclose(array, expected[name], atol=1e-5, strict=True)


def assert_passes(*command):
    result = subprocess.run(command, capture_output=True, text=True, env=shell_environment())
    assert result.stdout.endswith("passed\n"), result.stderr
    assert result.returncode == 0


def test_the_artifact():
    assert_computes_expected(kiln.load("model.kiln", verify=True))


@pytest.mark.skipif(" avx2 " not in Path("/proc/cpuinfo").read_text(), reason="needs AVX2")
def test_the_loader_still_knows_the_features_of_the_best_variant():
    assert json.loads(kiln_cli("inspect", "model.kiln", "--json").stdout)["target"] == "avx2"


def test_the_artifact_on_aarch64():
    require_qemu()
    with Path("model.kiln").open("rb") as file:
        assert_computes_expected(EmulatedModel("cortex-a57", file.fileno(), "", None, None, None))


@on_x86
def test_the_artifact_for_a_gpu():
    assert_computes_expected(kiln.load("gpu.kiln", device="emulator"))


@pytest.mark.parametrize("opt_level", [0, 2])
def test_the_source(opt_level):
    assert_computes_expected(kiln.compile("model.mlir", opt_level=opt_level))


def test_the_tuning_record_reaches_its_kernel():
    record = json.loads(Path("tuning.jsonl").read_text())

    def compile_with(tuning):
        options = ["--target", record["cpu"], "--tuning", tuning]
        kiln_cli("compile", "model.mlir", "-o", "new.kiln", *options)
        return kiln_cli("inspect", "new.kiln").stdout

    assert record["schedule"] not in compile_with("none")
    assert record["schedule"] in compile_with("tuning.jsonl")
    if platform.machine() == "x86_64":
        assert_computes_expected(kiln.load("new.kiln"))


@pytest.mark.parametrize("headers", ["include", ROOT / "include"], ids=["binary", "source"])
def test_the_c_program(headers):
    """With the release's own headers, this is a program that was built then."""
    folder = ROOT / "build/lib"
    flags = ["-std=c99", "-Wall", "-Werror", f"-I{headers}", f"-L{folder}", f"-Wl,-rpath,{folder}"]
    subprocess.run([CLANG, "program.c", *flags, "-lkiln_runtime", "-lm"], check=True)
    assert_passes(Path("a.out").resolve())


def test_the_python_program():
    assert_passes(sys.executable, "program.py")


def test_the_commands():
    assert_passes("bash", "commands.sh")
