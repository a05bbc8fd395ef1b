"""Decides which generations may use the prompt cache now, when there are more of them than it has lanes.

A generation that has begun keeps its place until it ends, and the others wait in the order in which they came. To
take its lane sooner would mean copying a whole state, or decoding a whole prompt again, for every token. But nobody
may wait for a generation that is not being read, so a place is given away once its reader has stayed away for long,
or when every place belongs to the very reader who asks for another.
"""

import itertools
import math
import threading
import time
import weakref
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol

from llamaroll.native.model import Model
from llamaroll.runtime.memory.guard import Guard

MAX_LANES = 4
_PATIENCE = 1.0
"""The seconds for which a generation keeps its place between two rounds."""
_PAUSE, _LONGEST_PAUSE = 0.005, 0.25


class User(Protocol):
    @property
    def finish(self) -> str | None: ...


@dataclass
class _Place:
    reader: int
    kept_until: float


class Turns(Guard):
    """The guard of a prompt cache. A `reader` is the id of a thread or a task."""

    def __init__(self, model: Model) -> None:
        super().__init__(model.library)
        self._model, self._deciding, self.waits = model, threading.RLock(), True
        self._places: weakref.WeakKeyDictionary[User, _Place] = weakref.WeakKeyDictionary()
        self._queue: dict[User, float] = {}
        """The users that wait, in order, and when each last asked for a place."""

    def has_place(self, user: User) -> bool:
        return user in self._places

    def pauses(self, user: User, reader: int) -> Generator[float, None, None]:
        """Yield seconds to sleep for, until the user has a place. Close the iterator to leave the queue."""
        try:
            while not user.finish and (position := self._ask(user, reader)):
                self._model.require_open()
                yield min(_PAUSE * position, _LONGEST_PAUSE)
        finally:
            self._queue.pop(user, None)

    @contextmanager
    def round(self, user: User | None) -> Iterator[None]:
        """Hold the guard, and keep the user's place however long that takes."""
        place = self._places.get(user) if user else None
        try:
            if place:
                place.kept_until = math.inf
            with self.exclusive(), self._model.in_use():
                self._model.require_own_devices()
                yield
        finally:
            if place:
                place.kept_until = time.monotonic() + _PATIENCE

    def after_fork(self) -> None:
        super().after_fork()
        self._deciding, self._places, self._queue = threading.RLock(), weakref.WeakKeyDictionary(), {}

    def _ask(self, user: User, reader: int) -> int:
        """Give the user a place and return 0, or else return its position in the queue."""
        with self._deciding:
            places, now = self._places, time.monotonic()
            if user not in places and not self.held_here:  # A callback cannot wait for the rounds that it holds up.
                for ended in [each for each in places if each.finish]:
                    del places[ended]
                held = sorted(places.items(), key=lambda each: each[1].kept_until, reverse=True)
                free = MAX_LANES - sum(place.kept_until > now for _, place in held)
                earlier = itertools.takewhile(lambda each: each[0] is not user, list(self._queue.items()))
                ahead = sum(now < asked + _PATIENCE for _, asked in earlier)  # A blocked event loop stops asking.
                if ahead >= free and (free > 0 or any(place.reader != reader for _, place in held)):
                    self._queue[user] = now
                    return ahead + 1
                for displaced, _ in held[MAX_LANES - 1 :]:
                    del places[displaced]
            places[user] = _Place(reader, now + _PATIENCE)
            return 0

    def _require_hope(self) -> None:
        if self._model.used_here:  # A thread that closes the model holds this guard, and waits for the model's users.
            self._model.require_open()
        super()._require_hope()
