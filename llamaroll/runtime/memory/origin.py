"""Tells whether a saved sequence was computed by the model that is loaded."""

import functools
import hashlib
import struct
from collections.abc import Mapping
from pathlib import Path

from llamaroll import _files, _places
from llamaroll._errors import SavedSequenceError
from llamaroll.models import header
from llamaroll.native.model import Model

_SAMPLES, _SAMPLE = 1024, 1 << 14
_SAMPLES_OF_LATER_PARTS = 64


class Origin:
    def __init__(self, model: Model) -> None:
        self._model, self._parts = model, header.files_of(model.path)
        self._stamps = self._stamps_now()
        first, *others = self._parts
        digests = [_sampled(first, _SAMPLES), *(_sampled(part, _SAMPLES_OF_LATER_PARTS) for part in others)]
        self.samples = (hashlib.sha256(b"".join(digests)).digest() if others else digests[0], digests[0])
        """Formats 1 and 2 name their model only by one of these hashes: that of all its files, or that of the first."""
        self._has_identity = model.library.has("llama_model_get_identity")
        if self._has_identity:
            model.identify(_places.cache() / "identities")

    def proof(self) -> dict[str, str]:
        """Returns what a file keeps of its origin. This waits until the weights have been hashed."""
        return {"identity": self._identity()} if self._has_identity else {"sha256": self._sha256}

    def matches(self, proof: Mapping[str, object]) -> bool | None:
        """Returns None if there is no proof that this library can check."""
        if "identity" in proof and self._has_identity:
            return proof["identity"] == self._identity()
        return proof["sha256"] == self._sha256 if "sha256" in proof else None

    def _identity(self) -> str:
        with self._model.in_use():
            identity = self._model.identity()
        if not identity:
            raise self._changed()
        return identity

    @functools.cached_property
    def _sha256(self) -> str:
        """Stock and base 0.3.35 give a model no identity, so its files are hashed whole."""
        digests = self._stamps_now() == self._stamps and [_files.sha256(part) for part in self._parts]
        if not digests or self._stamps_now() != self._stamps:
            raise self._changed()
        return hashlib.sha256("".join(digests).encode()).hexdigest()

    def _stamps_now(self) -> list[tuple[int, ...]]:
        found = (part.stat() for part in self._parts if part.exists())
        return [(each.st_ino, each.st_size, each.st_mtime_ns) for each in found]

    def _changed(self) -> SavedSequenceError:
        return SavedSequenceError(
            f"{self._model.path} has changed since it was loaded, so no state can be matched to it. Load it again."
        )


def _sampled(model: Path, samples: int) -> bytes:
    size = model.stat().st_size
    digest = hashlib.sha256(struct.pack("<Q", size))
    with model.open("rb") as file:
        for start in range(0, size, max(_SAMPLE, size // samples)):
            file.seek(start)
            digest.update(file.read(_SAMPLE))
    return digest.digest()
