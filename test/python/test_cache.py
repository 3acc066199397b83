"""The artifact cache: what hits, what misses, and what a bad folder or entry does."""

import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnx
import pytest
import toys
from onnx import numpy_helper
from toys import kiln_cli

import kiln

X = np.random.default_rng(0).integers(-9, 9, (2, 300)).astype(np.float32)


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.delenv("KILN_CACHE_SIZE", raising=False)
    monkeypatch.setenv("KILN_TIMING", "1")
    onnx.save(linear(), "linear.onnx")
    return tmp_path / "cache/artifacts"


def weights(last):
    """Large enough to stay out of the IR. Two sets differ in their last element alone."""
    values = np.random.default_rng(1).integers(-9, 9, (300, 100)).astype(np.float32)
    values[-1, -1] = last
    return values


def linear(last=0, node="project"):
    model = toys.parse(
        f"net (float[n, 300] x) => (float[n, 100] y) {{ [{node}] y = MatMul(x, w) }}"
    )
    model.graph.initializer.append(numpy_helper.from_array(weights(last), "w"))
    return model


@pytest.fixture
def hits(capfd):
    """Compiles, checks the result, and says whether no code had to be generated."""

    def compile_and_check(source="linear.onnx", last=0, **options):
        capfd.readouterr()
        np.testing.assert_array_equal(kiln.compile(source, **options)(X), X @ weights(last))
        report = capfd.readouterr().err
        assert "Read the model" in report
        return "Generate machine code" not in report

    return compile_and_check


def command_hits(*options, output="out.kiln"):
    report = kiln_cli("compile", "linear.onnx", "-o", output, *options).stderr
    return "Generate machine code" not in report


def test_a_model_hits_wherever_it_comes_from(hits):
    assert [hits(), hits(), hits(linear()), hits(threads=3)] == [False, True, True, True]


def test_a_hit_gives_the_same_bytes():
    assert [command_hits(output=name) for name in ("a.kiln", "b.kiln")] == [False, True]
    assert Path("a.kiln").read_bytes() == Path("b.kiln").read_bytes()


def test_weights_are_in_the_key(hits):
    assert [hits(linear(last), last) for last in (1, 2, 1)] == [False, False, True]


def test_external_weights_are_in_the_key(hits):
    onnx.save(linear(), "linear.onnx", save_as_external_data=True, location="w.bin")
    assert not hits()
    before = Path("w.bin").stat()
    Path("w.bin").write_bytes(weights(5).tobytes())
    os.utime("w.bin", ns=(before.st_atime_ns, before.st_mtime_ns))
    assert not hits(last=5)


def test_node_names_are_in_the_key():
    for node in ("first", "second"):
        assert node in kiln.compile(linear(node=node)).kernels[0].nodes


def test_options_and_targets_are_in_the_key():
    variations = [
        [],
        ["-O0"],
        ["--no-winograd"],
        ["--shape", "x=2,300"],
        *(["--target", target] for target in ("avx2", "haswell", "neon", "avx2,neon")),
    ]
    assert not any(command_hits(*options) for options in variations)
    assert all(command_hits(*options) for options in variations)


def test_another_build_of_the_compiler_misses():
    original = toys.ROOT / "build/bin/kiln"
    image = bytearray(original.read_bytes())
    # The note's type, NT_GNU_BUILD_ID, and its owner come just before the hash.
    image[image.index(b"\3\0\0\0GNU\0") + 8] ^= 1
    Path("rebuilt").write_bytes(image)
    shutil.copymode(original, "rebuilt")
    assert not command_hits()
    command = ["./rebuilt", "compile", "linear.onnx", "-o", "out.kiln"]
    assert b"Generate machine code" in subprocess.check_output(command, stderr=subprocess.STDOUT)
    assert command_hits()


@pytest.mark.parametrize(
    "damage",
    [*toys.DAMAGE.values(), lambda data: data[:-1000] + b"\1" + data[-999:]],
    ids=[*toys.DAMAGE, "weight"],
)
def test_a_damaged_entry_is_rebuilt(hits, folder, damage):
    earlier = kiln.compile("linear.onnx")
    (entry,) = folder.iterdir()
    entry.write_bytes(damage(entry.read_bytes()))
    assert [hits(), hits()] == [False, True]
    np.testing.assert_array_equal(earlier(X), X @ weights(0))


