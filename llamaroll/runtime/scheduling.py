"""Runs the rounds of asyncio tasks in a worker thread. The generations that wait for one context share a round."""

import asyncio
import weakref

from llamaroll._errors import ConcurrentUseError
from llamaroll.runtime import rounds
from llamaroll.runtime.cache import MAX_LANES
from llamaroll.runtime.guard import Guard
from llamaroll.runtime.run import Run


class _Scheduler:
    """It works by callbacks. A task of its own could be cancelled while the worker thread is still in the context."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._waiting: dict[Run, asyncio.Future[None]] = {}
        self._running: dict[Run, asyncio.Future[None]] = {}
        self._work: asyncio.Future[rounds.Failures] | None = None

    async def advance(self, run: Run) -> None:
        if run in self._waiting or run in self._running:
            raise ConcurrentUseError("another task is reading this generation. Read it in one task only.")
        self._waiting[run] = done = self.loop.create_future()
        self.loop.call_soon(self._start)
        try:
            await done
        except asyncio.CancelledError:
            self._waiting.pop(run, None)
            if self._work and run in self._running:  # the sequence must be at rest when the caller gets it back
                await asyncio.wait([self._work])
            raise

    def _start(self) -> None:
        if self._waiting and not self._work:
            runs = self._next_runs()
            self._running = {run: self._waiting.pop(run) for run in runs}
            runs[0].home.guard.waits = True
            self._work = self.loop.run_in_executor(None, rounds.advance, runs)
            self._work.add_done_callback(self._finish)

    def _next_runs(self) -> list[Run]:
        """Where runs compete for a track, the oldest go first, so that they do not keep undoing each other's work."""
        by_age = sorted(self._waiting, key=lambda run: run.number)
        if by_age[0].home.sequence is None:  # each lane of the prompt cache is a context of its own
            return [next(run for run in self._waiting if run in by_age[:MAX_LANES])]
        return list({run.home.sequence: run for run in reversed(by_age)}.values())

    def _finish(self, work: asyncio.Future[rounds.Failures]) -> None:
        running, self._running, self._work = self._running, {}, None
        for run, done in running.items():
            run.home.guard.waits = False
            error = work.exception() or work.result().get(run)
            if not done.done():
                done.set_exception(error) if error else done.set_result(None)
        self.loop.call_soon(self._start)  # this comes after the tasks have woken, so they can join the next round


_schedulers: weakref.WeakKeyDictionary[Guard, _Scheduler] = weakref.WeakKeyDictionary()


async def advance(run: Run) -> None:
    """Wait until the run has had one round."""
    loop, scheduler = asyncio.get_running_loop(), _schedulers.get(run.home.guard)
    if scheduler and scheduler.loop is not loop and scheduler.loop.is_running():
        raise ConcurrentUseError("another event loop is using this context. Give each loop a context of its own.")
    if not scheduler or scheduler.loop is not loop:
        scheduler = _schedulers[run.home.guard] = _Scheduler(loop)
    await scheduler.advance(run)
