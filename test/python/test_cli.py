"""The `kiln` command, run as a user runs it."""

import json
import os
import pty
import shutil
import subprocess
import zipfile
from contextlib import suppress

import numpy as np
import onnx
import pytest
import toys
from toys import kiln_cli

import kiln


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(scope="module")
def source(tmp_path_factory):
    path = tmp_path_factory.mktemp("dense") / "dense.onnx"
    onnx.save(toys.dense(), path)
    return path


@pytest.fixture(scope="module")
def artifact(source):
    path = source.with_suffix(".kiln")
    kiln_cli("compile", source, "-o", path)
    return path


def assert_runs_dense(model, *options, save=np.savez):
    inputs = toys.dense_inputs()
    save("in.npz", **inputs)
    result = kiln_cli("run", model, "--input", "in.npz", "--output", "out.npz", *options)
    toys.assert_dense_outputs(np.load("out.npz"), inputs)
    assert not result.stderr


def through_identity(array, stored=None):
    onnx.save(toys.identity(array), "identity.onnx")
    np.save("x.npy", array if stored is None else stored)
    result = kiln_cli("run", "identity.onnx", "--input", "x.npy", "--output", "y.npz")
    np.testing.assert_array_equal(np.load("y.npz")["y"], array, strict=True)
    return result.stdout


def fails(*arguments):
    result = kiln_cli(*arguments, status=1)
    assert not result.stdout
    return result.stderr


@pytest.mark.parametrize(
    "options", [[], ["-O0"], ["--threads=2", "--device", "cpu"], ["--shape", "x=2,3"]]
)
def test_run_source(source, options):
    assert_runs_dense(source, *options)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_run_artifact(artifact, save):
    assert_runs_dense(artifact, save=save)


def test_named_npy_inputs_and_json(artifact):
    inputs = toys.dense_inputs(batch=5)
    for name, array in inputs.items():
        np.save(name, array)
    flags = ["--input", "bias=bias.npy", "--input=x=x.npy", "--json"]
    total = inputs["x"] @ toys.WEIGHTS + inputs["bias"]
    assert json.loads(kiln_cli("run", artifact, *flags).stdout)["outputs"][1] == {
        "name": "sum",
        "dtype": "f32",
        "shape": [5, 4],
        "min": total.min(),
        "max": total.max(),
        "mean": pytest.approx(total.mean()),
    }


def test_large_deflated_input_and_rereading_the_output():
    array = np.random.default_rng(0).integers(0, 1000, 200_000)
    onnx.save(toys.identity(array), "forth.onnx")
    onnx.save(toys.parse("back (int64[n] y) => (int64[n] z) { z = Add(y, y) }"), "back.onnx")
    np.savez_compressed("x.npz", x=array)
    kiln_cli("run", "forth.onnx", "--input", "x.npz", "--output", "y.npz")
    kiln_cli("run", "back.onnx", "--input", "y.npz", "--output", "z.npz")
    np.testing.assert_array_equal(np.load("z.npz")["z"], 2 * array)


@pytest.mark.parametrize("dtype", toys.DTYPES)
def test_every_element_type(dtype):
    array = toys.extremes(dtype)
    printed = through_identity(array).splitlines()[1].split()
    assert printed == [f"{v:g}" if "float" in dtype else f"{v:d}" for v in array.tolist()]


@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3, 4)])
def test_big_endian_column_major_input(shape):
    array = np.random.default_rng(0).standard_normal(shape, dtype=np.float32)
    through_identity(array, stored=array.astype(">f4", order="F"))


def test_an_archive_of_big_endian_column_major_arrays(artifact):
    def save(path, **arrays):
        np.savez_compressed(path, **{k: v.astype(">f4", order="F") for k, v in arrays.items()})

    assert_runs_dense(artifact, save=save)
    toys.assert_dense_outputs(kiln.load(artifact).run(np.load("in.npz")), toys.dense_inputs())


@pytest.mark.parametrize("options", ["asm --target avx2", "ptx --target sm_80"])
def test_names_from_a_model_reach_no_symbol_or_file_name(tmp_path, options):
    name = '../odd"*/\n.globl {0}%s'
    model = toys.dense()
    model.graph.name = model.graph.node[2].output[0] = model.graph.output[0].name = name
    for node in model.graph.node:
        node.name += name
    onnx.save(model, "net.onnx")
    assert "odd" not in kiln_cli("compile", "net.onnx", "--emit", *options.split()).stdout
    kiln_cli("run", "net.onnx", "--output", "out.npz")
    assert list(np.load("out.npz")) == [name.replace("%", "%25").replace("/", "%2F"), "sum"]
    assert sorted(path.name for path in tmp_path.iterdir()) == ["net.onnx", "out.npz"]


