"""Checks and times Kiln and its peers on each workload.

Both sides are timed alike: the median over single runs on an idle GPU, between two CUDA events,
with the tensors already there and the launches replayed from a CUDA graph.
"""

import json
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch

from bench.gpu.tool import Kiln, ToolError
from bench.gpu.workloads import Builder, Peer, Workload

TOLERANCE = 2e-2
"""Of the largest value of the f32 result."""
RUNS = 200


class Comparison:
    def __init__(self, kiln: Kiln, target: str, rehearse: bool) -> None:
        if not rehearse and not torch.cuda.is_available():
            raise ToolError("this PyTorch cannot use CUDA, so the benchmark has no peers")
        self._kiln, self._target, self._rehearse = kiln, target, rehearse
        if not rehearse:
            torch.cuda.set_device(kiln.device)
            print(f"{torch.cuda.get_device_name()}, PyTorch {torch.__version__}")
        torch.set_grad_enabled(False)
        torch.backends.cudnn.benchmark = True
        device = torch.device("cpu" if rehearse else kiln.device)
        self._workloads = Builder(kiln.folder, device).build_all()

    def benchmark(self) -> bool:
        """Fails for a wrong result of Kiln's, and not for a missed goal."""
        return self._for_each(self._compare)

    def tune(self, budget: float) -> bool:
        records = self._kiln.folder / "tuning.json"

        def tune_one(workload: Workload) -> None:
            before = self._time_kiln(workload, "none")
            self._kiln.run("tune", *self._arguments(workload, records), f"--budget={budget}")
            self._report("Kiln", before)
            self._report("Kiln, tuned", self._time_kiln(workload, records))

        return self._for_each(tune_one)

    def _for_each(self, action: Callable[[Workload], None]) -> bool:
        passed = True
        for workload in self._workloads:
            print(workload.name, flush=True)
            try:
                action(workload)
            except ToolError as error:
                print(f"  FAILED {error}")
                passed = False
        return passed

    def _compare(self, workload: Workload) -> None:
        own = self._time_kiln(workload, "none")
        self._report("Kiln", own)
        for position, (name, peer) in enumerate(workload.peers.items()):
            try:
                time = self._time_peer(peer, workload.expected)
            except Exception as error:  # A peer may be missing in any number of ways.
                print(f"  {name:<16}unavailable: {str(error).strip().splitlines()[:1]}")
                continue
            goal = f" (goal {workload.goal:.2f}x)" if position == 0 else ""
            self._report(name, time, f"  Kiln runs at {time / own:.2f}x its speed{goal}")

    def _report(self, name: str, milliseconds: float, note: str = "") -> None:
        result = "correct" if self._rehearse else f"{milliseconds:9.4f} ms{note}"
        print(f"  {name:<16}{result}", flush=True)

    def _arguments(self, workload: Workload, tuning: Path | str) -> list[str | Path]:
        inputs = workload.model.with_suffix(".inputs.npz")
        np.savez(inputs, **{name: x.cpu().numpy() for name, x in workload.inputs.items()})
        flags = [f"--target={self._target}", f"--tuning={tuning}", *workload.flags]
        return [workload.model, "--input", inputs, *flags]

    def _time_kiln(self, workload: Workload, tuning: Path | str) -> float:
        arguments = self._arguments(workload, tuning)
        expected = workload.model.with_suffix(".expected.npz")
        np.savez(expected, y=workload.expected.contiguous().cpu().numpy())
        limit = TOLERANCE * workload.expected.abs().max().item()
        self._kiln.run("check", *arguments, "--expect", expected, "--rtol=0", f"--atol={limit}")
        return float(json.loads(self._kiln.run("bench", *arguments, "--json"))["median_ms"])

    def _time_peer(self, peer: Peer, expected: torch.Tensor) -> float:
        error = (peer().float().cpu() - expected.cpu()).abs().max().item()
        if not error <= TOLERANCE * expected.abs().max().item():
            raise ToolError(f"its result is off by {error}")
        if self._rehearse:
            return 0
        # Libraries allocate their workspaces in the first calls on a stream.
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            for _ in range(3):
                peer()
        with torch.cuda.graph(graph, stream=stream):
            peer()
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        times = []
        for _ in range(RUNS):
            start.record()
            graph.replay()
            end.record()
            end.synchronize()
            times.append(float(start.elapsed_time(end)))
        return statistics.median(times)
