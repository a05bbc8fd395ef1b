"""Checkpoints are saved recurrent states, which let a sequence go back further than the window.

This module decides where to take them, which one to restore, and which to drop. They are taken at regular distances,
more densely near the end of a text, and at the landmarks that prompts return to most often: the start of the last
turn, the end of the last prompt, and the junction where the last prompt parted from the one before it.
"""

import bisect
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal, Protocol

from llamaroll.native.context import Logits

How = Literal["window", "checkpoint", "start"]

BUDGET = 512 << 20
MAX_PER_SEQUENCE = 32
_PROMPT_STRIDE = 512
_STRIDES_NEAR_END = (256, 128, 64)
"""A prompt gets one checkpoint for each of these, at a multiple of it that is one to two strides from the end."""
_REPLY_STRIDE = 48
"""The distance between checkpoints where tokens come a few at a time. With a draft on top, it stays under 64."""
_NEAR = 64
"""This is added to a checkpoint's distance from the end, so that the last few do not outweigh all the others."""
_PINNED = 3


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


@dataclass
class Checkpoints:
    """The checkpoints of one sequence, ordered by position, and the positions that should get one."""

    kept: list[Checkpoint] = field(default_factory=list)
    landmarks: dict[str, int] = field(default_factory=dict)
    """Positions by the name of their landmark. Their checkpoints are kept for as long as possible."""
    pins: frozenset[int] = frozenset()
    """The positions whose checkpoints the caller wants kept. No limit drops them."""
    _temporary: Checkpoint | None = None

    def copy(self) -> "Checkpoints":
        return Checkpoints(list(self.kept), dict(self.landmarks), self.pins, self._temporary)

    def note_prompt(self, new: Sequence[int], start: int, ends: Container[int], *, parted: bool) -> None:
        """Set the landmarks of a prompt whose `new` tokens begin at `start`. `ends` are the end-of-turn tokens."""
        turns = [start + i + 1 for i, token in enumerate(new) if token in ends]
        self.landmarks |= dict(zip(("turn end", "turn start"), reversed(turns), strict=False))
        self.landmarks["prompt"] = start + len(new)
        if parted:
            self.landmarks["junction"] = start

    def note_question(self) -> None:
        """Keep the last prompt's end as a landmark through the tool calls that follow.

        Many templates strip the reasoning from all of those replies at the next question, which parts the prompts here.
        """
        ends = {name: self.landmarks[name] for name in ("turn end", "prompt") if name in self.landmarks}
        self.landmarks |= {f"question's {name}": position for name, position in ends.items()}

    def note_cut(self, length: int) -> None:
        """Forget the landmarks and pins in tokens that were taken back."""
        self.landmarks = {name: position for name, position in self.landmarks.items() if position <= length}
        self.pins = frozenset(position for position in self.pins if position <= length)

    def stops(self, start: int, end: int) -> set[int]:
        """Return the positions at which to end a batch and take a checkpoint, while decoding from `start` to `end`."""
        regular = range(start - start % _PROMPT_STRIDE, end + 1, _PROMPT_STRIDE)
        near_end = ((end - stride) // stride * stride for stride in _STRIDES_NEAR_END)
        stops = {position for position in (*regular, *self.landmarks.values(), *self.pins) if start < position <= end}
        return stops | {position for position in near_end if position >= start + _REPLY_STRIDE}

    def last(self, length: int) -> int:
        """Return the position of the last lasting checkpoint within `length` tokens, or else 0."""
        lasting = (each.length for each in reversed(self.kept) if each is not self._temporary)
        return next((position for position in lasting if position <= length), 0)

    def due(self, length: int) -> bool:
        """Return whether a memory of `length` tokens should get a checkpoint before it decodes more."""
        last = self.last(length)
        return length - last >= _REPLY_STRIDE or (length > last and length in self.landmarks.values())

    def add(self, checkpoint: Checkpoint, *, temporary: bool = False) -> None:
        """A temporary checkpoint covers one draft. The next temporary checkpoint replaces it."""
        old = self.at(checkpoint.length)
        if old and (temporary or (old.logits is not None and checkpoint.logits is None)):
            return
        self.drop(old)
        if temporary:
            self.drop(self._temporary)
            self._temporary = checkpoint
        bisect.insort(self.kept, checkpoint, key=lambda each: each.length)
        self.thin_to(MAX_PER_SEQUENCE + len(self.pins))

    def at(self, length: int) -> Checkpoint | None:
        return next((each for each in self.kept if each.length == length), None)

    def pinned(self) -> list[Checkpoint]:
        return [each for each in self.kept if each.length in self.pins]

    def forget_after(self, length: int) -> None:
        while self.kept and self.kept[-1].length > length:
            self.drop(self.kept[-1])

    def drop(self, checkpoint: Checkpoint | None) -> None:
        self.kept = [each for each in self.kept if each is not checkpoint]
        if checkpoint is self._temporary:
            self._temporary = None

    def worth(self) -> dict[Checkpoint, tuple[int, float]]:
        """Return what the loss of each checkpoint would cost, as a rank and then a number.

        Pins rank highest, then the newest, and then landmarks. The number is the gap that the loss would leave, divided
        by the gap's distance from the end, because going far back is rare and discards many tokens anyway.
        """
        positions = [0, *(each.length for each in self.kept)]
        end = positions[-1]
        ranks = dict.fromkeys(self.landmarks.values(), 1) | {end: 2} | dict.fromkeys(self.pins, _PINNED)
        return {
            each: (ranks.get(each.length, 0), (after - before) / (end - after + _NEAR))
            for each, before, after in zip(self.kept, positions, [*positions[2:], end], strict=False)
        }

    def thin_to(self, count: int) -> None:
        while len(self.kept) > count:
            worth = self.worth()
            self.drop(min(worth, key=worth.__getitem__))

    def restorable(self, length: int, *, replay_window: int) -> int:
        """Return how many of the first `length` tokens the best checkpoint can give back without decoding."""
        return min(length, max((each.length for each in self.kept if each.length <= length + replay_window), default=0))

    def go_back(self, memory: Memory, length: int, *, replay_window: int) -> How:
        """Shorten the memory to `length` tokens, or to the nearest earlier position that needs no decoding.

        In replay mode a checkpoint holds the replay log, so it can itself be rewound by up to `replay_window` tokens.
        """
        held = memory.length()
        if memory.truncate(min(length, held)):
            return "window"
        earlier = [each for each in self.kept if each.length <= min(length, held)][-1:]
        later = [each for each in self.kept if length < each.length <= min(length + replay_window, held)][:1]
        try:
            for each in later + earlier:
                # A restore needs the attention cells up to its position. A failed restore empties the sequence.
                if not memory.restore(each.state):
                    break
                if memory.truncate(min(length, each.length)):
                    return "checkpoint"
        except BaseException:
            # Between a restore and its trim, the memory has attention cells that its length does not show.
            memory.truncate(memory.length())
            raise
        memory.truncate(0)
        return "start"


def size(owners: Iterable[Checkpoints]) -> int:
    """Return the bytes that the checkpoints take. A checkpoint that forks share counts once."""
    return sum(each.size for each in {each for owner in owners for each in owner.kept})


def evict_to_budget(owners: Sequence[Checkpoints], budget: int) -> None:
    """Drop the checkpoints that are worth least, until the rest fit in `budget` bytes."""
    while size(owners) > budget:
        worth: dict[Checkpoint, tuple[int, float]] = {}
        for owner in owners:
            for each, value in owner.worth().items():
                worth[each] = max(worth.get(each, value), value)
        least = min(worth, key=worth.__getitem__)
        if worth[least][0] == _PINNED:
            return
        for owner in owners:
            owner.drop(least)
