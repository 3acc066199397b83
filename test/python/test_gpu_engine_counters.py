"""What the engine's kernels do with memory and registers, by the emulator's counters and ptxas."""

import json

import numpy as np
import pytest
from kernels import Program
from test_attention import attention, operands
from test_convolution import conv
from test_matmul import matmul
from toys import kiln_cli

F16 = np.float16
on_tensor_cores = pytest.mark.parametrize(
    ("target", "instructions"), [("sm_80", "mmas"), ("sm_90a", "wgmmas")]
)


def profile(p, folder, target):
    """The counters of the kernel with the most arithmetic."""
    path = folder / "program.mlir"
    path.write_text(p.text())
    result = kiln_cli("profile", path, "--target", target, "--device", "emulator", "--json")
    kernel = max(json.loads(result.stdout)["kernels"], key=lambda kernel: kernel["flops"])
    assert kernel["spill_bytes"] == 0
    assert kernel["bank_conflicts"] == 0
    return kernel


@on_tensor_cores
def test_a_large_matmul(tmp_path, target, instructions):
    p = Program()
    a, b = (p.input(p.random(1024, 1024, dtype=F16)) for _ in range(2))
    p.output(matmul(p, a, b), "y")
    kernel = profile(p, tmp_path, target)
    assert kernel["tensor_flops"] == 2 * 1024**3
    assert kernel["multiplies_during_copies"] > 0.8 * kernel[instructions]
    assert kernel["flops_per_byte"] >= 48
    assert kernel["uncoalesced_requests"] == 0


@on_tensor_cores
def test_convolution(tmp_path, target, instructions):
    p = Program()
    x, w = p.input(p.random(1, 64, 28, 28, dtype=F16)), p.random(64, 64, 3, 3, dtype=F16)
    y = conv(p, x, p.constant(w), pads=[1] * 4)
    p.output(p.op("transpose {0} [0, 2, 3, 1]", [y], y.data.transpose(0, 2, 3, 1)), "y")
    assert profile(p, tmp_path, target)[instructions] > 0


@on_tensor_cores
@pytest.mark.parametrize("features", [32, 64, 128])
def test_causal_attention(tmp_path, target, instructions, features):
    p = Program()
    qkv = operands(p, 512, 512, features, features, heads=(1, 1), dtype=F16)
    p.output(attention(p, *qkv, causal=True), "y")
    kernel = profile(p, tmp_path, target)
    assert kernel[instructions] > 0
    unmasked = 2 * 2 * 2 * 512 * 512 * features
    assert unmasked / 2 < kernel["tensor_flops"] < 0.7 * unmasked


def test_f32_stays_off_the_tensor_cores(tmp_path):
    p = Program()
    p.output(matmul(p, p.input(p.random(256, 64)), p.input(p.random(64, 256))), "y")
    kernel = profile(p, tmp_path, "sm_80")
    assert (kernel["tensor_flops"], kernel["scalar_flops"]) == (0, 2 * 256 * 64 * 256)
