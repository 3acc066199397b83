"""Turns the compiler's counts into seconds, and fits the rates by which it does so."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

Counts = Mapping[str, Any]
"""What the compiler says of a model: its launches, and the bytes of its weights and tensors."""
Floats = NDArray[np.float64]

USUAL_CYCLES = {
    **dict.fromkeys(("products", "winograd", "encoded", "attention", "depthwise"), 1.0),
    "sums": 1.0,
    "staged": 2.0,
    "transforms": 6.0,
    "operations": 0.5,
    "functions": 12.0,
    "lanes": 2.0,
    "rows": 4.0,
    "launch": 1000.0,
}
"""For each kind of work. A fit keeps near these where it has little to go on."""
OVERLAP = 2.0
"""A kernel's time is this norm of its arithmetic's and its memory's: they partly overlap."""
PRIOR_WEIGHT = 2e-3


@dataclass(frozen=True)
class Machine:
    threads: int
    seconds: dict[str, float]
    """For one unit of each kind of work, when all threads share it."""
    slowdowns: dict[str, float]
    """The time that weights and tensors take, over the least that the bandwidths allow."""
    working_sets: list[int]
    bandwidths: list[float]
    """The best bytes per second for each working set."""

    def check(self) -> None:
        """Raises a ValueError, a TypeError or a KeyError for one that was stored damaged."""
        rates = [*(self.seconds[kind] for kind in USUAL_CYCLES), *self.bandwidths]
        numbers = [*rates, self.slowdowns["weights"], self.slowdowns["tensors"], self.threads]
        if not all(1e-18 < x < 1e18 for x in (*numbers, *self.working_sets)):
            raise ValueError("a number is beyond any machine's")
        if self.working_sets != sorted(self.working_sets):
            raise ValueError("the working sets are out of order")
        self._find_bandwidth(1)  # Needs one for each working set.

    def predict(self, counts: Counts) -> Floats:
        """The seconds of each launch."""
        return self._combine(*self._tabulate(counts))

    def fit(self, samples: Sequence[tuple[Counts, Floats]]) -> "Machine":
        """The rates that best give the measured seconds of each launch."""
        tables = [self._tabulate(counts) for counts, _ in samples]
        work, memory = (np.vstack(parts) for parts in zip(*tables, strict=True))
        measured = np.concatenate([seconds for _, seconds in samples])
        # Long kernels count for more, as they do in a model.
        shares = np.sqrt(measured) / np.sqrt(measured).sum()
        usual = np.array(list(USUAL_CYCLES.values()))
        kinds = len(usual)

        def convert(logs: Floats) -> "Machine":
            """`logs` holds the cycle's, and then each rate's distance from the usual."""
            seconds = usual * np.exp(logs[0] + logs[1 : 1 + kinds])
            return replace(
                self,
                seconds=dict(zip(USUAL_CYCLES, seconds.tolist(), strict=True)),
                slowdowns=dict(zip(self.slowdowns, np.exp(logs[-2:]).tolist(), strict=True)),
            )

        def find_loss(logs: Floats) -> float:
            errors = np.log(convert(logs)._combine(work, memory) / measured)
            return float(shares @ np.hypot(errors, 0.05) + PRIOR_WEIGHT * logs[1:] @ logs[1:])

        best = np.zeros(1 + kinds + 2)
        best[0] = np.log(np.median(measured / (work @ usual)))
        for step in np.geomspace(0.5, 0.005, 40):
            for move in step * np.eye(len(best)):
                best = min((best, best + move, best - move), key=find_loss)
        return convert(best)

    def _tabulate(self, counts: Counts) -> tuple[Floats, Floats]:
        """For each launch, its work by kind, and the least seconds for its weights and tensors."""
        work, memory = [], []
        # Since a launch last read its weights, all of the model has gone through the caches.
        cold = self._find_bandwidth(counts["weight_bytes"] + counts["tensor_bytes"])
        for launch in counts["launches"]:
            tasks = max(launch["tasks"], 1)
            idle = -(-tasks // self.threads) * self.threads / tasks
            costs = {kind: idle * amount for kind, amount in launch["costs"].items()}
            work.append([(costs | {"launch": 1}).get(kind, 0) for kind in USUAL_CYCLES])
            warm = self._find_bandwidth(launch["tensor_bytes"] + launch["weight_bytes"])
            memory.append([launch["weight_bytes"] / cold, launch["tensor_bytes"] / warm])
        return np.reshape(work, (-1, len(USUAL_CYCLES))), np.reshape(memory, (-1, 2))

    def _find_bandwidth(self, working_set: int) -> float:
        sizes = np.log(self.working_sets)
        return float(np.exp(np.interp(np.log1p(working_set), sizes, np.log(self.bandwidths))))

    def _combine(self, work: Floats, memory: Floats) -> Floats:
        arithmetic = work @ [self.seconds[kind] for kind in USUAL_CYCLES]
        moving = memory @ [self.slowdowns["weights"], self.slowdowns["tensors"]]
        seconds: Floats = (arithmetic**OVERLAP + moving**OVERLAP) ** (1 / OVERLAP)
        return seconds
