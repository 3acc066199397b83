"""Kills and full disks, which must leave every file that was there whole."""

import json
import resource
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from checkout import shell_environment
from test_tune import ONE_ROUND, RECORDS, read, save, save_layers, whole_numbers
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


def run_on_a_full_disk(*command, room=1 << 20):
    def fill_up():
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
        resource.setrlimit(resource.RLIMIT_FSIZE, (room, room))

    before = {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}
    result = subprocess.run(
        command, preexec_fn=fill_up, capture_output=True, text=True, env=shell_environment()
    )
    assert result.returncode == 1
    assert "File too large" in result.stderr
    assert {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()} == before
    return result.stderr


@pytest.mark.parametrize("emit", ["kiln", "shared"])
def test_a_full_disk_during_a_compile(emit):
    command = ["compile", "net.onnx", "--emit", emit, "-o", "out"]
    save_version(1)
    kiln_cli(*command)
    save_version(2)
    run_on_a_full_disk(KILN, *command)


def test_a_full_disk_during_a_save():
    save_version(1)
    kiln.compile("net.onnx").save("net.kiln")
    script = "import kiln; kiln.load('net.kiln').save('net.kiln')"
    assert "kiln.Error: net.kiln" in run_on_a_full_disk(sys.executable, "-Bc", script)


def test_a_full_disk_during_tuning():
    save_layers("net.onnx")
    kiln_cli("tune", "net.onnx", *ONE_ROUND)
    # The limit also holds for the files in memory that tuning runs, so the records must be larger.
    (record,) = read()
    with RECORDS.open("a") as file:
        file.writelines(json.dumps(record | {"key": str(key)}) + "\n" for key in range(4000))
    assert "records.jsonl" in run_on_a_full_disk(KILN, "tune", "net.onnx", *ONE_ROUND)
