"""Kills and full disks, which must leave every file that was there whole."""

import json
import resource
import signal
import subprocess
import time
from pathlib import Path

import numpy as np
import pytest
from test_tune import ONE_ROUND, RECORDS, save, whole_numbers
from toys import ROOT, kiln_cli

import kiln

KILN = ROOT / "build/bin/kiln"
WEIGHTS = whole_numbers(1024, 2048)
X = whole_numbers(3, 1024)


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))


def save_version(version):
    """Each version misses the cache, and tells itself apart by its results."""
    graph = "g (float[3, 1024] x) => (float[3, 2048] y) { y = MatMul(x, w) }"
    save("net.onnx", graph, w=WEIGHTS * version)


def read_version(path):
    y, base = kiln.load(path, verify=True)(X), X @ WEIGHTS
    version = round(float(np.abs(y).max() / np.abs(base).max()))
    np.testing.assert_array_equal(y, version * base)
    return version


def time_command(*arguments):
    start = time.monotonic()
    kiln_cli(*arguments)
    return time.monotonic() - start


def kill_after(seconds, *arguments):
    with subprocess.Popen([KILN, *arguments], stdout=subprocess.DEVNULL) as process:
        time.sleep(seconds)
        process.kill()


def test_a_kill_during_a_compile():
    command = ["compile", "net.onnx", "-o", "net.kiln"]
    save_version(1)
    seconds, last = time_command(*command), 1
    for version, share in enumerate(np.random.default_rng(0).uniform(0.3, 1.1, 80), 2):
        save_version(version)
        kill_after(share * seconds, *command)
        before, last = last, read_version("net.kiln")
        assert last in (before, version)
        # Whatever reached the cache is whole too.
        if version % 8 == 0:
            kiln_cli(*command)
            last = read_version("net.kiln")
            assert last == version


def test_a_kill_during_tuning():
    save_version(1)
    seconds = time_command("tune", "net.onnx", *ONE_ROUND)
    for share in np.random.default_rng(0).uniform(0.3, 1.1, 20):
        lines = len(RECORDS.read_text().splitlines())
        kill_after(share * seconds, "tune", "net.onnx", *ONE_ROUND)
        assert len([json.loads(line) for line in RECORDS.read_text().splitlines()]) >= lines
    assert not kiln_cli("compile", "net.onnx", "-o", "net.kiln").stderr
    assert read_version("net.kiln") == 1


@pytest.mark.parametrize("emit", ["kiln", "shared"])
def test_a_full_disk(emit):
    def fill_up():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1 << 20, 1 << 20))

    command = ["compile", "net.onnx", "--emit", emit, "-o", "out"]
    save_version(1)
    kiln_cli(*command)
    before, files = Path("out").read_bytes(), set(Path().rglob("*"))
    save_version(2)
    result = subprocess.run([KILN, *command], preexec_fn=fill_up, capture_output=True, text=True)
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert Path("out").read_bytes() == before
    assert set(Path().rglob("*")) == files
