"""Strassen's algorithm: each result has the rounding of its own terms, whatever lies beside it."""

import numpy as np
import pytest
from kernels import Program, runnable_targets

import kiln

ROWS, DEPTH, COLUMNS = 45, 128, 75
SCHEDULE = "strassen, tile = [2, 16], task = [24, 64], depth = 64, unroll = 8, pack = true"


def draw(*shape, seed=0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32)


def multiply(x, w):
    with np.errstate(invalid="ignore"):
        return np.einsum("mk,kn->mn", np.float64(x), np.float64(w))


def build(folder, w, rows=None, schedule=SCHEDULE + ", prefetch = true", **options):
    p, dynamic = Program(), () if rows else {0}
    x = p.input(draw(rows or 1, len(w)), dynamic)
    text = "matmul {0}, {1}" + (" {{kiln.schedule = #kiln.schedule<" + schedule + ">}}") * bool(
        schedule
    )
    p.output(p.op(text, [x, p.constant(w)], x.data @ draw(*w.shape), dynamic), "y")
    return p.compile(folder, **options)


def assert_like_the_direct_form(model, x, w):
    expected, terms = multiply(x, w), multiply(abs(x), abs(w))
    actual, finite = model(x), np.isfinite(expected)
    np.testing.assert_array_equal(actual[~finite], expected[~finite])
    assert (abs(actual[finite] - expected[finite]) <= 3e-6 * terms[finite]).all()


def takes_seven_products(folder, x, w):
    """The eight add up as the direct form does, in halves of each step."""
    eight = build(folder, w)(np.vstack([x[:11], np.full((1, DEPTH), np.nan, np.float32)]))
    return not np.array_equal(build(folder, w)(x[:12])[:11], eight[:11], equal_nan=True)


@pytest.mark.parametrize("target", runnable_targets())
def test_any_number_of_rows(tmp_path, target):
    w = draw(DEPTH, COLUMNS, seed=1)
    model = build(tmp_path, w, target=target, threads=2)
    for rows in [*range(28), 47, 49, 101]:
        assert_like_the_direct_form(model, draw(rows, DEPTH), w)


@pytest.mark.parametrize("rows", [None, ROWS])
def test_no_row_affects_another(tmp_path, rows):
    w = draw(DEPTH, COLUMNS, seed=1)
    model = build(tmp_path, w, rows)
    for factor in [0, 1e-35, 1e-20, 1e-9, 1e9, 1e20, 1e35, np.inf, np.nan]:
        for place in [np.s_[0], np.s_[-1], np.s_[::2], np.s_[13, 5], np.s_[:, -1], np.s_[7, 3:]]:
            x = draw(ROWS, DEPTH)
            x[place] *= factor
            assert_like_the_direct_form(model, x, w)


def test_one_hot_rows_are_exact(tmp_path):
    w = draw(DEPTH, COLUMNS, seed=1)
    np.testing.assert_array_equal(build(tmp_path, w)(np.eye(DEPTH, dtype=np.float32)), w)


@pytest.mark.parametrize(
    ("place", "factor"),
    [
        (np.s_[:, 20], 1e6),
        (np.s_[:, 3], 0),
        (np.s_[:40], 1e-6),
        (np.s_[:20, 9], 0),
        (np.s_[:64, 30:], 0.02),
        (np.s_[5, 5], np.inf),
        (np.s_[-1, -1], np.nan),
        (np.s_[:], 1e36),
    ],
)
def test_uneven_weights_take_the_eight_products(tmp_path, place, factor):
    x, w = draw(ROWS, DEPTH), draw(DEPTH, COLUMNS, seed=1)
    w[place] *= factor
    x[:, :20] *= 1e6 if factor < 1 else 1
    assert_like_the_direct_form(build(tmp_path, w), x, w)
    assert not takes_seven_products(tmp_path, x, w)


def test_rows_of_any_size_take_the_seven(tmp_path):
    x = draw(12, DEPTH) * np.float32(10.0 ** np.arange(-12, 12, 2))[:, None]
    x[4] = 0
    assert takes_seven_products(tmp_path, x, draw(DEPTH, COLUMNS, seed=1))


def test_large_even_products_choose_it(tmp_path):
    x, w = draw(130, 768), draw(768, 768, seed=1)

    def get_schedule(weights, rows=130, **options):
        return build(tmp_path, weights, rows, "", **options).kernels[0].schedule

    assert "strassen" in get_schedule(w)
    assert_like_the_direct_form(build(tmp_path, w, 130, ""), x, w)
    assert "strassen" not in get_schedule(w, winograd=False)
    assert "strassen" not in get_schedule(w, rows=None)
    assert "strassen" not in get_schedule(np.triu(w))


@pytest.mark.parametrize(
    ("depth", "schedule", "message"),
    [
        (DEPTH + 8, SCHEDULE, "a multiple of twice `unroll`"),
        (DEPTH, SCHEDULE.replace("64]", "48]"), "an even number of rows, and of panels"),
    ],
)
def test_an_illegal_schedule_is_refused(tmp_path, depth, schedule, message):
    with pytest.raises(kiln.Error, match=message):
        build(tmp_path, draw(depth, COLUMNS), schedule=schedule)
