"""Pointers of kernels in Python that change their type or their argument, or come from integers."""

import numpy as np
import pytest
from jit_support import draw, each_device  # noqa: F401

import kiln
import kiln.language as tl


def test_a_pointer_of_another_type():
    @kiln.jit
    def mix(x, y, skipped):
        i = tl.arange(0, 8)
        tl.store(x + i, tl.load(x + i) + 1)
        tl.store(y + i, tl.load((x + skipped).to(tl.pointer_type(tl.int16)) + i))
        tl.store(y.to(tl.pointer_type(tl.int64)) + 4, tl.load(x.to(tl.pointer_type(tl.int64))))

    x, y = draw(8), np.zeros(10, np.int32)
    expected = x + 1
    mix[(1,)](x, y, 3)
    np.testing.assert_array_equal(y, np.r_[expected.view(np.int16)[6:14], expected.view("i4")[:2]])


def test_a_cast_pointer_is_checked(each_device):  # noqa: F811
    @kiln.jit
    def read(x, y, skipped):
        tl.store(y, tl.load((x + skipped).to(tl.pointer_type(tl.int32))))

    x, y = np.arange(10, dtype=np.uint8), np.zeros(1, np.int32)
    read[(1,)](x, y, 4, device="cpu")
    assert y[0] == 0x07060504
    with pytest.raises(kiln.Error, match="must be a multiple of 4 bytes"):
        read[(1,)](x, y, 2, device="cpu")
    with pytest.raises(kiln.Error, match="reads 'x' at element 11, but it has 10"):
        read[(1,)](x, y, 8, device="cpu")


def test_one_variable_for_several_arguments():
    @kiln.jit
    def route(a, b, c, y, z, turns):
        i = tl.arange(0, 4)
        source, spare = a, b
        for _ in range(turns):
            source, spare = spare, source
        target = y + 4
        if tl.program_id(0) == 1:
            target = z
        tl.store(target + i, tl.load(tl.where(i < 3, source + i, c)[None, :]).reshape(4))

    a, b, c = draw(3, 4)
    for turns, source in [(2, a), (3, b)]:
        y, z = np.zeros((2, 8), np.float32)
        route[(2,)](a, b, c[:1], y, z, turns)
        np.testing.assert_array_equal(y, np.r_[0, 0, 0, 0, source[:3], c[0]])
        np.testing.assert_array_equal(z, np.roll(y, 4))


@kiln.jit
def add_through_table(table, y, where):
    i = tl.arange(0, 4)
    tl.store(y + i, 1.0)
    row = tl.load(table + tl.program_id(0)).to(tl.pointer_type(tl.float32))
    tl.store(row + i, tl.load(row + i) * 2)
    tl.store(y + i, tl.load(y + i) + 1)
    tl.store(where, (y + 1).to(tl.int64))


def test_addresses_in_a_table(each_device):  # noqa: F811
    y, where = np.zeros(4, np.float32), np.zeros(1, np.int64)
    table = np.array([y.ctypes.data])
    if each_device != "cpu":
        with pytest.raises(kiln.Error, match=r"pointers.py:\d+: .* only in a launch on a CPU"):
            add_through_table[(1,)](table, y, where)
        return
    add_through_table[(1,)](table, y, where)
    assert (list(y), where[0]) == ([3] * 4, y.ctypes.data + 4)
    with pytest.raises(kiln.Error, match="reads memory at a null address"):
        add_through_table[(1,)](table * 0, y, where)


def test_overlapping_arguments_of_two_types():
    @kiln.jit
    def negate(floats, bits):
        i = tl.arange(0, 4)
        tl.store(bits + i, tl.load(bits + i) ^ 0x80000000)
        tl.store(floats + i, tl.load(floats + i) * 2)

    x = np.arange(5, dtype=np.float32)
    negate[(1,)](x, x[1:].view(np.uint32), device="cpu")
    assert list(x) == [0, -2, -4, -6, -4]


@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_atomics_on_the_bits_of_floats(dtype):
    @kiln.jit
    def update(sums, slots):
        tl.atomic_add(sums + tl.arange(0, 8) % 3, 0.5)
        if tl.atomic_cas(slots, 1.5, tl.program_id(0) + 2.0) == 1.5:
            tl.store(slots + 1, tl.program_id(0) + 2.0)

    sums, slots = np.zeros(3, dtype), np.array([1.5, 0], dtype)
    update[(20,)](sums, slots)
    assert list(sums) == [30, 30, 20]
    assert slots[0] == slots[1] >= 2
