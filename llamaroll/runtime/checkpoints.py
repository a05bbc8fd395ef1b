"""Checkpoints are saved recurrent states, which let a sequence go back further than the window.

This module decides where to take them, which one to restore, and which to drop when they exceed their budget.
"""

import bisect
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from llamaroll.native.context import Logits

How = Literal["window", "checkpoint", "start"]

BUDGET = 512 << 20
_STRIDE = 1024
"""The number of tokens between regular checkpoints."""


class Memory(Protocol):
    """What libllama remembers of one sequence."""

    def length(self) -> int: ...

    def truncate(self, length: int) -> bool: ...

    def save(self) -> bytes:
        """Return the recurrent state. Attention cells are left out, because they can be truncated."""

    def restore(self, state: bytes) -> bool: ...


@dataclass(frozen=True, eq=False)
class Checkpoint:
    length: int
    state: bytes
    logits: Logits | None = None

    @property
    def size(self) -> int:
        return len(self.state) + (0 if self.logits is None else self.logits.nbytes)


def positions(tokens: Sequence[int], start: int, ends: Container[int]) -> set[int]:
    """Return the positions at which to take checkpoints while `tokens[start:]` is decoded.

    They are the start and the end of the last whole turn, and every multiple of the stride.
    """
    turns = [i + 1 for i in range(start, len(tokens)) if tokens[i] in ends]
    return {*turns[-2:], *range(start - start % _STRIDE + _STRIDE, len(tokens) + 1, _STRIDE)}


class Checkpoints:
    """The checkpoints of one sequence, ordered by position."""

    def __init__(self, kept: Iterable[Checkpoint] = ()) -> None:
        self.kept = list(kept)
        self._temporary: Checkpoint | None = None

    def add(self, checkpoint: Checkpoint, *, temporary: bool = False) -> None:
        """A temporary checkpoint covers one draft. The next temporary checkpoint replaces it."""
        if self.at(checkpoint.length):
            return
        if temporary:
            self.kept = [each for each in self.kept if each is not self._temporary]
            self._temporary = checkpoint
        bisect.insort(self.kept, checkpoint, key=lambda each: each.length)

    def at(self, length: int) -> Checkpoint | None:
        return next((each for each in self.kept if each.length == length), None)

    def forget_after(self, length: int) -> None:
        self.kept = [each for each in self.kept if each.length <= length]

    def go_back(self, memory: Memory, length: int, *, replay_window: int) -> How:
        """Shorten the memory to `length` tokens, or to the nearest earlier position that needs no decoding.

        In replay mode a checkpoint holds the replay log, so it can itself be rewound by up to `replay_window` tokens.
        """
        held = memory.length()
        if memory.truncate(min(length, held)):
            return "window"
        earlier = [each for each in self.kept if each.length <= min(length, held)][-1:]
        later = [each for each in self.kept if length < each.length <= min(length + replay_window, held)][:1]
        for each in later + earlier:
            # A restore needs the attention cells up to its position. A failed restore empties the sequence.
            if not memory.restore(each.state):
                break
            if memory.truncate(min(length, each.length)):
                return "checkpoint"
        memory.truncate(0)
        return "start"


def evict_to_budget(owners: Sequence[Checkpoints], budget: int) -> None:
    """Drop checkpoints until they fit in `budget` bytes. A checkpoint that forks share counts once.

    The checkpoint that saves the fewest tokens is dropped first, and each sequence's newest is dropped last.
    """
    while sum(each.size for each in {each for owner in owners for each in owner.kept}) > budget:
        worth: dict[Checkpoint, tuple[bool, int]] = {}
        for owner in owners:
            for before, each in zip([0, *(each.length for each in owner.kept)], owner.kept, strict=False):
                worth[each] = max(worth.get(each, (False, 0)), (each is owner.kept[-1], each.length - before))
        least = min(worth, key=worth.__getitem__)
        for owner in owners:
            owner.kept = [each for each in owner.kept if each is not least]
