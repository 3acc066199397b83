"""Declared state: its initial value, resetting, saving, and runs that fail."""

import numpy as np
import pytest
from mlir_support import compile_text
from toys import kiln_cli

import kiln

# A delay line of two steps, which starts as 1, 2 and 3, 4. Its output is element `at` of the older.
DELAY = """
!pair = tensor<2xf32>
func.func @main(%x: !pair {kiln.name = "x"}, %at: tensor<1xi64> {kiln.name = "at"},
                %near: !pair {kiln.name = "near", kiln.state = dense<[3.0, 4.0]> : !pair},
                %far: !pair {kiln.name = "far", kiln.state = dense<[1.0, 2.0]> : !pair})
    -> (!pair {kiln.name = "near", kiln.state}, !pair {kiln.name = "far", kiln.state},
        tensor<1xf32> {kiln.name = "y"}) {
  %y = kiln.gather %far, %at axis 0 : (!pair, tensor<1xi64>) -> tensor<1xf32>
  return %x, %near, %y : !pair, !pair, tensor<1xf32>
}"""


def feed(model, *values):
    return [model([value, value], [1]).item() for value in values]


@pytest.mark.parametrize(
    "options", [{}, {"opt_level": 0}, {"target": "sm_80", "device": "emulator"}], ids=str
)
def test_a_saved_model_resumes_and_can_still_be_reset(options, tmp_path):
    model, path = compile_text(DELAY, **options), tmp_path / "delay.kiln"
    assert feed(model, 0, 6, 7) == [2, 4, 0]
    model.save(path)
    assert feed(model, 8) == [6]

    kiln.load(path, model.device).save(path)
    loaded = kiln.load(path, model.device, mmap=True, verify=True)
    assert feed(loaded, 0, 0) == [6, 7]
    loaded.save(tmp_path / "zeros.kiln")
    assert feed(kiln.load(tmp_path / "zeros.kiln", model.device), 1, 1) == [0, 0]
    loaded.reset_state()
    loaded.save(path)
    assert feed(loaded, 9, 9, 9) == feed(kiln.load(path, model.device), 9, 9, 9) == [2, 4, 9]


def test_a_failed_run_changes_no_state():
    model = compile_text(DELAY)
    with pytest.raises(kiln.Error, match="out of range"):
        model([5, 5], [2])
    assert feed(model, 0, 0, 0) == [2, 4, 0]


def test_the_command_starts_from_the_saved_state(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = compile_text(DELAY)
    feed(model, 0)
    model.save("delay.kiln")
    np.savez("inputs.npz", x=np.zeros(2, np.float32), at=[0])
    kiln_cli("run", "delay.kiln", "--input=inputs.npz", "--output=y.npz")
    assert np.load("y.npz")["y"] == [3]
