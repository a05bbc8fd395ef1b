"""The prompt cache behind `Model.generate` and `Model.chat`.

A lane is a context with one sequence. Each open generation has a lane, so that generations can be read in turn, and
most programs only ever need one. Before a lane is given to an unrelated prompt, its contents are parked in host
memory, from where a later prompt can get them back.
"""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from llamaroll.runtime import checkpoints
from llamaroll.runtime.engine import Engine
from llamaroll.runtime.guard import Guard
from llamaroll.runtime.loaded import DEFAULT_LENGTH, Loaded
from llamaroll.runtime.track import Image, Track, common_prefix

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
    track: Track
    user: weakref.ref[User] | None = None

    @property
    def open_user(self) -> User | None:
        user = self.user() if self.user else None
        return user if user and not user.finish else None


def _would_be_missed(old: Track | Image, tokens: list[int]) -> bool:
    """Return whether `tokens` leave out much of the old prompt. A reply that is merely discarded does not count."""
    prompt = old.checkpoints.landmarks.get("prompt", len(old.tokens))
    return prompt - common_prefix(old.tokens, tokens) >= max(_WORTH_A_COPY, min(_LARGE_LOSS, prompt // 2))


class PromptCache:
    def __init__(self, loaded: Loaded) -> None:
        self._loaded, self.guard = loaded, Guard(loaded.native.library)
        self._lanes: list[_Lane] = []
        self._parked: list[Image] = []
        """Both lists have the least recently used first."""

    @contextmanager
    def lane(self, tokens: list[int], length: int, user: User | None = None) -> Iterator[tuple[Engine, Track]]:
        """Give the track with the most use for `tokens`, and with room for `length` if the model is trained that far.

        The track stays reserved for `user` until that has finished, or has been dropped.
        """
        with self.guard.exclusive():
            lane = next((each for each in self._lanes if user and each.open_user is user), None)
            lane = lane or self._take(tokens, min(length, self._loaded.trained_length))
            lane.user = weakref.ref(user) if user else None
            self._lanes.sort(key=lambda each: each is lane)
            yield lane.engine, lane.track

    def clear(self) -> None:
        self._lanes, self._parked = [], []

    def _take(self, tokens: list[int], length: int) -> _Lane:
        free = [each for each in self._lanes if not each.open_user]
        if not free:
            free = [self._open(length) if len(self._lanes) < MAX_LANES else self._lanes[0]]
        sources: list[Track | Image] = [*(each.track for each in self._lanes), *self._parked]
        reusable = {source: self._reusable(source, tokens) for source in sources}
        lane, best = max(free, key=lambda each: reusable[each.track]), max(sources, key=reusable.__getitem__)
        image = None
        if reusable[best] >= reusable[lane.track] + _WORTH_A_COPY:
            image = self._image_of(best, tokens)
        if lane.open_user or _would_be_missed(lane.track, tokens):
            self._park(lane.engine.image(lane.track))
        if lane.engine.length < max(length, len(image.tokens) if image else 0):
            image = image or lane.engine.image(lane.track)
            self._lanes.remove(lane)
            lane.engine.native.close()
            lane = self._open(max(length, len(image.tokens)))
        if image:
            lane.engine.adopt(lane.track, image)
        return lane

    def _open(self, length: int) -> _Lane:
        length = min(self._loaded.trained_length, max(DEFAULT_LENGTH, 1 << (length - 1).bit_length()))
        engine = self._loaded.engine(self.guard, length=length)
        self._lanes.append(_Lane(engine, engine.open()))
        return self._lanes[-1]

    def _reusable(self, source: Track | Image, tokens: list[int]) -> int:
        """Estimate how many of the tokens need no decoding. Only a prefix that can be restored counts."""
        common, window = common_prefix(source.tokens, tokens), self._lanes[0].engine.replay_window
        if not self._loaded.native.recurrent or common >= len(source.tokens) - window:
            return common
        return source.checkpoints.restorable(common, replay_window=window)

    def _image_of(self, source: Track | Image, tokens: list[int]) -> Image:
        if isinstance(source, Track):
            return next(each.engine.image(source) for each in self._lanes if each.track is source)
        self._parked.remove(source)
        if _would_be_missed(source, tokens):
            self._parked.append(source)
        return source

    def _park(self, image: Image) -> None:
        self._parked = [each for each in self._parked if image.tokens[: len(each.tokens)] != each.tokens]
        self._parked.append(image)
        while len(self._parked) > _MAX_PARKED or self._parked_bytes() > _PARKED_BYTES:
            del self._parked[0]

    def _parked_bytes(self) -> int:
        states = sum(len(each.state) + len(each.head) for each in self._parked)
        return states + checkpoints.size(each.checkpoints for each in self._parked)
