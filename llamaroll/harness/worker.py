"""A worker process. It starts a child to run the jobs, and starts another when that one aborts or hangs.

The worker itself never loads the library, so no process that has initialised a GPU is ever forked. The worker also
owns the child's RPC server, if the child asks for one, since only a parent can learn how a process ended.
"""

import mmap
import os
import re
import resource
import signal
import sys
import tempfile
import time
import traceback
from contextlib import suppress
from multiprocessing.connection import Connection, Pipe, wait
from typing import NoReturn

from llamaroll._errors import LlamarollError
from llamaroll._process import KilledError, raise_if_killed
from llamaroll.build.result import Build
from llamaroll.harness import rpc
from llamaroll.harness.lab import Lab
from llamaroll.harness.pool import COMMAND, CrashError

_LAST_WORDS = re.compile(r"^.*(GGML_ASSERT|runtime error:|SUMMARY: |what\(\):|\.(cpp|c|h):\d+: ).*", re.MULTILINE)
_PULSE_BYTES = 16


def _open_pulse(descriptor: int) -> memoryview:
    """Maps the two numbers that a child shares with its worker: its step, and a count of beats."""
    return memoryview(mmap.mmap(descriptor, _PULSE_BYTES)).cast("q")


def _serve(jobs_descriptor: int, requests_descriptor: int, pulse_descriptor: int, output: int) -> NoReturn:
    """Runs in the child. The jobs come through one pipe, and its requests for an RPC server go through the other."""

    def beat(step: int) -> None:
        pulse[0] = step
        pulse[1] += 1

    def rpc_server(threads: int) -> str:
        requests.send(threads)
        if isinstance(answer := requests.recv(), Exception):
            raise answer
        return str(answer)

    try:
        for stream in (1, 2):
            os.dup2(output, stream)
        jobs, requests = Connection(jobs_descriptor), Connection(requests_descriptor)
        pulse, build, lab = _open_pulse(pulse_descriptor), jobs.recv(), None
        while True:
            job, arguments = jobs.recv()
            try:
                if lab is None:
                    lab = Lab(build, beat, rpc_server)
                    lab.library.log_warnings_only()
                jobs.send(job(lab, *arguments))
            except (LlamarollError, OSError) as error:
                jobs.send(error)
            except MemoryError:
                jobs.send(KilledError("a worker process", "out of memory"))
            except Exception:
                jobs.send(RuntimeError(traceback.format_exc()))
    finally:
        os._exit(0)


def _last_words(output: str) -> str:
    found = _LAST_WORDS.search(output)
    return re.sub(r"\S*/(?=\S+\.\w+:\d)", "", found[0]).strip() if found else ""


def _ending(status: int, words: str) -> str:
    cause = signal.Signals(-status).name if status < 0 else f"exit status {status}"
    return f"{cause}: {words}" if words else cause


