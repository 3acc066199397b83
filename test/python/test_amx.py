"""Intel's AMX against NumPy, bit for bit. A CPU that lacks it runs it spelled out."""

import itertools
import json
import re
import subprocess
import sys

import numpy as np
import pytest
from checkout import shell_environment
from emulation import can_run, run_on
from kernels import Program
from test_integer_kernels import KILN, conv, draw, draw_weights, grouped, matmul, schedules

import kiln

AMX = "sapphirerapids"
TILES = [(16, 16), (16, 32), (16, 48), (32, 16), (32, 32), (48, 16)]


def amx(tile=(32, 32), tiles=(2, 2), more=""):
    task = [side * count for side, count in zip(tile, tiles, strict=True)]
    return (
        f"tile = {list(tile)}, task = {task}, depth = 64, pack = true, prefetch = true, "
        f"instruction = amx, bits = 8{more}"
    )


def product(p, m, k, n, schedule=None, lhs="u8", rhs="s8", dynamic=()):
    x = p.input(draw(p, lhs, m + 2, k)[:m], dynamic)
    w = p.constant(draw_weights(Program(), rhs, k, n))
    p.output(matmul(p, x, w, dynamic, schedule), f"{lhs} {rhs} {m}x{k}x{n} {schedule}")
    return p


def test_every_sign_and_tile(tmp_path):
    p = Program()
    signs = itertools.cycle(itertools.product(["u8", "s8"], repeat=2))
    for tile in TILES:
        for m, k, n in [(1, 1, 2), (17, 64, 16), (33, 65, 49), (100, 259, 133), (64, 128, 96)]:
            for more in ["", ", outer = columns, unroll = 2"]:
                product(p, m, k, n, amx(tile, more=more), *next(signs))
        next(signs)
    assert all("amx" in schedule for schedule in schedules(run_on(AMX, p, tmp_path, threads=2)))


def test_one_build_serves_any_number_of_rows(tmp_path):
    def program(rows):
        p = Program(rows)
        for schedule in [None, amx(), amx((48, 16), (1, 3), ", outer = columns")]:
            product(p, rows, 200, 75, schedule, dynamic={0})
        return p

    model = run_on(AMX, program(1), tmp_path, threads=2)
    assert all("amx" in schedule for schedule in schedules(model))
    for rows in [*range(70), 95, 97, 3001]:
        program(rows).check(model)


