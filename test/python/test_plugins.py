"""The target and the driver of examples/target, as plug-ins of the commands and of Python.

A driver stays for the rest of its process, so each test that loads one starts a process.
"""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest
from toys import kiln_cli

import kiln

ROOT = Path(__file__).parents[2]
DIGITS = ROOT / "examples/digits/digits.onnx"
TARGET = ROOT / "build/lib/libToyTarget.so"
DRIVER = ROOT / "build/lib/libToyDriver.so"
FOR_TOY = ["--target", "toy", "--target-plugin", TARGET]
ON_TOY = ["--driver-plugin", DRIVER]


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def expected():
    image = np.random.default_rng(0).random((3, 1, 28, 28), np.float32)
    np.savez("in.npz", image=image)
    return onnxruntime.InferenceSession(DIGITS).run(None, {"image": image})[0]


def check_output(expected):
    (actual,) = np.load("out.npz").values()
    np.testing.assert_allclose(actual, expected, rtol=1e-4, atol=1e-6)


def run_python(code):
    prelude = f"import sys, kiln, numpy as np; DIGITS, TARGET, DRIVER = sys.argv[1:]\n{code}"
    command = [sys.executable, "-c", prelude, DIGITS, TARGET, DRIVER]
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.mark.parametrize("flags", [[], ["-O0"]], ids=["optimised", "plain"])
def test_a_file_runs_with_the_driver_alone(flags, expected):
    kiln_cli("compile", DIGITS, *FOR_TOY, *flags, "-o", "toy.kiln")
    kiln_cli("run", "toy.kiln", *ON_TOY, "--input", "in.npz", "--output", "out.npz")
    check_output(expected)


def test_a_compile_resumes_and_is_checked(expected):
    kiln_cli("compile", DIGITS, *FOR_TOY, "--stop-after", "schedule", "-o", "toy.mlir")
    assert "unknown target 'toy'" in kiln_cli("run", "toy.mlir", status=1).stderr
    plugins = ["--target-plugin", TARGET, *ON_TOY]
    kiln_cli("run", "toy.mlir", *plugins, "--input", "in.npz", "--output", "out.npz")
    check_output(expected)
    kiln_cli("check", DIGITS, *FOR_TOY, "--device", "toy:1", *ON_TOY)


def test_no_device_stands_in_for_a_missing_driver():
    plugin = ["--target-plugin", TARGET]
    kiln_cli("compile", DIGITS, "--target", "native,toy", *plugin, "-o", "both.kiln")
    variants = json.loads(kiln_cli("inspect", "both.kiln", "--json").stdout)["variants"]
    assert [variant["runnable"] for variant in variants] == [None, True]
    assert variants[0]["target"] == "toy"
    refusal = kiln_cli("run", "both.kiln", status=1).stderr
    assert "no driver runs code of the kind 'toy'" in refusal
    kiln_cli("run", "both.kiln", "--device", "cpu")


def test_the_messages_of_plugins_reach_the_user():
    refusal = kiln_cli("run", DIGITS, *FOR_TOY, *ON_TOY, "--device", "toy:2", status=1).stderr
    assert "there is no toy:2" in refusal
    refusal = kiln_cli("run", DIGITS, *ON_TOY, "--device", "toy", status=1).stderr
    assert "the device 'toy:0' cannot run; compile it for a target such as 'toy'" in refusal
    Path("wide.mlir").write_text(
        "func.func @main(%x: tensor<8xf64>) -> tensor<8xf64> {\n"
        "%y = kiln.exp %x : tensor<8xf64>\nreturn %y : tensor<8xf64>\n}"
    )
    refusal = kiln_cli("compile", "wide.mlir", *FOR_TOY, "-o", "wide.kiln", status=1).stderr
    assert "error: the toy returns no f64" in refusal


def test_a_target_prints_in_its_own_forms():
    names = kiln_cli("compile", DIGITS, *FOR_TOY, "--emit", "names").stdout.split()
    assert set(names) == {kernel.name for kernel in kiln.compile(DIGITS).kernels}
    kiln_cli("compile", DIGITS, "--emit", "names", status=2)
    refusal = kiln_cli("compile", DIGITS, "--emit", "names", "--target-plugin", TARGET, status=1)
    assert "give a target such as toy" in refusal.stderr


def test_a_rebuilt_plugin_misses_the_cache(monkeypatch):
    monkeypatch.setenv("KILN_CACHE_DIR", str(Path("cache").absolute()))
    monkeypatch.setenv("KILN_CACHE_SIZE", "1G")
    notes = subprocess.check_output(["/usr/lib/llvm-22/bin/llvm-readelf", "-n", TARGET], text=True)
    build = bytes.fromhex(notes.split("Build ID: ")[1].split()[0])
    Path("rebuilt.so").write_bytes(TARGET.read_bytes().replace(build, build[::-1]))
    for plugin, entries in [(TARGET, 1), (TARGET, 1), ("rebuilt.so", 2)]:
        kiln_cli("compile", DIGITS, "--target", "toy", "--target-plugin", plugin, "-o", "toy.kiln")
        assert len(list(Path("cache").rglob("*.artifact"))) == entries


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target-plugin", "missing.so"], "missing.so: cannot load the plug-in"),
        (["--target-plugin", DIGITS], "cannot load the plug-in"),
        (["--target-plugin", DRIVER], "it is no target plug-in"),
        (["--target-plugin", TARGET, "--target-plugin", "target.so"], "targets named 'toy'"),
        (["--driver-plugin", "missing.so"], "cannot load the driver: ./missing.so"),
        (["--driver-plugin", TARGET], "it is no driver plug-in"),
        ([*ON_TOY, "--driver-plugin", "driver.so"], "already is a device named 'toy'"),
    ],
)
def test_bad_plugins_are_refused(flags, message):
    shutil.copy(TARGET, "target.so")
    shutil.copy(DRIVER, "driver.so")
    assert message in kiln_cli("run", DIGITS, *flags, status=2).stderr


def test_python(expected):
    device = run_python(
        "kiln.load_driver(DRIVER); kiln.load_driver(DRIVER)\n"
        "model = kiln.compile(DIGITS, target='toy', target_plugins=[TARGET, TARGET])\n"
        "model.save('toy.kiln'); print(model.device)\n"
        "assert kiln.check(DIGITS, target='toy', target_plugins=[TARGET]).matches\n"
        "try: kiln.compile(DIGITS, target='toy')\n"
        "except kiln.Error as error: print(error)"
    )
    assert device.startswith("toy:0\n")
    assert "unknown target 'toy'" in device
    run_python(
        "kiln.load_driver(DRIVER)\n"
        "np.savez('out.npz', kiln.load('toy.kiln', 'toy:1')(**np.load('in.npz')))\n"
        "assert 'kiln._compiler' not in sys.modules"
    )
    check_output(expected)


def test_python_refuses_what_is_no_plugin():
    with pytest.raises(kiln.Error, match="must be a list of paths"):
        kiln.compile(DIGITS, target_plugins=str(TARGET))
    with pytest.raises(kiln.Error, match="cannot load the driver"):
        kiln.load_driver("missing.so")
