"""The benchmark's networks at f16 on GPU targets: their PTX, and their runs on the emulator."""

import json
import os
import re
import subprocess
from pathlib import Path

import numpy as np
import pytest

import kiln
from bench import networks
from bench.workloads import load_workloads

ROOT = Path(__file__).parents[2]
WORKLOADS = load_workloads()
INSTRUCTIONS = {"sm_80": ("mma", "mma.sync"), "sm_90a": ("wgmma", "wgmma.mma_async")}


def export(name, folder):
    workload, path = WORKLOADS[name], folder / "model.onnx"
    networks.export(networks.build_network(workload), workload, "static", path)
    return path


def run(*command):
    """With the `ptxas` of the light environment."""
    path = os.pathsep.join(map(str, ROOT.glob(".venv/lib/*/site-packages/nvidia/cuda_nvcc/bin")))
    environment = os.environ | {"PATH": os.environ["PATH"] + os.pathsep + path}
    return subprocess.run(command, capture_output=True, text=True, check=True, env=environment)


def run_kiln(command, model, target, *flags):
    flags = f"--target={target}", "--precision=f16", *flags
    return run(ROOT / "build/bin/kiln", command, model, *flags).stdout


@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_a_whole_network_on_the_emulator(tmp_path, name):
    path, inputs = export(name, tmp_path), WORKLOADS[name].make_inputs()
    expected = kiln.compile(path).run(inputs)
    for target in INSTRUCTIONS:
        model = kiln.compile(path, target=target, device="emulator", precision="f16")
        for output, actual in model.run(inputs).items():
            limit = 2e-2 * np.abs(expected[output]).max()
            assert np.isfinite(limit)
            np.testing.assert_allclose(actual, expected[output], rtol=0, atol=limit, strict=True)


@pytest.mark.parametrize(
    "name", [name for name, each in WORKLOADS.items() if each.group in ("models", "kernels")]
)
def test_products_use_tensor_cores_and_nothing_spills(tmp_path, name):
    path, ptx = export(name, tmp_path), tmp_path / "model.ptx"
    for target, (instruction, opcode) in INSTRUCTIONS.items():
        run_kiln("compile", path, target, "--emit=ptx", "-o", ptx)
        report = run("ptxas", "-v", f"-arch={target}", ptx, "-o", tmp_path / "model.cubin").stderr
        assert set(re.findall(r"(\d+) bytes spill", report)) == {"0"}
        assert "Performance Loss" not in report

        code = dict(re.findall(r"(?s)\.entry kiln_(\w+)(.*?)\n}\n", ptx.read_text()))
        kernels = kiln.compile(path, target=target, device="emulator", precision="f16").kernels
        # A GEMV has no stages, and a depthwise convolution is a map.
        tiled = [kernel for kernel in kernels if "stages" in kernel.schedule]
        assert tiled
        for kernel in tiled:
            assert f"instruction = {instruction}," in kernel.schedule
            assert opcode in code[kernel.name]
        for kernel in kernels:
            if name != "mobilenetv2" and re.match("matmul|conv|attention", kernel.name):
                assert "<map" not in kernel.schedule or f"slices_{kernel.name}" in code


@pytest.mark.parametrize("name", ["matmul", "matmul-weights", "linear-gelu", "attention"])
def test_no_bank_conflicts(tmp_path, name):
    path = export(name, tmp_path)
    for target in INSTRUCTIONS:
        report = json.loads(run_kiln("profile", path, target, "--device=emulator", "--json"))
        assert {kernel["bank_conflicts"] for kernel in report["kernels"]} == {0}
