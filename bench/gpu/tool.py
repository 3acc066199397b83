"""Runs the `kiln` binary on one GPU."""

import os
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

TARGETS = ["sm_90a", "sm_89", "sm_80"]
"""Best first."""
TIME_LIMIT = 600
"""In seconds. A kernel that waits on the wrong barrier never ends."""

_PROBE = """func.func @main(%x: tensor<4xf32>) -> tensor<4xf32> {
  %y = kiln.neg %x : tensor<4xf32>
  return %y : tensor<4xf32>
}"""


class ToolError(Exception):
    """A failure that is reported as a message, without a traceback."""


@dataclass(frozen=True)
class Kiln:
    binary: Path
    device: str
    folder: Path
    """For the cache and other temporary files."""

    def run(self, *arguments: str | Path, under: Sequence[str] = ()) -> str:
        """Gives the standard output. `under` is a command that wraps the binary."""
        command = [*under, self.binary.resolve(), *arguments, f"--device={self.device}"]
        environment = os.environ | {"KILN_CACHE_DIR": str(self.folder / "cache")}
        try:
            result = subprocess.run(
                command,
                capture_output=True,
                text=True,
                errors="replace",
                env=environment,
                timeout=TIME_LIMIT,
                check=False,
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            raise ToolError(str(error)) from None
        if result.returncode:
            raise ToolError(
                (result.stdout + result.stderr).strip() or f"status {result.returncode}"
            )
        return result.stdout

    def find_targets(self) -> list[str]:
        """Those that the GPU can run, best first."""
        probe = self.folder / "probe.mlir"
        probe.write_text(_PROBE)
        targets = []
        for target in TARGETS:
            try:
                self.run("run", probe, f"--target={target}")
                targets.append(target)
            except ToolError as error:
                if target == TARGETS[-1] or "needs compute capability" not in str(error):
                    raise
        return targets
