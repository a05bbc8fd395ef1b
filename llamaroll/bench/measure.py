"""Times the ways of rolling back. Each stays alive in its own process, and they take turns."""

import platform
import re
import statistics
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.bench import arm
from llamaroll.bench.pairing import paired, ratio
from llamaroll.bench.work import PATCHED_WAYS, Work
from llamaroll.build.result import Build
from llamaroll.harness import lab
from llamaroll.harness.lab import Subject
from llamaroll.harness.pool import CrashError, Worker
from llamaroll.models import sized

_PATIENCE = 3600.0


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


def shaped(build: Build, name: str, quant: str = "Q4_0") -> Path:
    """Return the path of a model that has one of the real shapes, and random weights."""
    with closing(Worker(build, _PATIENCE)) as worker:

        def wanted(keys: Path) -> sized.Shapes:
            return worker.call(lab.shapes, keys)

        if quant == "Q4_0":
            return sized.model(*sized.REAL[name], wanted, q4_0=True)
        return sized.quantized(*sized.REAL[name], wanted, quant, lambda *job: worker.call(lab.quantize, *job))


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
    times = paired({way: partial(part, way) for way in able}, seconds=seconds, parts=work.parts)
    figures = {}
    for way, own in times.items():
        size = workers["replay"].call(arm.memory, subject, way, work) + saved[way]
        figures[way] = Figure(statistics.median(own), *ratio(own, times["floor"]), size)
    return Line(work, len(times["floor"]), figures)
