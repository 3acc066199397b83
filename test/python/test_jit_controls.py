"""Buffers, asynchronous copies, pipelined loops and layouts, in kernels written in Python."""

import numpy as np
import pytest
from jit_support import draw, each_device  # noqa: F401

import kiln
import kiln.language as tl


@kiln.jit
def by_hand(a, b, c, k, ALLOC: tl.constexpr, STAGES: tl.constexpr):
    """A ring of its own, over `a` of [64, k] and `b` of [k, 32]."""
    rows, steps, columns = tl.arange(0, 64)[:, None], tl.arange(0, 32), tl.arange(0, 32)[None, :]
    lhs = ALLOC((64, 32), tl.float16, slots=STAGES)
    rhs = ALLOC((32, 32), tl.float16, slots=STAGES)
    sums = tl.zeros((64, 32), tl.float32)
    for step in range(1 - STAGES, tl.cdiv(k, 32)):
        ahead = step + STAGES - 1
        depth = ahead * 32 + steps
        tl.copy_async(lhs[ahead], a + rows * k + depth[None, :], mask=depth[None, :] < k)
        tl.copy_async(rhs[ahead], b + depth[:, None] * 32 + columns, mask=depth[:, None] < k)
        tl.wait_copies(2 * (STAGES - 1))
        if step >= 0:
            sums = tl.dot(lhs[step].load(), rhs[step].load(), sums)
    tl.store(c + rows * 32 + columns, sums)


@kiln.jit
def staged(a, b, c, k, ALLOC: tl.constexpr, STAGES: tl.constexpr):
    """The same with one slot, and a loop that makes the ring."""
    left = tl.make_tensor_descriptor(a, (64, k), (k, 1), (64, 32))
    right = tl.make_tensor_descriptor(b, (k, 32), (32, 1), (32, 32))
    lhs, rhs = ALLOC((64, 32), tl.float16), ALLOC((32, 32), tl.float16)
    sums = tl.zeros((64, 32), tl.float32)
    for depth in tl.range(0, k, 32, num_stages=STAGES):
        tl.copy_async(lhs, left, offsets=(0, depth))
        tl.copy_async(rhs, right, offsets=(depth, 0))
        tl.wait_copies()
        sums = tl.dot(lhs.load(), rhs.load(), sums)
    tl.store(c + tl.arange(0, 64)[:, None] * 32 + tl.arange(0, 32)[None, :], sums)


@pytest.mark.parametrize("kernel", [by_hand, staged])
@pytest.mark.parametrize(
    ("alloc", "stages", "target"),
    [(tl.alloc_shared, 3, "sm_90a"), (tl.alloc_shared, 2, "sm_80"), (tl.alloc_scratch, 2, "sm_80")],
)
def test_products_of_buffers(each_device, kernel, alloc, stages, target):  # noqa: F811
    options = {"target": target} if each_device == "emulator" else {}
    for k in 168, 45, 0:
        a, b = (draw(*shape, dtype=np.int8).astype(np.float16) for shape in ((64, k), (k, 32)))
        c = np.full((64, 32), np.nan, np.float32)
        compiled = kernel[(1,)](a, b, c, k, alloc, stages, **options)
        np.testing.assert_array_equal(c, a.astype(np.float32) @ b.astype(np.float32))
    if options and alloc is tl.alloc_shared:
        pending = 2 * (stages - 1) if kernel is by_hand else stages - 2
        assert f"cp.async.wait_group {pending};" in " ".join(compiled.asm["ptx"].split())


def test_a_pipelined_loop_without_a_product(each_device):  # noqa: F811
    @kiln.jit
    def add_rows(x, y, rows):
        row, total = tl.alloc_shared((256,), tl.float32), tl.zeros((256,), tl.float32)
        for _ in tl.range(rows, num_stages=4):
            tl.copy_async(row, x + tl.arange(0, 256))
            tl.wait_copies()
            total += row.load()
            x += 256
        tl.store(y + tl.arange(0, 256), total)

    x, y = draw(9, 256, dtype=np.int8).astype(np.float32), np.empty(256, np.float32)
    compiled = add_rows[(1,)](x, y, 9)
    np.testing.assert_array_equal(y, x.sum(0))
    assert each_device == "cpu" or "cp.async.wait_group 2;" in " ".join(compiled.asm["ptx"].split())


@pytest.mark.parametrize("alloc", [tl.alloc_shared, tl.alloc_scratch])
@pytest.mark.parametrize("dtype", [np.int8, np.float16, np.int64])
def test_a_load_keeps_its_value_when_the_buffer_changes(alloc, dtype):
    @kiln.jit
    def shuffle(x, y, rounds, ALLOC: tl.constexpr):
        places = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        held = ALLOC((32, 32), x.dtype.element_ty, slots=3)
        held[-1].store(tl.load(x + places))
        first = held[2].load()
        for i in range(rounds):
            held[i - 4].store(held[i + 2].load().T + 1)
            held[i].store(held[i - 1].load().T)
        tl.store(y + places, held[rounds - 1].load() - first.T)

    x = draw(32, 32, dtype=np.int8).astype(dtype)
    y = np.empty_like(x)
    shuffle[(1,)](x, y, 4, alloc)
    np.testing.assert_array_equal(y, x + 4 - x.T)


