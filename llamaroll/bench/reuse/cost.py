"""What checkpoints cost in time: the server with its default checkpoints, against the same server with none."""

import random
import statistics
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llamaroll.bench.measure import paired
from llamaroll.build.result import Build
from llamaroll.checks.server import models
from llamaroll.checks.server.process import Server, serving
from llamaroll.models import sized

SHAPE = "qwen3.5-0.8b"
_PROMPT_TOKENS = 1100
_REPLY_TOKENS = 128
_TOKENS = range(5, 99)


@dataclass(frozen=True)
class Cost:
    work: str
    tokens: int
    """In each turn."""
    turns: int
    tokens_per_second: float
    """Without checkpoints."""
    ratio: float
    """The median of each turn's time with checkpoints over its time without."""
    quartiles: tuple[float, float]
    ratio_of_sums: float
    """The same for all turns together. Unlike the median, it shows a cost that only a few turns pay."""


def model(build: Build) -> Path:
    architecture, keys = sized.REAL[SHAPE]
    return models.model(build, architecture, SHAPE, keys, q4_0=True)


def _timed(server: Server, prompt: list[int], count: int) -> tuple[float, list[int]]:
    """Times the whole request, because the server's own timings leave out some of its work on checkpoints."""
    started = time.perf_counter()
    tokens = server.complete(prompt, count)["tokens"]
    return time.perf_counter() - started, tokens


def _prefill(server: Server) -> Callable[[], float]:
    """Each turn decodes a new prompt."""
    generator = random.Random(0)
    return lambda: _timed(server, generator.choices(_TOKENS, k=_PROMPT_TOKENS), 1)[0]


def _generation(server: Server) -> Callable[[], float]:
    """Each turn continues one text, so that the turns together pass the places where checkpoints are taken."""
    text = [*_TOKENS[:16]]
    text += _timed(server, text, 1)[1]

    def turn() -> float:
        seconds, tokens = _timed(server, text, _REPLY_TOKENS)
        text.extend(tokens)
        return seconds

    return turn


def measure(build: Build, path: Path, *, threads: int, seconds: float) -> Iterator[Cost]:
    """`seconds` is what each server gets for each kind of work."""
    with ExitStack() as stack:
        servers = {
            way: stack.enter_context(serving(build, "-m", path, "-t", threads, *flags, defaults=True))
            for way, flags in {"with": (), "without": ("--ctx-checkpoints", 0)}.items()
        }
        for work, tokens, turn in [("generation", _REPLY_TOKENS, _generation), ("prefill", _PROMPT_TOKENS, _prefill)]:
            times = paired({way: turn(server) for way, server in servers.items()}, seconds=seconds)
            own, floor = times["with"], times["without"]
            low, middle, high = map(float, np.percentile(np.divide(own, floor), [25, 50, 75]))
            speed = tokens / statistics.median(floor)
            yield Cost(work, tokens, len(own), speed, middle, (low, high), sum(own) / sum(floor))
