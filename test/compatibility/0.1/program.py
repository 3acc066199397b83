"""Uses the Python API, on the files in the current folder."""

import numpy as np
import onnx

import kiln
import kiln.backend

inputs, expected = dict(np.load("inputs.npz")), dict(np.load("expected.npz"))
x, count = inputs.values()


def check(model, tolerance=1e-5):
    outputs = model.run(inputs)
    assert list(outputs) == ["y", "first"]
    for y, first in (outputs.values(), model(x, count), model(count=count, x=x)):
        np.testing.assert_allclose(y, expected["y"], atol=tolerance)
        np.testing.assert_allclose(first, expected["first"], atol=tolerance)


assert isinstance(kiln.__version__, str)
model = kiln.load("model.kiln", device="cpu", threads=2, entry="main", verify=True)
check(model)
assert isinstance(model, kiln.Model) and model.device == "cpu"
assert model.inputs[0] == kiln.TensorInfo(name="x", dtype=np.float32, shape=("batch", 12))
assert model.outputs[1].shape == ("batch", None)
name, nodes, schedule = kernel = model.kernels[0]
assert kernel == kiln.Kernel(name=name, nodes=("dense", "rectify"), schedule=schedule)
model.save("copy.kiln")
check(kiln.load("copy.kiln", "cpu", 1))
try:
    model(x.astype(np.float64), count)
except kiln.Error as error:
    assert "'x'" in str(error)
else:
    raise AssertionError("a wrong type was accepted")

check(kiln.compile("model.mlir", None, target="native", device="cpu", threads=1, entry="main"))
check(kiln.compile("model.mlir", shapes={"x": (7, 12)}, opt_level=0, winograd=False))
check(kiln.compile("model.mlir", target=["native", "neon"], tuning="tuning.jsonl"))
check(kiln.compile("model.mlir", target="sm_80", device="emulator", precision="f16"), 1e-2)

weights = np.sin(np.arange(12 * 20, dtype=np.float32)).reshape(12, 20)
proto = onnx.load("product.onnx")
np.testing.assert_allclose(kiln.backend.prepare(proto).run([x])[0], x @ weights, atol=1e-5)
options = {"calibration": [{"x": x}], "calibration_method": "minmax", "max_error": 0.5}
quantized = kiln.compile(proto, quantize="int8", **options)
np.testing.assert_allclose(quantized(x), x @ weights, atol=0.1)
(layer,) = quantized.quantization
assert isinstance(layer, kiln.Layer) and layer.name
assert (layer.scheme, layer.weights, layer.float_bytes) == ("int8", 240, 960)
assert layer.bytes < 960 and 0 < layer.weight_error < 0.1 and 0 < layer.input_error < 0.1

assert np.count_nonzero(kiln.prune(weights + 2, "2:4")) == 120
assert np.count_nonzero(kiln.prune(weights + 2, "block", sparsity=0.25, block=(4, 1))) == 180

limits = {"cache_tokens": 128, "step_tokens": 8, "max_sequences": 2}
language = kiln.llm.load("language.kiln", device="cpu", threads=1, **limits)
assert isinstance(language, kiln.llm.LanguageModel) and language.device == "cpu"
assert language.generate_ids([[0], [1, 3]], max_new_tokens=3) == [[1, 2, 3], [4, 5]]
sampling = {"temperature": 0.5, "top_k": 1, "top_p": 0.9, "seed": 1}
tokens = language.stream_ids([3], 9, stop_tokens=[1], ignore_eos=True, **sampling)
assert list(tokens) == [4, 5, 0, 1]
np.testing.assert_allclose(language.score([0, 1, 0]), [1, 0] - np.log(np.e + 5), atol=1e-5)
status = language.status
assert (status.vocabulary, status.context_length, status.block_tokens) == (6, 64, 16)
assert (status.blocks, status.blocks_in_use, status.sequences, status.waiting) == (8, 0, 0, 0)
language.save("copy.kiln")
print("passed")
