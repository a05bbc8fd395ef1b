"""Reads and writes the file of a saved sequence. docs/formats.md describes the format."""

import hashlib
import io
import json
import struct
from pathlib import Path
from typing import Any

import numpy as np

from llamaroll import _files
from llamaroll._errors import SavedSequenceError
from llamaroll.runtime.memory.checkpoints import Checkpoint, Checkpoints
from llamaroll.runtime.memory.origin import Origin
from llamaroll.runtime.memory.sequence_state import StoredSequence

FORMAT = 3
_MAGIC = b"llamaseq"
_HEADER = struct.Struct("<8sI32sQ")
_SIZE = struct.Struct("<Q")
_DIGEST = 32


def write(path: Path, model: Origin, stored: StoredSequence) -> None:
    states = [stored.state]
    listed = []
    for each in stored.checkpoints.kept:
        states += [each.state, b"" if each.logits is None else each.logits.astype("<f4").tobytes()]
        listed.append({"position": each.length, "state": len(states[-2]), "logits": len(states[-1])})
    index = {"state": len(stored.state), "checkpoints": listed, "landmarks": stored.checkpoints.landmarks}
    states.append(stored.head)
    index["head"] = len(stored.head)
    index["pins"] = sorted(stored.checkpoints.pins)
    index["origin"], index["long_rope"] = model.proof(), stored.long_rope
    if stored.conversation is not None:
        index["conversation"] = stored.conversation
    text, tokens = json.dumps(index).encode(), np.array(stored.tokens, "<i4").tobytes()
    digest = hashlib.sha256()
    with _files.staged(path) as partial, partial.open("wb") as file:
        for part in (
            _HEADER.pack(_MAGIC, FORMAT, model.samples[0], len(stored.tokens)),
            tokens,
            _SIZE.pack(len(text)),
            text,
            *states,
        ):
            digest.update(part)
            file.write(part)
        file.write(digest.digest())


def read(path: Path, model: Origin) -> StoredSequence:
    with path.open("rb") as file:
        head = file.read(_HEADER.size)
        if len(head) < _HEADER.size or not head.startswith(_MAGIC):
            raise SavedSequenceError(f"{path} is not a saved sequence. Pass a file that `save` wrote.")
        rest = file.read()
    _, version, owner, count = _HEADER.unpack(head)
    if not 1 <= version <= FORMAT:
        raise SavedSequenceError(f"{path} is of format {version}, and this llamaroll reads 1 to {FORMAT}. Upgrade it.")
    damaged = SavedSequenceError(f"{path} is truncated or damaged. Get it again.")
    size = len(rest) - _DIGEST
    digest = hashlib.sha256(head)
    digest.update(memoryview(rest)[:size])
    if digest.digest() != rest[size:] or 4 * count > size:
        raise damaged
    body = io.BytesIO(rest)
    tokens = np.frombuffer(body.read(4 * count), "<i4").tolist()
    try:
        index = json.loads(body.read(*_SIZE.unpack(body.read(_SIZE.size)))) if version > 1 else {}
        stored = (
            _read_indexed(tokens, index, body) if version > 1 else StoredSequence(tokens, body.read(size - 4 * count))
        )
        proof = dict(index["origin"]) if version > 2 else {}
    except (ValueError, KeyError, TypeError, OverflowError, struct.error):
        raise damaged from None
    matches = model.matches(proof)
    if not (owner in model.samples if matches is None else matches):
        raise SavedSequenceError(f"{path} was saved with another model. Load it with that one.")
    if proof and matches is None:  # Its tokens are decoded again.
        stored.state, stored.head, stored.checkpoints.kept = b"", b"", []
    return stored


def _read_indexed(tokens: list[int], index: dict[str, Any], body: io.BytesIO) -> StoredSequence:
    stored = StoredSequence(tokens, body.read(index["state"]), Checkpoints(landmarks=dict(index["landmarks"])))
    stored.checkpoints.pins = frozenset(index.get("pins", ()))
    stored.conversation, stored.long_rope = index.get("conversation"), index.get("long_rope")
    for each in index["checkpoints"]:
        state, logits = body.read(each["state"]), np.frombuffer(body.read(each["logits"]), "<f4")
        stored.checkpoints.kept.append(Checkpoint(each["position"], state, logits if logits.size else None))
    stored.head = body.read(index.get("head", 0))
    return stored
