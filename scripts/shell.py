"""The checkout's folders, and running commands in it."""

import os
import subprocess
from pathlib import Path

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build"
JOBS = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else 1


class DevError(Exception):
    """A failure that is reported as a message, without a traceback."""


def succeeds(*command: str | Path) -> bool:
    """Runs a command in the checkout, with its output on the terminal."""
    return subprocess.run(command, cwd=ROOT, check=False).returncode == 0


def run(*command: str | Path) -> None:
    if not succeeds(*command):
        raise DevError("this command failed: " + " ".join(map(str, command)))


def capture(*command: str | Path) -> subprocess.CompletedProcess[str]:
    return subprocess.run(command, cwd=ROOT, check=False, capture_output=True, text=True)


def announce(step: str) -> None:
    os.write(2, f"== {step}\n".encode())
