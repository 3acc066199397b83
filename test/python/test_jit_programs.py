"""Whole kernels in Python: their loops, branches, addresses and atomics."""

import numpy as np
import pytest
from jit_support import draw, each_device  # noqa: F401

import kiln
import kiln.language as tl


@kiln.jit
def add(x, y, z, n, BLOCK: tl.constexpr = 64):
    i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    total = tl.load(x + i, i < n)
    if y is not None:
        total += tl.load(y + i, i < n)
    tl.store(z + i, total, i < n)


@pytest.mark.parametrize("n", [0, 1, 64, 1000])
def test_only_the_masked_elements_are_written(n):
    x, y, z = draw(3, 1100)
    expected = np.r_[x[:n] + y[:n], z[n:]]
    add[(kiln.cdiv(n, 64) + 1,)](x[:n], y[:n], z, n)
    np.testing.assert_array_equal(z, expected)


def test_a_tensor_may_be_both_read_and_written():
    x = draw(200)
    expected = np.r_[x[:100] + x[100:], x[100:]]
    add[(2,)](x, x[100:], x[:100], 100)
    np.testing.assert_array_equal(x, expected)
    add[(2,)](x[:100], None, x[100:], 100)
    np.testing.assert_array_equal(x, np.tile(expected[:100], 2))


def test_every_axis_of_the_grid():
    @kiln.jit
    def number(y):
        i, j, k = tl.program_id(0), tl.program_id(1), tl.program_id(2)
        tl.store(y + (i * tl.num_programs(1) + j) * tl.num_programs(2) + k, 100 * i + 10 * j + k)

    y = np.zeros((2, 3, 4), np.int32)
    number[2, 3, 4](y)
    np.testing.assert_array_equal(y, np.tensordot([100, 10, 1], np.indices(y.shape), 1))


def test_scalars_keep_their_values():
    @kiln.jit
    def keep(integers, floats, a, b, c, d, e):
        for i in tl.static_range(4):
            tl.store(integers + i, (a, b, c, d)[i])
        tl.store(floats, e)

    for *numbers, real in [(-5, 2**40, -(2**63), True, -0.1), (1, 2**31, 0, False, float("inf"))]:
        integers, floats = np.zeros(4, np.int64), np.zeros(1, np.float32)
        keep[(1,)](integers, floats, *numbers, real)
        assert (list(integers), floats[0]) == (numbers, np.float32(real))


@kiln.jit
def count_collatz_steps(n):
    if n <= 1:
        return 0
    steps = 0
    while n != 1:
        n = 3 * n + 1 if n % 2 else n // 2
        steps += 1
    return steps


def test_while_and_early_return():
    @kiln.jit
    def count(y):
        if tl.program_id(0) == 4:
            return
        tl.store(y + tl.program_id(0), count_collatz_steps(tl.program_id(0)))

    y = np.full(8, -1, np.int32)
    count[(8,)](y)
    assert list(y) == [0, 0, 1, 7, -1, 5, 8, 16]


def test_while_carries_a_tile():
    @kiln.jit
    def halve(x):
        values = tl.load(x + tl.arange(0, 4))
        while tl.max(values) > 10 and tl.min(values) >= 0:
            values /= 2
        tl.store(x + tl.arange(0, 4), values)

    x = np.float32([8, 64, 0, 32])
    halve[(1,)](x)
    assert list(x) == [1, 8, 0, 4]


def test_a_range_of_any_step():
    @kiln.jit
    def add_up(y, start, stop, step):
        pair = (0, 0)
        for i in range(start, stop, step):
            pair = (pair[0] * 3 + i, pair[1] + 1)
        tl.store(y + tl.arange(0, 2), tl.join(*pair))

    for bounds in [(2, 11, 3), (9, -4, -5), (5, 5, 2), (0, 4, 1), (7, 3, 2)]:
        y, steps = np.zeros(2, np.int32), range(*bounds)
        add_up[(1,)](y, *bounds)
        assert list(y) == [np.polyval(steps, 3), len(steps)]


