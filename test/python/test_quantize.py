"""Kiln's own quantiser: its schemes, calibration, the error budget, the report and bad input."""

import ml_dtypes
import numpy as np
import onnx
import pytest
from onnx_support import Fed, floats, integers, run_reference, single_node
from quantization_support import (
    convolutional,
    count_kernels,
    get_error,
    linear,
    transformer,
    with_weights,
)
from toys import kiln_cli

import kiln

# What rounding normal numbers to each scheme costs, with a little to spare.
ERRORS = {"int8": 0.012, "w8": 0.01, "w4": 0.1, "ternary": 0.47, "binary": 0.63}


def find_weight(model, depth):
    """Rounding the activations leaves the rows of the identity as they are."""
    return model(np.eye(depth, dtype=np.float32))


def round_rows(x, limit):
    scale = np.abs(x).max(-1, keepdims=True) / limit
    return np.rint(x / scale) * scale


@pytest.mark.parametrize("scheme", ["int8", "w8", "w4", "ternary"])
@pytest.mark.parametrize(("depth", "columns"), [(131, 70), (5, 3)])
def test_products_use_the_reported_weights(scheme, depth, columns):
    weight = floats(depth, columns)
    weight[:, 1] = 0
    weight[:, 2] *= 1e-3
    model = kiln.compile(linear(weight), quantize=scheme, target="x86-64", threads=1)
    (layer,) = model.quantization
    rounded = find_weight(model, depth)
    assert (layer.name, layer.scheme, layer.weights) == ("y", scheme, weight.size)
    assert layer.weight_error == pytest.approx(get_error(rounded, weight), rel=0.01)
    assert layer.weight_error < ERRORS[scheme]
    assert not rounded[:, 1].any()
    assert get_error(rounded[:, 2], weight[:, 2]) < 1.5 * ERRORS[scheme]

    x = floats(7, depth)
    if scheme == "w4":
        groups = np.pad(x, [(0, 0), (0, -depth % 32)]).reshape(7, -1, 32)
        seen = round_rows(groups, 127).reshape(7, -1)[:, :depth]
    else:
        seen = x if scheme == "w8" else round_rows(x, 127)
    assert get_error(model(x), seen @ rounded) < 1e-4


def test_binary_multiplies_signs():
    x, weight = floats(7, 131), floats(131, 70)
    expected = np.sign(x) @ np.sign(weight) * np.abs(x).mean(1)[:, None] * np.abs(weight).mean(0)
    model = kiln.compile(linear(weight), quantize="binary", threads=1)
    np.testing.assert_allclose(model(x), expected, rtol=1e-5)
    assert model.quantization[0].weight_error < ERRORS["binary"]


def test_ternary_weights_stay_exact_and_their_neighbours_precise():
    ternary = np.float32(integers(-1, 2, 301, 40) * floats(40))
    text = """g (float[n, 301] x) => (float[n, 40] y, float[n, 9] z) {
        y = MatMul (x, a)  z = MatMul (x, b)
    }"""
    source = with_weights(text, {"a": ternary, "b": floats(301, 9)})
    model = kiln.compile(source, quantize="ternary", threads=1)
    assert [(x.scheme, x.weight_error == 0) for x in model.quantization] == [
        ("ternary", True),
        ("w8", False),
    ]
    np.testing.assert_allclose(find_weight(model, 301)[0], ternary, rtol=3e-7)


@pytest.mark.parametrize("scheme", ERRORS)
def test_rows_that_are_zero_or_not_finite(scheme):
    x = floats(4, 70)
    x[0], x[1, 69], x[2, 3] = 0, np.nan, np.inf
    y = kiln.compile(linear(floats(70, 9)), quantize=scheme, threads=1)(x)
    assert not y[0].any()
    assert not np.isfinite(y[1:3]).any()
    assert np.isfinite(y[3]).all()


