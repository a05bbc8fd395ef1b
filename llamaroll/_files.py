"""File operations that stay safe when a run is killed, or when another process or thread does the same."""

import fcntl
import hashlib
import json
import os
import secrets
import shutil
import stat
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from llamaroll import _places
from llamaroll._errors import LlamarollError
from llamaroll._progress import announce

_SILENT_SECONDS = 0.5
"""Most locks are held for a moment, and such a wait is not worth a line."""


def digest(value: object) -> str:
    """Returns a short key for anything that JSON can hold."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


@contextmanager
def locked(path: Path, *, wait: bool = True) -> Iterator[int]:
    """Holds the lock that guards `path`. Without `wait`, raises BlockingIOError if another process has the lock.

    Yields the lock's descriptor. A child that inherits it keeps the lock if this process is killed, which is why
    this uses flock and not a locking library.
    """
    if not _places.cache_is_writable():
        raise LlamarollError(
            f"the cache {_places.cache()} cannot be written, and this needs more than it holds. "
            "Run the same command as the cache's owner, or name another folder in LLAMAROLL_CACHE."
        )
    folder = _places.cache() / "locks"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / digest(path)).open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            if not wait:
                raise
            reason = f"Waiting for another llamaroll that is working on {path}"
            timer = threading.Timer(_SILENT_SECONDS, announce, [reason])
            timer.start()
            try:
                fcntl.flock(file, fcntl.LOCK_EX)
            finally:
                timer.cancel()
        try:
            yield file.fileno()
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)


def _temporary(path: Path, purpose: str) -> Path:
    """Returns an unused name beside `path`. It starts with the process id, by which pruning finds leftovers."""
    return path.with_name(f".{os.getpid()}.{purpose}.{secrets.token_hex(6)}")


def remove(path: Path) -> None:
    """Deletes a file or a folder. A folder is renamed first, so that nobody finds half of it."""
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path.rename(_temporary(path, "removed")))
    else:
        path.unlink(missing_ok=True)


@contextmanager
def staged(path: Path) -> Iterator[Path]:
    """Yields a temporary path for a new file or folder, which becomes `path` only if the block succeeds.

    A file is replaced in one step, and keeps its permissions. A symlink is followed. A pipe, a device or an open
    descriptor such as /dev/stdout cannot be replaced, so the finished file is copied into it.
    """
    old = path.stat() if path.exists() else None
    descriptor = _descriptor(path) if old else None
    if old and (descriptor is not None or not (stat.S_ISREG(old.st_mode) or stat.S_ISDIR(old.st_mode))):
        with tempfile.TemporaryDirectory() as folder:
            yield (partial := Path(folder) / "partial")
            _copy_into(partial, path, descriptor)
        return
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = _temporary(path, "partial")
    try:
        if old and stat.S_ISREG(old.st_mode):
            partial.touch(0o600)
        yield partial
        if old:
            with suppress(OSError):  # Only root may give a file away.
                os.chown(partial, old.st_uid, old.st_gid)
            with suppress(OSError):  # Some file systems have no modes.
                partial.chmod(stat.S_IMODE(old.st_mode))
        partial.replace(path)
    finally:
        remove(partial)


def _descriptor(path: Path) -> int | None:
    """Returns the open descriptor that an existing path stands for, as /dev/stdout stands for 1."""
    while path.parent.resolve() != Path("/dev/fd").resolve():
        if not path.is_symlink():
            return None
        path = path.parent / path.readlink()
    return int(path.name)


def _copy_into(source: Path, path: Path, descriptor: int | None) -> None:
    # Opening a descriptor by its name would overwrite what has been printed to a redirected standard output.
    sys.stdout.flush()
    stream = path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb")
    with stream, source.open("rb") as data:
        shutil.copyfileobj(data, stream)


def write(path: Path, data: str | bytes) -> None:
    with staged(path) as partial:
        partial.write_bytes(data.encode(errors="surrogateescape") if isinstance(data, str) else data)
