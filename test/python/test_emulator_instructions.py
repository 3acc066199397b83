"""Each instruction that the emulator knows, against the PTX ISA's formulas worked out in NumPy."""

import ml_dtypes
import numpy as np
import pytest
from ptx_support import (
    BARRIER,
    PROXY_FENCE,
    ReportError,
    at,
    launch,
    load_row,
    only_thread,
    stage,
    store_row,
    struct,
    values,
    wait_for_phase,
)

LANES = np.arange(32)
GROUP, MEMBER = LANES // 4, LANES % 4
STORE_Y = at("%out", "%b0") + "store i32 %y, ptr addrspace(1) %out"


def apply(body, *inputs, dtype=np.int32):
    """Runs `body`, which makes the i32 %y of the i32s %x0.., with a thread for each element."""
    rows = np.stack([np.asarray(x).view(np.int32) for x in inputs], axis=1)
    result = np.zeros(len(rows), dtype)
    launch(load_row("%x", "%b1", len(inputs)) + body + STORE_Y, result, rows, threads=len(rows))
    return result


def random_integers(shape, seed=0):
    """Small enough that every format holds them, and every sum of products is exact."""
    return np.random.default_rng(seed).integers(-8, 9, shape).astype(np.float32)


def encode(x, kind):
    if kind == "bf16":
        return (x.view(np.uint32) >> 16).astype(np.uint16)
    return x.astype(np.float16).view(np.uint16) if kind == "f16" else x.view(np.uint32)


def test_special_registers():
    names = ["tid.x", "ctaid.x", "ntid.x", "nctaid.x", "laneid", "warpsize", "tid.y", "nctaid.z"]
    body = "%first = mul i32 %block, 40\n %row = add i32 %first, %tid\n"
    for i, name in enumerate(names):
        body += at(f"%p{i}", "%b0", "%row", size=32, offset=4 * i)
        body += f"%v{i} = call i32 @llvm.nvvm.read.ptx.sreg.{name}()\n"
        body += f"store i32 %v{i}, ptr addrspace(1) %p{i}\n"
    result = np.zeros((3, 40, 8), np.int32)
    launch(body, result, threads=40, blocks=3)
    assert result.tolist() == [
        [[t, b, 40, 3, t % 32, 32, 0, 1] for t in range(40)] for b in range(3)
    ]