@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_weights_that_are_not_finite_stay_floats(value):
    weight = floats(20, 9)
    weight[3, 4] = value
    model = kiln.compile(linear(weight), quantize="w4")
    assert model.quantization[0].scheme == "float"
    np.testing.assert_allclose(model(floats(2, 20)), floats(2, 20) @ weight, atol=1e-5)


@pytest.mark.parametrize(("dtype", "size"), [("f2", 1), ("f4", 1e-25), ("f4", 1e25)])
def test_weights_of_any_type_and_size(dtype, size):
    x, weight = floats(50, 96).astype(dtype), (floats(96, 20) * size).astype(dtype)
    actual = kiln.compile(linear(weight), quantize="w4", threads=1)(x)
    assert actual.dtype == dtype
    assert get_error(actual, np.float64(x) @ weight) < ERRORS["w4"]


@pytest.mark.parametrize("network", [convolutional, transformer])
@pytest.mark.parametrize(("scheme", "error"), [("int8", 0.02), ("w8", 0.015), ("w4", 0.2)])
def test_networks(network, scheme, error):
    source, feed = network()
    model = kiln.compile(source, quantize=scheme, threads=1)
    assert get_error(model(**feed), run_reference(source, feed)[0]) < error
    assert count_kernels(model, "matmul", "conv") == (network is convolutional)  # The depthwise.


@pytest.mark.parametrize("scheme", ["ternary", "binary"])
def test_the_plain_path_quantises_too(scheme):
    source, feed = convolutional()
    plain, fast = (kiln.compile(source, quantize=scheme, opt_level=n, threads=1) for n in (0, 2))
    assert plain.quantization == fast.quantization
    assert get_error(fast(**feed), plain(**feed)) < 0.01


@pytest.mark.parametrize(("scheme", "error"), [("w4", 0.01), ("ternary", 0.01), ("binary", 1e-5)])
def test_a_gpu_agrees_with_the_cpu(scheme, error):
    source, x = linear(floats(131, 70)), floats(7, 131)
    gpu = kiln.compile(source, quantize=scheme, target="sm_80", device="emulator")
    assert get_error(gpu(x), kiln.compile(source, quantize=scheme, threads=1)(x)) < error


def test_a_calibrated_network_on_a_gpu():
    source, feed = convolutional()
    options = {"quantize": "int8", "calibration": [feed], "target": "sm_80", "device": "emulator"}
    assert get_error(kiln.compile(source, **options)(**feed), run_reference(source, feed)[0]) < 0.02


def test_fp8():
    def round_to_fp8(rows):
        scale = np.abs(rows).max(-1, keepdims=True) / 448
        return np.float32((rows / scale).astype(ml_dtypes.float8_e4m3fn)), scale

    x, weight = floats(7, 131), floats(131, 70) ** 3
    (rows, row_scales), (levels, _) = round_to_fp8(x), round_to_fp8(weight.T)
    scales = (levels * weight.T).sum(1) / (levels * levels).sum(1)
    options = {"quantize": "fp8", "target": "sm_89", "device": "emulator"}
    model = kiln.compile(linear(weight), calibration=[{"x": x}], max_error=0.06, **options)
    assert get_error(model(x), rows @ levels.T * row_scales * scales) < 1e-4


def test_a_tied_table_takes_eight_bits_twice(tmp_path):
    text = """g (int64[n] ids) => (float[n, 3000] y) {
        x = Gather (table, ids)
        columns = Transpose (table)
        y = MatMul (x, columns)
    }"""
    table, ids = floats(3000, 64), np.int64([5, 2999, -1])
    model = kiln.compile(with_weights(text, {"table": table}), quantize="w4", threads=1)
    assert [layer.scheme for layer in model.quantization] == ["w8", "w8"]
    assert get_error(model(ids), table[ids] @ table.T) < 0.012
    model.save(tmp_path / "tied.kiln")
    assert (tmp_path / "tied.kiln").stat().st_size < 0.7 * table.nbytes


