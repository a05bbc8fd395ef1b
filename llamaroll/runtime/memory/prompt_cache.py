"""The prompt cache behind `Model.generate` and `Model.chat`.

A lane is a context with one sequence. Each open generation has a lane, so that generations can be read in turn, and
most programs only ever need one. Before a lane is given to an unrelated prompt, its contents are parked in host
memory, from where a later prompt can get them back. Threads take turns, a round at a time.
"""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

from llamaroll.runtime.memory.engine import Engine
from llamaroll.runtime.memory.sequence_state import SequenceState, StoredSequence, common_prefix, stored_bytes
from llamaroll.runtime.memory.turns import MAX_LANES, Turns, User
from llamaroll.runtime.memory.weights import Weights

_MAX_PARKED = 8
_PARKED_BYTES = 1 << 30
_WORTH_A_COPY = 32
"""Copying a state is taken to cost as much as decoding this many tokens."""
_LARGE_LOSS = 256
_HEADROOM = 256
"""A lane gets room for this many tokens of a reply at once. For more, it grows when they come."""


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
        self.weights, self.guard = weights, Turns(weights.native)
        self._lanes: list[_Lane] = []
        self._parked: list[StoredSequence] = []
        """Both lists have the least recently used first."""

    @contextmanager
    def lane(
        self, tokens: Sequence[int], length: int, user: User | None = None
    ) -> Iterator[tuple[Engine, SequenceState]]:
        """Give the sequence with the most use for `tokens`, which may grow to `length`.

        The sequence stays reserved for `user` until that has finished, or has been dropped.
        """
        with self.guard.round(user):
            lane = next((each for each in self._lanes if user and each.open_user is user), None)
            lane = lane or self._take(list(tokens[:]), min(length, len(tokens) + _HEADROOM))
            lane.user = weakref.ref(user) if user else None
            self._lanes.sort(key=lambda each: each is lane)
            yield lane.engine, lane.sequence

    def clear(self) -> None:
        self._lanes, self._parked = [], []

    def _take(self, tokens: list[int], length: int) -> _Lane:
        free = [each for each in self._lanes if not each.open_user]
        if not free:
            free = [self._open() if len(self._lanes) < MAX_LANES else min(self._lanes, key=self._is_kept)]
        sources: list[SequenceState | StoredSequence] = [*(each.sequence for each in self._lanes), *self._parked]
        reusable = {source: self._lanes[0].engine.reusable(source, tokens) for source in sources}
        lane, best = max(free, key=lambda each: reusable[each.sequence]), max(sources, key=reusable.__getitem__)
        stored = None
        if reusable[best] >= reusable[lane.sequence] + _WORTH_A_COPY:
            stored = self._stored(best, tokens)
        if lane.open_user or _would_be_missed(lane.sequence, tokens):
            self._park(lane.engine.store(lane.sequence))
        if stored:
            lane.engine.adopt(lane.sequence, stored)
        lane.engine.reserve(length)
        return lane

    def _is_kept(self, lane: _Lane) -> bool:
        return bool((user := lane.open_user) and self.guard.has_place(user))

    def _open(self) -> _Lane:
        engine = self.weights.engine(self.guard, length=None)
        self._lanes.append(_Lane(engine, engine.open()))
        return self._lanes[-1]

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
        while len(self._parked) > _MAX_PARKED or stored_bytes(self._parked) > _PARKED_BYTES:
            del self._parked[0]
