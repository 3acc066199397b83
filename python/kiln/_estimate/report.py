"""`kiln.estimate`, and what it returns."""

import dataclasses
import json
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

from kiln._errors import Error
from kiln._estimate.calibration import get_machine
from kiln._subject import Subject

_ROWS = 10


@dataclass(frozen=True)
class KernelEstimate:
    """The sums over the launches of one kernel in a run."""

    name: str
    nodes: list[str]
    schedule: str
    calls: int
    seconds: float
    bytes: int
    """Read and written."""


@dataclass(frozen=True, repr=False)
class Estimate:
    model: str
    threads: int
    seconds: float
    weight_bytes: int
    """As they are packed."""
    tensor_bytes: int
    """Inputs, outputs, state, intermediate tensors and each thread's scratch."""
    kernels: list[KernelEstimate]
    """From the slowest."""

    @property
    def bytes(self) -> int:
        return self.weight_bytes + self.tensor_bytes

    def to_dict(self) -> dict[str, Any]:
        return dataclasses.asdict(self)

    def __repr__(self) -> str:
        threads = f"{self.threads} thread{'s' * (self.threads != 1)}"
        lines = [
            f"{self.model}: about {1e3 * self.seconds:.3g} ms on {threads}, with "
            f"{self.weight_bytes / 1e6:.1f} MB of weights and {self.bytes / 1e6:.1f} MB in all",
            f"{'ms':>9} {'calls':>6} {'MB moved':>9}  kernel",
            *(
                f"{1e3 * x.seconds:9.3f} {x.calls:6} {x.bytes / 1e6:9.1f}  {x.name}"
                for x in self.kernels[:_ROWS]
            ),
        ]
        if len(self.kernels) > _ROWS:
            lines.append(f"and {len(self.kernels) - _ROWS} more")
        return "\n".join(lines)


def estimate(
    source: Any, inputs: Any = None, *, calibrate: bool = False, **options: Any
) -> Estimate:
    """Predicts the time and the memory of one run on this machine. Nothing of the model runs.

    `source` and `options` are as for `kiln.compile`, and `inputs` are a PyTorch model's examples.
    The first call for a number of threads measures the machine, and `calibrate` does so again.
    """
    subject = Subject("estimate", source, inputs, options)
    if subject.is_artifact:
        raise Error(f"{subject.name} is already compiled; give its source to estimate it")
    if inputs is not None and not subject.torch:
        raise Error("only a PyTorch model takes inputs here; give other models' sizes as `shapes`")
    if subject.options.device not in (None, "cpu"):
        raise Error(f"only a CPU's time can be estimated, not that of '{subject.options.device}'")
    if "," in subject.options.spell_targets():
        raise Error("an estimate is for one target; name the one that this machine would run")
    counts = json.loads(subject.run()["json"])
    machine = get_machine(counts["target"], subject.options, calibrate)
    by_kernel = defaultdict(list)
    for launch, seconds in zip(counts["launches"], machine.predict(counts).tolist(), strict=True):
        by_kernel[launch["kernel"]].append(launch | {"seconds": seconds})
    kernels = [
        KernelEstimate(
            name,
            list(dict.fromkeys(node for x in launches for node in x["nodes"])),
            launches[0]["schedule"],
            len(launches),
            sum(x["seconds"] for x in launches),
            sum(x["weight_bytes"] + x["tensor_bytes"] for x in launches),
        )
        for name, launches in by_kernel.items()
    ]
    scratch = max((launch["scratch_bytes"] for launch in counts["launches"]), default=0)
    return Estimate(
        subject.name,
        machine.threads,
        sum(kernel.seconds for kernel in kernels),
        counts["weight_bytes"],
        counts["tensor_bytes"] + scratch * machine.threads,
        sorted(kernels, key=lambda kernel: -kernel.seconds),
    )
