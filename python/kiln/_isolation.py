"""Runs the compiler where Ctrl-C can leave it at once, and where it cannot end this process.

That is another thread, unless memory is limited. LLVM aborts when an allocation fails, so it then
gets a process of its own. That process is started afresh: `fork` hangs while another thread is in
NumPy's OpenBLAS.
"""

import fcntl
import os
import pickle
import re
import resource
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import warnings
from concurrent.futures import Future, wait
from contextlib import suppress
from pathlib import Path
from typing import Any

from kiln._errors import Error

Reply = tuple[int | None, list[bytes], Any]
"""Any artifact's descriptor, the warnings and a report."""

_POLL_SECONDS = 0.1
_DESCRIPTOR = re.compile(r"^/(?:dev|proc/self)/fd/(\d+)$")
_SERVE = "import sys; sys.path[:] = sys.argv[2:]; import kiln._isolation as m; m.serve(sys.argv[1])"


def run_compiler(function: str, request: dict[str, Any], *others: Any) -> tuple[Any, Any]:
    """Calls that function of `_compiler`, and issues its warnings.

    Returns any artifact's descriptor, which the caller closes, and the function's report.
    """
    if limit := _find_memory_limit():
        name = os.fsdecode(request["source"][0])
        fd, messages, report = _run_in_process(name, limit, function, (request, *others))
    else:
        fd, messages, report = _run_in_thread(function, (request, *others))
    try:
        for message in messages:
            warnings.warn(os.fsdecode(message), stacklevel=1)
    except BaseException:
        _close(fd)
        raise
    return fd, report


def _close(fd: int | None) -> None:
    if fd is not None:
        os.close(fd)


def _find_memory_limit() -> str | None:
    """Names whatever would make an allocation fail."""
    for kind, command in ((resource.RLIMIT_AS, "ulimit -v"), (resource.RLIMIT_DATA, "ulimit -d")):
        if (size := resource.getrlimit(kind)[0]) != resource.RLIM_INFINITY:
            return f"the limit of {size >> 20} MiB ({command})"
    with suppress(OSError):
        if Path("/proc/sys/vm/overcommit_memory").read_text().strip() == "2":
            return "the system's commit limit (vm.overcommit_ratio)"
    return None


def _run_in_thread(function: str, arguments: tuple[Any, ...]) -> Reply:
    from kiln import _compiler  # Loads LLVM, which running a saved model never needs.

    cancellation = _compiler.Cancellation()
    outcome: Future[Reply] = Future()

    def work(outcome: Future[Reply]) -> None:
        try:
            outcome.set_result(getattr(_compiler, function)(*arguments, cancellation))
        except Exception as error:
            outcome.set_exception(error.with_traceback(None))

    # Not a daemon: LLVM must have stopped before the process destroys its globals.
    thread = threading.Thread(target=work, args=[outcome], name=f"kiln.{function}", daemon=False)
    try:
        try:
            thread.start()
        except RuntimeError:  # The system has no thread to spare, or Python is exiting.
            work(outcome)
        # A signal that another thread receives does not end a wait.
        while not outcome.done():
            wait([outcome], _POLL_SECONDS)
        if thread.is_alive():
            thread.join()
    except BaseException:
        cancellation.request()
        outcome.add_done_callback(_discard)
        raise
    try:
        return outcome.result()
    finally:
        del outcome  # An error refers to this frame, and the cycle would keep the weights.


def _discard(outcome: Future[Reply]) -> None:
    if not outcome.exception():
        _close(outcome.result()[0])


def _run_in_process(name: str, limit: str, function: str, arguments: tuple[Any, ...]) -> Reply:
    ours, theirs = socket.socketpair()
    with ours, theirs, tempfile.TemporaryFile() as log:
        ours.setblocking(True)
        try:
            process = subprocess.Popen(
                [sys.executable, "-c", _SERVE, str(theirs.fileno()), *map(str, sys.path)],
                pass_fds=[theirs.fileno(), *map(int, _DESCRIPTOR.findall(name))],
                stderr=log,
                # NumPy's threads would take memory, and have nothing to do.
                env=os.environ | {"OPENBLAS_NUM_THREADS": "1"},
                # Ctrl-C is for this process to handle or to ignore.
                process_group=0,
            )
        except OSError as error:
            raise Error(f"{name}: error: cannot start the compiler: {error.strerror}") from None
        try:
            theirs.close()
            with suppress(ConnectionError), ours.makefile("wb") as requests:
                pickle.dump((function, arguments), requests, protocol=5)
            reply = _receive(ours)
        finally:
            process.kill()
            process.wait()
        log.seek(0)
        printed = log.read().decode(errors="replace")
    if reply is None:
        last_words = printed.strip().rpartition("\n")[2] or f"status {process.returncode}"
        raise Error(
            f"{name}: error: out of memory: the compiler stopped under {limit}; raise it, "
            f"or compile elsewhere and load the .kiln file\n{last_words}"
        )
    print(printed, end="", file=sys.stderr)
    if isinstance(reply, Error):
        raise reply
    return reply


def _receive(channel: socket.socket) -> Reply | Error | None:
    """None if the compiler ended without a reply."""
    with suppress(ConnectionError, EOFError, pickle.UnpicklingError):
        _, fds, _, _ = socket.recv_fds(channel, 1, 1)
        for fd in fds:
            os.set_inheritable(fd, False)
        with channel.makefile("rb") as replies:
            reply: Any = pickle.load(replies)
        return reply if isinstance(reply, Error) else (next(iter(fds), None), reply[0], reply[1])
    return None


def serve(descriptor: str) -> None:
    """The compiler's process: answers one request on a socket."""
    from kiln import _compiler

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    channel = socket.socket(fileno=int(descriptor))
    channel.setblocking(True)
    with channel.makefile("rb") as requests:
        function, arguments = pickle.load(requests)
    _end_with_parent(channel)
    # LLVM's thread pool would swallow an exception, and go on without that task's work.
    _compiler.abort_when_out_of_memory()
    reply: object
    try:
        fd, *reply = getattr(_compiler, function)(*arguments, _compiler.Cancellation())
        fds = [] if fd is None else [fd]
    except Error as error:
        fds, reply = [], error
    signal.signal(signal.SIGIO, signal.SIG_IGN)
    socket.send_fds(channel, [b"."], fds)
    channel.sendall(pickle.dumps(reply))


def _end_with_parent(channel: socket.socket) -> None:
    """Has the kernel send SIGIO, which is fatal, when the other end is closed."""
    signal.signal(signal.SIGIO, signal.SIG_DFL)
    fcntl.fcntl(channel, fcntl.F_SETOWN, os.getpid())
    fcntl.fcntl(channel, fcntl.F_SETFL, os.O_ASYNC)
