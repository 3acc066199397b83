"""`kiln tune` and its records. Which schedule wins depends on speed, so no test asks."""

import json
import os
import pty
import signal
import subprocess
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import onnx
import pytest
import toys
from onnx import numpy_helper
from toys import ROOT, kiln_cli

import kiln

RECORDS = Path("cache/tuning/records.jsonl")
ODD = "#kiln.schedule<contraction, tile = [1, 16], task = [7, 32], unroll = 3>"
ONE_ROUND = ["--budget", "0.001", "--threads", "1"]


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("KILN_CACHE_DIR", str(tmp_path / "cache"))
    save_layers("net.onnx")


def whole_numbers(*shape):
    """Every order of summation gives the same bits for these."""
    return np.random.default_rng(shape).integers(-3, 4, shape).astype(np.float32)


def save(path, graph, **weights):
    model = toys.parse(graph)
    model.graph.initializer.extend(numpy_helper.from_array(v, k) for k, v in weights.items())
    onnx.save(model, path)


def save_layers(path, width=48):
    """Two launches of one kernel."""
    graph = f"""net (float[20, {width}] x) => (float[20, {width}] y) {{
        h = MatMul(x, w)
        y = MatMul(h, w)
    }}"""
    save(path, graph, w=whole_numbers(width, width))


def assert_computes_layers(model):
    x, w = whole_numbers(20, 48), whole_numbers(48, 48)
    np.testing.assert_array_equal(model(x), x @ w @ w)


def tune(*options, model="net.onnx"):
    return json.loads(kiln_cli("tune", model, *ONE_ROUND, "--json", *options).stdout)


def read(path=RECORDS):
    return [json.loads(line) for line in Path(path).read_text().splitlines()]


def edit(path=RECORDS, **fields):
    Path(path).write_text("".join(json.dumps(record | fields) + "\n" for record in read(path)))


def schedules(*options, model="net.onnx"):
    report = json.loads(kiln_cli("inspect", model, "--json", *options).stdout)
    return {kernel["schedule"] for kernel in report["entries"][0]["kernels"]}


def test_a_rerun_continues():
    (default,) = schedules()
    first = tune()
    (kernel,) = first["kernels"]
    assert (kernel["default"], kernel["tried"], first["finished"]) == (default, 2, False)
    (before,) = read()
    assert (before["version"], before["schedule"]) == (1, kernel["schedule"])
    tune()
    (after,) = read()
    assert set(before["tried"].split()) < set(after["tried"].split())
    assert_computes_layers(kiln.compile("net.onnx"))


def test_other_conditions_restart_the_search_from_the_record():
    tune()
    edit(schedule=ODD, hopeful="", tried="0 1 2 3 4")
    assert tune("--threads", "2")["kernels"][0]["schedule"] == ODD
    (record,) = read()
    assert "threads 2" in record["conditions"]
    assert len(record["tried"].split()) == 2


def test_records_reach_later_compiles_and_their_cached_artifacts():
    tune()
    default = schedules()
    edit(schedule=ODD)
    assert schedules() == {ODD}
    assert schedules("--tuning", "none") == default
    assert_computes_layers(kiln.compile("net.onnx"))
    for tuning, expected in [(None, {ODD}), ("none", default), (RECORDS, {ODD})]:
        kiln.compile("net.onnx", tuning=tuning).save("saved.kiln")
        assert schedules(model="saved.kiln") == expected


def save_two_results(rows):
    graph = f"""net (float[{rows}, 48] x) => (float[{rows}, 48] h, bool[{rows}, 48] y) {{
        h = MatMul(x, w)
        y = Less(h, x)
    }}"""
    save("net.onnx", graph, w=whole_numbers(48, 48))


@pytest.mark.parametrize("rows", [20, "n"])
def test_a_kernel_with_two_results_is_tuned(rows):
    save_two_results(rows)
    (kernel,) = tune(*(["--shape", "x=n~20,48"] if rows == "n" else []))["kernels"]
    assert kernel["tried"] > 0


