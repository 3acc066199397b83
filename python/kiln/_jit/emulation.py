"""Puts what the emulator has found in a launch in the terms of the kernel's source."""

import os
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

from kiln._errors import Error
from kiln._jit.emitter import Place

_REPORT = re.compile(r"kernel '\w+': (.*?)\n  at (.*?:\d+)(?:\n  and (.*?:\d+))?(?: \(input|$)")


class LineTraffic(NamedTuple):
    """The accesses of one line of a kernel. A request is one instruction of one warp."""

    file: str
    line: int
    text: str
    global_requests: int
    uncoalesced_requests: int
    shared_requests: int
    bank_conflicts: int


class Traffic(list[LineTraffic]):
    """Prints as a table."""

    def __str__(self) -> str:
        rows = ["   global uncoalesced    shared conflicts"]
        for each in self:
            counts = "{:9} {:11} {:9} {:9}".format(*each[3:])
            rows.append(f"{counts}  {each.file.rpartition('/')[2]}:{each.line}  {each.text}")
        return "\n".join(rows)


def _find_place(spelled: str, places: Iterable[Place]) -> Place:
    file, _, line = spelled.rpartition(":")
    known = (place for place in places if place[:2] == (file, int(line)))
    return next(known, Place(file, int(line), ""))


def read_traffic(counts: Mapping[bytes, Sequence[int]], places: Sequence[Place]) -> Traffic:
    found = (
        (_find_place(os.fsdecode(line), places), own) for line, own in counts.items() if any(own)
    )
    return Traffic(sorted(LineTraffic(*p[:2], p.text.strip(), *own) for p, own in found))


def explain(error: Error, name: str, places: Sequence[Place], grid: Sequence[int]) -> Error:
    """Any error but a report of the emulator stays as it is."""
    if not (report := _REPORT.search(str(error))):
        return error

    def name_program(block: re.Match[str]) -> str:
        number = int(block[1])
        ids = [number % grid[0], number // grid[0] % grid[1], number // (grid[0] * grid[1])]
        rank = 3 if grid[2] > 1 else 2 if grid[1] > 1 else 1
        return f"program {tuple(ids[:rank]) if rank > 1 else number}"

    message = re.sub(r"\bblock (\d+)", name_program, report[1])
    text = str(_find_place(report[2], places).blame(f"{name}: {message}"))
    if report[3]:
        other = _find_place(report[3], places)
        text += f"\n{other.file}:{other.line}: note: the other access\n    {other.text.strip()}"
    return Error(text)
