"""The command for a real GPU, on the stand-in driver, and the limit on the kit's size."""

import json
import subprocess
import sys
import time

import numpy as np
import pytest
from stand_in import use_stand_in
from toys import ROOT

from bench.gpu.jobs import Job, Plan, Results, run_jobs
from scripts.gpu_kit import archive
from scripts.shell import DevError

ONE_TEST = "test_a_nan_stays_in_its_own_row_and_column"


@pytest.fixture
def run_kit(monkeypatch, tmp_path):
    use_stand_in(monkeypatch)

    def run(step, only, *flags, status):
        """Gives the output, and each job's result."""
        command = [sys.executable, "-m", "bench.gpu", "--steps", step, "--only", only, *flags]
        result = subprocess.run(
            [*command, "--out", tmp_path / "out"], cwd=ROOT, capture_output=True, text=True
        )
        assert result.returncode == status, result.stdout + result.stderr
        lines = (tmp_path / "out/results.jsonl").read_text().splitlines()
        return result.stdout, [json.loads(line) for line in lines[1:]]

    return run


def test_tests_for_a_later_gpu_are_skipped(run_kit, monkeypatch):
    monkeypatch.setenv("STAND_IN_GPUS", "80")
    output, _ = run_kit("tests", "test_a_deep_convolution_is_split", status=0)
    assert "tests: 1 passed, 1 skipped" in output


def test_a_kernel_that_hangs_is_named(run_kit, monkeypatch):
    monkeypatch.setenv("STAND_IN_HANG", "matmul")
    monkeypatch.setenv("KILN_KERNEL_TIMEOUT", "1")
    output, (result,) = run_kit("tests", ONE_TEST, status=1)
    assert result["status"] == "failed"
    for text in (output, result["output"]):
        assert "kernel 'matmul" in text and "has not finished" in text


def test_a_step_that_runs_out_of_time_is_no_pass(run_kit):
    _, (result,) = run_kit("tests", ONE_TEST, "--budget=0.001", status=3)
    assert result["status"] == "unfinished"


def test_the_budget_ends_a_job_that_would_not(tmp_path):
    jobs = [Job("endless", ["sleep", "infinity"]), Job("late", ["true"])]
    counts = run_jobs("step", Plan(jobs), time.monotonic() + 0.3, Results(tmp_path))
    assert counts == {"unfinished": 2}


def test_a_sanitizer_finding_fails_the_run(run_kit, tmp_path, monkeypatch):
    sanitizer = tmp_path / "compute-sanitizer"
    sanitizer.write_text(
        '#!/bin/sh\ncase $6 in racecheck) exit "$2";; memcheck) shift 6; exec "$@";; esac\n'
    )
    sanitizer.chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path), prepend=":")
    output, _ = run_kit("sanitizer", ONE_TEST, status=1)
    assert "FAILED racecheck" in output
    assert "sanitizer: 1 failed, 3 passed" in output


def test_a_kit_that_is_too_large_is_refused(tmp_path):
    (folder := tmp_path / "kit").mkdir()
    (folder / "noise").write_bytes(np.random.default_rng(0).bytes(1 << 20))
    archive(folder, tmp_path / "kit.tar.gz", limit=2 << 20)
    with pytest.raises(DevError, match=r"under 1 MiB; its largest file is noise"):
        archive(folder, tmp_path / "kit.tar.gz", limit=1 << 20)
    assert not (tmp_path / "kit.tar.gz").exists()