def test_a_record_of_the_first_release_follows_its_kernel_into_one_with_two_results():
    save_two_results(20)
    (record,) = read(ROOT / "test/compatibility/0.1/tuning.jsonl")
    tune()
    (own,) = read()
    signature = "(tensor<20x48xf32>, tensor<48x48xf32>) -> tensor<20x48xf32>"
    record |= {"kernel": "matmul", "signature": signature, "cpu": own["cpu"], "schedule": ODD}
    Path("old.jsonl").write_text(json.dumps(record))
    assert schedules("--tuning", "old.jsonl") == {ODD}


def test_a_gpu_record_of_the_first_release_with_no_stages_is_a_gemv():
    old = "#kiln.schedule<contraction, tile = [4, 16], task = [4, 16], depth = 16>"
    (record,) = read(ROOT / "test/compatibility/0.1/tuning.jsonl")
    signature = "(tensor<20x48xf32>, tensor<48x48xf32>) -> tensor<20x48xf32>"
    record |= {"kernel": "matmul", "signature": signature, "cpu": "sm_80", "schedule": old}
    Path("old.jsonl").write_text(json.dumps(record))
    model = kiln.compile("net.onnx", target="sm_80", device="emulator", tuning="old.jsonl")
    assert {kernel.schedule for kernel in model.kernels} == {
        "#kiln.schedule<gemv, task = [4, 16], depth = 16>"
    }
    assert_computes_layers(model)


def test_a_record_is_for_one_kernel_and_one_target():
    tune()
    edit(schedule=ODD)
    save_layers("wider.onnx", width=64)
    assert ODD not in schedules(model="wider.onnx")
    other = kiln_cli("compile", "net.onnx", "--target", "cortex-a76", "--stop-after", "schedule")
    assert "#kiln.schedule" in other.stdout
    assert ODD not in other.stdout


@pytest.mark.parametrize(
    ("changes", "applies"),
    [
        ({}, True),
        ({"compiler": kiln.__version__}, False),
        ({"cpu": "pentium4"}, False),
        ({"kernel": "matmul_relu"}, False),
        ({"signature": "() -> ()"}, False),
        ({"schedule": "#kiln.schedule<contraction, tile = [40, 16], task = [40, 16]>"}, False),
    ],
    ids=str,
)
def test_another_versions_record_outlives_its_key(changes, applies):
    tune()
    edit(**{"key": "2-" + "0" * 32, "compiler": "0.0.1", "schedule": ODD} | changes)
    assert schedules("--tuning", RECORDS) == ({ODD} if applies else schedules("--tuning", "none"))


def test_records_from_windows_in_a_file_with_accents():
    tune()
    edit(schedule=ODD)
    path = Path("mes réglages.jsonl")
    path.write_text(RECORDS.read_text() + "\n", encoding="utf-8-sig", newline="\r\n")
    assert schedules("--tuning", path) == {ODD}
    assert {kernel.schedule for kernel in kiln.compile("net.onnx", tuning=path).kernels} == {ODD}
    tune("--tuning", path)
    assert len(read(path)) == 1


def test_a_named_file_and_none_leave_the_cache_alone():
    assert tune("--tuning", "none")["records"] == ""
    assert tune("--tuning", "mine.jsonl")["records"] == "mine.jsonl"
    assert not RECORDS.exists()
    edit("mine.jsonl", schedule=ODD)
    assert schedules("--tuning", "mine.jsonl") == {ODD}
    assert schedules() != {ODD}


TROUBLES = {
    "cut": (lambda: RECORDS.write_text(RECORDS.read_text()[:50]), "line 1 is not a whole"),
    "nested": (lambda: RECORDS.write_text("[" * 100_000), "line 1 is not a whole"),
    "mistyped": (lambda: edit(schedule=7), "line 1 is not a whole"),
    "newer": (lambda: edit(version=2, schedule=ODD), "has version 2, but this Kiln reads"),
    "unparsed": (lambda: edit(schedule="#kiln.schedule<magic>"), "'matmul' cannot be used"),
    "illegal": (
        lambda: edit(schedule="#kiln.schedule<contraction, tile = [40, 16], task = [40, 16]>"),
        "'matmul' cannot be used: illegal schedule: the tile needs",
    ),
}


