"""A model inside a Python server: beside other threads, across a fork, and while idle."""

import multiprocessing
import os
import subprocess
import sys
import threading
import time
from pathlib import Path

import numpy as np
import pytest
import toys
from checkout import shell_environment

import kiln

X = np.random.default_rng(0).integers(-3, 4, (512, 512)).astype(np.float32)
SQUARE = toys.parse("net (float[512, 512] x) => (float[512, 512] y) { y = MatMul(x, x) }")
EXPECTED = X @ X


def list_threads():
    return {path.name for path in Path("/proc/self/task").iterdir()}


def releases_the_gil(work):
    """With no switch of threads forced, a waiting one runs only if `work` lets it."""
    waiting, gate = threading.Event(), threading.Lock()
    passed = []

    def wait():
        waiting.set()
        with gate:
            passed.append(True)

    interval, thread = sys.getswitchinterval(), threading.Thread(target=wait)
    sys.setswitchinterval(1000)
    try:
        with gate:
            thread.start()
            waiting.wait()
        for _ in range(200):
            work()
            if passed:
                return True
        return False
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_running_and_compiling_release_the_gil(monkeypatch):
    model = kiln.compile(SQUARE, threads=1)
    assert not releases_the_gil(lambda: sum(range(10_000)))
    assert releases_the_gil(lambda: model(X))
    assert releases_the_gil(lambda: model.run({"x": X}))

    # Closing the artifact's file would release it too, so only the compiler's call is watched.
    compile, released = kiln._compiler.compile, []

    def watched(*arguments, **options):
        results = []
        released.append(releases_the_gil(lambda: results.append(compile(*arguments, **options))))
        for fd, *_ in results[1:]:
            os.close(fd)
        return results[0]

    monkeypatch.setattr(kiln._compiler, "compile", watched)
    kiln.compile(SQUARE)
    assert released == [True]


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_runs_and_compiles(monkeypatch):
    monkeypatch.setenv("KILN_CACHE_SIZE", "0")
    model = kiln.compile(SQUARE, threads=2)
    np.testing.assert_array_equal(model(X), EXPECTED)

    def work():
        np.testing.assert_array_equal(model(X), EXPECTED)
        assert len(list_threads()) == 2
        inputs = toys.dense_inputs()
        toys.assert_dense_outputs(kiln.compile(toys.dense()).run(inputs), inputs)

    child = multiprocessing.get_context("fork").Process(target=work, daemon=True)
    child.start()
    np.testing.assert_array_equal(model(X), EXPECTED)
    child.join(120)
    assert child.exitcode == 0


def test_an_idle_model_is_never_scheduled():
    model = kiln.compile(SQUARE, threads=3)
    before = list_threads()
    model(X)
    workers = list_threads() - before
    assert len(workers) == 2

    def observe():
        """The state of each worker, and how often it has left a CPU."""
        texts = [Path(f"/proc/self/task/{worker}/status").read_text() for worker in workers]
        lines = (line for text in texts for line in text.splitlines())
        return [line for line in lines if line.startswith("State") or "ctxt_switches" in line]

    for _ in range(100):
        seen = observe()
        time.sleep(0.3)
        if observe() == seen and not any("running" in line for line in seen):
            return
    pytest.fail(f"the workers never came to rest: {seen}")


KEEPS_ITS_SIGNALS = """
import os, signal, sys
import kiln

def list_handlers():
    with open("/proc/self/status") as status:
        caught = next(line for line in status if line.startswith("SigCgt"))
    return int(caught.split()[1], 16) % 2**31

signal.signal(signal.SIGUSR1, lambda *_: print("handled"))
before = list_handlers()
kiln.compile(sys.argv[1])
assert list_handlers() == before
os.kill(os.getpid(), signal.SIGUSR1)
"""


def test_compiling_leaves_the_signal_handlers_alone(tmp_path):
    command = [sys.executable, "-c", KEEPS_ITS_SIGNALS, toys.ROOT / "examples/digits/digits.onnx"]
    environment = shell_environment() | {"KILN_CACHE_DIR": str(tmp_path)}
    assert subprocess.check_output(command, env=environment, text=True) == "handled\n"
