"""The instructions, copies and registers of products written in Python, on emulated GPUs."""

import linecache
import re
import subprocess

import numpy as np
import pytest
from jit_support import draw
from ml_dtypes import bfloat16

import kiln
import kiln.language as tl
from examples.kernels.attention import attend

on_both = pytest.mark.parametrize("target", ["sm_80", "sm_90a"])


@kiln.jit
def multiply(
    a, b, c, order, m, n, k, a_strides, b_strides,
    TILE: tl.constexpr, STYLE: tl.constexpr, PRECISION: tl.constexpr,
):  # fmt: skip
    """Each program takes several tiles."""
    across = tl.cdiv(n, TILE[1])
    for tile in range(tl.program_id(0), tl.cdiv(m, TILE[0]) * across, 2):
        top, left = tile // across * TILE[0], tile % across * TILE[1]
        rows, columns = top + tl.arange(0, TILE[0]), left + tl.arange(0, TILE[1])
        sums = tl.zeros(TILE[:2], c.dtype.element_ty)
        if STYLE == "descriptors":
            lhs = tl.make_tensor_descriptor(a, (m, k), a_strides, (TILE[0], TILE[2]))
            rhs = tl.make_tensor_descriptor(b, (n, k), b_strides[::-1], TILE[1:])
            for done in range(0, k, TILE[2]):
                x, y = lhs.load((top, done)), rhs.load((left, done))
                sums = tl.dot(x, y.T, sums, input_precision=PRECISION)
        else:
            steps = tl.arange(0, TILE[2])
            sources = tl.load(order + rows % m) if STYLE == "gathered" else rows % m
            xs = a + sources[:, None] * a_strides[0] + steps[None, :] * a_strides[1]
            ys = b + steps[:, None] * b_strides[0] + (columns % n)[None, :] * b_strides[1]
            for step in range(tl.cdiv(k, TILE[2])):
                exists = steps < k - step * TILE[2]
                x, y = tl.load(xs, mask=exists[None, :]), tl.load(ys, mask=exists[:, None])
                sums += tl.dot(x, y, input_precision=PRECISION)
                xs += TILE[2] * a_strides[1]
                ys += TILE[2] * b_strides[0]
        is_inside = (rows[:, None] < m) & (columns[None, :] < n)
        tl.store(c + rows[:, None] * n + columns[None, :], sums, mask=is_inside)