@pytest.mark.parametrize("trouble", TROUBLES)
def test_a_bad_record(trouble):
    spoil, message = TROUBLES[trouble]
    tune()
    default = schedules("--tuning", "none")
    spoil()
    spoiled = RECORDS.read_text()

    (warning,) = kiln_cli("compile", "net.onnx", "-o", "net.kiln").stderr.splitlines()
    assert "records.jsonl: warning: " in warning
    assert message in warning
    assert schedules(model="net.kiln") == default
    with pytest.warns(UserWarning, match=message):
        assert_computes_layers(kiln.compile("net.onnx"))

    with pytest.raises(kiln.Error, match=f"records.jsonl: error: .*{message}"):
        kiln.compile("net.onnx", tuning=RECORDS)
    assert message in kiln_cli("tune", "net.onnx", "--tuning", RECORDS, status=1).stderr
    assert RECORDS.read_text() == spoiled

    tune()
    assert [record["version"] for record in read()] == ([1, 2] if trouble == "newer" else [1])
    assert bool(kiln_cli("inspect", "net.onnx").stderr) == (trouble == "newer")


def test_bad_options():
    for options, status, message in [
        (["tune", "net.onnx", "--budget", "0"], 2, "not valid for --budget"),
        (["tune", "net.onnx", "-O0"], 2, "no schedules to tune"),
        (["tune", "net.onnx", "--target", "avx2,neon"], 2, "one target at a time"),
        (["tune", "net.kiln"], 2, "already compiled"),
        (["tune", "net.onnx", "--tuning", "no/file"], 1, "cannot write the tuning records"),
        (["run", "net.onnx", "--tuning", "missing"], 1, "missing: error: there is no such file"),
        (["run", "net.onnx", "--tuning", "."], 1, "cannot read the tuning records"),
    ]:
        assert message in kiln_cli(*options, status=status).stderr
    with pytest.raises(kiln.Error, match="tuning must be"):
        kiln.compile("net.onnx", tuning=True)


def test_a_candidate_with_other_values_is_rejected():
    """A slice of the sum overflows on its own, where the whole sum does not."""
    graph = """net (float[1, 16, 12, 12] x) => (float[1, 16, 12, 12] y) {
        y = Conv<pads = [1, 1, 1, 1]>(x, w)
    }"""
    save("conv.onnx", graph, w=np.ones((16, 16, 3, 3), np.float32))
    x = whole_numbers(1, 16, 12, 12)
    x[0, 0, 5, 5], x[0, :2, 6, 5] = -3e38, 3e38
    np.save("x.npy", x)
    tune("--input", "x.npy", model="conv.onnx")
    (record,) = (record for record in read() if record["kernel"].startswith("conv"))
    sliced = "#kiln.schedule<contraction, tile = [3, 16], task = [9, 16], depth = 48, pack = true>"
    RECORDS.write_text(json.dumps(record | {"schedule": ODD, "hopeful": sliced}))

    result = kiln_cli("tune", "conv.onnx", *ONE_ROUND, "--input", "x.npy")
    assert f"gives other values with {sliced}, so that schedule is rejected" in result.stderr
    assert ODD in schedules(model="conv.onnx")

    edit(schedule="#kiln.schedule<winograd4, tile = [3, 16], task = [9, 16], pack = true>")
    direct = kiln_cli("inspect", "conv.onnx", "--no-winograd").stdout
    assert "winograd" not in direct


def test_hand_written_schedules_stay():
    assert tune(model=ROOT / "examples/schedules.mlir")["kernels"] == []


