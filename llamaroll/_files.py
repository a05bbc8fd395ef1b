"""File operations that survive a kill and a second process."""

import fcntl
import hashlib
import json
import logging
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from llamaroll import _places

log = logging.getLogger(__name__)


def digest(value: object) -> str:
    """A short key for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[int]:
    """Hold the lock that guards `path`; without `wait`, raise BlockingIOError if another process has it.

    Yields the descriptor. A child that inherits it keeps the lock if this process is killed, which is why this is
    flock and not a locking library.
    """
    folder = _places.cache() / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / digest(path)).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise
            log.info("Waiting for another llamaroll that is working on %s", path)
            fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def remove(path: Path) -> None:
    """Delete a file or a folder. A folder loses its name first, so that half of one is never found."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(path.with_name(f".{os.getpid()}.removed")))
    else:
        path.unlink(missing_ok=True)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yield a free name beside `path`. What is made under it becomes `path` in one step, or is deleted."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{os.getpid()}.partial.{path.name}")
    remove(partial)
    try:
        yield partial
        partial.replace(path)
    finally:
        remove(partial)


def write(path: Path, data: str | bytes) -> None:
    with staged(path) as partial:
        partial.write_bytes(data.encode(errors="surrogateescape") if isinstance(data, str) else data)
