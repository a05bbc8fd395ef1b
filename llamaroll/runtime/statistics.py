"""Counts what a generation costs."""

import time
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from llamaroll.runtime.track import Track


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
def counting(counts: Statistics, track: Track, *, prompt: bool = False, recovering: bool = False) -> Iterator[None]:
    """Add the time and the track's work inside the block to `counts`.

    A generation is `recovering` when something else has used its track, and then all that it decodes is decoded again.
    """
    started, rewinds, decoded, again = time.perf_counter(), dict(track.rewinds), track.decoded, track.decoded_again
    try:
        yield
    finally:
        for how, count in track.rewinds.items():
            if count > rewinds.get(how, 0):
                counts.rewinds[how] += count - rewinds.get(how, 0)
        counts.decoded_again += track.decoded - decoded if recovering else track.decoded_again - again
        if prompt:
            counts.prompt_decoded += track.decoded - decoded
            counts.prompt_seconds += time.perf_counter() - started
        else:
            counts.seconds += time.perf_counter() - started
