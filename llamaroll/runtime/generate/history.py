"""The tokens so far as the built-in drafters get them, so that a round pays only for those that are new."""

import weakref
from array import array
from collections.abc import Iterable, Sequence
from typing import overload

from llamaroll.runtime.memory.sequence_state import SequenceState

WIDTH = array("i").itemsize


def pack(tokens: Iterable[int]) -> bytes:
    return array("i", tokens).tobytes()


class History(Sequence[int]):
    """A copy of one generation's tokens. It is also the user that a draft model's prompt cache keeps a lane for."""

    def __init__(self) -> None:
        self.packed = bytearray()
        self.drafted_in: tuple[int | None, int] = None, 0
        """The version of the draft model's sequence after its last draft, and how many of these tokens it has."""
        self._mark = object()
        self._sequence: weakref.ref[SequenceState] | None = None

    def follow(self, sequence: SequenceState) -> None:
        same = self._sequence and self._sequence() is sequence and sequence.follower is self._mark
        kept = sequence.followed if same else 0
        self.packed[kept * WIDTH :] = pack(sequence.tokens[kept:])
        self.drafted_in = self.drafted_in[0], min(self.drafted_in[1], kept)
        self._sequence, sequence.follower, sequence.followed = weakref.ref(sequence), self._mark, len(sequence.tokens)

    @property
    def finish(self) -> str | None:
        """This is set once the sequence is gone, or drafts for another generation."""
        sequence = self._sequence() if self._sequence else None
        return None if sequence and sequence.follower is self._mark else "replaced"

    def __len__(self) -> int:
        return len(self.packed) // WIDTH

    @overload
    def __getitem__(self, index: int) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> list[int]: ...
    def __getitem__(self, index: int | slice) -> int | list[int]:
        with memoryview(self.packed).cast("i") as tokens:
            return tokens[index].tolist() if isinstance(index, slice) else tokens[index]
