"""A round moves several generations of one context on, and verifies their next tokens in shared batches."""

import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager

from llamaroll.runtime.engine import Engine
from llamaroll.runtime.run import Run
from llamaroll.runtime.statistics import counting
from llamaroll.runtime.track import Track

Failures = dict[Run, Exception]
_Proposal = tuple[Run, Track, list[int]]


def advance(runs: Iterable[Run]) -> Failures:
    """Do one round. Each run must have a track of its own. An error that concerns only one run is returned."""
    failures: Failures = {}
    with ExitStack() as stack:
        proposals: list[_Proposal] = []
        for run in (each for each in runs if not each.finish):
            with _noting(failures, run):
                engine, track = stack.enter_context(run.home.enter(run))
                if run.is_ready(track):
                    stack.enter_context(counting(run.statistics, track))
                    proposals.append((run, track, run.propose(engine, track)))
                else:
                    run.catch_up(engine, track)
        while proposals:
            _verify(engine, _take_a_batch(proposals, engine.native.batch), failures)
    return failures


@contextmanager
def _noting(failures: Failures, run: Run) -> Iterator[None]:
    try:
        yield
    except (StopIteration, StopAsyncIteration) as error:  # the reader would take it for the end of the text
        failures[run] = RuntimeError(f"a callback or a drafter raised {type(error).__name__}")
        failures[run].__cause__ = error
    except Exception as error:
        failures[run] = error


def _take_a_batch(proposals: list[_Proposal], room: int) -> list[_Proposal]:
    taken = [proposals.pop()]
    room -= len(taken[0][2]) + 1
    while proposals and (room := room - len(proposals[-1][2]) - 1) >= 0:
        taken.append(proposals.pop())
    return taken[::-1]


def _verify(engine: Engine, proposals: list[_Proposal], failures: Failures) -> None:
    # One run's drafter or hook may have changed another's sequence. That run finds out in its next round.
    if not (drafts := {track: draft for run, track, draft in proposals if run.is_ready(track)}):
        return
    started = time.perf_counter()
    rows = engine.verify(drafts)
    seconds = (time.perf_counter() - started) / len(drafts)
    if any(run.calls_back for run, _, _ in proposals):
        rows = {track: each.copy() for track, each in rows.items()}
    for run, track, draft in proposals:
        if run.is_ready(track):
            with _noting(failures, run):
                run.accept(engine, track, rows[track], draft, seconds)