def draw_whole(*shape, dtype=np.float16):
    """Their products add up exactly."""
    return (draw(*shape, dtype=np.int8) // 8).astype(dtype)


def check_product(a, b, tile, style="pointers", precision=None, **options):
    (m, k), n = a.shape, b.shape[1]
    c = np.zeros((m, n), {"int8": np.int32, "float64": np.float64}.get(a.dtype.name, np.float32))
    order = np.random.default_rng(0).permutation(m)
    strides = [tuple(step // x.itemsize for step in x.strides) for x in (a, b)]
    kernel = multiply[(2,)](
        a, b, c, order, m, n, k, *strides, tile, style, precision, device="emulator", **options
    )
    rows = a[order] if style == "gathered" else a
    np.testing.assert_array_equal(c, rows.astype(float) @ b.astype(float))
    return kernel


def read_ptx(kernel):
    return re.sub(r"[ \t]+", " ", kernel.asm["ptx"])


def check_code(kernel, target, folder):
    """Returns the groups of copies that each step leaves in flight."""
    ptx = read_ptx(kernel)
    hopper = target == "sm_90a"
    assert ("wgmma.mma_async" in ptx, "mma.sync" in ptx) == (hopper, not hopper)
    assert ("cp.async.bulk.tensor" in ptx) == hopper
    (folder / "kernel.ptx").write_text(ptx)
    command = ["ptxas", "-v", f"-arch={target}", "kernel.ptx"]
    report = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True).stderr
    assert " 0 bytes spill stores" in report
    assert "serialized" not in report
    assert sum(line.bank_conflicts for line in kernel.traffic) == 0
    return max(map(int, re.findall(r"cp.async.wait_group (\d+)", ptx)))


def count_reads(kernel):
    """A warp's requests for operands. TMA makes none."""
    return sum(line.global_requests for line in kernel.traffic if "x, y = " in line.text)


@on_both
@pytest.mark.parametrize(("style", "dtype"), [("pointers", np.float16), ("descriptors", bfloat16)])
def test_matmul(tmp_path, target, style, dtype):
    def run(m, n, k):
        a, b = draw_whole(m, k, dtype=dtype), draw_whole(k, n, dtype=dtype)
        return check_product(a, b, (128, 256, 64), style, target=target, num_warps=8)

    run(131, 67, 133)
    assert check_code(run(200, 264, 328), target, tmp_path) == 1
    # Each request moves 16 bytes for each lane.
    requests = 2 * (128 + 256) * 192 * 2 // (32 * 16)
    assert count_reads(run(256, 256, 192)) == (0 if target == "sm_90a" else requests)


@on_both
def test_attention(tmp_path, target):
    q, k, v = draw(3, 2, 200, 64, dtype=np.float16)
    y = np.empty_like(q)
    kernel = attend[(4, 2)](q, k, v, y, 200, 0.125, 64, 64, target=target, device="emulator")
    scores = np.where(np.tri(200), q.astype(float) @ k.astype(float).swapaxes(1, 2) / 8, -np.inf)
    weights = np.exp(scores - scores.max(2, keepdims=True))
    np.testing.assert_allclose(y, weights / weights.sum(2, keepdims=True) @ v, atol=2e-3)
    assert check_code(kernel, target, tmp_path) == 1


@pytest.mark.parametrize(
    ("warps", "stages", "pending"), [(2, 1, 0), (4, 2, 0), (8, 5, 2), (16, 99, 8)]
)
def test_warps_and_stages(warps, stages, pending):
    """The rows of `a` are padded, so only its inner tiles are boxes. Eleven slots fit."""
    a, b = draw_whole(136, 80)[:, :72], draw_whole(264, 72).T
    options = {"target": "sm_90a", "num_warps": warps, "num_stages": stages}
    ptx = read_ptx(check_product(a, b, (64, 256, 32), **options))
    assert f".maxntid {32 * max(warps, 4)}," in ptx
    assert max(map(int, re.findall(r"cp.async.wait_group (\d+)", ptx))) == pending


def test_gathered_rows_are_copied_in_chunks():
    kernel = check_product(draw_whole(64, 128), draw_whole(128, 64), (64, 64, 32), "gathered")
    assert "cp.async.wait_group 1" in read_ptx(kernel)
    (line,) = (line for line in kernel.traffic if "tl.load(xs" in line.text)
    assert line.global_requests == 2 * 64 * 128 * 2 // (32 * 16)


@pytest.mark.parametrize(
    ("dtype", "tile", "precision", "instruction"),
    [
        (np.float32, (32, 32, 16), None, "fma.rn.f32"),
        (np.float32, (32, 32, 16), "tf32", "mma.sync.aligned.m16n8k8.row.col.f32.tf32"),
        (np.float32, (8, 32, 16), "tf32", "fma.rn.f32"),
        (np.float64, (32, 16, 8), None, "fma.rn.f64"),
        (np.float16, (1, 32, 64), None, "fma.rn.f32"),
        (np.float16, (32, 2, 2), None, "fma.rn.f32"),
        (np.float16, (16, 16, 512), None, "mma.sync.aligned.m16n8k16"),
        (np.int8, (32, 32, 32), None, "mma.sync.aligned.m16n8k32.row.col.s32.s8"),
        (np.int8, (16, 16, 16), None, "mad.lo.s32"),
    ],
)
def test_types_and_sizes(dtype, tile, precision, instruction):
    a, b = draw_whole(37, 70, dtype=dtype), draw_whole(70, 35, dtype=dtype)
    ptx = read_ptx(check_product(a, b, tile, precision=precision))
    assert instruction in ptx
    assert ("mma.sync" in ptx) == instruction.startswith("mma")


def test_shared_memory_is_held_no_longer_or_wider_than_needed():
    """sm_89 has room for neither two left operands beside ten slots, nor the sums in f32."""

    @kiln.jit
    def in_parts(a, b, c, n):
        rows, columns, steps = tl.arange(0, 256)[:, None], tl.arange(0, 128), tl.arange(0, 32)
        sums = tl.zeros((256, 128), tl.float32)
        for part in tl.static_range(2):
            lhs = tl.load(a + rows * 64 + part * 32 + steps[None, :])
            for i in range(n):
                places = (i * 64 + part * 32 + steps[:, None]) * 128 + columns[None, :]
                sums = tl.dot(lhs, tl.load(b + places), sums)
        tl.store(c + rows * 128 + columns[None, :], sums)

    a, b, c = draw_whole(256, 64), draw_whole(2, 64, 128), np.empty((256, 128), np.float16)
    kernel = in_parts[(1,)](a, b, c, 2, target="sm_89", device="emulator", num_stages=10)
    np.testing.assert_array_equal(c, (a.astype(float) @ b.sum(0)).astype(np.float16))
    assert read_ptx(kernel).count("cp.async.wait_group 8") == 2


@on_both
def test_operands_through_cast_pointers(target):
    @kiln.jit
    def square(x, y, n):
        places = tl.arange(0, 64)[:, None] * 64 + tl.arange(0, 64)[None, :]
        xs, ys = x.to(tl.pointer_type(tl.float16)), y.to(tl.pointer_type(tl.float16))
        for _ in range(n):
            tl.store(ys + places, tl.dot(tl.load(xs + places % 4000), tl.load(ys + places)))

    x, y = np.eye(64, k=1, dtype=np.float16), draw_whole(64, 64)
    expected = np.linalg.matrix_power(np.resize(x.ravel()[:4000], x.shape), 3) @ y
    square[(1,)](x.view(np.int32), y.view(np.int8), 3, target=target, device="emulator")
    np.testing.assert_array_equal(y, expected)


def test_a_refusal_names_the_line():
    a = draw_whole(8, 8, dtype=np.float32)
    with pytest.raises(
        kiln.Error, match=r"test_jit_gpu.py:(\d+).* bytes of shared memory"
    ) as error:
        check_product(a, a, (128, 128, 512))
    line = int(re.search(r":(\d+)", str(error.value))[1])
    assert "tl.dot" in linecache.getline(__file__, line)
