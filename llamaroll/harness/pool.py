"""Runs jobs in worker processes, so that an abort or a hang in C becomes a result and does not end the run."""

import os
import queue
import signal
import socket
import subprocess
import sys
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Concatenate, ParamSpec, TypeVar, cast

from llamaroll._cpus import cores
from llamaroll._errors import LlamarollError
from llamaroll._process import KilledError, run
from llamaroll.build.options import compiler
from llamaroll.build.result import Build
from llamaroll.harness.lab import Lab
from llamaroll.native import declarations

P = ParamSpec("P")
T = TypeVar("T")
R = TypeVar("R")

PATIENCE = 60.0
"""The seconds that one step may take before it counts as a hang. A step of a tiny model takes milliseconds."""
COMMAND = (sys.executable, "-P", "-m", "llamaroll.harness.worker")
FORKS = sys.platform != "darwin"
"""Whether a worker forks its children. That takes milliseconds, where a new Python takes a third of a second, and stock
builds abort often. On macOS, system frameworks such as Metal are not safe to use in a forked process."""


class CrashError(Exception):
    def __init__(self, detail: str, step: int | None) -> None:
        super().__init__(detail, step)
        self.detail, self.step = detail, step


def _environment(build: Build) -> dict[str, str]:
    # ggml would start a debugger at each abort, and numpy's threads would compete with the other workers.
    env = dict(os.environ) | {"GGML_NO_BACKTRACE": "1", "OPENBLAS_NUM_THREADS": "1"}
    if build.manifest.get("options", {}).get("sanitize"):
        if sys.platform != "linux":
            raise LlamarollError("a sanitized build can be driven on Linux only. Leave out --sanitize.")
        # The sanitizer's runtime must be loaded first, and must find C++'s exception functions as it starts.
        names = ("libasan.so", "libstdc++.so")
        env["LD_PRELOAD"] = " ".join(run(*compiler("CXX"), f"-print-file-name={name}").strip() for name in names)
        env.setdefault("ASAN_OPTIONS", "detect_leaks=0")  # Python itself leaks.
    return env


class Worker:
    def __init__(self, build: Build, patience: float = PATIENCE, *, timed: bool = False) -> None:
        """Starts a worker. In a `timed` one, waiting threads spin, as they do for a user. In others they sleep."""
        declarations.prepare(build)
        declarations.gates(build)
        env = _environment(build) | ({} if timed else {"OMP_WAIT_POLICY": "passive"})
        self._socket, theirs = socket.socketpair()
        with theirs:
            command = [*COMMAND, str(theirs.fileno())]
            # The worker has its own process group, so Ctrl-C reaches only the parent. It ends when its socket closes.
            self._process = subprocess.Popen(
                command, env=env, pass_fds=[theirs.fileno()], stdin=subprocess.DEVNULL, process_group=0
            )
        self._pipe = Connection(os.dup(self._socket.fileno()))
        self._pipe.send((build, patience, FORKS))

    def call(self, job: Callable[Concatenate[Lab, P], R], *arguments: P.args, **_: P.kwargs) -> R:
        """Runs `job` in the worker. Raises what the job raises, or CrashError, or KilledError."""
        try:
            self._pipe.send((job, arguments))
            result = self._pipe.recv()
        except (EOFError, ConnectionError):
            raise KilledError("a worker process", "it is gone") from None
        if isinstance(result, Exception):
            raise result
        return cast(R, result)

    def close(self) -> None:
        with self._socket, suppress(OSError):
            self._socket.shutdown(socket.SHUT_RDWR)  # This also wakes a thread that is waiting in `call`.
        if self._process.wait():  # A worker that was killed has not stopped its child and its RPC server.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)


def spread(
    build: Build,
    work: Callable[[Worker, T], R],
    items: Iterable[T],
    *,
    jobs: int | None = None,
    patience: float = PATIENCE,
) -> Iterator[R]:
    """Yields the result of `work` for each item, in order. There are `jobs` workers, or else one for each core."""
    items = list(items)
    workers: list[Worker] = []
    idle: queue.SimpleQueue[Worker] = queue.SimpleQueue()

    def borrow(item: T) -> R:
        worker = idle.get()
        try:
            return work(worker, item)
        finally:
            idle.put(worker)

    count = max(1, min(jobs or cores(), len(items)))
    threads = ThreadPoolExecutor(count)
    try:
        for _ in range(count):
            workers.append(Worker(build, patience))
            idle.put(workers[-1])
        yield from threads.map(borrow, items)
    finally:
        threads.shutdown(wait=False, cancel_futures=True)
        for worker in workers:
            worker.close()
        threads.shutdown()