@pytest.mark.parametrize("command", ["run", "inspect", "check", "profile"])
def test_names_from_a_model_cannot_drive_the_terminal(command):
    model = toys.dense()
    model.graph.node[2].output[0] = model.graph.output[0].name = "out\x1b[2J"
    model.graph.node[0].input[0] = model.graph.input[0].name = "in\x1b[2J"
    model.graph.input[0].type.tensor_type.shape.dim[0].dim_param = "rows\x1b[2J"
    model.graph.input[1].type.tensor_type.shape.dim[0].dim_param = "rows\x1b[2J"
    for node in model.graph.node:
        node.name += "\x1b[2J"
    onnx.save(model, "net.onnx")
    result = kiln_cli(command, "net.onnx")
    model.graph.node[0].op_type = "Unknown"
    onnx.save(model, "net.onnx")
    for text in (result.stdout + result.stderr, fails(command, "net.onnx")):
        assert "?[2J" in text
        assert "\x1b" not in text


def test_json_has_no_nan():
    through_identity(np.array([1, np.nan], np.float32))
    report = kiln_cli("run", "identity.onnx", "--input", "x.npy", "--json").stdout
    assert json.loads(report)["outputs"][0]["max"] is None


def test_random_inputs_are_announced_and_repeatable(artifact):
    first, second = (kiln_cli("run", artifact, "--shape", "bias=7,4") for _ in range(2))
    assert "seeded random" in first.stderr
    assert "x f32[7, 3]" in first.stderr
    assert "sum f32[7, 4]" in first.stdout
    assert first.stdout == second.stdout


def test_random_integers_are_valid_indices():
    graph = "pick (float[2] table, int64[b, n] ids) => (float[b, n] y) { y = Gather(table, ids) }"
    onnx.save(toys.parse(graph), "pick.onnx")
    kiln_cli("run", "pick.onnx", "--output", "y.npz")
    assert len(np.unique(np.load("y.npz")["y"])) == 2


def test_entry_points(tmp_path):
    (tmp_path / "two.mlir").write_text(toys.TWO_ENTRIES)
    kiln_cli("compile", "two.mlir", "-o", "two.kiln")
    np.save("x.npy", np.float32([1.5, -2]))
    assert "3 -4" in kiln_cli("run", "two.kiln", "--entry", "twice", "--input", "x.npy").stdout
    assert "twice" in fails("run", "two.kiln")
    assert "thrice" in fails("run", "two.kiln", "--entry", "thrice")
    entries = json.loads(kiln_cli("inspect", "two.kiln", "--json").stdout)["entries"]
    assert [entry["name"] for entry in entries] == ["same", "twice"]


def test_inspect(artifact):
    report = json.loads(kiln_cli("inspect", artifact, "--json").stdout)
    (entry,) = report["entries"]
    assert entry["inputs"][0] == {"name": "x", "dtype": "f32", "shape": ["batch", 3]}
    assert any("project" in kernel["nodes"] for kernel in entry["kernels"])
    assert report["weight_bytes"] >= toys.WEIGHTS.nbytes
    assert "x f32[batch, 3]" in kiln_cli("inspect", artifact).stdout


def test_shape_renames_a_dimension(source):
    shapes = ["--shape", "x=rows,3", "--shape", "bias=rows,4"]
    assert "bias f32[rows, 4]" in kiln_cli("inspect", source, *shapes).stdout


def test_bench(artifact):
    report = json.loads(kiln_cli("bench", artifact, "--threads", 1, "--json").stdout)
    assert 0 < report["min_ms"] <= report["median_ms"] <= report["p90_ms"]
    assert report["threads"] == 1


@pytest.mark.parametrize(
    ("emit", "expected"), [("mlir", "affine.for"), ("llvm", "define "), ("asm", "retq")]
)
def test_emit(source, emit, expected):
    assert expected in kiln_cli("compile", source, "--target", "avx2", "--emit", emit).stdout


@pytest.mark.parametrize(
    "stage", ["import", "graph", "fusion", "linalg", "schedule", "tile", "loops", "host", "llvm"]
)
def test_compiling_resumes_after_every_stage(source, stage):
    kiln_cli("compile", source, "--stop-after", stage, "-o", "partial.mlir")
    assert_runs_dense("partial.mlir")


