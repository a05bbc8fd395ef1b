"""Runs the rounds of asyncio tasks in a worker thread. The generations that wait for one context share a round."""

import asyncio
import weakref

from llamaroll._errors import ConcurrentUseError
from llamaroll.runtime.generate.job import Job
from llamaroll.runtime.generate.loop import Failures, do_round
from llamaroll.runtime.memory.engine import Guard
from llamaroll.runtime.memory.prompt_cache import MAX_LANES


class _Scheduler:
    """It works by callbacks. A task of its own could be cancelled while the worker thread is still in the context."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._waiting: dict[Job, asyncio.Future[None]] = {}
        self._running: dict[Job, asyncio.Future[None]] = {}
        self._work: asyncio.Future[Failures] | None = None

    async def advance(self, job: Job) -> None:
        if job in self._waiting or job in self._running:
            raise ConcurrentUseError("another task is reading this generation. Read it in one task only.")
        self._waiting[job] = done = self.loop.create_future()
        self.loop.call_soon(self._start)
        try:
            await done
        except asyncio.CancelledError:
            self._waiting.pop(job, None)
            if self._work and job in self._running:  # the sequence must be at rest when the caller gets it back
                await asyncio.wait([self._work])
            raise

    def _start(self) -> None:
        if self._waiting and not self._work:
            jobs = self._next_jobs()
            self._running = {job: self._waiting.pop(job) for job in jobs}
            jobs[0].access.guard.waits = True
            self._work = self.loop.run_in_executor(None, do_round, jobs)
            self._work.add_done_callback(self._finish)

    def _next_jobs(self) -> list[Job]:
        """Where jobs compete for a sequence, the oldest go first, so that they do not undo each other's work."""
        by_age = sorted(self._waiting, key=lambda job: job.number)
        if by_age[0].access.owner is None:  # each lane of the prompt cache is a context of its own
            return [next(job for job in self._waiting if job in by_age[:MAX_LANES])]
        return list({job.access.owner: job for job in reversed(by_age)}.values())

    def _finish(self, work: asyncio.Future[Failures]) -> None:
        running, self._running, self._work = self._running, {}, None
        for job, done in running.items():
            job.access.guard.waits = False
            error = work.exception() or work.result().get(job)
            if not done.done():
                done.set_exception(error) if error else done.set_result(None)
        self.loop.call_soon(self._start)  # this comes after the tasks have woken, so they can join the next round


_schedulers: weakref.WeakKeyDictionary[Guard, _Scheduler] = weakref.WeakKeyDictionary()


async def advance(job: Job) -> None:
    """Wait until the job has had one round."""
    loop, scheduler = asyncio.get_running_loop(), _schedulers.get(job.access.guard)
    if scheduler and scheduler.loop is not loop and scheduler.loop.is_running():
        raise ConcurrentUseError("another event loop is using this context. Give each loop a context of its own.")
    if not scheduler or scheduler.loop is not loop:
        scheduler = _schedulers[job.access.guard] = _Scheduler(loop)
    await scheduler.advance(job)
