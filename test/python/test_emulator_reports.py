"""What the emulator reports and counts. Most cases break a correct kernel with one edit."""

import re

import numpy as np
import pytest
from ptx_support import (
    BARRIER,
    PROXY_FENCE,
    SYNC_WARP,
    ReportError,
    at,
    launch,
    only_thread,
    stage,
    struct,
    values,
    wait_for_phase,
)


def catches(report, body, old, new="", elements=1024, **options):
    """`body` runs, but not with `old` replaced by `new`."""
    buffers = np.zeros(elements, np.int32), np.zeros(1024, np.int32)
    launch(body, *buffers, **options)
    assert body.count(old) == 1
    with pytest.raises(ReportError, match=r"^kernel 'test' \(node '/layer'\): " + report):
        launch(body.replace(old, new), *buffers, **options)


def exchange(distance, barrier):
    """Each thread reads another's element, and then overwrites its own."""
    return f"""%other = xor i32 %tid, {distance}
      {at("%mine", "@shared")} {at("%theirs", "@shared", "%other")}
      store i32 1, ptr addrspace(3) %mine
      {barrier} ; first
      %x = load i32, ptr addrspace(3) %theirs
      {barrier} ; second
      store i32 %x, ptr addrspace(3) %mine"""


@pytest.mark.parametrize("which", ["first", "second"])
@pytest.mark.parametrize(("distance", "barrier"), [(32, BARRIER), (1, SYNC_WARP)])
def test_a_missing_barrier(distance, barrier, which):
    report = r"shared-memory race in block 0: thread \d+ \w+ offset \d+ .* thread \d+"
    body = exchange(distance, barrier)
    catches(report, body, f"{barrier} ; {which}", threads=64, blocks=9, shared=256)


@pytest.mark.parametrize(
    "weaker", [SYNC_WARP, "call i32 @llvm.nvvm.shfl.sync.bfly.i32(i32 -1, i32 0, i32 1, i32 31)"]
)
def test_a_barrier_that_is_too_weak(weaker):
    distance = 32 if weaker == SYNC_WARP else 1
    body = exchange(distance, BARRIER)
    catches("shared-memory race", body, f"{BARRIER} ; first", weaker, threads=64, shared=256)


def test_neighbouring_bytes_do_not_race_but_the_same_byte_does():
    body = at("%p", "@shared", size=1) + "store i8 1, ptr addrspace(3) %p"
    catches("shared-memory race", body, "i32 %tid", "i32 5", shared=32)


def test_a_write_races_with_the_earlier_of_two_reads():
    read = "load <4 x i32>, ptr addrspace(3) @shared"
    write = at("%p", "@shared", 3) + "store i32 0, ptr addrspace(3) %p"
    body = f"""{stage("%b0", 1024, 64)} {BARRIER}
      {only_thread(0, "far", read)} {only_thread(33, "near", read)}
      {BARRIER} ; second
      {only_thread(33, "write", write)}"""
    catches("shared-memory race", body, f"{BARRIER} ; second", SYNC_WARP, threads=64, shared=1024)


def test_unwritten_shared_memory_is_unwritten_in_every_block():
    body = f"""{at("%p", "@shared")}
      %writes = icmp ult i32 %block, 9
      br i1 %writes, label %write, label %read
    write:
      store i32 1, ptr addrspace(3) %p
      br label %read
    read:
      load i32, ptr addrspace(3) %p"""
    report = "read of unwritten shared memory in block 3"
    catches(report, body, "%block, 9", "%block, 3", blocks=9, shared=128)


def test_a_missing_bounds_check():
    body = f"""{at("%p", "%b0")}
      %inside = icmp ult i32 %tid, 30
      br i1 %inside, label %write, label %end
    write:
      store i32 1, ptr addrspace(1) %p
      br label %end
    end:"""
    report = "out-of-bounds access .* writes 4 bytes at offset 120 of parameter 0, which has 120"
    catches(report, body, "br i1 %inside", "br i1 true", elements=30)


def test_an_access_that_strays_into_another_buffer():
    body = """%from = ptrtoint ptr addrspace(1) %b0 to i64
      %to = ptrtoint ptr addrspace(1) %b1 to i64
      %gap = sub i64 %to, %from
      %p = getelementptr i8, ptr addrspace(1) %b0, i64 0
      load i32, ptr addrspace(1) %p"""
    catches("out-of-bounds access .* of parameter 0", body, "i64 0", "i64 %gap")


