"""Checks and times Kiln and its peers on one workload. This is the process of one job.

Both sides are timed alike. The tensors stay on the GPU, a series of runs is one CUDA graph, and a
time is the median over replays of that graph, between two events, divided by its runs.
"""

import argparse
import json
import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray

from bench.accuracy import find_error
from bench.gpu.jobs import Results
from bench.gpu.tool import KILN, Kiln, ToolError, run
from bench.gpu.workloads import Builder, Peer

TOLERANCE = 2e-2
"""Against the result in f32, as `find_error` measures."""
SECONDS = 1
"""Of replays, as in `kiln bench`."""


class Timing(NamedTuple):
    milliseconds: float
    error: float
    runs_per_sample: int


class Comparison:
    def __init__(self, options: argparse.Namespace, scratch: Path) -> None:
        self._options, self._scratch = options, scratch
        self._kiln, self._results = Kiln(options.device), Results(options.out)
        self._versions = {"torch": torch.__version__}
        if not options.rehearse:
            torch.cuda.set_device(options.device)
            self._versions["gpu"] = torch.cuda.get_device_name()
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        torch.backends.cudnn.allow_tf32 = False
        device = torch.device("cpu" if options.rehearse else options.device)
        self._workload = Builder(scratch, device).build(options.workload)
        self._inputs = scratch / "inputs.npz"
        np.savez(self._inputs, **{n: x.cpu().numpy() for n, x in self._workload.inputs.items()})

    def benchmark(self, compiled: bool) -> None:
        """Fails for a wrong result of Kiln's, and not for a missed goal or a peer's fault."""
        peers = [peer for peer in self._workload.peers if peer.is_compiled == compiled]
        if not peers:
            return
        own = self._time_kiln("none")
        self._report("Kiln", own)
        for peer in peers:
            try:
                timing = self._time_peer(peer, own.runs_per_sample)
            except Exception as error:  # A peer may be missing in any number of ways.
                reason = str(error).strip().partition("\n")[0] or type(error).__name__
                print(f"{peer.name:<16}unavailable: {reason}")
                self._results.add(workload=self._options.workload, engine=peer.name, failure=reason)
                continue
            note = f"  Kiln runs at {timing.milliseconds / own.milliseconds:.2f}x its speed"
            self._report(peer.name, timing, note + (f" (goal {peer.goal}x)" if peer.goal else ""))

    def tune(self, seconds: float) -> None:
        records = self._options.out / "tuning.jsonl"
        self._report("Kiln", self._time_kiln("none"))
        source = self._get_source(records)
        self._kiln.run("tune", *source, "--input", self._inputs, f"--budget={seconds}")
        self._report("Kiln, tuned", self._time_kiln(records))

    def _report(self, engine: str, timing: Timing, note: str = "") -> None:
        fields = timing._asdict() | self._versions
        if self._options.rehearse:
            del fields["milliseconds"]
        self._results.add(workload=self._options.workload, engine=engine, **fields)
        result = "correct" if self._options.rehearse else f"{timing.milliseconds:9.4f} ms{note}"
        print(f"{engine:<16}{result}")

    def _check(self, output: NDArray[Any]) -> float:
        expected = self._workload.expected.cpu().numpy()
        if output.shape != expected.shape:
            raise ToolError(f"the result has shape {output.shape}, not {expected.shape}")
        if not (error := find_error(output, expected)) <= TOLERANCE:
            raise ToolError(f"the result is off by {error:.1e}, where {TOLERANCE} is allowed")
        return error

    def _get_source(self, tuning: Path | str) -> list[str | Path]:
        flags = [f"--target={self._options.target}", f"--tuning={tuning}", *self._workload.flags]
        return [self._workload.model, *flags]

    def _time_kiln(self, tuning: Path | str) -> Timing:
        artifact, outputs = self._scratch / "compiled.kiln", self._scratch / "outputs.npz"
        run([KILN, "compile", *self._get_source(tuning), "-o", artifact])
        self._kiln.run("run", artifact, "--input", self._inputs, "--output", outputs)
        error = self._check(np.load(outputs)["y"])
        report = json.loads(self._kiln.run("bench", artifact, "--input", self._inputs, "--json"))
        return Timing(report["median_ms"], error, report["runs_per_sample"])

    def _time_peer(self, peer: Peer, runs: int) -> Timing:
        error = self._check(peer.call().float().cpu().numpy())
        if self._options.rehearse:
            return Timing(0, error, runs)
        # Libraries allocate their workspaces in the first calls on a stream.
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            for _ in range(3):
                peer.call()
        with torch.cuda.graph(graph, stream=stream):
            for _ in range(runs):
                peer.call()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        times: list[float] = []
        deadline = time.monotonic() + SECONDS
        while len(times) < 5 or time.monotonic() < deadline:
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / runs)
        return Timing(statistics.median(times), error, runs)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m bench.gpu.compare", description=__doc__)
    parser.add_argument("workload")
    parser.add_argument("--device", required=True)
    parser.add_argument("--target", required=True)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--rehearse", action="store_true")
    parser.add_argument("--compiled", action="store_true", help="the peers that need compiling")
    parser.add_argument("--tune", type=float, metavar="SECONDS", help="tune, and time no peer")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        comparison = Comparison(options, Path(scratch))
        try:
            if options.tune:
                comparison.tune(options.tune)
            else:
                comparison.benchmark(options.compiled)
        except ToolError as error:
            sys.exit(str(error))


if __name__ == "__main__":
    main()