@pytest.mark.parametrize("example", ["attention.mlir", "matmul.mlir", "digits/digits.onnx"])
def test_every_kind_of_candidate_computes_the_same(example):
    result = kiln_cli("tune", ROOT / "examples" / example, "--budget", "3", "--json")
    assert "warning" not in result.stderr
    assert json.loads(result.stdout)["tried"] > 0
    kiln_cli("check", ROOT / "examples" / example)


@pytest.mark.parametrize("options", [[], ["--quantize", "w4"], ["--quantize", "int8"]])
def test_encoded_weights_beside_dense_ones_of_their_shape(options):
    graph = "net (float[20, 256] x) => (float[20, 256] y) { t = MatMul(x, a) y = MatMul(t, b) }"
    blocks = np.kron(np.eye(16, dtype=np.float32), np.ones((16, 16), np.float32))
    save("mixed.onnx", graph, a=whole_numbers(256, 256), b=whole_numbers(256, 256) * blocks)
    result = kiln_cli("tune", "mixed.onnx", *options, "--budget", "1", "--json")
    assert "warning" not in result.stderr
    assert json.loads(result.stdout)["tried"] > 0
    listing = kiln_cli("inspect", "mixed.onnx", *options).stdout
    assert listing.count("sparse") == (0 if "w4" in options else 1)


def test_a_kernel_in_a_loop():
    graph = """net (float[6, 4, 32] x) => (float[6, 1, 4, 32] y) {
        y = RNN<hidden_size = 32>(x, w, r)
    }"""
    save("rnn.onnx", graph, w=whole_numbers(1, 32, 32) / 16, r=whole_numbers(1, 32, 32) / 32)
    result = kiln_cli("tune", "rnn.onnx", *ONE_ROUND, "--json")
    assert "warning" not in result.stderr
    assert sum("matmul" in k["name"] for k in json.loads(result.stdout)["kernels"]) == 2


def test_concurrent_tuners_keep_each_others_records():
    models = [f"{width}.onnx" for width in (16, 24, 32, 40)]
    for model in models:
        save_layers(model, int(Path(model).stem))
    with ThreadPoolExecutor(len(models)) as pool:
        list(pool.map(lambda model: tune(model=model), models))
    assert len({record["signature"] for record in read()}) == len(models)


@pytest.mark.parametrize("ending", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_run_leaves_whole_records_and_showed_a_bar(ending):
    screen, terminal = pty.openpty()
    command = [ROOT / "build/bin/kiln", "tune", "net.onnx", "--threads", "1", "--budget", "1000"]
    # A background job starts with SIGINT ignored, and its children inherit that.
    restore = partial(signal.signal, signal.SIGINT, signal.SIG_DFL)
    with subprocess.Popen(command, stderr=terminal, preexec_fn=restore) as process:
        while process.poll() is None and not (RECORDS.exists() and read()):
            time.sleep(0.01)
        process.send_signal(ending)
    assert process.returncode == -ending
    assert b"/1000 s" in os.read(screen, 1 << 16)
    os.close(screen)
    os.close(terminal)
    (before,) = read()
    assert_computes_layers(kiln.compile("net.onnx", tuning=RECORDS))
    tune()
    assert set(before["tried"].split()) < set(read()[0]["tried"].split())


def test_rounding_just_above_the_zero_of_a_relu_rejects_no_candidate():
    rng = np.random.default_rng(0)
    graph = "net (float[2048, 256] x) => (float[2048, 1024] y) { h = MatMul(x, w)  y = Relu(h) }"
    save("relu.onnx", graph, w=rng.standard_normal((256, 1024), np.float32))
    np.save("x.npy", rng.standard_normal((2048, 256), np.float32))
    tune("--input", "x.npy", "--no-winograd", model="relu.onnx")
    (record,) = read()
    sliced = "#kiln.schedule<contraction, tile = [3, 16], task = [9, 16], depth = 48, pack = true>"
    RECORDS.write_text(json.dumps(record | {"schedule": ODD, "hopeful": sliced}))

    result = kiln_cli("tune", "relu.onnx", *ONE_ROUND, "--input", "x.npy", "--no-winograd")
    assert "other values" not in result.stderr