@pytest.mark.parametrize(
    ("base", "offset", "report"),
    [
        ("addrspace(1) %b0", -16, "out-of-bounds access .* offset -16 of parameter 0"),
        ("addrspace(1) %either", 4096, "out-of-bounds access .* outside the launch's buffers"),
        ("addrspace(1) %b0", 8, "misaligned access .* global memory"),
        ("addrspace(3) @shared", 32, "out-of-bounds access .* shared memory, which has 32"),
        ("addrspace(3) @shared", 4, "misaligned access .* shared memory"),
        ("%local", 32, "out-of-bounds access .* a variable that has 32"),
        ("%local", 4, "misaligned access .* a variable"),
    ],
)
def test_bad_addresses(base, offset, report):
    body = f"""%local = alloca [32 x i8], align 16
      %isFirst = icmp eq i32 %tid, 0
      %either = select i1 %isFirst, ptr addrspace(1) %b0, ptr addrspace(1) %b1
      %p = getelementptr i8, ptr {base}, i64 16
      store <4 x i32> zeroinitializer, ptr {base.rpartition(" ")[0]} %p"""
    catches(report, body, "i64 16", f"i64 {offset}", elements=100, threads=1, shared=32)


def copy_async(name, offset):
    return f"""{at(f"%{name}.from", "%b0", size=16)}
      {at(f"%{name}", "@shared", size=16, offset=offset)}
      call void @llvm.nvvm.cp.async.cg.shared.global.16(
          ptr addrspace(3) %{name}, ptr addrspace(1) %{name}.from)
      call void @llvm.nvvm.cp.async.commit.group() ; {name}\n"""


HALVES = "<2 x half> zeroinitializer"
MMA = f"""call {struct("float", 4)} @llvm.nvvm.mma.m16n8k8.row.col.f32.f32(
    {HALVES}, {HALVES}, {HALVES}, float 0.0, float 0.0, float 0.0, float 0.0)\n"""
LDMATRIX = f"call {struct('i32', 4)} @llvm.nvvm.ldmatrix.sync.aligned.m8n8.x4.b16.p3"
WAIT = "call void @llvm.nvvm.cp.async.wait.group(i32 1)"
PIPELINE = f"""{copy_async("first", 0)} {copy_async("second", 1024)}
  {WAIT}
  {BARRIER}
  %other = xor i32 %tid, 32 {at("%row", "@shared", "%other", 16)}
  {LDMATRIX}(ptr addrspace(3) %row)
  {MMA}
"""


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        (WAIT, "", "missing wait .* a cp.async of thread"),
        ("wait.group(i32 1)", "wait.group(i32 2)", "missing wait"),
        ("call void @llvm.nvvm.cp.async.commit.group() ; second", "", "missing wait"),
        (BARRIER, "", "shared-memory race .* cp.async"),
        ("%first.from.element, i32 0", "%first.from.element, i32 4", "misaligned access"),
        ("%first.from.element, i32 0", "%first.from.element, i32 4096", "out-of-bounds access"),
    ],
)
def test_a_cp_async_pipeline(old, new, report):
    catches(report, PIPELINE, old, new, threads=64, shared=2048)


WGMMA_FENCE = "call void @llvm.nvvm.wgmma.fence.sync.aligned()"
WGMMA_WAIT = "call void @llvm.nvvm.wgmma.wait_group.sync.aligned(i64 0)"
# The tile at the start of shared memory, with the 32-byte swizzle, is both A and B.
DESCRIPTOR = 1024 >> 4 | 256 >> 4 << 32 | 3 << 62


def wgmma(addends):
    return f"""{WGMMA_FENCE}
      %d = call {struct("float", 4)} asm sideeffect
          "wgmma.mma_async.sync.aligned.m64n8k16.f32.f16.f16 {{$0, $1, $2, $3}}, $8, $9,
           1, 1, 1, 0, 0;", "=f,=f,=f,=f,0,1,2,3,l,l"({addends}, i64 {DESCRIPTOR}, i64 {DESCRIPTOR})
      call void @llvm.nvvm.wgmma.commit_group.sync.aligned()
      {"".join(f"%d{i} = extractvalue {struct('float', 4)} %d, {i} " for i in range(4))}\n"""


