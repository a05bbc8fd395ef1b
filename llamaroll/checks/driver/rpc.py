"""Runs llama.cpp's RPC server on 127.0.0.1, with the CPU as its device."""

import os
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Self

from llamaroll._errors import LlamarollError
from llamaroll._process import raise_if_killed
from llamaroll.build.options import RPC_SERVER
from llamaroll.build.result import Build

HOST = "127.0.0.1"
_SECONDS_TO_START = 60
_ROUTINE = ("Accepted client connection", "Client connection closed")


def _program(build: Build) -> Path:
    # llama.cpp's own build leaves its programs beside its libraries.
    for path in (build.bin_dir / RPC_SERVER, build.lib_dir / RPC_SERVER):
        if path.is_file():
            return path
    raise LlamarollError(f"{RPC_SERVER} is not in {build.lib_dir} or {build.bin_dir}. Build that CMake target too.")


class Server:
    """A running server. It serves one client at a time, so each worker needs its own."""

    def __init__(self, build: Build, threads: int = 1) -> None:
        program, self.threads = _program(build), threads
        self._output = tempfile.TemporaryFile("a+b")  # noqa: SIM115 (it lives as long as the server)
        self._seen = 0
        with socket.socket() as reservation:
            reservation.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
            reservation.bind((HOST, 0))
            self.port: int = reservation.getsockname()[1]
            if sys.platform != "linux":  # Only Linux lets the server bind the port while this keeps others from it.
                reservation.close()
            self._process = subprocess.Popen(
                [program, "--host", HOST, "--port", str(self.port), "--device", "CPU", "--threads", str(threads)],
                env=os.environ | build.search_path() | {"GGML_RPC_NO_RDMA": "1"},
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                restore_signals=False,  # SIGPIPE stays ignored, so a client's crash does not end the server.
            )
            try:
                self._wait_until_listening()
            except BaseException:
                self.stop()
                raise
        self.messages()

    @property
    def endpoint(self) -> str:
        return f"{HOST}:{self.port}"

    def _wait_until_listening(self) -> None:
        deadline = time.monotonic() + _SECONDS_TO_START
        while self.status(wait=0.01) is None and time.monotonic() < deadline:
            with suppress(ConnectionError), socket.create_connection((HOST, self.port)):
                return
        cause = self.messages().strip().rpartition("\n")[2] or "it printed nothing"
        raise LlamarollError(f"the RPC server did not start ({cause}). Check that it is this library's.")

    def status(self, *, wait: float = 0) -> int | None:
        """Returns the exit status if the server ends within `wait` seconds. Raises if it was killed from outside."""
        with suppress(subprocess.TimeoutExpired):
            raise_if_killed("the RPC server", self._process.wait(wait))
        return self._process.returncode

    def messages(self) -> str:
        """Returns what the server has printed since the last call, without its notes on each connection."""
        self._output.seek(self._seen)
        data = self._output.read()
        self._seen += len(data)
        return "\n".join(line for line in data.decode(errors="replace").splitlines() if not line.endswith(_ROUTINE))

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._output.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()
