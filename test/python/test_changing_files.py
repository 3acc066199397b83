"""What was read is what runs, whatever happens to a source or an artifact afterwards."""

import os
import pty
import shutil
import signal
import subprocess
import threading
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
import onnx
import pytest
import toys
from toys import ROOT, kiln_cli

import kiln
from kiln._options import Options, Source

WIDTH = 900
X = np.random.default_rng(0).integers(-9, 9, (2, WIDTH)).astype(np.float32)


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.delenv("KILN_CACHE_SIZE", raising=False)


def weights(seed, columns=WIDTH):
    return np.random.default_rng(seed).integers(-9, 9, (WIDTH, columns)).astype(np.float32)


def product(seed, columns=WIDTH):
    model = toys.parse(f"g (float[2, {WIDTH}] x) => (float[2, {columns}] y) {{y = MatMul(x, w)}}")
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights(seed, columns), "w"))
    return model


def assert_has_weights(model, seed):
    np.testing.assert_array_equal(model(X), X @ weights(seed))


def overwrite(path, contents):
    with Path(path).open("r+b") as file:
        file.write(contents)


@contextmanager
def stopped_at(step, *arguments):
    """Holds `kiln` still once it has shown `step` on its terminal, and then lets it finish."""
    screen, terminal = pty.openpty()
    command = [ROOT / "build/bin/kiln", *arguments]
    # A background job starts with SIGINT ignored.
    restore = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)  # noqa: E731
    with subprocess.Popen(command, stderr=terminal, preexec_fn=restore) as process:
        os.close(terminal)
        shown = b""
        while step.encode() not in shown:
            shown += os.read(screen, 4096)
        process.send_signal(signal.SIGSTOP)
        try:
            yield process
        finally:
            process.send_signal(signal.SIGCONT)
    os.close(screen)


@pytest.mark.parametrize("live", ["net.onnx", "net.data"])
@pytest.mark.parametrize("change", ["rewritten", "truncated"])
def test_a_source_that_changes_during_a_compile(live, change):
    external = live == "net.data"
    onnx.save(product(1), "net.onnx", save_as_external_data=external, location="net.data")
    original = Path(live).read_bytes()
    # The second target imports the model again, after the change.
    options = ["-o", "net.kiln", "--target", "sm_80,native"]
    with stopped_at("stage 2", "compile", "net.onnx", *options) as process:
        if change == "truncated":
            os.truncate(live, 0)
        else:
            overwrite(live, original.replace(weights(1).tobytes(), weights(2).tobytes()))
    assert process.returncode == 0
    assert_has_weights(kiln.load("net.kiln", "cpu"), 1)
    first = Path("net.kiln").read_bytes()
    Path(live).write_bytes(original)
    kiln_cli("compile", "net.onnx", *options)
    is_same = Path("net.kiln").read_bytes() == first  # Too long for pytest to compare.
    assert is_same


@contextmanager
def repeating(action):
    done = threading.Event()

    def repeat():
        while not done.wait(0.002):
            action()

    thread = threading.Thread(target=repeat)
    thread.start()
    try:
        yield
    finally:
        done.set()
        thread.join()


def test_a_file_that_is_written_while_it_is_read_gives_one_model_or_an_error():
    versions = [product(seed).SerializeToString() for seed in (1, 2)]
    Path("net.onnx").write_bytes(versions[0])

    def swap():
        versions.reverse()
        overwrite("net.onnx", versions[0])

    with repeating(swap):
        for _ in range(20):
            with suppress(kiln.Error):
                y = kiln.compile("net.onnx")(X)
                assert any(np.array_equal(y, X @ weights(seed)) for seed in (1, 2))
    for seed in (1, 2):
        assert_has_weights(kiln.compile(product(seed)), seed)


def test_borrowed_weights_that_change_during_a_compile():
    """PyTorch's front end lends the compiler a module's own tensors in this way."""
    x, w = f"tensor<2x{WIDTH}xf32>", f"tensor<{WIDTH}x{WIDTH}xf32>"
    text = f"""func.func @main(%x: {x}) -> {x} {{
      %w = kiln.constant dense_resource<w> : {w}
      %y = kiln.matmul %x, %w : ({x}, {w}) -> {x}
      return %y : {x}
    }}"""

    def compile(array):
        source = Source("net", mlir=text, weights={"w": array.reshape(-1).view(np.uint8)})
        with Options().compile(source) as fd:
            return kiln.Model(fd, "net", None, None, None)

    def train():
        live[-1, -1] = 1 - live[-1, -1]

    for seed in range(6):
        live = weights(seed)
        live[-1, -1] = 0
        with repeating(train):
            compile(live)
        for live[-1, -1] in (0, 1):
            np.testing.assert_array_equal(compile(live)(X), X @ live)


@pytest.mark.parametrize("columns", [16, WIDTH, 1000])
def test_an_artifact_that_is_copied_over_while_it_is_loaded(columns):
    kiln.compile(product(1)).save("live.kiln")
    kiln.compile(product(2, columns)).save("new.kiln")
    model = kiln.load("live.kiln")
    shutil.copyfile("new.kiln", "live.kiln")
    assert_has_weights(model, 1)
    model.save("saved.kiln")
    assert_has_weights(kiln.load("saved.kiln"), 1)


def test_a_mapped_artifact_is_shared_and_survives_a_save_over_it():
    kiln.compile(product(1)).save("live.kiln")
    mapped, _ = kiln.load("live.kiln", mmap=True), kiln.load(shutil.copy("live.kiln", "own.kiln"))
    maps = Path("/proc/self/maps").read_text()
    assert [str(Path(name).resolve()) in maps for name in ("live.kiln", "own.kiln")] == [
        True,
        False,
    ]
    kiln.compile(product(2)).save("live.kiln")
    assert_has_weights(mapped, 1)


@pytest.mark.parametrize("place", [-1, -WIDTH * WIDTH * 3])
def test_a_flipped_bit_in_the_weights(place):
    kiln.compile(product(1)).save("net.kiln")
    kiln_cli("inspect", "net.kiln", "--verify")
    data = bytearray(Path("net.kiln").read_bytes())
    data[place] ^= 0x40
    Path("net.kiln").write_bytes(data)
    for options in ({}, {"mmap": True, "verify": True}):
        with pytest.raises(kiln.Error, match=r"net\.kiln: .* weights do not match"):
            kiln.load("net.kiln", **options)
    for command in ("run", "run --mmap --verify", "inspect --verify"):
        assert "weights do not match" in kiln_cli(*command.split(), "net.kiln", status=1).stderr
    for command in ("run --mmap", "inspect"):
        kiln_cli(*command.split(), "net.kiln")


def test_a_flipped_bit_in_the_weights_of_the_first_release():
    data = bytearray((ROOT / "test/compatibility/0.1/model.kiln").read_bytes())
    data[-5] ^= 1
    Path("old.kiln").write_bytes(data)
    with pytest.raises(kiln.Error, match="weights do not match"):
        kiln.load("old.kiln")


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL])
@pytest.mark.parametrize("emit", ["kiln", "shared"])
def test_a_compile_that_is_ended_leaves_no_file(ending, emit):
    onnx.save(product(1), "net.onnx")
    Path("out").write_text("precious")
    with stopped_at("stage 2", "compile", "net.onnx", "-o", "out", "--emit", emit) as process:
        process.send_signal(ending)
    assert process.returncode != 0
    assert sorted(path.name for path in Path().iterdir()) == ["net.onnx", "out"]
    assert Path("out").read_text() == "precious"