def test_a_buffer_outlasts_the_step_that_fills_it():
    @kiln.jit
    def remember(x, y):
        places = tl.arange(0, 32)[:, None] * 32 + tl.arange(0, 32)[None, :]
        held = tl.alloc_shared((32, 32), tl.float32)
        for i in range(3):
            if i == 0:
                tl.copy_async(held, x + places, mask=places % 3 != 0, other=7)
                tl.wait_copies()
            # This transposition takes shared memory too.
            tl.store(y + i * 1024 + places, (held.load() + tl.sum(held.load(), 1)[:, None]).T)

    x, y = draw(32, 32, dtype=np.int8).astype(np.float32), np.empty((3, 32, 32), np.float32)
    remember[(1,)](x, y)
    kept = np.where(np.arange(1024).reshape(32, 32) % 3 != 0, x, 7)
    np.testing.assert_array_equal(y, [(kept + kept.sum(1, keepdims=True)).T] * 3)


@kiln.jit
def arranged(x, y, ELEMENTS: tl.constexpr, LANES: tl.constexpr, WARPS: tl.constexpr):
    places = tl.arange(0, 16)[:, None] * 64 + tl.arange(0, 64)[None, :]
    values = tl.with_layout(tl.load(x + places), ELEMENTS, LANES, WARPS)
    tl.store(y + places, values - tl.with_layout(tl.max(values, 1), (1,), (32,), (4,))[:, None])


@pytest.mark.parametrize(
    ("layout", "shuffles"),
    [
        (((1, 4), (4, 8), (4, 1)), 3),
        (((1, 64), (32, 1), (4, 1)), 0),
        (((2, 1), (1, 32), (2, 2)), 40),
    ],
)
def test_layouts(each_device, layout, shuffles):  # noqa: F811
    x = draw(16, 64, dtype=np.int32)
    y = np.empty_like(x)
    compiled = arranged[(1,)](x, y, *layout)
    np.testing.assert_array_equal(y, x - x.max(1, keepdims=True))
    # Each bit of a lane along a row is one shuffle, for each row that a thread has.
    assert each_device == "cpu" or compiled.asm["ptx"].count("shfl.sync") == shuffles


@pytest.mark.parametrize(
    ("misuse", "message"),
    [
        (lambda x: tl.alloc_shared((3, 4), tl.float32), "must be powers of two"),
        (lambda x: tl.alloc_shared((4,), "float32"), "a buffer holds numbers"),
        (lambda x: tl.alloc_scratch((4,), tl.float32, slots=0), "needs an axis, a slot"),
        (lambda x: tl.alloc_shared((4,), tl.int8, slots=2).load(), "has 2 slots; choose one"),
        (lambda x: tl.alloc_shared((4,), tl.int8)[tl.arange(0, 2)], "one scalar integer"),
        (lambda x: tl.alloc_shared((4,), tl.int8).store(tl.arange(0, 8)), "cannot broadcast"),
        (lambda x: tl.copy_async(x, x), "a copy goes to a buffer"),
        (
            lambda x: tl.copy_async(tl.alloc_shared((4,), tl.int8), x + tl.arange(0, 4)),
            r"cannot copy \w+32\[4\] to a buffer of int8\[4\]",
        ),
        (lambda x: tl.wait_copies(-1), "from 0 to 63 copies"),
        (lambda x: tl.range(4, num_stages=tl.program_id(0)), "num_stages must be a constant"),
        (lambda x: tl.with_layout(tl.arange(0, 4), (1,), (16,), (4,)), "a warp has 32 lanes"),
        (lambda x: tl.with_layout(tl.arange(0, 4), (1, 1), (32,), (4,)), "`elements` needs"),
    ],
)
def test_misuse_names_its_line(misuse, message):
    @kiln.jit
    def kernel(x):
        misuse(x)

    with pytest.raises(kiln.Error, match=rf"controls.py:\d+: error: .*{message}.*\n +misuse\(x\)"):
        kernel[(1,)](np.zeros(4, np.float32))


def test_what_only_a_gpu_refuses():
    @kiln.jit
    def large(x):
        held = tl.alloc_shared((256, 64), tl.float32, slots=4)
        held[0].store(1)
        tl.store(x, tl.sum(held[0].load()))

    @kiln.jit
    def hasty(x, y):
        held = tl.alloc_shared((128,), tl.float32)
        tl.copy_async(held, x + tl.arange(0, 128))
        tl.store(y + tl.arange(0, 128), held.load())

    x, y = np.zeros((2, 1024), np.float32)
    with tl.launch_options(device="emulator"):
        with pytest.raises(
            kiln.Error, match=r"controls.py:\d+.* needs 26\d+ bytes of shared memory"
        ):
            large[(1,)](x)
        with pytest.raises(
            kiln.Error, match=r"controls.py:\d+.* has 8 warps, but this layout has 4"
        ):
            arranged[(1,)](x, y, (1, 4), (4, 8), (4, 1), num_warps=8)
        with pytest.raises(kiln.Error, match="missing wait"):
            hasty[(1,)](x, y)
