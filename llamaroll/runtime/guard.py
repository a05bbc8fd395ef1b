"""Keeps a second thread out of a context."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from llamaroll._errors import ConcurrentUseError
from llamaroll.native.library import Library


class Guard:
    def __init__(self, library: Library) -> None:
        self._library, self._lock = library, threading.RLock()
        self.waits = False
        """While a worker thread does a round for an event loop, the two wait for each other."""

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=self.waits):
            raise ConcurrentUseError("another thread is using this context. Give each thread a context of its own.")
        try:
            yield
        finally:
            self._lock.release()
            self._library.raise_deferred()
