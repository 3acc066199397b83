"""Fourier transforms against NumPy's in long double, and windows and filters against ORT's."""

import ml_dtypes
import numpy as np
import pytest
from onnx import TensorProto
from onnx_support import (
    Fed,
    assert_matches_reference,
    case,
    floats,
    parse,
    run_reference,
    single_node,
)

import kiln

BUILDS = {
    "optimised": {},
    "plain": {"opt_level": 0},
    "gpu": {"target": "sm_80", "device": "emulator"},
}
builds = pytest.mark.parametrize("options", BUILDS.values(), ids=BUILDS)
# The parts of the input, and the attributes.
KINDS = {
    "fft": (2, {}),
    "ifft": (2, {"inverse": 1}),
    "rfft": (1, {"onesided": 1}),
    "irfft": (2, {"inverse": 1, "onesided": 1}),
}


def run(model, feed, **options):
    return kiln.compile(model, threads=1, **options).run(feed)["y0"]


def transform(kind, x, length=None, axis=-2):
    x = x.astype(np.longdouble)
    signal = x[..., 0] + 1j * x[..., 1] if x.shape[-1] == 2 else x[..., 0]
    y = getattr(np.fft, kind)(signal, length, axis % x.ndim)
    return y[..., None] if kind == "irfft" else np.stack([y.real, y.imag], -1)


def assert_accurate(actual, expected, dtype=np.float32):
    """Each element's error is a few roundings of the usual magnitude, or two of its own."""
    assert (actual.dtype, actual.shape) == (dtype, expected.shape)
    usual = np.sqrt(np.sum(expected**2) / max(expected.size, 1))
    rounding = float(np.finfo(np.float64 if dtype == np.float64 else np.float32).eps)
    own = 2 * float(ml_dtypes.finfo(dtype).eps)
    np.testing.assert_allclose(actual.astype(np.float64), expected, own, 16 * rounding * usual)


def check_static(kind, length, options, dtype=np.float32, parts=None):
    usual_parts, attributes = KINDS[kind]
    size = length // 2 + 1 if kind == "irfft" else length
    x = np.random.default_rng(length).normal(size=(3, size, parts or usual_parts)).astype(dtype)
    y = run(*single_node("DFT", [Fed(x), length], **attributes), **options)
    assert_accurate(y, transform(kind, x, length), dtype)


# One matmul, one for a prime, two stages, odd radices, Bluestein and three stages.
@pytest.mark.parametrize("length", [1, 20, 67, 400, 315, 262, 8192])
@pytest.mark.parametrize("kind", KINDS)
def test_static_lengths(kind, length):
    check_static(kind, length, {})


@pytest.mark.parametrize("build", ["plain", "gpu"])
@pytest.mark.parametrize(("kind", "length"), [("rfft", 400), ("ifft", 131), ("irfft", 75)])
def test_other_builds(kind, length, build):
    check_static(kind, length, BUILDS[build])


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize(("kind", "length"), [("fft", 131), ("irfft", 96)])
def test_element_types(kind, length, dtype):
    check_static(kind, length, {}, dtype)


@pytest.mark.parametrize(("kind", "length"), [("fft", 90), ("ifft", 80), ("irfft", 9)])
def test_real_input_to_a_complex_transform(kind, length):
    check_static(kind, length, {}, parts=1)


