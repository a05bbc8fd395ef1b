"""Runs llama.cpp's RPC server on 127.0.0.1, with the CPU as its device."""

import os
from collections.abc import Mapping
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.build.options import RPC_SERVER
from llamaroll.build.result import Build
from llamaroll.harness.loopback import Listener

_ROUTINE = ("Accepted client connection", "Client connection closed")


def _program(build: Build) -> Path:
    # llama.cpp's own build leaves its programs beside its libraries.
    for path in (build.bin_dir / RPC_SERVER, build.lib_dir / RPC_SERVER):
        if path.is_file():
            return path
    raise LlamarollError(f"{RPC_SERVER} is not in {build.lib_dir} or {build.bin_dir}. Build that CMake target too.")


class Server(Listener):
    """A running server. It serves one client at a time, so each worker needs its own."""

    def __init__(self, build: Build, threads: int = 1, env: Mapping[str, str] | None = None) -> None:
        command = [_program(build), "--device", "CPU", "--threads", threads]
        variables = os.environ | build.search_path() | {"GGML_RPC_NO_RDMA": "1", **(env or {})}
        super().__init__("the RPC server", command, variables, sigpipe=False)  # A client's crash must not end it.
        self.threads, self._seen = threads, len(self.output())

    def messages(self) -> str:
        """Returns what the server has printed since the last call, without its notes on each connection."""
        data = self.output(self._seen)
        self._seen += len(data)
        return "\n".join(line for line in data.decode(errors="replace").splitlines() if not line.endswith(_ROUTINE))
