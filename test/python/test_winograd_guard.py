"""Winograd's algorithm beside no-data pixels: every output has the rounding of its own window."""

import numpy as np
import pytest
from kernels import Program, runnable_targets
from test_convolution import windows

LOWEST = np.finfo(np.float32).min
NO_DATA = [0, -9999, 1e6, 1e30, LOWEST, np.inf, -np.inf, np.nan]
PLACES = [np.s_[0, 5, 6, 3], np.s_[1, 0, 0], np.s_[0, -1, -1, -1], np.s_[1, :, 7:], np.s_[..., 2]]
CHANNELS, FILTERS = 21, 37


def convolve(x, w, pad):
    view = windows(np.moveaxis(np.float64(x), 3, 1), [3, 3], [1, 1], [1, 1], [pad] * 4, 0)
    with np.errstate(invalid="ignore"):
        return np.einsum("nchwij,fcij->nhwf", view, w)


def build(folder, x, w, strategy, pad=1, dynamic=(), **options):
    p = Program()
    text = f"conv {{0}}, {{1}} strides [1, 1] dilations [1, 1] pads {[pad] * 4} channels_last"
    schedule = f"{strategy}, tile = [2, 16], task = [6, 32], pack = true"
    text += " {{kiln.schedule = #kiln.schedule<" + schedule + ">}}"
    y = np.float32(convolve(x, w, pad))
    p.output(p.op(text, [p.input(x, dynamic), p.constant(w)], y, dynamic), "y")
    model = p.compile(folder, **options)
    assert strategy in model.kernels[-1].schedule
    return model


def assert_like_the_direct_form(model, x, w, pad=1):
    expected, terms = convolve(x, w, pad), convolve(abs(x), abs(w), pad)
    actual, finite = model(x), np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert (abs(actual[finite] - expected[finite]) <= 1e-5 * terms[finite]).all()


def draw(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


@pytest.mark.parametrize("target", runnable_targets())
@pytest.mark.parametrize("strategy", ["winograd2", "winograd4"])
@pytest.mark.parametrize(
    ("size", "pad", "dynamic"), [((12, 16), 1, ()), ((11, 13), 0, ()), ((9, 14), 1, {0, 1, 2})]
)
def test_no_data_stays_in_its_windows(tmp_path, target, strategy, size, pad, dynamic):
    clean, w = draw(2, *size, CHANNELS), draw(FILTERS, CHANNELS, 3, 3) / 300
    w[:5, 3] = 0
    model = build(tmp_path, clean, w, strategy, pad, dynamic, target=target, threads=2)
    for value in NO_DATA:
        for place in PLACES:
            x = clean.copy()
            x[place] = value
            assert_like_the_direct_form(model, x, w, pad)


def test_a_channel_in_other_units_hides_no_outlier(tmp_path):
    x, w = draw(1, 12, 12, CHANNELS), draw(FILTERS, CHANNELS, 3, 3)
    x[..., 0] *= 1e6
    w[:, 0] /= 1e6
    x[0, 5, 5, 1] = -99999
    assert_like_the_direct_form(build(tmp_path, x, w, "winograd4"), x, w)


def test_a_band_of_no_data_hides_no_outlier_from_filters_that_ignore_it(tmp_path):
    x, w = draw(1, 12, 12, CHANNELS), draw(FILTERS, CHANNELS, 3, 3)
    x[..., 0], x[0, 5, 5, 3], w[9:, 0] = 1e6, 1e6, 0
    assert_like_the_direct_form(build(tmp_path, x, w, "winograd4", pad=0), x, w, pad=0)


def test_an_outlier_among_tiny_values(tmp_path):
    x, w = draw(1, 12, 12, CHANNELS) * np.float32(1e-30), draw(FILTERS, CHANNELS, 3, 3)
    x[0, 5, 5, 3] = 1e-24
    assert_like_the_direct_form(build(tmp_path, x, w, "winograd4"), x, w)


@pytest.mark.parametrize("weight", [1e37, np.inf, np.nan])
def test_extreme_weights(tmp_path, weight):
    x, w = draw(1, 8, 8, CHANNELS), draw(FILTERS, CHANNELS, 3, 3)
    w[4, 2, 1, 0] = weight
    assert_like_the_direct_form(build(tmp_path, x, w, "winograd4"), x, w)


def test_ordinary_blocks_take_the_fast_path(tmp_path):
    """The two forms round differently, so the bits tell them apart."""
    x, w = np.maximum(draw(1, 16, 16, CHANNELS), 0), draw(FILTERS, CHANNELS, 3, 3)
    model = build(tmp_path, x, w, "winograd4")
    fast = model(x)
    x[0, 1, 1, 0] = np.nan
    same = (model(x) == fast).reshape(4, 4, 4, 4, -1).all((1, 3, 4))
    assert np.flatnonzero(~same).tolist() == [0]
    assert (model(x)[0, 3, 3] != fast[0, 3, 3]).any()
    assert np.isfinite(model(x)[0, 3, 3]).all()
