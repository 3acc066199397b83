"""What the emulator says about a kernel in Python, line by line."""

import inspect
import re

import numpy as np
import pytest

import kiln
import kiln.language as tl


@pytest.fixture(autouse=True)
def on_the_emulator():
    with tl.launch_options(device="emulator"):
        yield


def zeros(*shape):
    return np.zeros(shape, np.int32)


def report(launch, *arguments):
    """With each "file:line:" replaced, once it is seen to be that of the text below it."""
    with pytest.raises(kiln.Error) as caught:
        launch(*arguments)
    source = inspect.getsource(inspect.getmodule(report)).splitlines()
    quotes = re.findall(rf"^{re.escape(__file__)}:(\d+): (.*)\n    (.*)", str(caught.value), re.M)
    assert quotes, caught.value
    for line, _, text in quotes:
        assert source[int(line) - 1].strip() == text
    return [re.sub(r"thread \d+ ", "", part) for quote in quotes for part in quote[1:]]


@kiln.jit
def read_at(x, i):
    return tl.load(x + i)


@pytest.mark.parametrize(
    ("x", "y", "first", "expected"),
    [
        (6, 8, 0, ["reads 'x' at element 6, but it has 6", "return tl.load(x + i)"]),
        (8, 8, -1, ["reads 'x' at element -1, but it has 8", "return tl.load(x + i)"]),
        (8, 7, 0, ["writes 'y' at element 7, but it has 7", "tl.store(y + i, values + 1)"]),
    ],
)
def test_an_access_outside_its_tensor(x, y, first, expected):
    @kiln.jit
    def copy(unused, x, y, first):
        i = tl.arange(0, 8)
        values = read_at(x, i + first)
        tl.store(y + i, values + 1)

    message, text = report(copy[(1,)], zeros(1), zeros(x), zeros(y), first)
    assert [message, text] == [
        f"error: copy: out-of-bounds access in program 0: {expected[0]}",
        expected[1],
    ]


@pytest.mark.parametrize("target", ["sm_80", "sm_90a"])
def test_a_pipelined_copy_has_the_line_of_its_load(target):
    @kiln.jit
    def multiply(a, b, c, depth):
        i, k = tl.arange(0, 64), tl.arange(0, 32)
        sums = tl.zeros([64, 64], tl.float32)
        for first in range(0, depth, 32):
            left = tl.load(a + i[:, None] * depth + first + k[None, :])
            right = tl.load(b + (first + k[:, None]) * 64 + i[None, :])
            sums = tl.dot(left, right, sums)
        tl.store(c + i[:, None] * 64 + i[None, :], sums)

    a, c = np.ones((64, 128), np.float16), np.ones((64, 64), np.float32)
    with tl.launch_options(device="emulator", target=target):
        traffic = multiply[(1,)](a, a.copy(), c, 128).traffic
        message, text = report(multiply[(1,)], a, a[:-1].copy(), c, 128)
    assert re.search("reads.* 'b' at element", message)
    assert text.startswith("right = tl.load(")
    assert not any(line.text.startswith("for ") and line.global_requests for line in traffic)


def test_two_programs_write_one_element():
    @kiln.jit
    def fill(y):
        row = tl.program_id(1)
        tl.store(y + tl.program_id(0) * 4 + tl.arange(0, 4), row)

    store = "tl.store(y + tl.program_id(0) * 4 + tl.arange(0, 4), row)"
    message, *rest = report(fill[(3, 2)], zeros(12))
    assert re.fullmatch(
        r"error: fill: global-memory race in program \(0, 1\): writes 'y' at element [0-3], "
        r"which program \(0, 0\) writes too, with no lock between",
        message,
    )
    assert rest == [store, "note: the other access", store]


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (-1, "reads 'x' at element 1, which program 0 writes"),
        (1, "writes 'x' at element 2, which program 0 reads"),
    ],
)
def test_a_program_reads_what_another_writes(step, message):
    @kiln.jit
    def smooth(x, step):
        own = tl.program_id(0) + 1
        beside = tl.load(x + own + step)
        tl.store(x + own, beside)

    found, first, _, second = report(smooth[(2,)], zeros(4), step)
    assert f"race in program 1: {message}" in found
    lines = ["beside = tl.load(x + own + step)", "tl.store(x + own, beside)"]
    assert [first, second] == lines[::-step]