INDICES = {
    "reversed": lambda i, n: n - 1 - i,
    "wrapped": lambda i, n: (i + 7) % n,
    "halved": lambda i, n: i // 2,
    "squared": lambda i, n: i * i % n,
}
MASKS = {
    "below": lambda i, n: i < n,
    "between": lambda i, n: (i >= 5) & (i <= n - 3),
    "odd": lambda i, n: (i % 2 == 1) & (n > i),
    "by_threes": lambda i, n: 3 * i + 1 < n,
}


@kiln.jit
def pick(x, y, n, index: tl.constexpr, mask: tl.constexpr):
    i = tl.program_id(0) * 16 + tl.arange(0, 16)
    tl.store(y + i, tl.load(x + index(i, n), mask(i, n), other=-1))


@pytest.mark.parametrize("mask", MASKS)
@pytest.mark.parametrize("index", INDICES)
def test_any_offsets_under_any_mask(index, mask):
    x, y, i = draw(41), draw(64), np.arange(64)
    pick[(4,)](x, y, 41, INDICES[index], MASKS[mask])
    expected = np.where(MASKS[mask](i, 41), x.take(INDICES[index](i, 41), mode="clip"), -1)
    np.testing.assert_array_equal(y, expected)


def test_a_bound_at_the_end_of_int64():
    @kiln.jit
    def take(x, y, start, bound, BLOCK: tl.constexpr):
        i = tl.arange(0, BLOCK.value)
        tl.store(y + i, tl.load(x + i, i + start <= bound))

    x, y = draw(2, 8)
    for start, bound, count in [(-5, 2**63 - 1, 8), (5, -(2**63), 0), (2**63 - 9, 2**63 - 7, 3)]:
        take[(1,)](x, y, start, bound, 8)
        np.testing.assert_array_equal(y, x * (np.arange(8) < count))


def test_rows_that_a_table_names():
    @kiln.jit
    def embed(table, tokens, y, count):
        rows, columns = tl.arange(0, 8), tl.arange(0, 16)[None, :]
        chosen = tl.load(tokens + rows, rows < count)[:, None]
        tl.store(y + rows[:, None] * 16 + columns, tl.load(table + chosen * 16 + columns))

    table, y = draw(30, 16), draw(8, 16)
    embed[(1,)](table, np.int64([29, 3, 3, 17, 1]), y, 5)
    np.testing.assert_array_equal(y, table[[29, 3, 3, 17, 1, 0, 0, 0]])


def test_descriptors_and_block_pointers():
    @kiln.jit
    def transpose(x, y, m, n):
        source = tl.make_tensor_descriptor(x, [m, n], [n, 1], [8, 16])
        target = tl.make_block_ptr(y, (n, m), (m, 1), (0, tl.program_id(0) * 8), (16, 8), (1, 0))
        for column in range(0, n, 16):
            tl.store(target, source.load([tl.program_id(0) * 8, column]).T, boundary_check=(0, 1))
            target = tl.advance(target, (16, 0))

    x, y = draw(19, 37), draw(37, 19)
    transpose[(3,)](x, y, 19, 37)
    np.testing.assert_array_equal(y, x.T)


@pytest.mark.parametrize("dtype", [np.int32, np.int64, np.float32])
def test_atomics(dtype):
    @kiln.jit
    def tally(bins, values, sums, peaks, n):
        i = tl.program_id(0) * 32 + tl.arange(0, 32)
        place, value = tl.load(bins + i, i < n), tl.load(values + i, i < n)
        tl.atomic_add(sums + place, value, i < n)
        tl.atomic_max(peaks + place, value, i < n)

    bins, values = draw(999, dtype=np.uint8) % 7, draw(999, dtype=np.int8).astype(dtype) - 50
    sums, peaks = np.zeros(7, dtype), np.full(7, -200, dtype)
    tally[(32,)](bins, values, sums, peaks, 999)
    np.testing.assert_array_equal(sums, np.bincount(bins, values))
    np.testing.assert_array_equal(peaks, [values[bins == i].max() for i in range(7)])


