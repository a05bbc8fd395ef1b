"""Runs the rounds of asyncio tasks in a worker thread. The generations that wait for one context share a round."""

import asyncio
import threading
import weakref
from contextlib import closing

from llamaroll._errors import ConcurrentUseError
from llamaroll.runtime.generate.job import Job
from llamaroll.runtime.generate.loop import Failures, do_round
from llamaroll.runtime.memory.guard import Guard
from llamaroll.runtime.memory.turns import Turns

_with_worker: weakref.WeakKeyDictionary[Job, threading.Event] = weakref.WeakKeyDictionary()
"""The jobs of the rounds in progress. Each event is set when the worker has left its round."""


def _work(jobs: list[Job], left: threading.Event) -> Failures:
    try:
        return do_round(jobs)
    finally:
        left.set()


class _Scheduler:
    """It works by callbacks. A task of its own could be cancelled while the worker thread is still in the context."""

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.loop = loop
        self._waiting: dict[Job, asyncio.Future[None]] = {}
        self._running: dict[Job, asyncio.Future[None]] = {}
        self._work: asyncio.Future[Failures] | None = None

    async def advance(self, job: Job) -> None:
        """A round goes on after its task has been cancelled twice. The job's next reader then takes it over."""
        rounds = self._running if job in self._running else self._waiting
        if job in rounds and not rounds[job].cancelled():
            raise ConcurrentUseError("another task is reading this generation. Read it in one task only.")
        rounds[job] = done = self.loop.create_future()
        self.loop.call_soon(self._start)
        try:
            await done
        except asyncio.CancelledError:
            if self._waiting.get(job) is done:
                del self._waiting[job]
            if self._work and job in self._running:  # the sequence should be at rest when the caller gets it back
                await asyncio.wait([self._work])
            raise

    def _start(self) -> None:
        if self._waiting and not self._work:
            by_age = sorted(self._waiting, key=lambda job: job.number, reverse=True)
            jobs = list({job.access.owner: job for job in by_age}.values())  # a sequence serves its oldest job
            self._running, left = {job: self._waiting.pop(job) for job in jobs}, threading.Event()
            jobs[0].access.guard.waits = True
            self._work = self.loop.run_in_executor(None, _work, jobs, left)
            self._work.add_done_callback(self._finish)
            _with_worker.update(dict.fromkeys(jobs, left))

    def _finish(self, work: asyncio.Future[Failures]) -> None:
        running, self._running, self._work = self._running, {}, None
        for job, done in running.items():
            job.access.guard.waits = isinstance(job.access.guard, Turns)
            _with_worker.pop(job, None)
            error = work.exception() or work.result().get(job)
            if not done.done():
                done.set_exception(error) if error else done.set_result(None)
        self.loop.call_soon(self._start)  # this comes after the tasks have woken, so they can join the next round


_schedulers: weakref.WeakKeyDictionary[Guard | Job, _Scheduler] = weakref.WeakKeyDictionary()


async def advance(job: Job) -> None:
    """Wait until the job has had one round, unless it has finished."""
    if job.finish and job not in _with_worker:
        return
    if isinstance(guard := job.access.guard, Turns):
        with closing(guard.pauses(job, id(asyncio.current_task()))) as pauses:
            for seconds in pauses:
                await asyncio.sleep(seconds)
    shared = job if isinstance(guard, Turns) else guard  # each lane of the prompt cache is a context of its own
    loop, scheduler = asyncio.get_running_loop(), _schedulers.get(shared)
    if scheduler and scheduler.loop is not loop and scheduler.loop.is_running():
        raise ConcurrentUseError("another event loop is using this context. Give each loop a context of its own.")
    if not scheduler or scheduler.loop is not loop:
        scheduler = _schedulers[shared] = _Scheduler(loop)
    await scheduler.advance(job)


def wait_for_worker(job: Job) -> None:
    """Block until the round that a cancelled task has left behind is over."""
    if left := _with_worker.get(job):
        left.wait()