@pytest.mark.parametrize(
    ("mode", "b", "c", "source"),
    [
        ("bfly", 5, 31, LANES ^ 5),
        ("down", 3, 31, np.where(LANES < 29, LANES + 3, -1)),
        ("up", 2, 0, np.where(LANES >= 2, LANES - 2, -1)),
        ("idx", 7, 31, np.full(32, 7)),
        # In segments of 8 lanes.
        ("down", 3, 0x181F, np.where(LANES % 8 < 5, LANES + 3, -1)),
        ("up", 2, 0x1800, np.where(LANES % 8 >= 2, LANES - 2, -1)),
        ("idx", 10, 0x181F, LANES // 8 * 8 + 2),
    ],
)
def test_shuffle(mode, b, c, source):
    x = (LANES * 10).astype(np.int32)
    arguments = f"(i32 -1, i32 %x0, i32 {b}, i32 {c})"
    plain = apply(f"%y = call i32 @llvm.nvvm.shfl.sync.{mode}.i32{arguments}", x)
    np.testing.assert_array_equal(plain, np.where(source < 0, x, x[source]))
    body = f"""%pair = call {{i32, i1}} @llvm.nvvm.shfl.sync.{mode}.i32p{arguments}
      %valid = extractvalue {{i32, i1}} %pair, 1
      %y = zext i1 %valid to i32"""
    np.testing.assert_array_equal(apply(body, x), source >= 0)


def test_votes_within_halves_of_a_warp():
    holds = ((LANES < 16) | (LANES == 20)).astype(np.int32)
    masks = np.where(LANES < 16, 0xFFFF, 0xFFFF0000).astype(np.uint32)
    head = "%p = trunc i32 %x0 to i1\n"
    ballot = "%y = call i32 @llvm.nvvm.vote.ballot.sync(i32 %x1, i1 %p)"
    assert apply(head + ballot, holds, masks).tolist() == [0xFFFF] * 16 + [1 << 20] * 16
    for mode, upper in [("all", 0), ("any", 1)]:
        vote = f"%v = call i1 @llvm.nvvm.vote.{mode}.sync(i32 %x1, i1 %p)\n %y = zext i1 %v to i32"
        assert apply(head + vote, holds, masks).tolist() == [1] * 16 + [upper] * 16


def test_elect_picks_one_lane_of_each_warp():
    body = """%pair = call {i32, i1} @llvm.nvvm.elect.sync(i32 -1)
      %elected = extractvalue {i32, i1} %pair, 1
      %y = zext i1 %elected to i32"""
    assert apply(body, np.zeros(64, np.int32)).reshape(2, 32).sum(axis=1).tolist() == [1, 1]


@pytest.mark.parametrize(
    ("call", "expected"),
    [
        ("ex2.approx.f32(float %a)", lambda a: 2**a),
        ("ex2.approx.ftz.f32(float %minus)", lambda a: np.where(a > 126, 0, 2**-a)),
        ("lg2.approx.f(float %a)", np.log2),
        ("rsqrt.approx.f(float %a)", lambda a: a**-0.5),
        ("sqrt.approx.f(float %a)", np.sqrt),
        ("rcp.approx.ftz.f(float %a)", lambda a: 1 / a),
        ("div.full(float 3.0, float %a)", lambda a: 3 / a),
        ("div.approx.f(float %a, float 0x47E0000000000000)", np.zeros_like),
    ],
)
def test_approximations(call, expected):
    a = np.float32([0.25, 1, 3.5, 100, 127.5])
    body = f"""%a = bitcast i32 %x0 to float
      %minus = fneg float %a
      %r = call float @llvm.nvvm.{call}
      %y = bitcast float %r to i32"""
    np.testing.assert_allclose(apply(body, a, dtype=np.float32), expected(a.astype(float)), 2e-7)


def test_tf32_rounds_ties_away_from_zero():
    x = np.float32([1 + 2**-11, -1 - 2**-11, 1 + 2**-12, np.inf, np.nan])
    body = "%a = bitcast i32 %x0 to float\n %y = call i32 @llvm.nvvm.f2tf32.rna(float %a)"
    expected = [1 + 2**-10, -1 - 2**-10, 1, np.inf, np.nan]
    np.testing.assert_array_equal(apply(body, x, dtype=np.float32), expected)


def test_half_conversions():
    random = np.random.default_rng(0)
    edges = [0, -0.0, 2**-25, 2**-24, 3 * 2**-25, 1 + 2**-11, 1 + 3 * 2**-11, 65519, 65520, np.nan]
    x = np.float32([*edges, *random.normal(size=1000) * 2.0 ** random.integers(-28, 18, 1000)])
    body = """%a = bitcast i32 %x0 to float
      %h = fptrunc float %a to half
      %b = fpext half %h to float
      %y = bitcast float %b to i32"""
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(apply(body, x, dtype=np.float32), x.astype(np.float16))
    bits = x.view(np.uint32)
    nearest = (bits + 0x7FFF + (bits >> 16 & 1) & 0xFFFF0000).view(np.float32)
    result = apply(body.replace("half", "bfloat"), x, dtype=np.float32)
    np.testing.assert_array_equal(result, nearest)


@pytest.mark.parametrize(("kind", "llvm"), [("f16", "half"), ("bf16", "bfloat")])
def test_a_pair_has_its_first_operand_on_top(kind, llvm):
    body = f"""%pair = call <2 x {llvm}> @llvm.nvvm.ff2{kind}x2.rn(float 3.0, float -5.0)
      %y = bitcast <2 x {llvm}> %pair to i32"""
    result = apply(body, np.int32([0])).view(np.uint16)
    np.testing.assert_array_equal(result, encode(np.float32([-5, 3]), kind))


def test_a_division_with_no_result_does_not_stop_the_host():
    result = apply("%y = sdiv i32 %x0, %x1", np.int32([-7, 1, -(2**31)]), np.int32([2, 0, -1]))
    assert result[0] == -3


def test_assembly_with_registers_guards_and_branches():
    text = (
        "{ .reg .pred p; setp.ne.b32 p, $1, 0; selp.b32 $0, 10, 20, p; @!p bra DONE;"
        " setp.eq.b32 p, $1, 2; @p mov.u32 $0, %laneid; DONE: }"
    )
    body = f'%y = call i32 asm "{text}", "=r,r"(i32 %x0)'
    assert apply(body, np.int32([0, 1, 1, 2])).tolist() == [20, 10, 10, 3]


def test_variables_generic_pointers_and_calls():
    declarations = """
      @table = internal addrspace(4) constant [4 x i32] [i32 5, i32 6, i32 7, i32 8]
      @tile = internal addrspace(3) global [4 x i32] undef
      define internal void @put(ptr %to, i32 %value) noinline {
        %tid = call i32 @llvm.nvvm.read.ptx.sreg.tid.x()
        %p = getelementptr i32, ptr %to, i32 %tid
        store i32 %value, ptr %p
        ret void
      }"""
    body = f"""%local = alloca [4 x i32]
      %entry.at = getelementptr i32, ptr addrspace(4) @table, i32 %tid
      %x = load i32, ptr addrspace(4) %entry.at
      call void @put(ptr addrspacecast (ptr addrspace(3) @tile to ptr), i32 %x)
      {BARRIER}
      call void @llvm.memcpy.p0.p3.i32(ptr %local, ptr addrspace(3) @tile, i32 16, i1 false)
      %mirror = sub i32 3, %tid
      %p = getelementptr i32, ptr %local, i32 %mirror
      %y = load i32, ptr %p"""
    result = np.zeros(4, np.int32)
    launch(body + STORE_Y, result, threads=4, declarations=declarations)
    assert result.tolist() == [8, 7, 6, 5]


def test_atomics_across_blocks():
    total = np.zeros(1, np.int32)
    body = """atomicrmw add ptr addrspace(1) %b0, i32 %block syncscope("device") monotonic
      call void @llvm.nvvm.membar.gl()"""
    launch(body, total, blocks=100)
    assert total[0] == 32 * sum(range(100))


def test_named_barrier_between_producer_and_consumer():
    body = f"""%warp = lshr i32 %tid, 5
      %lane = and i32 %tid, 31
      {at("%slot", "@shared", "%lane")} {at("%out", "%b0", "%lane")}
      switch i32 %warp, label %idle [i32 0, label %consume
                                     i32 2, label %produce]
    idle:
      call void @llvm.nvvm.exit()
      unreachable
    produce:
      store i32 %tid, ptr addrspace(3) %slot
      call void @llvm.nvvm.barrier.cta.arrive.aligned.count(i32 3, i32 64)
      ret void
    consume:
      call void @llvm.nvvm.barrier.cta.sync.aligned.count(i32 3, i32 64)
      %y = load i32, ptr addrspace(3) %slot
      store i32 %y, ptr addrspace(1) %out"""
    result = np.zeros(32, np.int32)
    launch(body, result, threads=96, shared=128)
    np.testing.assert_array_equal(result, 64 + LANES)


@pytest.mark.parametrize(("cache", "size"), [("ca", 4), ("ca", 8), ("cg", 16)])
def test_cp_async_fills_with_zeros(cache, size):
    source = np.arange(1, 1 + 4 * size, dtype=np.uint8).reshape(4, size)
    taken = np.int32([size, 0, 1, size - 1])
    body = f"""{load_row("%taken", "%b2", 1)} {at("%from", "%b1", size=size)}
      {at("%to", "@shared", size=size)} {at("%out", "%b0", size=size)}
      call void @llvm.nvvm.cp.async.{cache}.shared.global.{size}.s(
          ptr addrspace(3) %to, ptr addrspace(1) %from, i32 %taken0)
      call void @llvm.nvvm.cp.async.wait.all()
      %y = load <{size} x i8>, ptr addrspace(3) %to
      store <{size} x i8> %y, ptr addrspace(1) %out"""
    result = np.ones_like(source)
    launch(body, result, source, taken, threads=4, shared=4 * size)
    np.testing.assert_array_equal(result, source * (np.arange(size) < taken[:, None]))


@pytest.mark.parametrize("trans", ["", ".trans"])
@pytest.mark.parametrize("count", [2, 4])
def test_ldmatrix_and_stmatrix(count, trans):
    data = np.arange(256, dtype=np.uint16).reshape(32, 8)
    shape = f"sync.aligned.m8n8.x{count}{trans}.b16.p3"
    fields = values("i32", "%r.", count)
    body = f"""{stage("%b2", 512, 32)} {BARRIER}
      %mirror = sub i32 31, %tid
      {at("%row", "@shared", "%mirror", 16)} {at("%copy", "@shared", size=16, offset=512)}
      %r = call {struct("i32", count)} @llvm.nvvm.ldmatrix.{shape}(ptr addrspace(3) %row)
      {store_row("%r", "%b0", count)}
      call void @llvm.nvvm.stmatrix.{shape}(ptr addrspace(3) %copy, {fields})
      %kept = urem i32 %tid, {8 * count}
      {at("%back", "@shared", "%kept", 16, 512)} {at("%out", "%b1", size=16)}
      %y = load <4 x i32>, ptr addrspace(3) %back
      store <4 x i32> %y, ptr addrspace(1) %out"""
    registers, stored = np.zeros((32, count, 2), np.uint16), np.zeros_like(data)
    launch(body, registers, stored, data, shared=1024)
    matrices = data[::-1].reshape(4, 8, 8)[:count]
    np.testing.assert_array_equal(stored[: 8 * count], matrices.reshape(-1, 8))
    if trans:
        matrices = matrices.transpose(0, 2, 1)
    np.testing.assert_array_equal(registers, matrices.reshape(count, 32, 2).transpose(1, 0, 2))


def get_a_fragment(a, kind):
    """Element i of each lane, as the ISA's section on mma gives it."""
    if kind == "tf32":
        at_i = [(GROUP + 8 * (i % 2), MEMBER + 4 * (i // 2)) for i in range(a.shape[1] // 2)]
    else:
        at_i = [
            (GROUP + 8 * (i in (2, 3, 6, 7)), MEMBER * 2 + (i & 1) + 8 * (i >= 4))
            for i in range(a.shape[1] // 2)
        ]
    return encode(np.stack([a[position] for position in at_i], axis=1), kind)


def get_accumulators(c):
    at_i = [
        (GROUP + 8 * (i % 4 >= 2), i // 4 * 8 + MEMBER * 2 + (i & 1))
        for i in range(c.shape[1] // 2)
    ]
    return np.stack([c[position] for position in at_i], axis=1)


@pytest.mark.parametrize(
    ("kind", "k"), [("f16", 16), ("f16", 8), ("bf16", 16), ("bf16", 8), ("tf32", 8), ("tf32", 4)]
)
def test_mma(kind, k):
    a, b, c = random_integers((16, k), 1), random_integers((k, 8), 2), random_integers((16, 8), 3)
    rows = [
        MEMBER + 4 * i if kind == "tf32" else MEMBER * 2 + (i & 1) + 8 * (i >= 2)
        for i in range(k // 4)
    ]
    b_fragment = encode(np.stack([b[row, GROUP] for row in rows], axis=1), kind)
    if kind == "tf32":
        b_fragment |= 0x1FFF  # The bits that tf32 lacks are ignored.
    count = b_fragment[0].nbytes // 4
    register, suffix = ("<2 x half>", "f32.f32") if kind == "f16" else ("i32", kind)
    body = f"""{load_row("%a", "%b1", 2 * count, register)} {load_row("%w", "%b2", count, register)}
      {load_row("%c", "%b0", 4, "float")}
      %d = call {struct("float", 4)} @llvm.nvvm.mma.m16n8k{k}.row.col.{suffix}(
          {values(register, "%a", 2 * count)}, {values(register, "%w", count)},
          {values("float", "%c", 4)})
      {store_row("%d", "%b0", 4, "float")}"""
    result = get_accumulators(c)
    counters = launch(body, result, get_a_fragment(a, kind), b_fragment)
    np.testing.assert_array_equal(result, get_accumulators(a @ b + c))
    assert (counters["mmas"], counters["tensor_flops"]) == (1, 2 * 16 * 8 * k)


def multiply(opcode, c, a, b, kind="float", metadata=None, selector=0):
    """Runs an `mma` in inline assembly on fragments, and returns the accumulators."""
    counts = [4, a[0].nbytes // 4, b[0].nbytes // 4, 4]
    numbers = iter(range(sum(counts)))
    lists = ["{" + ", ".join(f"${next(numbers)}" for _ in range(n)) + "}" for n in counts]
    letter = "f" if kind == "float" else "r"
    letters = ["=" + letter] * 4 + ["r"] * (counts[1] + counts[2]) + [letter] * 4
    arguments = [values("i32", "%a", counts[1]), values("i32", "%w", counts[2])]
    arguments.append(values(kind, "%c", 4))
    body = load_row("%a", "%b1", counts[1]) + load_row("%w", "%b2", counts[2])
    buffers = [get_accumulators(c), a, b]
    if metadata is not None:
        body += load_row("%e", "%b3", 1)
        lists += ["$16", str(selector)]
        letters.append("r")
        arguments.append("i32 %e0")
        buffers.append(metadata)
    body += f"""{load_row("%c", "%b0", 4, kind)}
      %d = call {struct(kind, 4)} asm "{opcode} {", ".join(lists)};", "{",".join(letters)}"(
          {", ".join(arguments)})
      {store_row("%d", "%b0", 4, kind)}"""
    launch(body, *buffers)
    return buffers[0]


@pytest.mark.parametrize(("lhs", "rhs"), [("s8", "u8"), ("u8", "s8"), ("e4m3", "e4m3")])
def test_mma_of_bytes(lhs, rhs):
    types = {"s8": np.int8, "u8": np.uint8, "e4m3": ml_dtypes.float8_e4m3fn}
    rng = np.random.default_rng(0)
    a = rng.integers(0, 256, (16, 32), np.uint8).view(types[lhs])
    b = rng.integers(0, 256, (32, 8), np.uint8).view(types[rhs])
    of_a = [a[GROUP + 8 * (i // 4 % 2), MEMBER * 4 + i % 4 + 16 * (i >= 8)] for i in range(16)]
    of_b = [b[MEMBER * 4 + i % 4 + 16 * (i >= 4), GROUP] for i in range(8)]
    fragments = (np.stack(each, axis=1).view(np.uint8) for each in (of_a, of_b))
    opcode = f"mma.sync.aligned.m16n8k32.row.col.SUM.{lhs}.{rhs}.SUM"
    if lhs == "e4m3":
        result = multiply(opcode.replace("SUM", "f32"), np.ones((16, 8), np.float32), *fragments)
        np.testing.assert_allclose(
            result, get_accumulators(a.astype(float) @ b.astype(float) + 1), atol=0.1
        )
    else:
        c = np.full((16, 8), 2**31 - 9, np.int32)
        result = multiply(opcode.replace("SUM", "s32"), c, *fragments, kind="i32")
        np.testing.assert_array_equal(result, get_accumulators(a.astype(np.int32) @ b + c))


@pytest.mark.parametrize(("kind", "selector"), [("f16", 0), ("bf16", 1)])
def test_sparse_mma(kind, selector):
    kept, b, c = random_integers((16, 16), 1), random_integers((32, 8), 2), random_integers((16, 8))
    places = np.sort(np.random.default_rng(3).random((16, 8, 4)).argsort()[..., :2])
    a = np.zeros((16, 8, 4), np.float32)
    np.put_along_axis(a, places, kept.reshape(16, 8, 2), axis=2)
    halves = (places.reshape(16, 2, 8) << 2 * np.arange(8)).sum(axis=2)
    metadata = halves[GROUP, MEMBER % 2] | halves[GROUP + 8, MEMBER % 2] << 16
    metadata = np.where(selector == MEMBER // 2, metadata, 0).astype(np.uint32)
    of_b = encode(np.stack([b[MEMBER * 2 + i % 2 + i // 2 * 8, GROUP] for i in range(8)], 1), kind)
    opcode = f"mma.sp.sync.aligned.m16n8k32.row.col.f32.{kind}.{kind}.f32"
    operands = opcode, c, get_a_fragment(kept, kind), of_b, "float", metadata
    result = multiply(*operands, selector)
    np.testing.assert_array_equal(result, get_accumulators(a.reshape(16, 32) @ b + c))
    with pytest.raises(ReportError, match="positions that are equal"):
        multiply(*operands, 1 - selector)


def swizzle(addresses, span):
    """CuTe's Swizzle<B, 4, 3>: bits 7 and up are XORed into bits 4 and up."""
    return addresses ^ (addresses >> 3 & {0: 0, 32: 0x10, 64: 0x30, 128: 0x70}[span])


def place(memory, matrix, start, span, major):
    """Writes an MN-by-K matrix in the ISA's canonical layout, and returns its descriptor."""
    t = 16 // matrix.itemsize
    lbo, sbo = (128, 256) if span == 0 else (16, 1024) if major == "K" else (2048, 1024)
    lead, stride, w = lbo // matrix.itemsize, sbo // matrix.itemsize, max(span // 16, 1)
    # Each mode's sizes, fastest first, and their strides in elements.
    if major == "K":
        modes = [((8, 99), (w * t, stride)), ((t, 2), (1, t if span else lead))]
    elif span:
        modes = [((t, w, 99), (1, t, lead)), ((8, 2), (w * t, stride))]
    else:
        modes = [((t, 1, 99), (1, t, stride)), ((8, 2), (t, lead))]
    offsets = sum(
        part * step
        for index, (sizes, steps) in zip(np.indices(matrix.shape), modes, strict=True)
        for part, step in zip(np.unravel_index(index, sizes, order="F"), steps, strict=True)
    )
    addresses = swizzle(start + offsets * matrix.itemsize, span)
    memory.view(matrix.dtype)[addresses // matrix.itemsize] = matrix
    # Shared memory starts at its alignment.
    fields = (1024 + start) >> 4 | lbo >> 4 << 16 | sbo >> 4 << 32
    return fields | {0: 0, 128: 1, 64: 2, 32: 3}[span] << 62


def run_wgmma(kind, span, major, a_in_registers=False, scales="1, 1, 1"):
    n, k = 80, 8 if kind == "tf32" else 16
    a, b, c = random_integers((64, k), 1), random_integers((n, k), 2), random_integers((64, n), 3)
    memory = np.zeros(20480, np.uint8)
    # A later step along K starts inside the swizzled rows.
    step = 32 if major == "K" and span > 32 else 0
    a_at = place(memory, encode(a, kind), step, span, major)
    b_at = place(memory, encode(b, kind), 8192 + step, span, major)
    count = n // 2
    d = ", ".join(f"${i}" for i in range(count))
    a_operand = "{$80, $81, $82, $83}, $84" if a_in_registers else "$80, $81"
    transposes = f", {int(major == 'MN')}" * (0 if kind == "tf32" else 2 - a_in_registers)
    constraints = ["=f"] * count + [*map(str, range(count)), "r,r,r,r" if a_in_registers else "l"]
    body = f"""{stage("%b1", memory.size, 128)} {PROXY_FENCE} {BARRIER}
      {load_row("%c", "%b0", count, "float")} {load_row("%a", "%b2", 4)}
      call void @llvm.nvvm.setmaxnreg.inc.sync.aligned.u32(i32 232)
      call void @llvm.nvvm.wgmma.fence.sync.aligned()
      %d = call {struct("float", count)} asm sideeffect
          "wgmma.mma_async.sync.aligned.m64n{n}k{k}.f32.{kind}.{kind}
           {{{d}}}, {a_operand}, {scales}{transposes};", "{",".join(constraints)},l"(
          {values("float", "%c", count)},
          {values("i32", "%a", 4) if a_in_registers else f"i64 {a_at}"}, i64 {b_at})
      call void @llvm.nvvm.wgmma.commit_group.sync.aligned()
      call void @llvm.nvvm.wgmma.wait_group.sync.aligned(i64 0)
      {store_row("%d", "%b0", count, "float")}"""

    def by_warp(get_fragment, matrix, *arguments):
        return np.concatenate([get_fragment(rows, *arguments) for rows in np.split(matrix, 4)])

    result = by_warp(get_accumulators, c)
    launch(body, result, memory, by_warp(get_a_fragment, a, kind), threads=128, shared=memory.size)
    scale_d, scale_a, scale_b = map(int, scales.split(","))
    expected = (scale_a * a) @ (scale_b * b).T + scale_d * c
    np.testing.assert_array_equal(result, by_warp(get_accumulators, expected))


@pytest.mark.parametrize("major", ["K", "MN"])
@pytest.mark.parametrize("span", [0, 32, 64, 128])
def test_wgmma_layouts(span, major):
    run_wgmma("f16", span, major)


@pytest.mark.parametrize("a_in_registers", [False, True])
@pytest.mark.parametrize(("kind", "scales"), [("bf16", "0, 1, 1"), ("tf32", "1, -1, 1")])
def test_wgmma_types_and_scales(kind, scales, a_in_registers):
    run_wgmma(kind, 128, "K", a_in_registers, scales)


@pytest.mark.parametrize(
    ("span", "corner", "step"),
    [(0, (0, 0, 0), 1), (32, (64, 5, 2), 1), (64, (-8, -2, 1), 1), (128, (16, -1, 0), 2)],
)
def test_tma_copies_a_box(span, corner, step):
    tensor = np.arange(1, 1 + 3 * 10 * 80, dtype=np.uint16).reshape(3, 10, 80)
    width = span // 2 or 16
    x, y, z = (c + 8 for c in corner)
    padded = np.pad(tensor[:, :, :75], (8, 64))
    box = padded[z : z + 2, y : y + 8 * step : step, x : x + width]
    copy = f"""call void @llvm.nvvm.prefetch.tensormap.p0(ptr %map0)
      call void @llvm.nvvm.mbarrier.init.shared(ptr addrspace(3) %full, i32 1)
      call void @llvm.nvvm.fence.mbarrier_init.release.cluster()
      call i64 @llvm.nvvm.mbarrier.arrive.expect.tx.scope.cta.space.cta(
          ptr addrspace(3) %full, i32 {box.nbytes})
      call void @llvm.nvvm.cp.async.bulk.tensor.g2s.cta.tile.3d(
          ptr addrspace(3) @shared, ptr addrspace(3) %full, ptr %map0,
          {", ".join(f"i32 {c}" for c in corner)}, i64 0, i1 false)"""
    body = f"""{at("%full", "@shared", 0, offset=2048)} {only_thread(0, "copy", copy)} {BARRIER}
      {wait_for_phase("wait", "%full", 0)} {at("%slot", "@shared")}
      %y = load i32, ptr addrspace(3) %slot {STORE_Y}"""
    tensor_map = {"buffer": 1, "dims": [75, 10, 3], "strides": [160, 1600], "swizzle": span}
    tensor_map |= {"box": [width, 8 * step, 2], "steps": [1, step, 1]}
    result = np.ones(box.size, np.uint16)
    launch(body, result, tensor, threads=box.size // 2, shared=2056, maps=[tensor_map])
    np.testing.assert_array_equal(result[swizzle(2 * np.arange(box.size), span) // 2], box.ravel())


def test_a_wait_that_fails_returns_to_a_thread_that_can_go_on():
    def test(name, parity):
        return f"""%{name}.over = call i1 @llvm.nvvm.mbarrier.test.wait.parity.scope.cta.space.cta(
              ptr addrspace(3) @shared, i32 {parity})
          %{name} = zext i1 %{name}.over to i32 {at(f"%{name}.at", "%b0", name[1:])}
          store i32 %{name}, ptr addrspace(1) %{name}.at\n"""

    arrive = "call i64 @llvm.nvvm.mbarrier.arrive.shared(ptr addrspace(3) @shared)\n"
    body = "call void @llvm.nvvm.mbarrier.init.shared(ptr addrspace(3) @shared, i32 2)\n"
    body += test("t0", 1) + test("t1", 0) + arrive + test("t2", 0)
    body += arrive + test("t3", 0) + test("t4", 1)
    result = np.zeros(5, np.int32)
    launch(body, result, threads=1, shared=8)
    assert result.tolist() == [1, 0, 0, 1, 0]
