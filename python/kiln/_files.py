"""Tells an artifact from a source, and saves one without harming any other file."""

import errno
import os
import secrets
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from kiln._errors import Error

_HUGE_PAGE = 2 << 20
_MAGIC = b"\x89KILN\r\n\x1a"


def is_artifact(path: Path) -> bool:
    """By the extension too, so that a damaged or missing one gets the loader's message."""
    if path.suffix.lower() == ".kiln":
        return True
    with suppress(OSError):
        if path.is_file():
            with path.open("rb") as file:
                return file.read(len(_MAGIC)) == _MAGIC
    return False


def check_is_no_source(path: Path, sources: Iterable[Path]) -> None:
    for source in sources:
        with suppress(OSError):
            if path.samefile(source):
                raise Error(
                    f"{path}: error: saving would replace the model's source '{source}'; "
                    "give another name"
                )


def write_atomically(path: Path, contents: memoryview) -> None:
    with _replacing(path) as file:
        # The page cache takes a huge page for a write that covers one and causes no page fault.
        for start in range(0, len(contents), _HUGE_PAGE):
            file.write(contents[start : start + _HUGE_PAGE].tobytes())
        file.flush()


@contextmanager
def _replacing(path: Path) -> Iterator[BinaryIO]:
    """The file has no name until it is whole, so even a kill leaves nothing."""
    partial = path.with_name(f".{secrets.token_hex(8)}.partial")
    try:
        if (nameless := _open_nameless(path.parent)) is None:
            with partial.open("xb") as file:
                yield file
        else:
            with os.fdopen(nameless, "wb") as file:
                yield file
                # Only with a `dir_fd` does Python call `linkat`, which can follow the link.
                os.link(f"/proc/self/fd/{nameless}", partial, src_dir_fd=nameless)
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def _open_nameless(folder: Path) -> int | None:
    """None on a file system that has no nameless files, such as NFS."""
    try:
        return os.open(folder, os.O_TMPFILE | os.O_WRONLY, 0o666)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:
            raise
    return None
