"""Ordinary file names work, and no output replaces a file that it should not."""

import shutil
import subprocess
import zipfile
from pathlib import Path

import numpy as np
import onnx
import pytest
import toys
from toys import ROOT, kiln_cli

import kiln

RELU = "g (float[2] x) => (float[2] y) { y = Relu(x) }"


@pytest.fixture(autouse=True)
def in_temporary_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(toys.parse(RELU), "relu.onnx")


def list_files():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_refused(command, reason):
    before = list_files()
    assert reason in kiln_cli(*command.split(), status=1).stderr
    assert list_files() == before


@pytest.fixture
def inputs():
    """One file of each kind that a command reads, and links to the model."""
    model = toys.dense()
    model.graph.initializer.append(onnx.numpy_helper.from_array(toys.WEIGHTS, "unused"))
    separately = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, "net.onnx", save_as_external_data=True, **separately)
    kiln_cli("compile", "net.onnx", "-o", "net.kiln")
    kiln_cli("compile", "net.onnx", "-o", "net.mlir", "--stop-after", "import")
    Path("samples").mkdir()
    np.savez("samples/0.npz", **toys.dense_inputs())
    np.save("x.npy", toys.dense_inputs()["x"])
    Path("records").touch()
    Path("soft").symlink_to("net.onnx")
    Path("hard").hardlink_to("net.onnx")
    Path("here").symlink_to(".")


@pytest.mark.usefixtures("inputs")
def test_no_command_replaces_its_input():
    for command in (
        "compile net.onnx -o net.onnx",
        "compile net.onnx -o samples/../here/net.onnx",
        "compile net.onnx -o soft",
        "compile soft -o net.onnx",
        "compile net.onnx -o hard",
        "compile net.onnx -o weights",
        "compile net.onnx -o unused",
        "compile net.onnx --emit asm -o net.onnx",
        "compile net.onnx --emit shared -o weights",
        "compile net.mlir --stop-after graph -o net.mlir",
        "compile net.onnx --tuning records -o records",
        "compile net.onnx --quantize int8 --calibration samples -o samples/0.npz",
        "run net.onnx --output weights",
        "run net.kiln --output net.kiln",
        "run net.kiln --input samples/0.npz --output samples/0.npz",
        "run net.kiln --input x=x.npy --output x.npy",
        "profile net.kiln --html net.kiln",
        "profile net.onnx --trace weights",
        "tune net.onnx --tuning net.onnx",
    ):
        assert_refused(command, "would replace the input")


@pytest.mark.usefixtures("inputs")
def test_saving_does_not_replace_a_source(monkeypatch):
    model, before = kiln.compile("net.onnx"), list_files()
    with monkeypatch.context() as elsewhere:
        elsewhere.chdir("samples")
        for name in ("net.onnx", "soft", "hard", "weights"):
            with pytest.raises(kiln.Error, match="would replace the model's source"):
                model.save(f"../{name}")
    assert list_files() == before
    model.save("net.kiln")


@pytest.mark.usefixtures("inputs")
def test_saving_knows_a_source_after_a_rename():
    model = kiln.compile("net.onnx")
    Path("net.onnx").rename("moved.onnx")
    for name in ("weights", "moved.onnx"):
        with pytest.raises(kiln.Error, match="would replace the model's source"):
            model.save(name)
    model.save("net.onnx")


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_saving_keeps_the_mode_of_a_replaced_file(mode):
    path = Path("model.kiln")
    path.touch()
    path.chmod(mode)
    kiln.compile("relu.onnx").save(path)
    assert path.stat().st_mode & 0o777 == mode


@pytest.mark.usefixtures("inputs")
@pytest.mark.parametrize("words", ["net.mlir -o net.mlir", "x.npy -o net.mlir"])
def test_the_pass_driver_keeps_its_input_and_after_a_failure_its_output(words):
    before = list_files()
    command = [ROOT / "build/bin/kiln-opt", *words.split()]
    assert subprocess.run(command, capture_output=True, check=False).returncode == 1
    assert list_files() == before


def test_a_replaced_file_stays_private():
    Path("m.kiln").touch(0o600)
    kiln_cli("compile", "relu.onnx", "-o", "m.kiln")
    assert Path("m.kiln").stat().st_mode & 0o777 == 0o600


def test_a_limit_on_the_size_of_files_is_an_error():
    command = f"ulimit -f 1; exec {ROOT}/build/bin/kiln compile relu.onnx -o m.kiln"
    result = subprocess.run(["bash", "-c", command], capture_output=True, text=True)
    assert (result.returncode, "File too large" in result.stderr) == (1, True), result.stderr
    assert not Path("m.kiln").exists()