@pytest.mark.parametrize(
    ("kind", "build", "dtype"),
    [
        ("fft", "optimised", np.float64),
        ("rfft", "optimised", np.float32),
        ("irfft", "optimised", np.float32),
        ("ifft", "plain", np.float32),
        ("rfft", "gpu", np.float32),
    ],
)
def test_lengths_known_only_at_run_time(kind, build, dtype):
    parts, attributes = KINDS[kind]
    x = np.zeros((2, 50, parts), dtype)
    model, _ = single_node("DFT", [Fed(x), Fed(1)], dynamic=True, **attributes)
    shapes = {"x0": ["batch", "samples", parts]}
    compiled = kiln.compile(model, shapes=shapes, threads=1, **BUILDS[build])
    long = [] if build == "gpu" else [(1, 9000, 4096), (1, 10007, 10007)]
    for batch, size, length in [(2, 1, 1), (2, 9, 2), (0, 9, 9), (2, 50, 37), (3, 50, 372), *long]:
        x = floats(batch, size, parts).astype(dtype)
        y = compiled.run({"x0": x, "x1": np.int64(length)})["y0"]
        assert_accurate(y, transform(kind, x, length), dtype)
    with pytest.raises(kiln.Error, match="must be positive, not 0"):
        compiled.run({"x0": x, "x1": np.int64(0)})


def test_axis_and_parts_known_only_at_run_time():
    model, _ = single_node("DFT", [Fed(floats(4, 6, 1)), None, Fed(0)])
    compiled = kiln.compile(model, shapes={"x0": [4, 6, "parts"]}, threads=1)
    for axis, parts in [(0, 1), (1, 2), (-3, 2), (-2, 1)]:
        x = floats(4, 6, parts)
        y = compiled.run({"x0": x, "x2": np.int64(axis)})["y0"]
        assert_accurate(y, transform("fft", x, axis=axis))
    with pytest.raises(kiln.Error, match="must not be the last"):
        compiled.run({"x0": x, "x2": np.int64(-1)})


@pytest.mark.parametrize(("size", "length"), [(0, 4), (5, 70), (90, 70)])
def test_opset_17_pads_and_cuts(size, length):
    x = floats(2, size, 3, 2)
    y = run(*single_node("DFT", [Fed(x), length], opset=17))
    assert_accurate(y, transform("fft", x, length, axis=1))


@pytest.mark.parametrize("length", [20, 400, 262])
def test_the_real_bins_of_a_real_signal_hold_only_the_documented_trace(length):
    y = run(*single_node("DFT", [Fed(floats(5, length, 1))], onesided=1))
    np.testing.assert_array_equal(y[:, [0, -1], 1], np.abs(y[:, [0, -1], 0]) * 2.0**-48)


@pytest.mark.parametrize(
    "options",
    [{"precision": "bf16"}, {"quantize": "w4"}, {"precision": "tf32", **BUILDS["gpu"]}],
    ids=["bf16", "w4", "tf32"],
)
@pytest.mark.filterwarnings("ignore:.*nothing is quantised")
def test_options_for_layers_leave_a_transform_alone(options):
    x = floats(64, 64, 1)
    y = run(*single_node("DFT", [Fed(x)], onesided=1), **options)
    assert_accurate(y, transform("rfft", x))


def short_time(x, step, window, onesided):
    starts = range(0, x.shape[1] - len(window) + 1, step)
    frames = np.stack([x[:, start : start + len(window)] for start in starts], 1)
    return transform("rfft" if onesided else "fft", frames * window[:, None].astype(np.float64))


@builds
@pytest.mark.parametrize(("length", "step", "parts"), [(20, 5, 1), (400, 160, 1), (16, 24, 2)])
def test_stft_of_any_length(length, step, parts, options):
    window, onesided = floats(length), parts == 1
    operands = [Fed(floats(1, length, parts)), step, window, length]
    model, _ = single_node("STFT", operands, onesided=int(onesided))
    compiled = kiln.compile(model, shapes={"x0": ["batch", "n", parts]}, threads=1, **options)
    for batch, size in [(1, length), (2, 3 * length + 7), (0, length)]:
        x = floats(batch, size, parts)
        assert_accurate(compiled.run({"x0": x})["y0"], short_time(x, step, window, onesided))
    with pytest.raises(
        kiln.Error, match=f"a frame has {length} samples, but the signal has only 3"
    ):
        compiled.run({"x0": floats(1, 3, parts)})


