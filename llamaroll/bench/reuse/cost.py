"""What checkpoints cost in time: the server with its default checkpoints, against the same server with none."""

import random
import statistics
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llamaroll.bench.pairing import LEAST_TURNS, ratio
from llamaroll.build.result import Build
from llamaroll.harness import server_models
from llamaroll.harness.llama_server import Server, serving
from llamaroll.models import sized

SHAPE = "qwen3.5-0.8b"
_PROMPT_TOKENS = 1100
_REPLY_TOKENS = 128
_TOKENS = range(5, 99)
_LONGEST_TEXT = 6000
"""A talking model's context holds 8,192 tokens."""
_SAME_REPLY = [[_TOKENS[-1], 100]]
"""A logit bias. Rounding could otherwise give each server another reply, which the next turn would not continue."""
_SLICE = 0.1
"""In seconds."""


@dataclass(frozen=True)
class Cost:
    work: str
    tokens: int
    """In each turn."""
    turns: int
    tokens_per_second: float
    """Of the second server, which is the one without checkpoints."""
    ratio: float
    """The median of each turn's time on the first server over its time on the second."""
    quartiles: tuple[float, float]
    ratio_of_sums: float
    """The same for all turns together. Unlike the median, it shows a cost that only a few turns pay."""


def model(build: Build) -> Path:
    architecture, keys = sized.REAL[SHAPE]
    return server_models.model(build, architecture, SHAPE, keys, q4_0=True)


def _sliced(servers: Sequence[Server], prompt: list[int], count: int) -> tuple[list[float], list[int]]:
    """Sends each server the same request. Returns the seconds that each took, and the last one's tokens.

    A machine's speed drifts by more within one request than checkpoints cost. The servers therefore run in turn, for a
    short slice each, and each is charged for its own slices. The server's own timings would leave out some of its work.
    """
    seconds = [0.0] * len(servers)
    with ThreadPoolExecutor(len(servers)) as threads, ExitStack() as resume:
        for server in servers:
            server.pause(True)
            resume.callback(server.pause, False)
        replies = [threads.submit(server.complete, prompt, count, logit_bias=_SAME_REPLY) for server in servers]
        while running := [index for index, reply in enumerate(replies) if not reply.done()]:
            for index in running:
                started = time.perf_counter()
                servers[index].pause(False)
                wait([replies[index]], _SLICE)
                servers[index].pause(True)
                seconds[index] += time.perf_counter() - started
    return seconds, [reply.result() for reply in replies][-1]["tokens"]


def _prefill(servers: Sequence[Server]) -> Iterator[list[float]]:
    """Each turn decodes a new prompt."""
    generator = random.Random(0)
    while True:
        yield _sliced(servers, generator.choices(_TOKENS, k=_PROMPT_TOKENS), 1)[0]


def _generation(servers: Sequence[Server]) -> Iterator[list[float]]:
    """Each turn continues one text, so that the turns together pass the places where checkpoints are taken."""
    generator = random.Random(1)
    while True:
        text = generator.choices(_TOKENS, k=16)
        text += _sliced(servers, text, 1)[1]
        while len(text) < _LONGEST_TEXT:
            seconds, tokens = _sliced(servers, text, _REPLY_TOKENS)
            text += tokens
            yield seconds


def compare(servers: Sequence[Server], *, seconds: float) -> Iterator[Cost]:
    """Times the first of two servers against the second. `seconds` is what each gets for each kind of work."""
    for work, tokens, turns in [("generation", _REPLY_TOKENS, _generation), ("prefill", _PROMPT_TOKENS, _prefill)]:
        times: list[list[float]] = []
        for turn in turns(servers):
            times.append(turn)
            if len(times) >= LEAST_TURNS and np.sum(times) >= seconds * len(servers):
                break
        own, floor = zip(*times, strict=True)
        speed = tokens / statistics.median(floor)
        yield Cost(work, tokens, len(own), speed, *ratio(own, floor), sum(own) / sum(floor))


def measure(build: Build, path: Path, *, threads: int, seconds: float) -> Iterator[Cost]:
    with ExitStack() as stack:
        servers = [
            stack.enter_context(serving(build, "-m", path, "-t", threads, *flags, defaults=True))
            for flags in ((), ("--ctx-checkpoints", 0))
        ]
        yield from compare(servers, seconds=seconds)