def test_a_lock_and_a_ticket():
    @kiln.jit
    def take_turns(lock, counter, total, order):
        tl.store(order + tl.atomic_add(counter, 1), tl.program_id(0))
        while tl.atomic_cas(lock, 0, 1) == 1:
            pass
        tl.store(total + tl.arange(0, 4), tl.load(total + tl.arange(0, 4)) + tl.program_id(0))
        tl.atomic_xchg(lock, 0)

    lock, counter, total, order = (np.zeros(size, np.int32) for size in (1, 1, 4, 100))
    take_turns[(100,)](lock, counter, total, order)
    assert (lock[0], counter[0], *total) == (0, 100, *[4950] * 4)
    assert sorted(order) == list(range(100))


def test_a_descriptor_takes_rows_by_their_numbers():
    @kiln.jit
    def move(x, y, numbers):
        rows = tl.load(numbers + tl.arange(0, 4))
        source = tl.make_tensor_descriptor(x, [3, 6], [6, 1], [1, 4])
        block = source.gather(rows, 4)
        tl.static_assert(block.shape == [4] + source.block_shape[1:])  # noqa: RUF005
        tl.make_tensor_descriptor(y, [4, 4], [4, 1], [1, 4]).scatter(block + 1, rows, 0)

    x, y = draw(3, 6), np.zeros((4, 4), np.float32)
    move[(1,)](x, y, np.int32([2, -1, 3, 0]))
    np.testing.assert_array_equal(
        y, (np.pad(x[:, 4:], [(0, 1), (0, 2)]) + 1) * [[1], [0], [1], [1]]
    )


def test_a_counter_that_was_defined_before_its_loop_keeps_its_last_value():
    @kiln.jit
    def count(y, n):
        i = -1
        for i in range(n):  # noqa: B007
            pass
        tl.store(y, i)

    y = np.zeros(1, np.int32)
    for n in (0, 4):
        count[(1,)](y, n)
        assert y[0] == n - 1


def test_an_annotation_gives_a_scalar_its_type():
    @kiln.jit
    def keep(integers, doubles, n: tl.int64, x: "tl.float64"):
        tl.store(integers, n * n)
        if (half := x / 2) < 0:
            tl.store(doubles, half)

    integers, doubles = np.zeros(1, np.int64), np.zeros(1)
    for x in (-0.1, -0.3):
        keep[(1,)](integers, doubles, 2**20, x)
        assert (integers[0], doubles[0]) == (2**40, x / 2)


def test_launches_that_look_alike_get_their_own_code():
    @kiln.jit
    def write(y, x, factor: tl.constexpr):
        tl.store(y, x * factor // 2 if isinstance(factor, int) else 1 / (x * factor))

    y = np.zeros(1, np.float32)
    cases = [
        (3, 1, 1),
        (3, 1.0, 1 / 3),
        (1, 0.0, np.inf),
        (1, -0.0, -np.inf),
    ]
    for x, factor, expected in cases * 2:
        write[(1,)](y, x, factor)
        assert y[0] == np.float32(expected)


def test_operands_are_not_kept_from_one_launch_to_the_next():
    """Programs share tiles of `b`, of which there are more than a thread keeps."""

    @kiln.jit
    def multiply(a, b, y, steps, WRITES: tl.constexpr):
        square = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        sums = tl.zeros((32, 32), tl.float32)
        for step in range(steps):
            lhs = tl.load(a + tl.program_id(0) * 1024 + square)
            sums += tl.dot(lhs, tl.load(b + (tl.program_id(0) // 4 + step) * 1024 + square))
        tl.store(y + tl.program_id(0) * 1024 + square, sums)
        if WRITES:
            tl.store(b + square, tl.load(b + square) + 1)

    a, b = (draw(n, 32, 32, dtype=np.int8).astype(np.float32) // 9 for n in (12, 302))
    y = np.zeros_like(a)
    for _ in range(2):
        b[:] = b[::-1]
        multiply[(12,)](a, b, y, 300, False, device="cpu")
        np.testing.assert_array_equal(y, [a[i] @ b[i // 4 :][:300].sum(0) for i in range(12)])
    expected = [a[i] @ (b[0] + i) for i in range(4)]
    multiply[(4,)](a, b, y, 1, True, device="cpu", threads=1)
    np.testing.assert_array_equal(y[:4], expected)
