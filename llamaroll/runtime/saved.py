"""Reads and writes the file of a saved sequence. docs/python.md describes the format."""

import hashlib
import struct
from pathlib import Path

import numpy as np

from llamaroll import _files
from llamaroll._errors import SavedSequenceError

FORMAT = 1
_MAGIC = b"llamaseq"
_HEADER = struct.Struct("<8sI32sQ")
_DIGEST = 32
_SAMPLES, _SAMPLE = 1024, 1 << 14


def fingerprint(model: Path) -> bytes:
    """Hash a model file's size and 16 MiB of samples from it. Hashing all of a large file would take minutes."""
    size = model.stat().st_size
    digest = hashlib.sha256(struct.pack("<Q", size))
    with model.open("rb") as file:
        for start in range(0, size, max(_SAMPLE, size // _SAMPLES)):
            file.seek(start)
            digest.update(file.read(_SAMPLE))
    return digest.digest()


def write(path: Path, model: bytes, tokens: list[int], state: bytes) -> None:
    digest = hashlib.sha256()
    with _files.staged(path) as partial, partial.open("wb") as file:
        for part in (_HEADER.pack(_MAGIC, FORMAT, model, len(tokens)), np.array(tokens, "<i4").tobytes(), state):
            digest.update(part)
            file.write(part)
        file.write(digest.digest())


def read(path: Path, model: bytes) -> tuple[list[int], bytes]:
    with path.open("rb") as file:
        head = file.read(_HEADER.size)
        if len(head) < _HEADER.size or not head.startswith(_MAGIC):
            raise SavedSequenceError(f"{path} is not a saved sequence. Pass a file that `save` wrote.")
        rest = file.read()
    _, version, owner, count = _HEADER.unpack(head)
    if version != FORMAT:
        raise SavedSequenceError(f"{path} is of format {version}, and this llamaroll reads {FORMAT}. Upgrade it.")
    body = memoryview(rest)[:-_DIGEST]
    digest = hashlib.sha256(head)
    digest.update(body)
    if digest.digest() != rest[-_DIGEST:] or 4 * count > len(body):
        raise SavedSequenceError(f"{path} is truncated or damaged. Get it again.")
    if owner != model:
        raise SavedSequenceError(f"{path} was saved with another model. Load it with that one.")
    return np.frombuffer(body, "<i4", count).tolist(), bytes(body[4 * count :])