class _Child:
    def __init__(self, build: Build, parent: Connection, *, forks: bool) -> None:
        self._build = build
        self._server: rpc.Server | None = None
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        (self._jobs, their_jobs), (self._requests, their_requests) = Pipe(), Pipe()
        with their_jobs, their_requests, tempfile.TemporaryFile() as shared:
            shared.truncate(_PULSE_BYTES)
            self._pulse = _open_pulse(shared.fileno())
            descriptors = [each.fileno() for each in (their_jobs, their_requests, shared, self._output)]
            self._pid: int | None
            if not forks:
                for descriptor in descriptors:
                    os.set_inheritable(descriptor, True)
                self._pid = os.posix_spawn(COMMAND[0], [*COMMAND, *map(str, descriptors)], os.environ)
            elif pid := os.fork():
                self._pid = pid
            else:
                for connection in (parent, self._jobs, self._requests):
                    connection.close()
                _serve(*descriptors)
        self._jobs.send(build)

    def call(self, message: bytes, patience: float, parent: Connection) -> bytes:
        """Returns the child's answer. After a CrashError or a KilledError, the child must be stopped."""
        self._pulse[0] = -1
        try:
            self._jobs.send_bytes(message)
            answer = self._wait_for_answer(patience, parent)
        except (EOFError, ConnectionError):
            raise self._crash() from None
        if answer is None:
            raise EOFError
        if self._server:  # The client reports some deaths of its server as a mere failure, and misses others.
            self._raise_if_server_ended(wait=0)
            self._server.messages()
        return answer

    def _wait_for_answer(self, patience: float, parent: Connection) -> bytes | None:
        """Returns None if the parent hangs up first."""
        beats, since = self._pulse[1], time.monotonic()
        while True:
            ready = wait([self._jobs, self._requests, parent], min(1.0, patience))
            if parent in ready:
                return None
            if self._jobs in ready:
                return self._jobs.recv_bytes()
            if ready:
                self._requests.send(self._start_server(self._requests.recv()))
            if ready or self._pulse[1] != beats:
                beats, since = self._pulse[1], time.monotonic()
            elif time.monotonic() - since > patience:
                self._raise_if_server_ended(wait=0)
                raise CrashError(f"it hung: no progress for {patience:g} s", self._step())

    def _start_server(self, threads: int) -> str | Exception:
        """Returns the endpoint of a server that has so many threads, or the error for the child to raise."""
        if self._server and self._server.threads != threads:
            self._stop_server()
        try:
            self._server = self._server or rpc.Server(self._build, threads)
        except (LlamarollError, OSError) as error:
            return error
        return self._server.endpoint

    def _raise_if_server_ended(self, *, wait: float) -> None:
        if self._server and (status := self._server.status(wait=wait)) is not None:
            raise CrashError(f"the RPC server died of {_ending(status, self._server_words())}", self._step())

    def _server_words(self) -> str:
        messages = self._server.messages() if self._server else ""
        # Addresses differ from run to run, and the shrinker tells crashes apart by their words.
        return re.sub(r"0x[0-9a-f]+", "0x...", _last_words(messages) or messages.strip().rpartition("\n")[2])

    def _crash(self) -> CrashError:
        assert self._pid
        status, self._pid = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1]), None
        raise_if_killed("a worker process", status)
        self._output.seek(0)
        words = _last_words(self._output.read().decode(errors="replace"))
        # A dying server's socket closes a moment before the server has an exit status.
        self._raise_if_server_ended(wait=2 if "RPC server" in words else 0)
        if said := self._server_words():
            words += f" (the RPC server said: {said})"
        return CrashError(_ending(status, words.strip()), self._step())

    def _step(self) -> int | None:
        return self._pulse[0] if self._pulse[0] >= 0 else None

    def _stop_server(self) -> None:
        if self._server:
            self._server.stop()
        self._server = None

    def stop(self) -> None:
        if self._pid:
            with suppress(ProcessLookupError, ChildProcessError):
                os.kill(self._pid, signal.SIGKILL)
                os.waitpid(self._pid, 0)
        self._stop_server()


def _supervise(parent: Connection) -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    os.set_inheritable(parent.fileno(), False)
    child = None
    try:
        build, patience, forks = parent.recv()
        while True:
            message = parent.recv_bytes()
            child = child or _Child(build, parent, forks=forks)
            try:
                parent.send_bytes(child.call(message, patience, parent))
            except (CrashError, KilledError) as ending:
                child.stop()
                child = None
                parent.send(ending)
    except (EOFError, ConnectionError):
        pass  # The parent has finished, or has died.
    finally:
        if child:
            child.stop()


def main() -> None:
    """The arguments are descriptors: one for a worker, and four for a child that is not forked."""
    descriptors = list(map(int, sys.argv[1:]))
    if len(descriptors) > 1:
        _serve(*descriptors)
    _supervise(Connection(descriptors[0]))


if __name__ == "__main__":
    main()