@pytest.mark.parametrize(
    ("words", "expected"),
    [
        ("", "no command"),
        ("launch m.onnx", "launch"),
        ("run", "no model"),
        ("run a.onnx b.onnx", "b.onnx"),
        ("run m.onnx --fast", "--fast"),
        ("run m.onnx --threads", "--threads"),
        ("run m.onnx --threads 0", "--threads"),
        ("run m.onnx --device tpu", "tpu"),
        ("run m.onnx --json=yes", "--json"),
        ("run m.onnx --shape x", "--shape"),
        ("run m.onnx --shape x=1,,2", "--shape"),
        ("run m.kiln -O0", "already compiled"),
        ("compile m.onnx", "-o"),
        ("compile m.onnx --emit wasm", "wasm"),
        ("compile m.onnx --emit asm --stop-after graph", "--stop-after"),
        ("inspect m.onnx --input x.npz", "--input"),
    ],
)
def test_bad_usage(words, expected):
    assert expected in kiln_cli(*words.split(), status=2).stderr


@pytest.mark.parametrize("name", toys.BAD_SOURCES)
def test_bad_source_leaves_the_output_alone(tmp_path, name):
    _, reason = toys.write_bad_source(tmp_path, name)
    output = tmp_path / "out.kiln"
    output.write_text("precious")
    before = set(tmp_path.iterdir())
    message = fails("compile", name, "-o", output)
    assert message.startswith(name)
    assert reason in message.removeprefix(name)
    assert output.read_text() == "precious"
    assert set(tmp_path.iterdir()) == before


@pytest.mark.parametrize(
    ("option", "value", "expected"),
    [
        ("--target", "z80", "z80"),
        ("--stop-after", "lunch", "lunch"),
        ("--shape", "typo=1,3", "typo"),
        ("--shape", "bias=4", "bias"),
        ("--shape", "bias=-1,4", "bias"),
        ("-o", "no/folder.kiln", "no/folder.kiln"),
    ],
)
def test_bad_compile_option(source, option, value, expected):
    assert expected in fails("compile", source, "-o", "out.kiln", option, value)


@pytest.mark.parametrize("shape", ["typo=1,3", "bias=4", "bias=1,5", "bias=-1,4"])
def test_bad_shape_for_random_inputs(artifact, shape):
    assert f"'{shape.split('=')[0]}'" in fails("run", artifact, "--shape", shape)


@pytest.mark.parametrize("damage", [*toys.DAMAGE, "missing"])
def test_bad_artifact(artifact, tmp_path, damage):
    if damage != "missing":
        (tmp_path / "bad.kiln").write_bytes(toys.DAMAGE[damage](artifact.read_bytes()))
    message = fails("run", "bad.kiln")
    assert message.startswith("bad.kiln: error: ")
    assert message.count("bad.kiln") == 1


@pytest.mark.parametrize("case", toys.BAD_INPUTS)
def test_bad_input(artifact, case):
    inputs, culprit = toys.bad_inputs(case)
    np.savez("in.npz", **inputs)
    assert culprit in fails("run", artifact, "--input", "in.npz")


@pytest.mark.parametrize("name", ["x.npy", "x.npz", "deflated.npz"])
def test_bad_input_file(artifact, tmp_path, name):
    argument = f"x={name}" if name == "x.npy" else name
    assert f"{name}: error: No such file" in fails("run", artifact, "--input", argument)

    inputs = toys.dense_inputs(batch=20)
    np.save("x.npy", inputs["x"])
    np.savez("x.npz", **inputs)
    np.savez_compressed("deflated.npz", **inputs)
    data = (tmp_path / name).read_bytes()
    spoiled = [b"", b"text", data[:9], data[:60], data[:-30], data[:70] + b"#" * 9 + data[80:]]
    for contents in spoiled:
        (tmp_path / name).write_bytes(contents)
        assert fails("run", artifact, "--input", argument).startswith(f"{name}: error: ")


def test_an_archive_with_64_bit_sizes(artifact, monkeypatch):
    """As is one of over 2 GiB, and any that release 0.1 wrote."""
    monkeypatch.setattr(zipfile, "ZIP64_LIMIT", 0)
    inputs = toys.dense_inputs()
    np.savez("in.npz", **inputs)
    kiln_cli("run", artifact, "--input", "in.npz", "--output", "out.npz")
    toys.assert_dense_outputs(dict(np.load("out.npz")), inputs)


def test_names_in_an_archive_are_unicode_in_any_locale(monkeypatch):
    monkeypatch.setenv("LC_ALL", "C")
    model = toys.parse("net (float[2] x) => (float[2] y) { y = Neg(x) }")
    model.graph.node[0].input[0] = model.graph.input[0].name = "größe"
    model.graph.node[0].output[0] = model.graph.output[0].name = "出力"
    onnx.save(model, "net.onnx")
    np.savez("in.npz", größe=np.float32([1, 2]))
    kiln_cli("run", "net.onnx", "--input", "in.npz", "--output", "out.npz")
    assert np.load("out.npz")["出力"].tolist() == [-1, -2]
    kiln_cli("check", "net.onnx", "--input", "in.npz", "--expect", "out.npz")