def test_huge_features_do_not_magnify_the_errors_of_a_vocabulary():
    text = """g (int64[n] ids) => (float[n, 500] y) {
        x = Gather (table, ids)
        normal = LayerNormalization (x, gain)
        columns = Transpose (table)
        y = MatMul (normal, columns)
    }"""
    table, gain, feed = floats(500, 64), np.ones(64, np.float32), {"ids": np.arange(50)}
    table[:, 0], gain[0] = table[:, 0] / 100, 100
    table[:50, 0] = 1
    source = with_weights(text, {"table": table, "gain": gain})
    (expected,) = run_reference(source, feed)
    actual = kiln.compile(source, quantize="w8", threads=1)(**feed)
    assert get_error(actual[:, 50:], expected[:, 50:]) < 0.025  # Without gains it is 0.07.


@pytest.mark.parametrize(
    ("network", "method"),
    [(convolutional, "minmax"), (convolutional, "mse"), (transformer, "percentile")],
)
def test_calibrated_networks(network, method):
    source, feed = network()
    samples = (network(seed)[1] for seed in range(2, 12))
    model = kiln.compile(
        source, quantize="int8", calibration=samples, calibration_method=method, threads=1
    )
    assert get_error(model(**feed), run_reference(source, feed)[0]) < 0.02
    assert all(x.scheme == "int8" and 0 < x.input_error < 0.02 for x in model.quantization)
    assert count_kernels(model, "matmul", "conv") == 0
    assert count_kernels(model, "reduce") == 1 + (network is transformer)  # None finds a range.


def test_methods_treat_an_outlier_differently():
    sample = floats(100_000, 4)
    sample[0, 0] = 60
    source, clipped, errors = linear(np.eye(4, dtype=np.float32)), {}, {}
    for method in ["minmax", "mse", "percentile"]:
        options = {"calibration": [{"x": sample}], "calibration_method": method}
        model = kiln.compile(source, quantize="int8", threads=1, **options)
        clipped[method], errors[method] = model(sample)[0, 0], get_error(model(sample), sample)
        assert model.quantization[0].input_error == pytest.approx(errors[method], rel=0.05)
    assert clipped["minmax"] == pytest.approx(60, abs=0.2)
    assert 3.5 < clipped["percentile"] < 4.2 < clipped["mse"] < 58
    assert errors["mse"] == min(errors.values())


def uneven_layers():
    """The first and last layers are nearly exact in 4 bits, and the second is not."""
    text = """g (float[n, 64] x) => (float[n, 64] y) {
        first = MatMul (x, a)  second = MatMul (first, b)  y = MatMul (second, c)
    }"""
    coarse = np.float32(integers(-1, 2, 64, 64))
    return with_weights(text, {"a": coarse, "b": floats(64, 64), "c": coarse.T.copy()})


@pytest.mark.parametrize("calibration", [None, [{"x": floats(16, 64)}]], ids=["estimate", "data"])
@pytest.mark.parametrize(("budget", "second"), [(0.2, "w4"), (0.03, "w8")])
def test_the_budget_spares_the_sensitive_layer(calibration, budget, second):
    source, feed = uneven_layers(), {"x": floats(16, 64)}
    model = kiln.compile(source, quantize="w4", calibration=calibration, max_error=budget)
    assert [layer.scheme for layer in model.quantization] == ["w4", second, "w4"]
    assert get_error(model(**feed), run_reference(source, feed)[0]) <= budget


def test_a_tight_budget_leaves_floats():
    samples = [{"x": floats(16, 64)}]
    model = kiln.compile(uneven_layers(), quantize="int8", calibration=samples, max_error=1e-6)
    assert {layer.scheme for layer in model.quantization} == {"float"}


def test_the_cache_tells_schemes_and_samples_apart():
    source, x = linear(floats(8, 8)), floats(4, 8)
    choices = [(None, None), ("w4", None), ("int8", [{"x": x}]), ("int8", [{"x": x / 2}])]
    results = [kiln.compile(source, quantize=q, calibration=c)(x).tobytes() for q, c in choices]
    assert len(set(results)) == len(choices)


