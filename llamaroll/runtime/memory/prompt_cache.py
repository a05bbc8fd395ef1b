"""The prompt cache behind `Model.generate` and `Model.chat`.

A lane is a context with one sequence. Each open generation has a lane, so that generations can be read in turn, and
most programs only ever need one. Before a lane is given to an unrelated prompt, its contents are parked in host
memory, from where a later prompt can get them back.
"""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from llamaroll.runtime.memory import checkpoints
from llamaroll.runtime.memory.engine import Engine, Guard
from llamaroll.runtime.memory.sequence_state import SequenceState, StoredSequence, common_prefix
from llamaroll.runtime.memory.weights import DEFAULT_LENGTH, Weights

MAX_LANES = 4
_MAX_PARKED = 8
_PARKED_BYTES = 1 << 30
_WORTH_A_COPY = 32
"""Copying a state is taken to cost as much as decoding this many tokens."""
_LARGE_LOSS = 256


class User(Protocol):
    @property
    def finish(self) -> str | None: ...


@dataclass(eq=False)
class _Lane:
    engine: Engine
    sequence: SequenceState
    user: weakref.ref[User] | None = None

    @property
    def open_user(self) -> User | None:
        user = self.user() if self.user else None
        return user if user and not user.finish else None


def _would_be_missed(old: SequenceState | StoredSequence, tokens: list[int]) -> bool:
    """Return whether `tokens` leave out much of the old prompt. A reply that is merely discarded does not count."""
    prompt = old.checkpoints.landmarks.get("prompt", len(old.tokens))
    return prompt - common_prefix(old.tokens, tokens) >= max(_WORTH_A_COPY, min(_LARGE_LOSS, prompt // 2))


class PromptCache:
    def __init__(self, weights: Weights) -> None:
        self.weights, self.guard = weights, Guard(weights.native.library)
        self.drafting = threading.Lock()
        """Under asyncio each context works in a thread of its own, so those that this model drafts for take turns."""
        self._lanes: list[_Lane] = []
        self._parked: list[StoredSequence] = []
        """Both lists have the least recently used first."""

    @contextmanager
    def lane(self, tokens: list[int], length: int, user: User | None = None) -> Iterator[tuple[Engine, SequenceState]]:
        """Give the sequence with the most use for `tokens`, with room for `length` if the model is trained that far.

        The sequence stays reserved for `user` until that has finished, or has been dropped.
        """
        with self.guard.exclusive():
            lane = next((each for each in self._lanes if user and each.open_user is user), None)
            lane = lane or self._take(tokens, min(length, self.weights.trained_length))
            lane.user = weakref.ref(user) if user else None
            self._lanes.sort(key=lambda each: each is lane)
            yield lane.engine, lane.sequence

    def clear(self) -> None:
        self._lanes, self._parked = [], []

    def _take(self, tokens: list[int], length: int) -> _Lane:
        free = [each for each in self._lanes if not each.open_user]
        if not free:
            free = [self._open(length) if len(self._lanes) < MAX_LANES else self._lanes[0]]
        sources: list[SequenceState | StoredSequence] = [*(each.sequence for each in self._lanes), *self._parked]
        reusable = {source: self._reusable(source, tokens) for source in sources}
        lane, best = max(free, key=lambda each: reusable[each.sequence]), max(sources, key=reusable.__getitem__)
        stored = None
        if reusable[best] >= reusable[lane.sequence] + _WORTH_A_COPY:
            stored = self._stored(best, tokens)
        if lane.open_user or _would_be_missed(lane.sequence, tokens):
            self._park(lane.engine.store(lane.sequence))
        if lane.engine.length < max(length, len(stored.tokens) if stored else 0):
            stored = stored or lane.engine.store(lane.sequence)
            self._lanes.remove(lane)
            lane.engine.native.close()
            lane = self._open(max(length, len(stored.tokens)))
        if stored:
            lane.engine.adopt(lane.sequence, stored)
        return lane

    def _open(self, length: int) -> _Lane:
        length = min(self.weights.trained_length, max(DEFAULT_LENGTH, 1 << (length - 1).bit_length()))
        engine = self.weights.engine(self.guard, length=length)
        self._lanes.append(_Lane(engine, engine.open()))
        return self._lanes[-1]

    def _reusable(self, source: SequenceState | StoredSequence, tokens: list[int]) -> int:
        """Estimate how many of the tokens need no decoding. Only a prefix that can be restored counts."""
        common, window = common_prefix(source.tokens, tokens), self._lanes[0].engine.replay_window
        if not self.weights.native.recurrent or common >= len(source.tokens) - window:
            return common
        return source.checkpoints.restorable(common, replay_window=window)

    def _stored(self, source: SequenceState | StoredSequence, tokens: list[int]) -> StoredSequence:
        if isinstance(source, SequenceState):
            return next(each.engine.store(source) for each in self._lanes if each.sequence is source)
        self._parked.remove(source)
        if _would_be_missed(source, tokens):
            self._parked.append(source)
        return source

    def _park(self, stored: StoredSequence) -> None:
        self._parked = [each for each in self._parked if stored.tokens[: len(each.tokens)] != each.tokens]
        self._parked.append(stored)
        while len(self._parked) > _MAX_PARKED or self._parked_bytes() > _PARKED_BYTES:
            del self._parked[0]

    def _parked_bytes(self) -> int:
        states = sum(len(each.state) + len(each.head) for each in self._parked)
        return states + checkpoints.size(each.checkpoints for each in self._parked)