def test_wgmma_needs_a_proxy_fence_after_plain_stores():
    zeros = ", ".join(["float 0.0"] * 4)
    body = f"{stage('%b0', 2048, 128)} {PROXY_FENCE} {BARRIER} {wgmma(zeros)} {WGMMA_WAIT}"
    catches("missing proxy fence", body, PROXY_FENCE, threads=128, shared=2048)


def init(name, count):
    return f"call void @llvm.nvvm.mbarrier.init.shared(ptr addrspace(3) %{name}, i32 {count})\n"


# Thread 128 fills one tile three times for a warpgroup that multiplies it.
WAIT_FOR_EMPTY = wait_for_phase("drained", "%empty", "%flipped")
WAIT_FOR_FULL = wait_for_phase("filled", "%full", "%parity")
RELEASE = "call i64 @llvm.nvvm.mbarrier.arrive.shared(ptr addrspace(3) %empty)"
USE = """%pinned = call float asm sideeffect "", "=f,0,~{memory}"(float %d0)
  %sum = fadd float %pinned, 1.0"""
PRODUCER_AND_CONSUMER = f"""
  {at("%full", "@shared", 0, offset=2048)} {at("%empty", "@shared", 0, offset=2056)}
  {only_thread(0, "init", init("full", 1) + init("empty", 128))}
  {BARRIER}
  %produces = icmp eq i32 %tid, 128
  br i1 %produces, label %produce, label %consume
produce:
  %i = phi i32 [0, %init.end], [%nextI, %produced]
  %odd = and i32 %i, 1
  %flipped = xor i32 %odd, 1
  {WAIT_FOR_EMPTY}
  call i64 @llvm.nvvm.mbarrier.arrive.expect.tx.scope.cta.space.cta(
      ptr addrspace(3) %full, i32 2048)
  call void @llvm.nvvm.cp.async.bulk.tensor.g2s.cta.tile.2d(
      ptr addrspace(3) @shared, ptr addrspace(3) %full, ptr %map0, i32 0, i32 0, i64 0, i1 false)
  br label %produced
produced:
  %nextI = add i32 %i, 1
  %moreI = icmp ult i32 %nextI, 3
  br i1 %moreI, label %produce, label %end
consume:
  %j = phi i32 [0, %init.end], [%nextJ, %consumed]
  {"".join(f"%c{i} = phi float [0.0, %init.end], [%d{i}, %consumed] " for i in range(4))}
  %parity = and i32 %j, 1
  {WAIT_FOR_FULL}
  {wgmma(values("float", "%c", 4))}
  {WGMMA_WAIT} {RELEASE} {USE}
  br label %consumed
consumed:
  %nextJ = add i32 %j, 1
  %moreJ = icmp ult i32 %nextJ, 3
  br i1 %moreJ, label %consume, label %end
end:"""
TILE = {"buffer": 0, "dims": [16, 64], "strides": [32], "box": [16, 64], "steps": [], "swizzle": 32}
HOPPER = {"threads": 129, "shared": 2064, "maps": [TILE]}


@pytest.mark.parametrize(
    ("old", "new", "report"),
    [
        (WAIT_FOR_FULL, "", "missing wait"),
        (WAIT_FOR_EMPTY, "", "(missing wait|shared-memory race)"),
        (f"{WGMMA_WAIT} {RELEASE}", f"{RELEASE} {WGMMA_WAIT}", "(missing wait|.* race) .* wgmma"),
        (f"{WGMMA_WAIT} {RELEASE} {USE}", f"{USE} {WGMMA_WAIT} {RELEASE}", "missing wait .* uses"),
        (WGMMA_FENCE, "", "missing wgmma.fence"),
        (RELEASE, "", "deadlock .* mbarrier.try_wait"),
        ("%full, i32 2048", "%full, i32 4096", "deadlock"),
        (BARRIER, "", "(shared-memory race|read of unwritten)"),
        ("i32 0, i32 0, i64 0", "i32 1, i32 0, i64 0", "misaligned access .* TMA"),
        ("%nextJ, 3", "%nextJ, 2", "missing wait .* exit while a TMA copy"),
    ],
    ids=lambda value: re.sub(r"\W+", "_", value)[-24:],
)
def test_producer_and_consumer(old, new, report):
    catches(report, PRODUCER_AND_CONSUMER, old, new, **HOPPER)


