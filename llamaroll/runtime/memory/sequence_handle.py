"""What a `Sequence` and a `Conversation` hold of their place in a context."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

from llamaroll.native.library import ClosedError
from llamaroll.runtime import arguments
from llamaroll.runtime.memory import saved_file
from llamaroll.runtime.memory.engine import Engine, require_room
from llamaroll.runtime.memory.sequence_state import SequenceState, StoredSequence
from llamaroll.runtime.memory.weights import Weights


class SequenceHandle:
    """It gives the state of one sequence, until that sequence or its context is closed."""

    def __init__(self, weights: Weights, engine: Engine, state: SequenceState) -> None:
        self.weights, self.engine = weights, engine
        self._state: SequenceState | None = state
        self.edits = 0
        """How often a call or a round may have changed the tokens. A generation must not undo another's change."""

    @classmethod
    def open(cls, weights: Weights, engine: Engine, stored: StoredSequence | None = None) -> Self:
        if stored:
            require_room(len(arguments.tokens(stored.tokens, weights.native.vocabulary)), engine.length)
        with engine.exclusive():
            state = engine.open()
            if stored:
                engine.adopt(state, stored)
            return cls(weights, engine, state)

    def state(self) -> SequenceState:
        if self.engine.native.pointer and self._state is None:
            raise ClosedError("this sequence is closed. Open a new one.")
        assert self._state
        return self._state

    @contextmanager
    def locked(self) -> Iterator[SequenceState]:
        with self.engine.exclusive():
            yield self.state()

    def fork(self) -> "SequenceHandle":
        with self.locked() as state:
            return SequenceHandle(self.weights, self.engine, self.engine.fork(state))

    def save(self, path: Path, conversation: dict[str, Any] | None = None) -> None:
        with self.locked() as state:
            self.engine.catch_up(state)
            stored = self.engine.store(state)
        stored.conversation = conversation
        saved_file.write(path, self.weights.origin, stored)

    def close(self) -> None:
        with self.engine.guard.exclusive():
            if self._state:
                self.engine.release(self._state)
            self._state = None
