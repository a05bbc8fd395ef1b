"""Tells objects that their process is a fork, in which only the forking thread lives on."""

import os
import weakref
from typing import Protocol


class Watcher(Protocol):
    def after_fork(self) -> None: ...


watchers: weakref.WeakSet[Watcher] = weakref.WeakSet()


def _tell_watchers() -> None:
    for watcher in list(watchers):
        watcher.after_fork()


os.register_at_fork(after_in_child=_tell_watchers)
