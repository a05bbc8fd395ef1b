"""Going back further than the window: saved recurrent states, where to take them, and which to give up."""

import bisect
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

from llamaroll.native.context import Logits

How = Literal["window", "checkpoint", "start"]

BUDGET = 512 << 20
_STRIDE = 1024
"""Tokens between checkpoints where a text has no better place for them."""


class Memory(Protocol):
    """One sequence in a context of libllama."""

    def length(self) -> int: ...

    def truncate(self, length: int) -> bool: ...

    def save(self) -> bytes:
        """Only the part that cannot be truncated."""

    def restore(self, state: bytes) -> bool: ...


@dataclass(frozen=True, eq=False)
class Checkpoint:
    length: int
    state: bytes
    logits: Logits | None = None

    @property
    def size(self) -> int:
        return len(self.state) + (0 if self.logits is None else self.logits.nbytes)


def places(tokens: Sequence[int], start: int, ends: Container[int]) -> set[int]:
    """Where to take them while `tokens[start:]` is decoded: before and after the last whole turn, and now and then."""
    turns = [i + 1 for i in range(start, len(tokens)) if tokens[i] in ends]
    return {*turns[-2:], *range(start - start % _STRIDE + _STRIDE, len(tokens) + 1, _STRIDE)}


class Checkpoints:
    """Those of one sequence, shortest first."""

    def __init__(self, kept: Iterable[Checkpoint] = ()) -> None:
        self.kept = list(kept)
        self._passing: Checkpoint | None = None

    def add(self, checkpoint: Checkpoint, *, passing: bool = False) -> None:
        """A `passing` one serves one draft, and gives way to the next such."""
        if self.at(checkpoint.length):
            return
        if passing:
            self.kept, self._passing = [each for each in self.kept if each is not self._passing], checkpoint
        bisect.insort(self.kept, checkpoint, key=lambda each: each.length)

    def at(self, length: int) -> Checkpoint | None:
        return next((each for each in self.kept if each.length == length), None)

    def forget_after(self, length: int) -> None:
        self.kept = [each for each in self.kept if each.length <= length]

    def go_back(self, memory: Memory, length: int, *, log: int) -> How:
        """Leave at most `length` tokens in the memory, and as many as can be had without decoding.

        A checkpoint with a replay log can itself be rewound, by up to `log`.
        """
        held = memory.length()
        if memory.truncate(min(length, held)):
            return "window"
        earlier = [each for each in self.kept if each.length <= min(length, held)][-1:]
        later = [each for each in self.kept if length < each.length <= min(length + log, held)][:1]
        for each in later + earlier:
            # A restore needs the attention cells up to its length. One that fails has emptied the sequence.
            if not memory.restore(each.state):
                break
            if memory.truncate(min(length, each.length)):
                return "checkpoint"
        memory.truncate(0)
        return "start"


def fit(owners: Sequence[Checkpoints], budget: int) -> None:
    """Give up those that save the fewest tokens, and each sequence's newest last. Forks share theirs."""
    while sum(each.size for each in {each for owner in owners for each in owner.kept}) > budget:
        worth: dict[Checkpoint, tuple[bool, int]] = {}
        for owner in owners:
            for before, each in zip([0, *(each.length for each in owner.kept)], owner.kept, strict=False):
                worth[each] = max(worth.get(each, (False, 0)), (each is owner.kept[-1], each.length - before))
        least = min(worth, key=worth.__getitem__)
        for owner in owners:
            owner.kept = [each for each in owner.kept if each is not least]
