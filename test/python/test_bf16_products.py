"""The instructions that multiply bf16: AVX-512's and AMX's, spelled out if need be, and Arm's."""

import re

import numpy as np
import pytest
from emulation import emulate_neon, run_on
from kernels import Program
from ml_dtypes import bfloat16
from test_attention import attention, operands
from test_convolution import conv

import kiln

INSTRUCTIONS = {
    "znver4": "bfdot",
    "sapphirerapids": "amx_bf16",
    "neoverse-v1": "bfdot",
    "native": None,
}


@pytest.fixture(params=INSTRUCTIONS)
def run(request, tmp_path, monkeypatch):
    """Checks a program, and that its products take the target's instruction."""
    target = request.param
    if target == "neoverse-v1":
        emulate_neon(monkeypatch, target, "max")

    def run(p, tolerance=0):
        if target in {"native", "neoverse-v1"}:
            model = p.run(tmp_path, tolerance, threads=2)
        else:
            model = run_on(target, p, tmp_path, tolerance, threads=2)
        for kernel in model.kernels:
            if INSTRUCTIONS[target] and re.match("(matmul|conv|attention)(?!.*_rows)", kernel.name):
                assert f"instruction = {INSTRUCTIONS[target]}" in kernel.schedule
        return model

    return run


def whole(p, *shape):
    """Small integers, whose sums are exact in any order."""
    return p.rng.integers(-9, 10, shape).astype(bfloat16)


def product(p, x, w, dynamic=()):
    y = np.float64(x.data) @ np.float64(w.data)
    p.output(p.op("matmul {0}, {1}", [x, w], y.astype(bfloat16), dynamic), f"{x.type} {w.type}")
    return p


def test_weights_and_two_inputs(run):
    p = Program()
    for m, k, n in [(32, 64, 32), (47, 131, 70), (100, 2200, 41)]:
        x = p.input(whole(p, m, k))
        product(p, x, p.constant(whole(p, k, n)))
        product(p, x, p.input(whole(p, k, n)))
    product(p, p.input(whole(p, 3, 40, 33)), p.input(whole(p, 3, 33, 20)))
    w = p.input(whole(p, 50, 90))
    product(p, p.input(whole(p, 130, 90)), p.op("transpose {0} [1, 0]", [w], w.data.T))
    run(p)


def test_one_build_serves_every_size(run):
    def program(m, k, n):
        p = Program(m + k)
        product(p, p.input(whole(p, m, 75), {0}), p.constant(whole(Program(), 75, 50)), {0})
        return product(p, p.input(whole(p, m, k), {0, 1}), p.input(whole(p, k, n), {0, 1}), {0, 1})

    model = run(program(40, 40, 40))
    for sizes in [(0, 3, 3), (1, 1, 1), (5, 0, 3), (7, 33, 17), (33, 31, 129), (70, 2100, 5)]:
        program(*sizes).check(model)


def test_an_infinity_stays_in_its_row_and_column(run):
    p = Program()
    x, w = whole(p, 40, 67), whole(p, 67, 35)
    x[3, -1] = w[-1, 5] = np.inf
    with np.errstate(invalid="ignore"):
        y = np.einsum("mk,kn->mn", np.float64(x), np.float64(w)).astype(bfloat16)
    for make in (p.constant, p.input):
        sums = p.op("matmul {0}, {1}", [p.input(x), make(w)], y)
        p.output(p.op("cast {0} to f32", [sums], np.float32(y)), "y")
    run(p, 2**-8)


def test_convolution(run):
    p = Program()
    x, w = p.input(whole(p, 2, 21, 9, 10)), p.constant(whole(p, 40, 21, 3, 3))
    p.output(conv(p, x, w, pads=[1, 0, 1, 2]), "y")
    run(p)


def test_attention(run):
    def program(queries, keys, depth, features, dynamic=()):
        p = Program(keys)
        qkv = operands(p, queries, keys, depth, features, (2, 1), dynamic, bfloat16)
        mask = p.rng.random((queries, keys)) < 0.7
        mask[:, 0] = True
        mask = p.input(mask, {0, 1} if dynamic else ())
        for y in (attention(p, *qkv, m, causal=not m, dynamic=dynamic) for m in (mask, None)):
            p.output(p.op("cast {0} to f32", [y], np.float32(y.data), dynamic), y.type)
        return p

    run(program(70, 150, 40, 24), 2**-7)
    model = run(program(40, 40, 8, 8, {2, 3}), 2**-7)
    for sizes in [(1, 1, 1, 1), (3, 131, 5, 33), (97, 65, 33, 7)]:
        program(*sizes, {2, 3}).check(model, 2**-7)


@pytest.mark.parametrize("rows", [1, 3, 8])
def test_few_rows_widen_their_weights_in_registers(tmp_path, rows):
    p = Program()
    for columns in (16, 24, 61, 200):
        product(p, p.input(whole(p, rows, 37)), p.constant(whole(p, 37, columns)))
    p.run(tmp_path)


@pytest.mark.parametrize(
    ("target", "dtype", "schedule", "message"),
    [
        ("avx512", bfloat16, "instruction = bfdot", "avx512 has no instruction `bfdot`"),
        ("znver4", np.float16, "instruction = bfdot", "need two operands of bf16"),
        ("znver4", bfloat16, "instruction = bfdot", "`outer = columns`"),
        ("znver4", bfloat16, "instruction = bfdot, bits = 16, pack = true", "`depth` of 2"),
    ],
)
def test_an_illegal_schedule_is_refused(tmp_path, target, dtype, schedule, message):
    p, ones = Program(), np.ones((32, 32), dtype)
    schedule = f"#kiln.schedule<contraction, tile = [4, 16], task = [4, 16], {schedule}>"
    text = "matmul {0}, {1} {{kiln.schedule = " + schedule + "}}"
    p.output(p.op(text, [p.input(ones), p.constant(ones)], ones), "y")
    with pytest.raises(kiln.Error, match=re.escape(message)):
        p.compile(tmp_path, target=target)