def test_an_entry_under_the_wrong_name_is_rebuilt(hits, folder):
    hits(), hits(linear(1), 1)
    shutil.copy(*folder.iterdir())
    assert sorted([hits(), hits(linear(1), 1)]) == [False, True]


def test_the_least_recently_used_entry_is_evicted(hits, folder, monkeypatch):
    def use(last):
        # Ages the entries, so that their order does not hang on the clock's resolution.
        for entry in folder.glob("*"):
            os.utime(entry, (0, entry.stat().st_mtime - 10))
        return hits(linear(last), last)

    use(1)
    capacity = 2.5 * next(folder.iterdir()).stat().st_size
    monkeypatch.setenv("KILN_CACHE_SIZE", f"{capacity / 1024}K")
    assert [use(last) for last in (2, 1, 3, 1, 3, 2)] == [False, True, False, True, True, False]
    assert sum(entry.stat().st_size for entry in folder.iterdir()) <= capacity


def test_only_abandoned_files_are_cleared_away(hits, folder):
    folder.mkdir(parents=True)
    abandoned, current, foreign = (folder / n for n in ("a.artifact.tmp", "b.artifact.tmp", "c"))
    for path in (abandoned, current, foreign):
        path.touch()
    for path in (abandoned, foreign):
        os.utime(path, (0, 0))
    hits()
    assert [path.exists() for path in (abandoned, current, foreign)] == [False, True, True]


@pytest.mark.parametrize("size", ["0", "10kB"])
def test_nothing_is_stored_beyond_the_cap(hits, folder, monkeypatch, size):
    monkeypatch.setenv("KILN_CACHE_SIZE", size)
    assert [hits(), hits()] == [False, False]
    assert not folder.exists()


@pytest.mark.parametrize("size", ["lots", "-1", "G", "nan", "1e30"])
def test_a_bad_cap_is_an_error(monkeypatch, size):
    monkeypatch.setenv("KILN_CACHE_SIZE", size)
    with pytest.raises(kiln.Error, match=f"KILN_CACHE_SIZE is '{size}'"):
        kiln.compile("linear.onnx")


def test_a_folder_that_cannot_be_made_only_causes_misses(hits, folder):
    folder.parent.write_text("not a folder")
    assert [hits(), hits()] == [False, False]


def test_a_write_that_runs_out_of_room_leaves_nothing(folder):
    # The limit on file sizes stops the entry as a full disk would, and spares the pipe.
    script = 'trap "" XFSZ; ulimit -f 100; exec "$0" compile linear.onnx -o -'
    Path("out.kiln").write_bytes(
        subprocess.check_output(["bash", "-c", script, toys.ROOT / "build/bin/kiln"])
    )
    np.testing.assert_array_equal(kiln.load("out.kiln")(X), X @ weights(0))
    assert not list(folder.iterdir())


def test_the_default_folder_follows_xdg(hits, tmp_path, monkeypatch):
    monkeypatch.delenv("KILN_CACHE_DIR")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "xdg"))
    hits()
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    monkeypatch.setenv("HOME", str(tmp_path))
    hits()
    for base in ("xdg", ".cache"):
        assert len(list((tmp_path / base / "kiln/artifacts").iterdir())) == 1


def test_processes_store_read_and_evict_at_once(folder, monkeypatch):
    monkeypatch.setenv("KILN_CACHE_SIZE", "300K")
    for last in range(3):
        onnx.save(linear(last), f"{last}.onnx")

    def compile_and_check(job):
        kiln_cli("compile", f"{job % 3}.onnx", "-o", f"{job}.kiln")
        np.testing.assert_array_equal(kiln.load(f"{job}.kiln")(X), X @ weights(job % 3))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(compile_and_check, range(24)))
    assert 0 < sum(entry.stat().st_size for entry in folder.iterdir()) <= 300 << 10
