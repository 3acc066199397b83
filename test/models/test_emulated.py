"""The benchmark's networks at f16, whole on the emulator, against the CPU at f32."""

import numpy as np
import pytest

import kiln
from bench import networks
from bench.workloads import load_workloads


@pytest.mark.parametrize("name", ["resnet18", "minilm"])
def test_a_whole_network_on_the_emulator(tmp_path, name):
    workload, path = load_workloads()[name], tmp_path / "model.onnx"
    networks.export(networks.build_network(workload), workload, "static", path)
    inputs = workload.make_inputs()
    expected = kiln.compile(path).run(inputs)
    for target in ("sm_80", "sm_90a"):
        model = kiln.compile(path, target=target, device="emulator", precision="f16")
        for output, actual in model.run(inputs).items():
            limit = 2e-2 * np.abs(expected[output]).max()
            assert np.isfinite(limit)
            np.testing.assert_allclose(actual, expected[output], rtol=0, atol=limit, strict=True)
