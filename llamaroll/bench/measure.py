"""Paired timing. A machine's speed drifts, so every way stays alive in its own process and they take turns."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from llamaroll._errors import LlamarollError
from llamaroll.bench import arm
from llamaroll.bench.arm import Work
from llamaroll.build.result import Build
from llamaroll.checks.driver import lab
from llamaroll.checks.driver.lab import Subject
from llamaroll.checks.driver.pool import CrashError, Worker
from llamaroll.models import sized

_PATIENCE = 3600.0
_LEAST_TURNS = 5
_SETTLE = 0.02
"""Seconds for the threads of the last turn to stop spinning."""


@dataclass(frozen=True)
class Figure:
    seconds: float
    """The median."""
    ratio: float
    """The median of each turn's time over the floor's in that turn."""
    quartiles: tuple[float, float]
    recurrent_bytes: int


@dataclass(frozen=True)
class Line:
    work: Work
    turns: int
    figures: dict[str, Figure]
    """By way. One that the model does not have is left out."""


def standard(window: int, windows: Sequence[int]) -> list[Work]:
    rounds = [Work("round", each) for each in sorted({window, *windows})]
    return [*rounds, Work("round", window, 4), Work("token", window), Work("prefill", window, tokens=512)]


def hardware(threads: int) -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"^model name\s*: (.*)", info, re.MULTILINE)
    vectors = next((word.upper() for word in ("avx512f", "avx2", "asimd") if f" {word} " in info), platform.machine())
    return f"{name[1] if name else platform.processor() or platform.machine()} ({vectors}), {threads} threads"


def shaped(build: Build, name: str) -> Path:
    with closing(Worker(build, _PATIENCE)) as worker:
        return sized.model(*sized.REAL[name], lambda keys: worker.call(lab.shapes, keys), q4_0=True)


def paired(turns: dict[str, Callable[[], float]], *, seconds: float) -> dict[str, list[float]]:
    """Each one's times. The order rotates, so that none always runs on the caches that the same other one left."""
    times: dict[str, list[float]] = {name: [] for name in turns}
    names = list(turns)
    while len(times[names[0]]) < _LEAST_TURNS or sum(map(sum, times.values())) < seconds * len(names):
        for name in names:
            time.sleep(_SETTLE)
            times[name].append(turns[name]())
        names = names[1:] + names[:1] if len(times[names[0]]) % 2 else names[::-1]
    return times


def measure(
    stock: Build, patched: Build, subject: Subject, works: Sequence[Work], ways: Sequence[str], *, seconds: float
) -> Iterator[Line]:
    """`seconds` is what each way gets for each piece of work."""
    with ExitStack() as stack:
        builds = {way: patched if way in ("replay", "portable") else stock for way in ways}
        workers = {way: stack.enter_context(closing(Worker(builds[way], _PATIENCE, timed=True))) for way in ways}
        try:
            for worker in workers.values():
                if reason := worker.call(lab.load, subject):
                    raise LlamarollError(f"{subject.path}: {reason}. Check that the file is whole.")
            for work in works:
                yield _line(workers, subject, work, seconds)
        except CrashError as crash:
            raise LlamarollError(f"llama.cpp crashed ({crash.detail}). Run `check` on this model.") from None


def _line(workers: dict[str, Worker], subject: Subject, work: Work, seconds: float) -> Line:
    saved: dict[str, int] = {}

    def turn(way: str) -> Callable[[], float]:
        def timed() -> float:
            taken, saved[way] = workers[way].call(arm.turn)
            return taken

        return timed

    wanted = [way for way in workers if way != "checkpoints" or work.kind == "round"]
    turns = {way: turn(way) for way in wanted if workers[way].call(arm.start, subject, way, work)}
    for warm_up in turns.values():
        warm_up()
    times = paired(turns, seconds=seconds)
    figures = {}
    for way, own in times.items():
        low, middle, high = map(float, np.percentile(np.divide(own, times["floor"]), [25, 50, 75]))
        size = workers["replay"].call(arm.memory, subject, way, work) + saved[way]  # stock cannot tell
        figures[way] = Figure(statistics.median(own), middle, (low, high), size)
    return Line(work, len(times["floor"]), figures)
