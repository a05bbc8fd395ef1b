"""Lets one thread at a time into a context, or into a model's prompt cache."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager

from llamaroll._errors import ConcurrentUseError
from llamaroll.native import forking
from llamaroll.native.library import Library

_CHECK_SECONDS = 0.1
"""A waiting thread checks this often that its wait can end."""
_awaited: dict[int, "Guard"] = {}
"""The guard that each waiting thread waits for."""


class Guard:
    def __init__(self, library: Library) -> None:
        self._library, self._lock = library, threading.RLock()
        self._next = threading.RLock()
        """The thread that is next holds this, so that the one that leaves cannot come straight back in."""
        self._holder: int | None = None
        self._abandoned = False
        self.waits = False
        """Whether a second thread waits or is refused. It waits while a worker does a round for an event loop."""
        forking.watchers.add(self)

    @property
    def held_here(self) -> bool:
        return self._holder == threading.get_ident()

    @contextmanager
    def exclusive(self) -> Iterator[None]:
        if self._abandoned:
            raise ConcurrentUseError(
                "this process was forked while another thread was decoding. Fork earlier, or load the model again."
            )
        if self.waits and not self.held_here:
            self._wait()
        elif not self._lock.acquire(blocking=False):
            raise ConcurrentUseError("another thread is using this context. Give each thread a context of its own.")
        outer = self._holder
        try:
            self._holder = threading.get_ident()
            yield
        finally:
            self._holder = outer
            self._lock.release()
            self._library.raise_deferred()

    def after_fork(self) -> None:
        self._next = threading.RLock()
        _awaited.clear()
        self._abandoned |= not self._lock.acquire(blocking=False)
        if not self._abandoned:
            self._lock.release()

    def _wait(self) -> None:
        try:
            _awaited[threading.get_ident()] = self
            while not self._next.acquire(timeout=_CHECK_SECONDS):
                self._require_hope()
            try:
                while not self._lock.acquire(timeout=_CHECK_SECONDS):
                    self._require_hope()
            finally:
                self._next.release()
        finally:
            _awaited.pop(threading.get_ident(), None)

    def _require_hope(self) -> None:
        """Raise if the holder is itself waiting, directly or not, for a guard that this thread holds."""
        guard: Guard | None = self
        for _ in range(len(_awaited)):
            guard = _awaited.get(guard._holder or 0) if guard else None  # noqa: SLF001
            if guard and guard.held_here:
                raise ConcurrentUseError("two threads' callbacks wait for each other's model. Load one a second time.")
