"""Starts one of llama.cpp's servers on a free port of 127.0.0.1, and keeps what it prints."""

import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Self

from llamaroll._errors import LlamarollError
from llamaroll._process import KilledError, raise_if_killed

HOST = "127.0.0.1"
PATIENCE = 600
"""The seconds that a server may take to start or to answer."""


class ServerError(LlamarollError):
    """A server stopped, or failed a request."""


class Listener:
    """A running server. Its port is reserved until it listens, so that no other job's server can answer there."""

    def __init__(self, name: str, command: Sequence[object], env: Mapping[str, str], *, sigpipe: bool = True) -> None:
        """`name` is for messages. Without `sigpipe`, the server inherits Python's ignoring of that signal."""
        self._name, self._ended = name, False
        self._output = tempfile.NamedTemporaryFile("a")  # noqa: SIM115 (it lives as long as the server)
        with socket.socket() as reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((HOST, 0))
            self.port: int = reservation.getsockname()[1]
            if sys.platform != "linux":  # Only Linux lets the server bind the port while this keeps others from it.
                reservation.close()
            self.process = subprocess.Popen(
                [*map(str, command), "--host", HOST, "--port", str(self.port)],
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                restore_signals=sigpipe,
            )
            try:
                self.wait_until(self._listens)
            except BaseException:
                self.stop()
                raise

    @property
    def endpoint(self) -> str:
        return f"{HOST}:{self.port}"

    def _listens(self) -> bool:
        with suppress(ConnectionError), socket.create_connection((HOST, self.port)):
            return True
        return False

    def wait_until(self, ready: Callable[[], bool]) -> None:
        deadline = time.monotonic() + PATIENCE
        while not ready():
            if self.status(wait=0.01) is not None or time.monotonic() > deadline:
                raise ServerError(f"{self._name} did not start ({self.last_words or 'it printed nothing'}).")

    def status(self, *, wait: float = 0) -> int | None:
        """Returns the exit status if the server ends within `wait` seconds. Raises if it was killed from outside."""
        if self._ended:
            return self.process.returncode
        with suppress(subprocess.TimeoutExpired):
            raise_if_killed(self._name, self.process.wait(wait))
        if self.process.returncode == 0:  # A server ends in this way only on SIGTERM and SIGINT.
            raise KilledError(self._name, "it was asked to stop")
        return self.process.returncode

    def output(self, start: int = 0) -> bytes:
        """Returns what the server has printed, from the byte `start` on."""
        with Path(self._output.name).open("rb") as file:
            file.seek(start)
            return file.read()

    @property
    def last_words(self) -> str:
        """The end of the output, for an error message. It asks nothing of the server, which may be stuck."""
        return self.output()[-500:].decode(errors="replace").strip()

    def end(self, how: signal.Signals, patience: float = PATIENCE) -> int:
        """Sends the signal, and returns the exit status."""
        self._ended = True
        self.process.send_signal(how)
        return self.process.wait(patience)

    def stop(self) -> None:
        self.process.kill()
        self.process.wait()
        self._output.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