def test_an_empty_archive_has_no_inputs(artifact):
    np.savez("empty.npz")
    assert "input 'x'" in fails("run", artifact, "--input", "empty.npz")


def test_unnamed_input_needs_a_model_with_one(artifact):
    np.save("x.npy", toys.dense_inputs()["x"])
    assert "NAME=x.npy" in fails("run", artifact, "--input", "x.npy")


def test_unwritable_output(artifact):
    assert "no/out.npz: error: cannot write the output: No such file" in fails(
        "run", artifact, "--output", "no/out.npz"
    )
    assert "not a regular file" in fails("run", artifact, "--output", ".")


@pytest.mark.parametrize("dtype", [np.float32, np.int64, np.bool_])
@pytest.mark.parametrize("name", ["x", ""])
def test_an_onnx_tensor_is_an_input(dtype, name):
    for array in [np.arange(6).reshape(2, 3).astype(dtype), np.ones((2, 3), dtype)]:
        onnx.save(toys.identity(array), "identity.onnx")
        onnx.save_tensor(onnx.numpy_helper.from_array(array, name), "x.pb")
        kiln_cli("run", "identity.onnx", "--input", "x.pb", "--output", "y.npz")
        np.testing.assert_array_equal(np.load("y.npz")["y"], array, strict=True)
    assert "not an ONNX tensor" in fails(
        "run", "identity.onnx", "--input", shutil.copy("y.npz", "y.pb")
    )


def test_text_from_windows_in_a_folder_with_accents(tmp_path):
    folder = tmp_path / "mes modèles"
    folder.mkdir()
    brackets = "(" * 1000
    text = f"""// {brackets}
    func.func @main(%x: tensor<3xf32> {{kiln.name = "\\"{brackets}\\\\"}}) -> tensor<3xf32> {{
      %y = kiln.neg %x : tensor<3xf32>
      return %y : tensor<3xf32>
    }}"""
    (folder / "négation.mlir").write_text(text, encoding="utf-8-sig", newline="\r\n")
    np.save(folder / "é t é.npy", np.float32([1, 2, 3]))
    arguments = ["--input", folder / "é t é.npy", "--output", folder / "à.npz"]
    kiln_cli("run", folder / "négation.mlir", *arguments)
    assert next(iter(np.load(folder / "à.npz").values())).tolist() == [-1, -2, -3]

    kiln.compile(folder / "négation.mlir").save(folder / "négation.kiln")
    assert kiln.load(folder / "négation.kiln")(np.float32([1, 2, 3])).tolist() == [-1, -2, -3]

    command = [toys.ROOT / "build/bin/kiln-opt", folder / "négation.mlir", "--kiln-fuse"]
    assert b"kiln.launch" in subprocess.check_output(command)


def test_a_pointer_in_place_of_an_artifact_is_named(tmp_path):
    (tmp_path / "model.kiln").write_bytes(toys.LFS_POINTER)
    assert "Git LFS" in fails("run", "model.kiln")


def on_terminal(*arguments):
    """What `kiln` writes to a terminal on standard error."""
    screen, terminal = pty.openpty()
    with subprocess.Popen([toys.ROOT / "build/bin/kiln", *arguments], stderr=terminal):
        os.close(terminal)
        shown = b""
        with suppress(OSError), os.fdopen(screen, "rb", buffering=0) as stream:
            while piece := stream.read(4096):
                shown += piece
    return shown.decode()


def test_progress_shows_on_a_terminal_alone(source, tmp_path):
    (tmp_path / "samples").mkdir()
    for number in range(2):
        np.savez(f"samples/{number}.npz", **toys.dense_inputs(seed=number))
    command = ["compile", source, "-o", "m.kiln", "--target", "avx2,neon"]
    command += ["--quantize", "int8", "--calibration", "samples"]
    shown = on_terminal(*command)
    assert shown.count("ranges, sample 2 of 2") == 1
    assert "for avx2: stage 2 of 9, graph" in shown
    assert "for neon: stage 2 of 9, graph" in shown
    assert shown.endswith("\r\x1b[K")
    assert not kiln_cli(*command).stderr


def test_an_error_does_not_share_a_line_with_progress():
    assert "reading the model\x1b[K\r\x1b[Kmissing.onnx: error" in on_terminal(
        "run", "missing.onnx"
    )