GOOD = {"x": floats(2, 8)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration": []}, "the calibration data is empty"),
        ({"calibration": [{"x": floats(0, 8)}]}, "sample 0: input 'x' is empty"),
        ({"calibration": [GOOD, {"x": floats(2, 9)}]}, "calibration sample 1: .*'x'.*9"),
        ({"calibration": [{"z": floats(2, 8)}]}, "calibration sample 0: .*'z'"),
        ({"calibration": [{"x": GOOD["x"] * np.inf}]}, "sample 0: input 'x' is not finite"),
        ({"calibration": [GOOD["x"]]}, "sample 0 must be a dict"),
        ({"calibration": GOOD}, "an iterable of dicts"),
        ({"calibration": [GOOD], "calibration_method": "kl"}, "calibration method 'kl'"),
        ({"calibration": [GOOD], "quantize": None}, "need a scheme"),
        ({"max_error": -1}, "error budget"),
        ({"quantize": "int3"}, "not 'int3'"),
        ({"quantize": "fp8", "target": "avx2"}, "'avx2' lacks the scheme fp8"),
        ({"quantize": "fp8", "target": "sm_80"}, "'sm_80' lacks the scheme fp8"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(kiln.Error, match=message):
        kiln.compile(linear(floats(8, 3)), **{"quantize": "int8"} | options)


def test_options_without_effect_are_reported():
    with pytest.warns(UserWarning, match="w4 uses calibration data only for an error budget"):
        kiln.compile(linear(floats(8, 3)), quantize="w4", calibration=[GOOD])
    with pytest.warns(UserWarning, match="nothing is quantised"):
        kiln.compile(linear(np.float64(floats(8, 3))), quantize="w8")


def test_command_line(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "samples").mkdir()
    onnx.save(linear(floats(8, 3)), "m.onnx")
    command = ["compile", "m.onnx", "-o", "m.kiln", "--calibration", "samples"]
    assert "need --quantize" in kiln_cli(*command, status=2).stderr
    command += ["--quantize", "int8", "--max-error", "0.05"]
    assert "samples: error: the calibration data is empty" in kiln_cli(*command, status=1).stderr
    np.savez("samples/0.npz", **GOOD)
    _, layer, total = kiln_cli(*command).stdout.splitlines()
    assert layer.split()[:3] == ["int8", "24", "36"]
    assert total == "24 of 24 weights quantised; 36 bytes, from 96"
    assert 0 < get_error(kiln.load("m.kiln")(**GOOD), GOOD["x"] @ floats(8, 3)) < 0.05
    kiln_cli("check", "m.onnx", "--quantize", "w8")
    np.savez("samples/1.npz", x=floats(2, 7))
    assert "calibration sample samples/1.npz" in kiln_cli(*command, status=1).stderr


def test_layers_in_a_loop_keep_dynamic_ranges():
    weights = floats(1, 32, 12) / 4, floats(1, 32, 8) / 4
    source, feed = single_node("LSTM", [Fed(floats(5, 2, 12)), *weights], hidden_size=8)
    model = kiln.compile(source, quantize="int8", calibration=[feed], threads=1)
    assert [layer.input_error > 0 for layer in model.quantization] == [True, False]
    assert get_error(model(**feed), run_reference(source, feed)[0]) < 0.03


def test_other_options_combine_with_it(tmp_path):
    source, feed = transformer()
    (expected,) = run_reference(source, feed)
    options = {"precision": "f16", "target": "x86-64,native", "calibration": [feed]}
    assert get_error(kiln.compile(source, quantize="int8", **options)(**feed), expected) < 0.02

    onnx.save(source, path := tmp_path / "m.onnx")
    stopped = tmp_path / "m.mlir"
    kiln_cli("compile", path, "--quantize", "w8", "--stop-after", "graph", "-o", stopped)
    assert 0 < get_error(kiln.compile(stopped)(**feed), expected) < 0.015
    with pytest.raises(kiln.Error, match="too late to quantise"):
        kiln.compile(stopped, quantize="w4")
