"""Counts what a generation costs."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from llamaroll.runtime.memory.sequence_state import SequenceState


@dataclass
class Statistics:
    tokens: int = 0
    prompt_decoded: int = 0
    """The number of tokens decoded before the first new one. A reused prefix does not count."""
    drafted: int = 0
    accepted: int = 0
    rewinds: Counter[str] = field(default_factory=Counter)
    """The number of rewinds of each kind: window, checkpoint or start."""
    decoded_again: int = 0
    prompt_seconds: float = 0.0
    seconds: float = 0.0
    """The time spent after the prompt. The caller's own time between pieces does not count."""

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


@contextmanager
def counting(
    counts: Statistics, sequence: SequenceState, *, prompt: bool = False, recovering: bool = False
) -> Iterator[None]:
    """Add the time and the sequence's work inside the block to `counts`.

    A generation is `recovering` when something else has used its sequence, so all that it decodes is decoded again.
    """
    started, rewinds, decoded, again = (
        time.perf_counter(),
        dict(sequence.rewinds),
        sequence.decoded,
        sequence.decoded_again,
    )
    try:
        yield
    finally:
        for how, count in sequence.rewinds.items():
            if count > rewinds.get(how, 0):
                counts.rewinds[how] += count - rewinds.get(how, 0)
        counts.decoded_again += sequence.decoded - decoded if recovering else sequence.decoded_again - again
        if prompt:
            counts.prompt_decoded += sequence.decoded - decoded
            counts.prompt_seconds += time.perf_counter() - started
        else:
            counts.seconds += time.perf_counter() - started
