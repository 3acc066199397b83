"""What kernels in Python print as they run."""

import numpy as np
import pytest
from jit_support import each_device  # noqa: F401

import kiln
import kiln.language as tl


def test_each_element_is_printed_with_its_place(capsys):
    @kiln.jit
    def show(x):
        row = tl.load(x + tl.arange(0, 2))
        if tl.program_id(1) == 1:
            print("row", row[None, :], -3)
        tl.device_print("bits: ", tl.max(row), hex=True)
        print("100% {done}")

    show[1, 2](np.float32([0.1, -np.inf]))
    assert capsys.readouterr().out.splitlines() == [
        "pid (0, 0, 0) idx () bits: 0x3dcccccd",
        "pid (0, 0, 0) 100% {done}",
        "pid (0, 1, 0) idx (0, 0) row: (operand 0) 0.1",
        "pid (0, 1, 0) idx (0, 1) row: (operand 0) -inf",
        "pid (0, 1, 0) idx () row: (operand 1) -3",
        "pid (0, 1, 0) idx () bits: 0x3dcccccd",
        "pid (0, 1, 0) 100% {done}",
    ]


def test_a_launch_that_fails_has_printed_first(capsys):
    @kiln.jit
    def stray(x, n):
        print("n", n)
        tl.store(x + n, 0)

    with pytest.raises(kiln.Error, match="at element 5"):
        stray[(1,)](np.zeros(2), 5, device="cpu")
    assert capsys.readouterr().out == "pid (0, 0, 0) idx () n: 5\n"


def test_too_much_is_cut_short_with_a_note(capsys, monkeypatch):
    @kiln.jit
    def chatter():
        print("i", tl.arange(0, 4))

    for module in (kiln._jit.printing, kiln._jit.compiled):
        monkeypatch.setattr(module, "LOG_WORDS", 16)
    chatter[(3,)]()
    *lines, last = capsys.readouterr().out.splitlines()
    assert (len(lines), "left out" in last) == (8, True)