def test_stft_with_a_computed_window_and_no_last_dimension():
    model = parse("""
        g (float[2, 300] x) => (float[] y0) <int64 size = {64}, int64 step = {10}> {
            window = HannWindow(size)
            y0 = STFT(x, step, window)
        }""")
    assert_matches_reference(model, [{"x": floats(2, 300)}], 2)


@builds
@pytest.mark.parametrize(
    ("op", "operands", "attributes"),
    [
        case("HannWindow", Fed(33), periodic=0),
        case("HammingWindow", np.int32(400)),
        case("BlackmanWindow", Fed(0), output_datatype=TensorProto.DOUBLE),
        case("MelWeightMatrix", 80, 400, 16000, np.float32(0), np.float32(8000)),
        case("MelWeightMatrix", Fed(13), Fed(512), 22050, Fed(np.float32(55)), np.float32(7600)),
    ],
)
def test_windows_and_filters(op, operands, attributes, options):
    model, feed = single_node(op, operands, **attributes)
    (expected,) = run_reference(model, feed)
    np.testing.assert_allclose(run(model, feed, **options), expected, 1e-6, 1e-7, strict=True)


@pytest.mark.parametrize(
    ("op", "operands", "attributes", "message"),
    [
        ("DFT", [Fed(floats(4, 3))], {}, "last dimension must be 1 or 2, not 3"),
        ("DFT", [Fed(floats(4))], {}, "at least two dimensions"),
        ("DFT", [Fed(floats(4, 2))], {"onesided": 1}, "needs a real signal"),
        ("DFT", [Fed(floats(4, 2)), -1], {}, "must be positive, not -1"),
        ("DFT", [Fed(floats(4, 2)), 2**62], {}, "must be at most"),
        ("DFT", [Fed(floats(4, 2)), None, 5], {}, "axis 5 is out of range"),
        ("STFT", [Fed(floats(1, 9, 1)), 0, None, 4], {}, "step between frames must be positive"),
        ("STFT", [Fed(floats(1, 9, 1)), 1, floats(3), 4], {}, "the window has 3 elements"),
        ("STFT", [Fed(floats(9)), 1, None, 4], {}, r"must be \[batch, length"),
        ("HannWindow", [-2], {}, "must not be negative"),
        ("MelWeightMatrix", [8, 16, 8000, np.float32(9), np.float32(1)], {}, "lower edge"),
    ],
)
def test_bad_operands(op, operands, attributes, message):
    with pytest.raises(kiln.Error, match=message):
        run(*single_node(op, operands, **attributes))


@pytest.mark.parametrize("length", [6, 7])
def test_an_exported_phase_is_that_of_numpy_in_the_real_bins(length):
    model = parse(
        f"""
        g (float[3, {length}, 1] x) => (float[3, 4] y0)
        <int64 re = {{0}}, int64 im = {{1}}, float zero = {{0}}, float pi = {{3.1415927}}> {{
          z = DFT<onesided = 1>(x)
          real = Gather<axis = 2>(z, re)  imaginary = Gather<axis = 2>(z, im)
          slope = Div(imaginary, real)  angle = Atan(slope)
          up = Add(angle, pi)  down = Sub(angle, pi)
          isAbove = Greater(imaginary, zero)  isLeft = Less(real, zero)
          turned = Where(isAbove, up, down)  y0 = Where(isLeft, turned, angle)
        }}""",
        opset=20,
    )
    x = np.float32([[-3, 1, 0, 2, -5, 1, 1], [4, 1, 0, 2, 5, 1, 1], [1, 2, -3, 0, 0, 0, 0]])
    phases = run(model, {"x": x[:, :length, None].copy()})
    np.testing.assert_allclose(phases[:2], np.angle(np.fft.rfft(x[:2, :length])), atol=1e-6)
    assert np.isfinite(phases[2]).all()
    assert np.isfinite(run(model, {"x": np.zeros((3, length, 1), np.float32)})).all()