def test_a_tensor_map_that_is_larger_than_its_buffer():
    with pytest.raises(ReportError, match=r"out-of-bounds access .* by TMA"):
        launch(PRODUCER_AND_CONSUMER, np.zeros(2032, np.uint8), **HOPPER)


@pytest.mark.parametrize(
    ("body", "report"),
    [
        ("call void @llvm.nvvm.barrier.cta.sync.aligned.count(i32 1, i32 96)", "deadlock"),
        (only_thread(3, "alone", BARRIER) + BARRIER, "deadlock .* at another barrier"),
        (
            "br label %spin spin: %x = load volatile i32, ptr addrspace(1) %b0 br label %spin no:",
            "deadlock .* spins",
        ),
        (only_thread(3, "alone", MMA), "invalid instruction .* only 1 threads"),
        ("call void @llvm.trap()", "trap"),
        ("call i32 @llvm.nvvm.read.ptx.sreg.smid()", "not know .* 'llvm.nvvm.read.ptx.sreg.smid'"),
        ('call void asm "mov.u32 _, 1; pmevent 1;", ""()', "not know the instruction 'pmevent'"),
        ("call float @__nv_expf(float 1.0)", "not know the instruction '__nv_expf'"),
    ],
    ids=lambda value: re.sub(r"\W+", "_", value)[-24:],
)
def test_kernels_that_cannot_finish(body, report):
    declarations = "declare float @__nv_expf(float)"
    with pytest.raises(ReportError, match=r"^kernel 'test' \(node '/layer'\): .*" + report):
        launch(body, np.zeros(1, np.int32), threads=64, declarations=declarations)


@pytest.mark.parametrize(
    ("size", "stride", "conflicts"),
    [
        (4, 4, 0),
        (4, 8, 1),
        (4, 128, 31),
        (4, 132, 0),
        (2, 2, 0),
        (8, 8, 0),
        (8, 16, 2),
        (16, 16, 0),
        (16, 128, 28),
        (16, 144, 0),
    ],
)
def test_bank_conflicts(size, stride, conflicts):
    store = f"store <{size} x i8> zeroinitializer, ptr addrspace(3) %p"
    counters = launch(at("%p", "@shared", size=stride) + store, shared=32 * stride, blocks=3)
    assert (counters["shared_requests"], counters["bank_conflicts"]) == (3, 3 * conflicts)


@pytest.mark.parametrize(("stride", "conflicts"), [(0, 0), (16, 0), (64, 12), (80, 0)])
def test_bank_conflicts_of_ldmatrix(stride, conflicts):
    body = f"""{stage("%b0", 2560, 32)} {BARRIER} {at("%row", "@shared", size=stride)}
      {LDMATRIX}(ptr addrspace(3) %row)"""
    assert launch(body, np.zeros(2560, np.uint8), shared=2560)["bank_conflicts"] == conflicts


@pytest.mark.parametrize(
    ("stride", "offset", "sectors", "uncoalesced"),
    [(4, 0, 4, 0), (4, 4, 5, 0), (0, 0, 1, 0), (8, 0, 8, 1), (128, 0, 32, 1)],
)
def test_global_sectors(stride, offset, sectors, uncoalesced):
    body = f"""{at("%p", "%b0", size=stride, offset=offset)}
      %x = load float, ptr addrspace(1) %p
      %y = call float @llvm.fma.f32(float %x, float %x, float %x)
      %z = fadd float %y, %x"""
    counters = launch(body, np.zeros(1024, np.float32))
    assert counters["global_read_bytes"] == 32 * sectors
    assert counters["uncoalesced_requests"] == uncoalesced
    assert counters["scalar_flops"] == 3 * 32


@pytest.mark.parametrize(("pending", "overlapped"), [(1, 2), (0, 0)])
def test_copies_in_flight_during_multiplies(pending, overlapped):
    body = PIPELINE.replace("group(i32 1)", f"group(i32 {pending})")
    counters = launch(body, np.zeros(1024, np.uint8), threads=64, shared=2048)
    assert (counters["mmas"], counters["multiplies_during_copies"]) == (2, overlapped)
