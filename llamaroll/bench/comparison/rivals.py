"""Starts the servers that are compared, and counts or times what each needs for the same work."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import AbstractContextManager, ExitStack
from dataclasses import dataclass, field

import numpy as np

from llamaroll.bench.comparison.figure import Figure
from llamaroll.bench.pairing import LEAST_TURNS
from llamaroll.build.result import Build
from llamaroll.harness.llama_server import Server, serving

_SLICE = 0.1
"""In seconds."""


@dataclass(frozen=True)
class Rival:
    """A server that has llama-server's own defaults, apart from its flags."""

    build: Build
    flags: tuple[object, ...] = ()
    env: Mapping[str, str] = field(default_factory=dict)

    def serving(self, *flags: object, **env: str) -> AbstractContextManager[Server]:
        return serving(self.build, *self.flags, *flags, env={**self.env, **env}, defaults=True)


Rivals = Mapping[str, Rival]
"""The first is the floor, by which the others are divided."""
Workload = Callable[[Sequence[Server]], Iterator[list[float]]]
"""Takes turns without end, and yields the seconds that each server took."""


def counted(rivals: Rivals, count: Callable[[Rival], Mapping[str, float]], unit: str) -> Iterator[Figure]:
    """`count` starts a rival's server, and returns its counts by their names."""
    found = {name: count(rival) for name, rival in rivals.items()}
    for what in next(iter(found.values())):
        yield from (Figure(what, unit, name, {each: [own[what]] for each, own in found.items()}) for name in rivals)


def timed(
    rivals: Rivals, what: str, workload: Workload, *, tokens: int, seconds: float, summed: bool
) -> Iterator[Figure]:
    """Starts all servers, and gives each about `seconds` of the workload, whose turns have so many `tokens`."""
    with ExitStack() as stack:
        servers = [stack.enter_context(rival.serving()) for rival in rivals.values()]
        turns, times = workload(servers), list[list[float]]()
        while len(times) < LEAST_TURNS or np.sum(times) < seconds * len(servers):
            times.append(next(turns))
        rejected = [server.rejections / len(rounds) if (rounds := server.rounds) else None for server in servers]
    found = dict(zip(rivals, (np.transpose(times) * 1000 / tokens).tolist(), strict=True))
    for name, share in zip(rivals, rejected, strict=True):
        yield Figure(what, "ms/token", name, found, tokens, summed, share)


def turn(servers: Sequence[Server], prompt: list[int], count: int, **options: object) -> tuple[list[float], list[int]]:
    """Sends each server the same request. Returns the seconds that each took, and the floor's tokens.

    A machine's speed drifts by more within one request than servers may differ. They therefore run in turn, for a
    short slice each, and each is charged for its own slices. A server's own timings would leave out some of its work.
    """
    seconds = [0.0] * len(servers)
    with ThreadPoolExecutor(len(servers)) as threads, ExitStack() as resume:
        for server in servers:
            server.pause(True)
            resume.callback(server.pause, False)
        replies = [threads.submit(server.complete, prompt, count, **options) for server in servers]
        while running := [index for index, reply in enumerate(replies) if not reply.done()]:
            for index in running:
                started = time.perf_counter()
                servers[index].pause(False)
                wait([replies[index]], _SLICE)
                servers[index].pause(True)
                seconds[index] += time.perf_counter() - started
    floor, *_ = [reply.result() for reply in replies]
    return seconds, floor["tokens"]
