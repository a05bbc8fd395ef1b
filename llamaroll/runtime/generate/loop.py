"""A round moves several generations of one context on, and verifies their next tokens in shared batches."""

import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager

from llamaroll.runtime.generate.job import Job
from llamaroll.runtime.generate.statistics import counting
from llamaroll.runtime.memory.engine import Engine
from llamaroll.runtime.memory.sequence_state import SequenceState
from llamaroll.runtime.memory.turns import Turns

Failures = dict[Job, Exception]
_Proposal = tuple[Job, SequenceState, list[int]]


def advance(job: Job) -> None:
    """Do a round of one job, once it is that job's turn."""
    if isinstance(job.access.guard, Turns):
        with closing(job.access.guard.pauses(job, threading.get_ident())) as pauses:
            for seconds in pauses:
                time.sleep(seconds)
    if failures := do_round([job]):
        raise failures.pop(job)


def do_round(jobs: Iterable[Job]) -> Failures:
    """Do one round. Each job must have a sequence of its own. An error that concerns only one job is returned."""
    failures: Failures = {}
    with ExitStack() as stack:
        proposals: list[_Proposal] = []
        for job in (each for each in jobs if not each.finish):
            with _noting(failures, job):
                engine, sequence = stack.enter_context(job.access.enter(job))
                if job.is_ready(sequence):
                    stack.enter_context(counting(job.statistics, sequence))
                    proposals.append((job, sequence, job.propose(engine, sequence)))
                else:
                    job.catch_up(engine, sequence)
        while proposals:
            _verify(engine, _take_a_batch(proposals, engine.native.batch), failures)
    return failures


@contextmanager
def _noting(failures: Failures, job: Job) -> Iterator[None]:
    try:
        yield
    except (StopIteration, StopAsyncIteration) as error:  # the reader would take it for the end of the text
        failures[job] = RuntimeError(f"a callback or a drafter raised {type(error).__name__}")
        failures[job].__cause__ = error
    except Exception as error:
        failures[job] = error


def _take_a_batch(proposals: list[_Proposal], room: int) -> list[_Proposal]:
    taken = [proposals.pop()]
    room -= len(taken[0][2]) + 1
    while proposals and (room := room - len(proposals[-1][2]) - 1) >= 0:
        taken.append(proposals.pop())
    return taken[::-1]


def _verify(engine: Engine, proposals: list[_Proposal], failures: Failures) -> None:
    # One job's drafter or hook may have changed another's sequence. That job finds out in its next round.
    if not (drafts := {sequence: draft for job, sequence, draft in proposals if job.is_ready(sequence)}):
        return
    rows = engine.verify(drafts)
    if any(job.calls_back for job, _, _ in proposals):
        rows = {sequence: each.copy() for sequence, each in rows.items()}
    for job, sequence, draft in proposals:
        if job.is_ready(sequence):
            with _noting(failures, job):
                job.accept(engine, sequence, rows[sequence], draft)
