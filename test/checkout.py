"""Where the checkout is, and the environment in which a test runs a script as a user would."""

import os
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def shell_environment():
    """Has the built commands and this Python on its PATH, and the built package for that Python."""
    folders = [ROOT / "build/bin", Path(sys.executable).parent, os.environ["PATH"]]
    return os.environ | {
        "PATH": os.pathsep.join(map(str, folders)),
        "PYTHONPATH": os.pathsep.join(map(str, [ROOT / "build/python", ROOT])),
    }
