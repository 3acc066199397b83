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


class SourceFiles:
    """The files that a model was compiled from, known by their names and after a rename."""

    def __init__(self, paths: Iterable[Path] = ()) -> None:
        self._identities = {path: _identify(path) for path in paths}

    def save_beside(self, path: str | os.PathLike[str], *parts: memoryview) -> None:
        """Writes any regular file but these."""
        if Path(path).exists() and not Path(path).is_file():
            raise Error(f"{os.fspath(path)}: error: not a regular file, so it is not replaced")
        try:
            self._check_is_none(Path(path))
            write_atomically(Path(path), *parts)
        except OSError as error:
            raise Error(f"{os.fspath(path)}: error: {error.strerror}") from None

    def _check_is_none(self, path: Path) -> None:
        if (identity := _identify(path)) is None:
            return
        for source, original in self._identities.items():
            if identity in (original, _identify(source)):
                raise Error(
                    f"{path}: error: saving would replace the model's source '{source}'; "
                    "give another name"
                )


def _identify(path: Path) -> tuple[int, int, int] | None:
    """With the time, as a new file may get the inode of a deleted one."""
    with suppress(OSError):
        status = path.stat()
        return status.st_dev, status.st_ino, status.st_mtime_ns
    return None


def write_atomically(path: Path, *parts: memoryview) -> None:
    with _replacing(path) as file:
        with suppress(FileNotFoundError):
            os.fchmod(file.fileno(), path.stat().st_mode & 0o777)
        # The page cache takes a huge page for a write that covers one and causes no page fault.
        for part in parts:
            for start in range(0, len(part), _HUGE_PAGE):
                file.write(part[start : start + _HUGE_PAGE].tobytes())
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
