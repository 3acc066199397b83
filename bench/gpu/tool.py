"""Runs the `kiln` command on one GPU."""

import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

ROOT = Path(__file__).resolve().parents[2]
"""The checkout, or the kit, which is laid out as one."""
KILN = ROOT / "build/bin/kiln"
TARGETS = ["sm_90a", "sm_89", "sm_80"]
"""Best first."""
SETUP_SECONDS = 120
"""For each command that comes before a step's jobs."""

_PROBE = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = kiln.neg %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""


class ToolError(Exception):
    """A failure that is reported as a message, without a traceback."""


def run(command: Sequence[str | Path], seconds: float | None = None) -> str:
    """Gives the standard output."""
    try:
        result = subprocess.run(
            command, capture_output=True, errors="replace", cwd=ROOT, timeout=seconds, check=False
        )
    except (OSError, subprocess.TimeoutExpired) as error:
        raise ToolError(str(error)) from None
    if result.returncode:
        raise ToolError((result.stdout + result.stderr).strip() or f"status {result.returncode}")
    return result.stdout


@dataclass(frozen=True)
class Kiln:
    device: str

    def run(self, *arguments: str | Path, seconds: float | None = None) -> str:
        return run([KILN, *arguments, f"--device={self.device}"], seconds)

    def find_target(self, scratch: Path) -> str:
        """The best that the GPU can run."""
        probe = scratch / "probe.mlir"
        probe.write_text(_PROBE)
        for target in TARGETS:
            try:
                self.run("run", probe, f"--target={target}", seconds=SETUP_SECONDS)
                break
            except ToolError as error:
                if target == TARGETS[-1] or "needs compute capability" not in str(error):
                    raise
        return target