def test_two_outputs_need_two_files():
    assert_refused("profile relu.onnx --html report --trace ./report", "two outputs")
    assert_refused("compile relu.onnx --emit shared -o net.h", "two outputs")


def test_only_a_header_of_kilns_own_is_replaced():
    command = "compile relu.onnx --emit shared -o libnet.so"
    Path("net.h").write_text("// mine\n")
    assert_refused(command, "net.h: error: the library's header would replace")
    Path("net.h").unlink()
    kiln_cli(*command.split())
    onnx.save(toys.dense(), "relu.onnx")
    kiln_cli(*command.split())
    assert '"bias"' in Path("net.h").read_text()


def test_standard_output_by_name_is_not_replaced():
    Path("log").write_text("earlier\n")
    command = [ROOT / "build/bin/kiln", "compile", "relu.onnx", "--emit", "mlir", "-o", "/dev/fd/1"]
    with Path("log").open("a") as log:
        subprocess.run(command, stdout=log, check=True)
    assert Path("log").read_text().startswith("earlier\n")
    assert "func.func" in Path("log").read_text()


def test_no_member_of_an_archive_leads_out_of_its_folder():
    keys = {
        "../x": "..%2Fx",
        "..%2Fx": "..%252Fx",
        "/head/out": "%2Fhead%2Fout",
        "a/../../b": "a%2F..%2F..%2Fb",
        "..\\x": "..%5Cx",
        "head/out": "head/out",
        "50%..": "50%..",
    }
    model = toys.parse(RELU)
    del model.graph.node[:], model.graph.output[:]
    for previous, name in zip(["x", *keys], keys, strict=False):
        model.graph.node.append(onnx.helper.make_node("Add", [previous, "x"], [name]))
        model.graph.output.add(name=name)
    onnx.save(model, "net.onnx")
    np.save("x.npy", np.float32([1, 2]))
    notes = kiln_cli("run", "net.onnx", "--input", "x.npy", "--output", "out.npz").stderr
    assert "output '../x' is saved as '..%2Fx'" in notes
    assert zipfile.ZipFile("out.npz").namelist() == [f"{key}.npy" for key in keys.values()]
    assert [array[0] for array in np.load("out.npz").values()] == [*range(2, 9)]
    kiln_cli("check", "net.onnx", "--input", "x.npy", "--expect", "out.npz")


def run_relu(model, argument="x.npy"):
    np.save("x.npy", np.float32([-1, 2]))
    assert kiln_cli("run", model, "--input", argument).stdout.endswith("  0 2\n")


@pytest.mark.parametrize("kind", ["onnx", "mlir", "kiln"])
def test_a_model_is_known_by_its_contents(kind):
    kiln_cli("compile", "relu.onnx", "-o", "relu.kiln")
    kiln_cli("compile", "relu.onnx", "-o", "relu.mlir", "--stop-after", "import")
    for name in (f"M.{kind.upper()}", "model", "model.v2"):
        run_relu(shutil.copy(f"relu.{kind}", name))
        opened = kiln.load(name) if kind == "kiln" else kiln.compile(name)
        assert opened(np.float32([-1, 2])).tolist() == [0, 2]


def test_an_artifact_is_no_source():
    kiln_cli("compile", "relu.onnx", "-o", "model")
    assert "already compiled" in kiln_cli("compile", "model", "-o", "again", status=2).stderr
    with pytest.raises(kiln.Error, match="already compiled"):
        kiln.compile("model")


def test_a_model_from_a_pipe():
    command = [ROOT / "build/bin/kiln", "compile", "/dev/stdin", "-o", "relu.kiln"]
    subprocess.run(command, input=Path("relu.onnx").read_bytes(), check=True)
    run_relu("relu.kiln")


def test_paths_and_names_with_an_equals_sign():
    model = toys.parse(RELU)
    model.graph.input[0].name = model.graph.node[0].input[0] = "a=b"
    onnx.save(model, "odd.onnx")
    for folder in ("lr=0.1", "x=1"):
        Path(folder).mkdir()
        np.save(f"{folder}/x.npy", np.float32([-1, 2]))
        run_relu("relu.onnx", f"{folder}/x.npy")
        run_relu("relu.onnx", f"x={folder}/x.npy")
        run_relu("odd.onnx", f"a=b={folder}/x.npy")
    assert_refused("run relu.onnx --input lr=0.2/x.npy", "lr=0.2/x.npy: error: No such file")


@pytest.mark.parametrize("name", ["X.PB", "tensor"])
def test_a_tensor_file_of_onnx_under_other_names(name):
    Path(name).write_bytes(onnx.numpy_helper.from_array(np.float32([-1, 2])).SerializeToString())
    run_relu("relu.onnx", name)
