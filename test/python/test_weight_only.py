"""Files that quantise only their weights: the activations lose nothing, whatever they are."""

import ml_dtypes
import numpy as np
import pytest
from kernels import Program, runnable_targets
from onnx_support import Fed, assert_matches_reference, floats, single_node
from quantization_support import with_weights
from test_convolution import windows
from test_gpu_quantized import weight_only
from test_integer_kernels import schedules

import kiln

PEAKS = [1, 3000, 1e9, np.finfo(np.float32).min, np.inf, np.nan]
DEVICES = [{}, {"target": "sm_80", "device": "emulator"}]


def assert_rows_agree(actual, expected):
    """Within 1e-5 of each row's norm, and with the same NaNs and infinities."""
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    actual, expected = np.where(finite, actual, 0), np.where(finite, expected, 0)
    error = np.linalg.norm(actual - expected, axis=-1)
    assert (error <= 1e-5 * np.linalg.norm(expected, axis=-1)).all()


def quantised_layer(dtype, depth, block, columns=40):
    """The model and its weights, which ignore channel 5."""
    rng, limits = np.random.default_rng(0), ml_dtypes.iinfo(dtype)
    shape = (-(-depth // block), columns) if block else (columns,)
    levels = rng.integers(limits.min, limits.max + 1, (depth, columns))
    zero = rng.integers(0, limits.max + 1, shape) * (limits.min == 0)
    scale = np.float32(rng.uniform(1e-3, 2e-3, shape))

    def spread(parameter):
        return np.repeat(parameter, block, 0)[:depth] if block else parameter[None]

    levels[5] = spread(zero)[0]
    text = f"""g (float[rows, {depth}] x) => (float[rows, {columns}] y) {{
        w = DequantizeLinear <axis = {int(not block)}, block_size = {block}> (levels, scale, zero)
        y = MatMul (x, w)
    }}"""
    weights = {"levels": levels.astype(dtype), "scale": scale, "zero": zero.astype(dtype)}
    return with_weights(text, weights), (levels - spread(zero)) * np.float64(spread(scale))


def multiply(x, w):
    with np.errstate(invalid="ignore"):
        return np.einsum("mk,kn->mn", np.float64(x), w)


@pytest.mark.parametrize("options", DEVICES, ids=["cpu", "gpu"])
@pytest.mark.parametrize("block", [0, 32])
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, ml_dtypes.int4, ml_dtypes.uint4])
def test_one_large_channel(dtype, block, options):
    source, w = quantised_layer(dtype, 300, block)
    x = np.random.default_rng(1).standard_normal((2, len(PEAKS), 300), np.float32)
    x[0, :, 5] = x[1, :, 77] = PEAKS
    x = np.concatenate([*x, x[0, :1] * 1e-30])
    model = kiln.compile(source, **options)
    assert any("quantized" in k.name or "grouped" in k.name for k in model.kernels)
    for rows in (x, x[1:2]):
        assert_rows_agree(model(rows), multiply(rows, w))


@pytest.mark.parametrize(
    ("dtype", "block"), [(np.int8, 0), (ml_dtypes.int4, 0), (ml_dtypes.uint4, 128)]
)
def test_a_deep_layer(dtype, block):
    source, w = quantised_layer(dtype, 14336, block)
    x = np.random.default_rng(1).standard_normal((4, 14336), np.float32)
    x[1, 9] = 3000
    assert_rows_agree(kiln.compile(source)(x), multiply(x, w))


@pytest.mark.parametrize("dtype", [np.int8, ml_dtypes.int4])
def test_a_pixel_of_a_convolution_rounds_no_other(dtype):
    rng = np.random.default_rng(0)
    levels, scale = rng.integers(-8, 8, (20, 6, 3, 3)), np.float32(rng.uniform(1e-3, 2e-3, 20))
    text = """g (float[n, 6, 9, 9] x) => (float[n, 20, 9, 9] y) {
        w = DequantizeLinear <axis = 0> (levels, scale)
        y = Conv <pads = [1, 1, 1, 1]> (x, w)
    }"""
    model = kiln.compile(with_weights(text, {"levels": levels.astype(dtype), "scale": scale}))
    x = rng.standard_normal((len(PEAKS), 6, 9, 9), np.float32)
    x[:, 2, 4, 4] = PEAKS
    view = windows(np.float64(x), [3, 3], [1, 1], [1, 1], [1] * 4, 0)
    with np.errstate(invalid="ignore"):
        expected = np.einsum("nchwij,fcij->nhwf", view, levels) * scale
    assert_rows_agree(np.moveaxis(model(x), 1, 3), expected)


@pytest.mark.parametrize("target", runnable_targets())
def test_weights_become_floats_in_registers(tmp_path, target):
    p = Program()
    shapes = [(1, 5, 32, 67), (9, 3, 128, 16), (6, 1, 20, 9), (13, 4, 16, 33), (2, 7, 3, 11)]
    for index, kind in enumerate(["s4", "u4", "s8", "u8", "s2", "u2"]):
        for has in ("s", "sz"):
            weight_only(p, np.float32, kind, *shapes[(index + len(has)) % len(shapes)], has)
    assert all("bits" in each for each in schedules(p.run(tmp_path, 2e-6, target=target)))


@pytest.mark.parametrize("target", runnable_targets())
def test_many_rows_share_a_converted_panel(tmp_path, target):
    p = Program()
    for kind, has, shape in [
        ("s4", "s", (16, 5, 32, 67)),
        ("u4", "sz", (131, 3, 20, 9)),
        ("u8", "sz", (37, 1, 128, 33)),
        ("s2", "s", (50, 7, 3, 11)),
    ]:
        weight_only(p, np.float32, kind, *shape, has)
    p.run(tmp_path, 2e-6, target=target)


def test_a_dynamic_count_of_rows_takes_either_way():
    rng = np.random.default_rng(0)
    levels, scales = rng.integers(0, 256, (40, 3, 16), np.uint8), floats(40 * 3)
    layout = {"K": 96, "N": 40, "bits": 4, "block_size": 32}
    operands = [Fed(floats(1, 96)), levels, scales]
    model, _ = single_node("com.microsoft.MatMulNBits", operands, dynamic=True, **layout)
    feeds = [{"x0": floats(rows, 96) / 8} for rows in (1, 15, 16, 300)]
    assert_matches_reference(model, feeds, opt_level=2)
