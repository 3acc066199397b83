"""Places the tensors of a launch in buffers that they share."""

from kiln._errors import Error
from kiln._jit.compiled import Span
from kiln._jit.module import Module
from kiln._jit.pointers import ORIGIN


def join_overlaps(
    module: Module, spans: list[Span], alignment: int
) -> tuple[tuple[int, ...], list[Span], list[int]]:
    """Gives tensors that overlap one aligned buffer. Returns the buffer of each tensor, the
    buffers, and the start and length of each tensor in its buffer."""
    sizes = [argument.buffer.dtype.itemsize for argument in module.tensors]
    runs: list[list[int]] = []
    run_of = {}
    for i in sorted(range(len(spans)), key=spans.__getitem__):
        address, length = spans[i]
        start, end = address - address % alignment, address + length * sizes[i]
        if not runs or start >= runs[-1][1]:
            runs.append([start, end])
        runs[-1][1] = max(runs[-1][1], end)
        run_of[i] = len(runs) - 1
    # Buffers are numbered as their first tensors come, whatever their addresses.
    firsts: dict[int, int] = {}
    groups = tuple(firsts.setdefault(run_of[i], i) for i in range(len(spans)))
    buffers = [
        (runs[run][0], (runs[run][1] - runs[run][0]) // sizes[i]) for run, i in firsts.items()
    ]
    return groups, buffers, _place(module, spans, [runs[run_of[i]][0] for i in range(len(spans))])


def flatten(module: Module, spans: list[Span]) -> tuple[list[Span], list[int]]:
    """The same for a flat kernel. Nothing asks for the length of its buffer."""
    return [(ORIGIN, 1)], _place(module, spans, [ORIGIN] * len(spans))


def _place(module: Module, spans: list[Span], origins: list[int]) -> list[int]:
    placements = []
    for argument, (address, length), origin in zip(module.tensors, spans, origins, strict=True):
        start, misalignment = divmod(address - origin, argument.buffer.dtype.itemsize)
        if misalignment:
            raise Error(f"argument '{argument.name}' is not aligned to its elements")
        placements += [max(start, 0), length]
    return placements
