"""The command for a real GPU, on the stand-in driver: recording, replaying and the sanitizer."""

import subprocess
import sys

import numpy as np
import pytest
import toys
from recording import record
from stand_in import use_stand_in
from toys import ROOT

import kiln


@pytest.fixture
def cases(monkeypatch, tmp_path):
    use_stand_in(monkeypatch)
    monkeypatch.setenv("STAND_IN_GPUS", "80")
    record(monkeypatch, tmp_path / "cases", "dense")
    for target in ("sm_80", "sm_90a"):
        model = kiln.compile(toys.dense(), target=target, device="emulator", precision="f16")
        model.run(toys.dense_inputs(3))
    return tmp_path / "cases"


def run_kit(cases, *steps):
    command = [sys.executable, "-m", "bench.gpu", "--kiln=build/bin/kiln", "--cases", cases]
    return subprocess.run(
        [*command, "--steps", *steps], cwd=ROOT, capture_output=True, text=True, check=False
    )


def test_recorded_tests_pass_until_a_value_is_wrong(cases):
    result = run_kit(cases, "tests")
    assert result.returncode == 0, result
    assert "leaving out 1 tests" in result.stdout
    assert "1 of 1 passed" in result.stdout

    path = cases / "dense-1/0-outputs.npz"
    np.savez(path, **{name: value + 9 for name, value in np.load(path).items()})
    result = run_kit(cases, "tests")
    assert result.returncode == 1
    assert "FAILED dense-1/0" in result.stdout


def test_a_sanitizer_finding_fails_the_run(cases, tmp_path, monkeypatch):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text('#!/bin/sh\n[ "$4" = racecheck ] && exit "$2"\nshift 4\nexec "$@"\n')
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    result = run_kit(cases, "sanitizer")
    assert result.returncode == 1
    assert "memcheck: 1 of 1 passed" in result.stdout
    assert "racecheck: 0 of 1 passed" in result.stdout
