"""Kernels that Kiln generated, on the emulator: broken by an edit, and under `kiln profile`."""

import json
import re

import pytest
from gpu_support import assemble
from toys import kiln_cli

RELU = """func.func @main(%x: tensor<1000xf32>) -> tensor<1000xf32> {
  %y = kiln.relu %x : tensor<1000xf32> loc("/layer")
  return %y : tensor<1000xf32>
}"""
# Rows this long take several warps, which meet in shared memory.
SOFTMAX = """func.func @main(%x: tensor<3x5000xf32>) -> tensor<3x5000xf32> {
  %y = kiln.softmax %x axis 1 : tensor<3x5000xf32> loc("/layer")
  return %y : tensor<3x5000xf32>
}"""
TRANSPOSE = """func.func @main(%x: tensor<256x256xf32>) -> tensor<256x256xf32> {
  %y = kiln.transpose %x [1, 0] : (tensor<256x256xf32>) -> tensor<256x256xf32>
  return %y : tensor<256x256xf32>
}"""
MATMUL = """func.func @main(%a: tensor<64x512xf16>, %b: tensor<512x16xf16>) -> tensor<64x16xf16> {
  %y = kiln.matmul %a, %b : (tensor<64x512xf16>, tensor<512x16xf16>) -> tensor<64x16xf16>
      loc("/layer")
  return %y : tensor<64x16xf16>
}"""
TRUE = "llvm.mlir.constant(true) : i1"
ON_EMULATOR = ("--device", "emulator")


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.mlir"


def assert_caught(path, text, pattern, replacement, report, target="sm_80"):
    """The model's last IR runs, but not once every match of `pattern` is replaced."""
    path.write_text(text)
    lowered = path.with_name("lowered.mlir")
    kiln_cli("compile", path, "--target", target, "--stop-after", "llvm", "-o", lowered)
    kiln_cli("run", lowered, *ON_EMULATOR)
    edited, count = re.subn(pattern, replacement, lowered.read_text())
    assert count > 0
    lowered.write_text(edited)
    message = kiln_cli("run", lowered, *ON_EMULATOR, status=1).stderr
    assert re.search(rf"kernel '\w+' \(node '/layer'\): {report}", message), message


def test_a_removed_barrier_is_caught(path):
    assert_caught(path, SOFTMAX, r"nvvm\.barrier.*", "", "shared-memory race")


def test_a_removed_bounds_check_is_caught(path):
    assert_caught(path, RELU, r'llvm\.icmp "[su]lt".*', TRUE, "out-of-bounds access")


@pytest.mark.parametrize(
    ("target", "wait", "replacement", "report"),
    [
        ("sm_80", r"nvvm\.cp\.async\.wait\.group.*", "", "missing wait"),
        ("sm_90a", r"nvvm\.wgmma\.wait\.group.*", "", "missing wait"),
        ("sm_90a", r"nvvm\.mbarrier\.try_wait.*", TRUE, "(missing wait|shared-memory race)"),
    ],
    ids=["cp.async", "wgmma", "mbarrier"],
)
def test_a_removed_wait_is_caught(path, target, wait, replacement, report):
    assert_caught(path, MATMUL, wait, replacement, report, target)


def test_an_unknown_instruction_stops_only_the_emulator(path):
    call = r'llvm.inline_asm has_side_effects "pmevent 1;", "" : () -> ()\n\g<0>'
    assert_caught(path, RELU, r"llvm\.return", call, "the emulator does not know .* 'pmevent'")
    ptx, _ = assemble(path.with_name("lowered.mlir"), "sm_80")
    assert "pmevent" in ptx


def profile(path, text, *flags, status=0):
    path.write_text(text)
    return kiln_cli("profile", path, "--target", "sm_80", *ON_EMULATOR, *flags, status=status)


def test_profile_counts_traffic(path):
    report = json.loads(profile(path, RELU, "--json").stdout)
    (kernel,) = report["kernels"]
    assert (kernel["nodes"], kernel["calls"]) == (["/layer"], 1)
    assert (kernel["global_read_bytes"], kernel["global_write_bytes"]) == (4000, 4000)
    assert (kernel["uncoalesced_requests"], report["total"]["global_bytes"]) == (0, 8000)
    assert json.loads(profile(path, TRANSPOSE, "--json").stdout)["total"]["uncoalesced_requests"]


def test_profile_asks_ptxas(path):
    (kernel,) = json.loads(profile(path, RELU, "--json").stdout)["kernels"]
    assert f"Used {kernel['registers']} registers" in assemble(path, "sm_80")[1]
    # At most 32 registers a thread leave room for all of an A100's 2048 threads.
    assert kernel["registers"] <= 32
    assert kernel["blocks_per_multiprocessor"] == min(32, 2048 // kernel["threads"])
    assert kernel["occupancy"] == kernel["blocks_per_multiprocessor"] * kernel["threads"] / 2048
    assert kernel["spill_bytes"] == 0


def test_profile_without_ptxas_says_so(path, monkeypatch):
    monkeypatch.setenv("PATH", str(path.parent))
    assert "Put ptxas on the PATH" in " ".join(profile(path, RELU).stdout.split())
    assert "registers" not in profile(path, RELU, "--json").stdout


def test_profile_shows_no_time(path):
    table = profile(path, SOFTMAX).stdout
    assert "/layer" in table
    assert "occupancy" in table
    for output in table, profile(path, SOFTMAX, "--json").stdout:
        assert not re.search(r"(\b|_)(ms|us|gflops|gbps)\b|/s\b", output)
    trace = path.with_name("trace.json")
    assert "does not measure" in profile(path, SOFTMAX, "--trace", trace, status=1).stderr
    assert not trace.exists()
