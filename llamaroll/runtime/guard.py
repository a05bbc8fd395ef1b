"""Keeps a second thread out of a context."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from llamaroll._errors import ConcurrentUseError
from llamaroll.native.library import Library


class Guard:
    def __init__(self, library: Library) -> None:
        self._library, self._lock = library, threading.RLock()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        if not self._lock.acquire(blocking=False):
            raise ConcurrentUseError("another thread is using this context. Give each thread a context of its own.")
        try:
            yield
        finally:
            self._lock.release()
            self._library.raise_deferred()
