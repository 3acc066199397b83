"""The commands that the wheel installs. They live in the compiler's module, to share its LLVM."""

import os
import signal
import sys
from collections.abc import Callable

from kiln import _compiler


def _run(tool: Callable[[list[bytes]], int]) -> int:
    # Python would notice an interrupt only once the tool had finished.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    return tool([os.fsencode(word) for word in sys.argv])


def run_kiln() -> int:
    return _run(_compiler.run_kiln)


def run_kiln_opt() -> int:
    return _run(_compiler.run_kiln_opt)