def test_convolutions_choose_it(tmp_path):
    p = Program()
    for channels, filters, window, groups, options in [
        (3, 64, 7, 1, {"strides": [2, 2], "pads": [3, 3, 3, 3]}),
        (37, 50, 3, 1, {"pads": [1, 1, 1, 1]}),
        (128, 40, 1, 1, {"strides": [2, 1]}),
        (64, 70, 2, 2, {"dilations": [2, 3], "pads": [0, 2, 1, 0]}),
    ]:
        x = p.input(draw(p, "u8", 3, 13, 11, channels))
        w = p.constant(draw(p, "s8", filters, channels // groups, window, window))
        p.output(conv(p, x, w, 117, groups, **options), f"{channels} {options}")
    assert all("amx" in schedule for schedule in schedules(run_on(AMX, p, tmp_path)))


def test_weights_with_scales_choose_it_for_many_rows(tmp_path):
    p = Program()
    sizes = itertools.cycle([(64, 4, 32), (47, 3, 128), (96, 1, 120), (127, 5, 32)])
    parameters = itertools.cycle(["ab", "abz", "a", "bz", "abz"])
    for index, kinds in enumerate(itertools.product(["s8", "u8"], ["s4", "u4", "s8", "u8", "s2"])):
        grouped(p, *kinds, *next(sizes), 60 + index, next(parameters))
    assert [s for s in schedules(run_on(AMX, p, tmp_path, 2e-6)) if "amx" not in s] == []


@pytest.mark.parametrize("kind", ["s4", "s8"])
def test_few_rows_share_those_weights(tmp_path, kind):
    p = Program()
    grouped(p, "s8", kind, 100, 6, 32, 90, "abz", {0})
    model = run_on(AMX, p, tmp_path, 2e-6, threads=2)
    assert all("amx" in schedule for schedule in schedules(model))
    for rows in (1, 2, 7, 12, 13, 17, 33):
        actual = model(*(operand.data[:rows] for operand in p.inputs))
        expected = p.outputs[0][0].data
        np.testing.assert_allclose(actual, expected[:rows], 0, 2e-6 * abs(expected).max())


def test_batches_and_an_epilogue_that_calls_libm(tmp_path):
    """A call may lose the configuration of AMX's registers."""
    p = Program()
    x, w = p.input(draw(p, "s8", 3, 70, 100)), p.constant(draw(p, "s8", 3, 100, 41))
    y = matmul(p, x, w, (), amx())
    y = p.op("cast {0} to f32", [y], y.data.astype(np.float32))
    p.output(p.op("math asinh {0}", [y], np.arcsinh(y.data), same_type=True), "y")
    assert len(run_on(AMX, p, tmp_path, 1e-6, threads=2).kernels) == 1


@pytest.mark.parametrize(
    ("target", "lhs", "schedule", "message"),
    [
        ("icelake-server", "u8", amx(), "icelake-server has no instruction `amx`"),
        ("sapphirerapids", "s16", amx(), "`amx` needs dense 8-bit integers"),
        ("sapphirerapids", "u8", amx().replace("depth = 64", "depth = 16"), "of 32 or 64"),
        ("sapphirerapids", "u8", amx((8, 32)), "the tile of `amx` must be"),
        ("sapphirerapids", "u8", amx((32, 48)), "the tile of `amx` must be"),
    ],
)
def test_an_illegal_schedule_is_refused(tmp_path, target, lhs, schedule, message):
    with pytest.raises(kiln.Error, match=re.escape(message)):
        product(Program(), 40, 64, 48, schedule, lhs).compile(tmp_path, target=target)


def save(folder, name, schedule):
    source, artifact = folder / f"{name}.mlir", folder / f"{name}.kiln"
    source.write_text(product(Program(), 64, 512, 64, schedule).text())
    command = [KILN, "compile", source, "--target", "sapphirerapids", "-o", artifact]
    subprocess.run(command, check=True)
    return artifact


VNNI = "tile = [4, 16], task = [4, 16], depth = 4, pack = true, instruction = dot4, bits = 8"


@pytest.mark.parametrize("schedule", [amx(), VNNI])
def test_a_file_needs_it_only_if_a_kernel_does(tmp_path, schedule):
    command = [KILN, "inspect", save(tmp_path, "m", schedule), "--json"]
    features = json.loads(subprocess.check_output(command))["variants"][0]["features"]
    assert "avx512vnni" in features
    assert ("amx-int8" in features) == (schedule != VNNI)


WITH_A_SMALL_SIGNAL_STACK = """
import ctypes, sys
import kiln

stack = ctypes.create_string_buffer(8192)
description = (ctypes.c_size_t * 3)(ctypes.addressof(stack), 0, len(stack))
assert ctypes.CDLL(None).sigaltstack(description, None) == 0
kiln.load(sys.argv[1])
try:
    kiln.load(sys.argv[3])
except kiln.Error as error:
    print(error)
assert "amx" not in kiln.compile(sys.argv[2]).kernels[0].schedule
"""


@pytest.mark.skipif(not can_run(AMX), reason="needs AMX")
def test_a_process_that_linux_refuses_it_does_not_crash(tmp_path):
    files = [save(tmp_path, "vnni", VNNI), tmp_path / "any.mlir", save(tmp_path, "any", None)]
    command = [sys.executable, "-c", WITH_A_SMALL_SIGNAL_STACK, *files]
    printed = subprocess.check_output(command, env=shell_environment(), text=True)
    assert "needs amx-tile, amx-int8" in printed
