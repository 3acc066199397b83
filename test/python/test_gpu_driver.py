"""Compiling for a GPU: PTX that ptxas accepts, the stages, and the choice of targets."""

import json
import re

import numpy as np
import onnx
import pytest
import test_maps as maps
import test_sequential_ops as sequential
from gpu_support import GPU_TARGETS, assemble
from kernels import Program
from mlir_support import spell_ops
from onnx_support import single_node
from test_stages import ATTENTION, DIGITS, check_digits
from toys import kiln_cli

import kiln


def write(folder, text):
    path = folder / "model.mlir"
    path.write_text(text)
    return path


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_ptxas_accepts_whole_models_without_spills(tmp_path, target):
    for source in (DIGITS, ATTENTION):
        model = tmp_path / source.name
        model.write_bytes(source.read_bytes())
        ptx, report = assemble(model, target)
        assert f".target {target}" in ptx
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}


@pytest.mark.parametrize("target", GPU_TARGETS)
def test_functions_need_no_library(tmp_path, target):
    ops = ["exp %x", "log %x", "erf %x", "pow %x, %x", "rem %x, %x", "math tan %x", "math acos %x"]
    for dtype in (np.float16, np.float64):
        x = np.zeros(1, dtype)
        ptx, _ = assemble(write(tmp_path, spell_ops({"x": x}, dict.fromkeys(ops, x))), target)
        assert ".func" not in ptx


def test_ptxas_accepts_reductions_and_sequential_ops(tmp_path):
    ptx, _ = assemble(write(tmp_path, maps.reductions((2, 3, 700), {0}).text()), "sm_89")
    assert "shfl.sync.bfly" in ptx
    assert "bar.sync" in ptx
    first_of_each = {case.id: case.values for case in reversed(sequential.CASES)}
    for name in ("ScatterND", "CumSum", "TopK"):
        op, operands, attributes = first_of_each[name]
        onnx.save(single_node(op, operands, dynamic=True, **attributes)[0], tmp_path / "m.onnx")
        assemble(tmp_path / "m.onnx", "sm_89")


def test_a_layer_norm_reads_its_rows_once_and_16_bytes_at_a_time(tmp_path):
    p = Program()
    x = p.input(p.random(64, 768), {0})
    p.output(p.op("layer_norm {0} axes [1] epsilon 0.01", [x], x.data, {0}, same_type=True), "y")
    ptx, _ = assemble(write(tmp_path, p.text()), "sm_80")
    accesses = re.findall(r"\b(ld|st)\.global(?:\.nc)?\.(\S+)", ptx)
    assert {width for _, width in accesses} <= {"v4.b32", "v4.f32", "v2.b64"}
    assert [kind for kind, _ in accesses] == ["ld"] * 6 + ["st"] * 6


@pytest.mark.parametrize("stage", ["linalg", "schedule", "loops", "host", "llvm"])
def test_resuming_from_a_stage(tmp_path, stage):
    text = tmp_path / "digits.mlir"
    kiln_cli("compile", DIGITS, "--target", "sm_90a", "--stop-after", stage, "-o", text)
    check_digits(kiln.compile(text, device="emulator"))


def test_llvm_ir_is_that_of_the_back_end():
    text = kiln_cli("compile", DIGITS, "--target", "sm_80", "--emit", "llvm", "-o", "-").stdout
    assert 'target triple = "nvptx64-nvidia-cuda"' in text
    assert "define ptx_kernel void @kiln_" in text


def test_one_file_holds_gpus_and_a_cpu(tmp_path):
    path = tmp_path / "digits.kiln"
    kiln_cli("compile", DIGITS, "--target", "sm_80,native,sm_90a,sm_80", "-o", path)
    variants = json.loads(kiln_cli("inspect", path, "--json").stdout)["variants"]
    assert [variant["target"] for variant in variants][:-1] == ["sm_90a", "sm_80"]
    for device in ("emulator", "cpu"):
        check_digits(kiln.load(path, device=device))


def test_the_cache_tells_gpus_apart(tmp_path):
    for target in [*GPU_TARGETS[:2], GPU_TARGETS[0]]:
        kiln_cli("compile", ATTENTION, "--target", target, "-o", tmp_path / "model.kiln")
        assert f".target {target}".encode() in (tmp_path / "model.kiln").read_bytes()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--target", "sm_75"], "unknown target 'sm_75'; use native, avx2"),
        (["--emit", "ptx"], "no code in the form 'ptx'; give a target such as sm_80"),
    ],
)
def test_bad_requests(tmp_path, flags, message):
    assert message in kiln_cli("compile", DIGITS, *flags, "-o", tmp_path / "out", status=1).stderr