def test_a_total_that_one_program_clears_while_others_add():
    @kiln.jit
    def count(total):
        if tl.program_id(0) == 0:
            tl.store(total, 0)
        tl.atomic_add(total, 1)

    message, first, _, second = report(count[(2,)], zeros(1))
    assert "updates 'total' at element 0, which program 0 writes" in message
    assert (first, second) == ("tl.atomic_add(total, 1)", "tl.store(total, 0)")


@kiln.jit
def add_under_a_lock(sums, locks, counts, LOCKS: tl.constexpr, RELEASES_EARLY: tl.constexpr):
    program = tl.program_id(0)
    lock, part = locks + program % LOCKS, sums + program % 2 * 256 + tl.arange(0, 256)
    while tl.atomic_cas(lock, 0, 1) == 1:
        pass
    total = tl.full([256], program, tl.int32)
    if tl.load(counts + program % 2) == 0:
        tl.atomic_xchg(counts + program % 2, 1)
    else:
        total += tl.load(part)
    if RELEASES_EARLY:
        tl.atomic_xchg(lock, 0)
    tl.store(part, total)
    tl.atomic_xchg(lock + 4 * RELEASES_EARLY, 0)


def test_locks_order_programs():
    for locks in (1, 2):
        add_under_a_lock[(9,)](sums := zeros(2, 256) - 1, zeros(8), zeros(2), locks, False)
        assert (sums == [[20], [16]]).all()


@pytest.mark.parametrize(("locks", "releases_early"), [(3, False), (2, True)])
def test_a_lock_that_does_not_cover_the_access(locks, releases_early):
    arguments = zeros(2, 256), zeros(8), zeros(2), locks, releases_early
    assert "global-memory race in program 2" in report(add_under_a_lock[(9,)], *arguments)[0]


def test_what_is_no_race():
    @kiln.jit
    def finish(parts, done, flag, total):
        program = tl.program_id(0)
        tl.store(flag, 7)
        tl.store(parts + program, program)
        if tl.atomic_add(done, 1) == tl.num_programs(0) - 1:
            tl.store(total, tl.sum(tl.load(parts + tl.arange(0, 64)).to(tl.int32)))
            tl.store(done, 0)

    finish[(64,)](np.zeros(64, np.int8), done := zeros(1), flag := zeros(1), total := zeros(1))
    assert (done, flag, total) == (0, 7, 63 * 32)


def test_traffic_by_line():
    @kiln.jit
    def gather(x, y, stride):
        i = tl.program_id(0) * 128 + tl.arange(0, 128)
        values = tl.load(x + i * stride)
        values -= tl.max(values)
        tl.store(y + i, values)

    for stride, is_uncoalesced in [(1, False), (16, True), (16, True)]:
        kernel = gather[(2,)](zeros(256 * stride), zeros(256), stride)
        lines = {line.text.split("tl.")[1].split("(")[0]: line for line in kernel.traffic}
        load, store = lines["load"], lines["store"]
        assert (load.file, load.line + 2) == (__file__, store.line)
        assert load.uncoalesced_requests == load.global_requests * is_uncoalesced
        assert load.global_requests > 0
        assert (store.global_requests, store.uncoalesced_requests) == (8, 0)
        assert lines["max"].shared_requests > 0
    assert re.search(r" 8 +0 +0 +0  test_jit_emulator.py:\d+  tl.store", str(kernel.traffic))
    with pytest.raises(kiln.Error, match='only after a launch with device="emulator"'):
        _ = gather[(2,)](zeros(256), zeros(256), 1, device="cpu").traffic
