"""A round moves a generation on by one decode."""

import time

from llamaroll.runtime.run import Run
from llamaroll.runtime.statistics import counting


def advance(run: Run) -> None:
    with run.enter(run) as (engine, track):
        if not run.is_ready(track):
            run.catch_up(engine, track)
            return
        with counting(run.statistics, track):
            draft = run.propose(engine)
            started = time.perf_counter()
            rows = engine.verify({track: draft})[track]
            rows = rows.copy() if run.calls_back else rows
            run.accept(engine, track, rows, draft, time.perf_counter() - started)
