"""What all the steps of one run share: the context under test, and what the contract says that it holds."""

import logging
from collections import Counter
from dataclasses import replace

from llamaroll.checks.oracle.comparison import Observation
from llamaroll.checks.oracle.ledger import Entry
from llamaroll.checks.oracle.verdict import BreachError, Verdict
from llamaroll.checks.scenario.steps import ALL
from llamaroll.native.context import Context, Settings
from llamaroll.native.model import Model


class SkipError(Exception):
    """The step is impossible now, or lies outside the contract."""


class Messages(logging.Handler):
    """Collects the warnings and errors that llama.cpp prints."""

    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)

    def error_since(self, count: int) -> bool:
        """Whether any message after the first `count` is an error."""
        return any(record.levelno >= logging.ERROR for record in self.records[count:])


class Stage:
    def __init__(self, model: Model, settings: Settings, *, compares_states: bool) -> None:
        self.model, self.settings, self.compares_states = model, settings, compares_states
        self.entries = [Entry()] * settings.sequences
        """What each sequence should hold."""
        self.index = 0
        """The number of the step that is running."""
        self.adapter = 0
        """The strength of the LoRA adapter, in percent."""
        self.messages = Messages()
        self.observations: list[Observation] = []
        self.reached: Counter[str] = Counter()
        self.lacks_rollback = self.lacks_replay = False
        self.plain_attention = not model.recurrent and not model.sliding_window
        """Whether the model keeps every token, and so can go back to any."""
        self.may_fill = bool(model.sliding_window) and settings.unified and not settings.swa_full
        """Whether the cache may run out of room. A sliding-window cache need not evict the cells that forks share."""
        self._context: Context | None = None

    @property
    def context(self) -> Context:
        """The context under test. The first use opens it, so that a failure to open belongs to a step."""
        if self._context is None:
            self._context = Context(self.model, self.settings)
            wanted = self.model.recurrent and self.settings.replay and self.settings.window > 0
            self.lacks_replay |= wanted and not self._context.replay
        return self._context

    def close(self) -> None:
        if self._context:
            self._context.close()
        self._context = None

    def reopen(self, *, replay: bool | None, window: int | None) -> None:
        """Go on in a new context, with another mode or window if one is given."""
        self.close()
        self.adapter = 0
        if replay is not None:
            self.compares_states &= replay == self.settings.replay  # the reference's states are of the first mode
            self.settings = replace(self.settings, replay=replay)
        if window is not None:
            self.compares_states &= window == self.settings.window
            self.settings = replace(self.settings, window=window)
        self.forget(ALL)

    def forget(self, seq: int) -> None:
        """Expect a sequence, or ALL, to be empty."""
        self.entries = [Entry() if seq in (ALL, i) else entry for i, entry in enumerate(self.entries)]

    def allow_eviction(self) -> None:
        """Call this before the cache takes cells. That ends every promised rewind of a model without a window."""
        if not self.model.recurrent:
            self.entries = [replace(entry, reach=0) for entry in self.entries]

    def next_position(self, seq: int) -> int:
        if not (entry := self.entries[seq]).exact:
            return max(0, self.context.length(seq))
        return entry.tokens[-1].next_position if entry.tokens else 0

    def check_lengths(self) -> None:
        for seq, entry in enumerate(self.entries):
            if (length := self.context.length(seq)) != entry.length and entry.exact:
                detail = f"sequence {seq} reports {length} positions, and should have {entry.length}"
                raise BreachError(Verdict.WRONG, "length", detail)
