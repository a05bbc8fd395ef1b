"""Paired timing. A machine's speed drifts, so every way stays alive in its own process and they take turns."""

import platform
import re
import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np

from llamaroll._errors import LlamarollError
from llamaroll.bench import arm
from llamaroll.bench.work import PATCHED_WAYS, Work
from llamaroll.build.result import Build
from llamaroll.checks.driver import lab
from llamaroll.checks.driver.lab import Lab, Subject
from llamaroll.checks.driver.pool import CrashError, Worker
from llamaroll.models import sized
from llamaroll.native.quantize import quantize

_PATIENCE = 3600.0
_LEAST_TURNS = 5
_SETTLE = 0.02
"""Seconds for the threads of the last turn to stop spinning."""


@dataclass(frozen=True)
class Figure:
    seconds: float
    """The median time of doing the work once."""
    ratio: float
    """The median of each turn's time over the floor's in that turn."""
    quartiles: tuple[float, float]
    recurrent_bytes: int


@dataclass(frozen=True)
class Line:
    work: Work
    turns: int
    figures: dict[str, Figure]
    """The figure of each way. A way that the model does not have is left out."""


def hardware(threads: int) -> str:
    info = Path("/proc/cpuinfo").read_text() if Path("/proc/cpuinfo").exists() else ""
    name = re.search(r"^model name\s*: (.*)", info, re.MULTILINE)
    vectors = next((word.upper() for word in ("avx512f", "avx2", "asimd") if f" {word} " in info), platform.machine())
    return f"{name[1] if name else platform.processor() or platform.machine()} ({vectors}), {threads} threads"


def _quantize(inside: Lab, source: Path, destination: Path, quant: str) -> None:
    quantize(inside.library, source, destination, quant)


def shaped(build: Build, name: str, quant: str = "Q4_0") -> Path:
    """Return the path of a model that has one of the real shapes, and random weights."""
    with closing(Worker(build, _PATIENCE)) as worker:

        def wanted(keys: Path) -> sized.Shapes:
            return worker.call(lab.shapes, keys)

        if quant == "Q4_0":
            return sized.model(*sized.REAL[name], wanted, q4_0=True)
        return sized.quantized(*sized.REAL[name], wanted, quant, lambda *job: worker.call(_quantize, *job))


def paired(turns: Mapping[str, Callable[[], float]], *, seconds: float, parts: int = 1) -> dict[str, list[float]]:
    """Call the functions in turn, for about `seconds` each, and return the times that each one reported.

    A time is the mean of `parts` calls. The order rotates, so that none always runs on the caches that the same other
    one left.
    """
    times: dict[str, list[float]] = {name: [] for name in turns}
    names, calls, spent = list(turns), 0, 0.0
    while calls < _LEAST_TURNS * parts or calls % parts or spent < seconds * len(names):
        for name in names:
            time.sleep(_SETTLE)
            started = time.perf_counter()
            times[name].append(turns[name]())
            spent += time.perf_counter() - started
        calls += 1
        names = names[1:] + names[:1] if calls % 2 else names[::-1]
    return {name: np.reshape(own, (-1, parts)).mean(axis=1).tolist() for name, own in times.items()}


def measure(
    stock: Build, patched: Build, subject: Subject, works: Sequence[Work], ways: Sequence[str], *, seconds: float
) -> Iterator[Line]:
    """Time each piece of work in each way, for about `seconds`. `ways` must include the floor."""
    with ExitStack() as stack:
        # Stock cannot tell the size of its recurrent memory, so the replay worker is always there to do that.
        builds = {way: patched if way in PATCHED_WAYS else stock for way in (*ways, "replay")}
        workers = {way: stack.enter_context(closing(Worker(builds[way], _PATIENCE, timed=True))) for way in builds}
        try:
            for worker in workers.values():
                if reason := worker.call(lab.load, subject):
                    raise LlamarollError(f"{subject.path}: {reason}. Check that the file is whole.")
            for work in works:
                yield _line(workers, ways, subject, work, seconds)
        except CrashError as crash:
            raise LlamarollError(f"llama.cpp crashed ({crash.detail}). Run `check` on this model.") from None


def _line(workers: dict[str, Worker], ways: Sequence[str], subject: Subject, work: Work, seconds: float) -> Line:
    saved: dict[str, int] = {}

    def part(way: str) -> float:
        taken, saved[way] = workers[way].call(arm.part)
        return taken

    able = [way for way in ways if work.allows(way) and workers[way].call(arm.start, subject, way, work)]
    for way in able * work.parts:
        part(way)  # The first turn only warms up.
    times = paired({way: partial(part, way) for way in able}, seconds=seconds, parts=work.parts)
    figures = {}
    for way, own in times.items():
        low, middle, high = map(float, np.percentile(np.divide(own, times["floor"]), [25, 50, 75]))
        size = workers["replay"].call(arm.memory, subject, way, work) + saved[way]
        figures[way] = Figure(statistics.median(own), middle, (low, high), size)
    return Line(work, len(times["floor"]), figures)
