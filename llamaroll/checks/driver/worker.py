"""A worker process. It forks a child to run the jobs, and forks another when that one aborts or hangs.

Forking costs milliseconds where starting Python costs a third of a second, and stock builds abort often.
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
from llamaroll.checks.driver.lab import Lab
from llamaroll.checks.driver.pool import CrashError

_LAST_WORDS = re.compile(r"^.*(GGML_ASSERT|runtime error:|SUMMARY: |what\(\):|\.(cpp|c|h):\d+: ).*", re.MULTILINE)


class _Child:
    def __init__(self, build: Build, parent: Connection) -> None:
        self._pulse = memoryview(mmap.mmap(-1, 16)).cast("q")  # The child writes its step and a count of beats here.
        self._output = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the child)
        self._pipe, theirs = Pipe()
        self._pid = os.fork()
        if not self._pid:
            parent.close()
            self._pipe.close()
            self._serve(build, theirs)
        theirs.close()

    def _beat(self, step: int) -> None:
        self._pulse[0] = step
        self._pulse[1] += 1

    def _serve(self, build: Build, pipe: Connection) -> NoReturn:
        try:
            for stream in (1, 2):
                os.dup2(self._output.fileno(), stream)
            lab = None
            while True:
                job, arguments = pipe.recv()
                try:
                    if lab is None:
                        lab = Lab(build, self._beat)
                        lab.library.log_warnings_only()
                    pipe.send(job(lab, *arguments))
                except (LlamarollError, OSError) as error:
                    pipe.send(error)
                except MemoryError:
                    pipe.send(KilledError("a worker process", "out of memory"))
                except Exception:
                    pipe.send(RuntimeError(traceback.format_exc()))
        finally:
            os._exit(0)

    def call(self, message: bytes, patience: float, parent: Connection) -> bytes:
        self._pulse[0] = -1
        self._pipe.send_bytes(message)
        beats, since = self._pulse[1], time.monotonic()
        while not (ready := wait([self._pipe, parent], min(1.0, patience))):
            if self._pulse[1] != beats:
                beats, since = self._pulse[1], time.monotonic()
            elif time.monotonic() - since > patience:
                self.stop()
                raise CrashError(f"it hung: no progress for {patience:g} s", self._step())
        if parent in ready:
            raise EOFError
        try:
            return self._pipe.recv_bytes()
        except (EOFError, ConnectionError):
            status = os.waitstatus_to_exitcode(os.waitpid(self._pid, 0)[1])
        raise_if_killed("a worker process", status)
        self._output.seek(0)
        found = _LAST_WORDS.search(self._output.read().decode(errors="replace"))
        ending = signal.Signals(-status).name if status < 0 else f"exit status {status}"
        words = re.sub(r"\S*/(?=\S+\.\w+:\d)", "", found[0]).strip() if found else ""
        raise CrashError(f"{ending}: {words}" if words else ending, self._step())

    def _step(self) -> int | None:
        return self._pulse[0] if self._pulse[0] >= 0 else None

    def stop(self) -> None:
        with suppress(ProcessLookupError, ChildProcessError):
            os.kill(self._pid, signal.SIGKILL)
            os.waitpid(self._pid, 0)


def main() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    parent = Connection(int(sys.argv[1]))
    child = None
    try:
        build, patience = parent.recv()
        while True:
            message = parent.recv_bytes()
            child = child or _Child(build, parent)
            try:
                parent.send_bytes(child.call(message, patience, parent))
            except (CrashError, KilledError) as ending:
                child = None
                parent.send(ending)
    except (EOFError, ConnectionError):
        if child:
            child.stop()


if __name__ == "__main__":
    main()
