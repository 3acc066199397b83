"""What a kernel in Python says when it is wrong, and how it is launched and tuned."""

import re

import numpy as np
import pytest

import kiln
import kiln.language as tl

SCALE = 2


@kiln.jit
def copy(x, y, start, stride, BLOCK: tl.constexpr = 8):
    i = tl.arange(0, BLOCK)
    tl.store(y + i, tl.load(x + start + i * stride) * SCALE)


def zeros(size):
    return np.zeros(size, np.float32)


@pytest.mark.parametrize(
    ("sizes", "start", "stride", "message"),
    [
        ((8, 8), 1, 1, "reads 'x' at element 8, but it has 8"),
        ((8, 8), 3, -1, "reads 'x' at element -4, but it has 8"),
        ((8, 8), 0, 2**30, "reads 'x' at element 7516192768"),
        ((8, 7), 0, 1, "writes 'y' at element 7, but it has 7"),
        ((0, 8), 0, 0, "reads 'x' at element 0, but it has 0"),
    ],
)
def test_an_access_outside_its_tensor_names_the_line(sizes, start, stride, message):
    y = zeros(9)
    with pytest.raises(kiln.Error, match=f"test_jit_errors.py:17: error: copy {message}") as caught:
        copy[(1,)](zeros(sizes[0]) + 1, y[: sizes[1]], start, stride)
    assert "tl.store(y + i" in str(caught.value)
    assert not y.any()


def test_a_loaded_index_is_checked_unless_it_is_masked():
    @kiln.jit
    def mark(y, places, count):
        i = tl.arange(0, 4)
        tl.store(y + tl.load(places + i), 1, i < count)

    y, places = zeros(5), np.int64([4, 1, -(2**40), 5])
    mark[(1,)](y, places, 2)
    assert list(y) == [0, 1, 0, 0, 1]
    with pytest.raises(kiln.Error, match=f"writes 'y' at element {-(2**40)}"):
        mark[(1,)](y, places, 3)


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_an_assertion(device):
    @kiln.jit
    def require(x):
        tl.device_assert(tl.load(x + tl.arange(0, 4)) >= 0, "no debts")

    require[(1,)](zeros(4), device=device)
    with pytest.raises(kiln.Error, match="the assertion failed: no debts"):
        require[(1,)](np.float32([1, 2, -3, 4]), device=device)


@pytest.mark.parametrize(
    ("f", "message"),
    [
        (lambda x: x + tl.arange(0, 8), "cannot broadcast int32[4] with int32[8]"),
        (lambda x: tl.arange(0, 6), "must be powers of two"),
        (lambda x: tl.arange(0, x.sum()), "use a tl.constexpr"),
        (lambda x: tl.dot(x[None, :], x[None, :]), "not int32[1, 4] and int32[1, 4]"),
        (lambda x: tl.exp(x), "exp takes floats, not int32[4]"),
        (lambda x: x[1], "takes a `:` for each axis"),
        (lambda x: tl.sum(x, 1), "there is no axis 1 among 1"),
    ],
)
def test_a_mistake_names_the_line_and_the_shapes(f, message):
    @kiln.jit
    def call(f: tl.constexpr):
        f(tl.arange(0, 4))

    with pytest.raises(kiln.Error, match=rf"errors.py:\d+: error: .*{re.escape(message)}.*\n +f\("):
        call[(1,)](f)


def test_a_variable_keeps_its_type_in_a_loop():
    @kiln.jit
    def drift(n):
        total = 0
        for _ in range(n):
            total += 0.5

    with pytest.raises(
        kiln.Error, match="'total' is a scalar of int32 on one path, and a scalar of"
    ):
        drift[(1,)](3)


def test_bad_launches():
    x = zeros(8)
    frozen = np.broadcast_to(x, 8)
    for grid, arguments, options, message in [
        (4, (x, x, 0, 1), {}, "a grid is a tuple"),
        ((-1,), (x, x, 0, 1), {}, "a grid is a tuple"),
        ((1,), (x, x, 0), {}, "missing its argument 'stride'"),
        ((1,), (x, x, 0, 1), {"block": 8}, "no further argument or option 'block'"),
        ((1,), (x, x, 0, 1), {"stride": 2}, "its argument 'stride' twice"),
        ((1,), (x, np.zeros(33, "u1")[1:].view(x.dtype), 0, 1), {}, "'y' is not aligned"),
        ((1,), (x, {}, 0, 1), {}, "'y' must be a tensor"),
        ((1,), (x, frozen, 0, 1), {}, "'y', which is read-only"),
        ((1,), (x[::-1], x, 0, 1), {}, "none negative"),
        ((1,), (x.astype(">f4"), x, 0, 1), {}, "'x' holds >f4"),
        ((1,), (x, x, 0, 1), {"num_warps": 3}, "num_warps must be a power of two"),
    ]:
        with pytest.raises(kiln.Error, match=message):
            copy[grid](*arguments, **options)
    with pytest.raises(kiln.Error, match="only inside a kernel"):
        copy(x, x, 0, 1)


def test_a_changed_global_compiles_again(monkeypatch):
    x, y = zeros(8) + 1, zeros(8)
    assert copy[(1,)](x, y, 0, 1) is copy[(1,)](x, y, 0, 1)
    monkeypatch.setitem(globals(), "SCALE", 5)
    copy[(1,)](x, y, 0, 1)
    assert list(y) == [5] * 8


def test_a_changed_part_of_a_global_compiles_again():
    settings, table = kiln.Config({}, num_stages=2), {"shift": 1}

    @kiln.jit
    def write(y):
        tl.store(y, settings.num_stages * 10 + table["shift"])

    y = zeros(1)
    assert write[(1,)](y) is write[(1,)](y)
    settings.num_stages = 3
    write[(1,)](y)
    assert y[0] == 31
    table["shift"] = 2
    write[(1,)](y)
    assert y[0] == 32


def test_an_attribute_is_watched_however_it_is_reached():
    class Settings:
        scale = 1

    first, second = Settings(), Settings()

    @kiln.jit
    def get_scale(settings):
        return settings.scale

    @kiln.jit
    def write(y, given: tl.constexpr):
        alias = first
        tl.store(y, get_scale(alias) * 10 + given.scale)

    y = zeros(1)
    assert write[(1,)](y, second) is write[(1,)](y, second)
    for settings, expected in [(first, 21), (second, 22)]:
        settings.scale = 2
        write[(1,)](y, second)
        assert y[0] == expected


def test_a_kernel_shows_its_stages():
    stages = copy.warmup(zeros(8), zeros(8), 0, 1, grid=(1,)).asm
    assert "tile.load" in stages["tile"]
    assert "tile.gather" not in stages["tile"]
    assert "vector" in stages["loops"]
    assert ".entry" in copy[(1,)](zeros(8), zeros(8), 0, 1, device="emulator").asm["ptx"]


def test_tuning_leaves_the_tensors_as_one_launch_does():
    @kiln.autotune([kiln.Config({"BLOCK": size}) for size in (3, 8, 32)], key=["n"])
    @kiln.heuristics({"IS_EVEN": lambda given: given["n"] % given["BLOCK"] == 0})
    @kiln.jit
    def increment(x, n, BLOCK: tl.constexpr, IS_EVEN: tl.constexpr):
        i = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        mask = None if IS_EVEN else i < n
        tl.store(x + i, tl.load(x + i, mask) + 1, mask)

    x = zeros(40)
    increment[lambda given: (kiln.cdiv(40, given["BLOCK"]),)](x, 40)
    assert list(x) == [1] * 40
    assert increment.best_config.kwargs["BLOCK"] in (8, 32)
