"""Checks that a program ends when it is asked to, and loses nothing when it does."""

import os
import signal
import subprocess
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from llamaroll.build.result import Build
from llamaroll.checks.server.client import text
from llamaroll.harness import llama_server, server_models

_LAST_WORDS = "The server is shutting down"


def _in_flight(build: Build) -> bool:
    """One reply is streamed and has no end, and another request waits for its slot."""
    model = server_models.model(build, "llama", "target")
    with (
        ThreadPoolExecutor() as pool,
        llama_server.serving(build, "-m", model, "-t", 1, "--context-shift", "--metrics") as server,
        server.stream("/completion", prompt=text(9, 1), ignore_eos=True, stream=True) as lines,
    ):
        next(lines)
        streamed = pool.submit(lambda: any(_LAST_WORDS in line for line in lines))
        waiting = pool.submit(server.complete, text(9, 2), 1)
        while "requests_deferred 1" not in server.http.get("/metrics").text:
            pass
        ended = server.ends_on(signal.SIGTERM)
        return ended and streamed.result() and _LAST_WORDS in str(waiting.exception())


def _log(build: Build) -> bool:
    """The thread that writes the log is slow, and the program ends right after it has logged three warnings."""
    command = [str(build.bin_dir / "llama-server"), *["-c", "9"] * 4, "--no-such-flag"]
    env = os.environ | llama_server.spy(build) | {"SPY_SLOW_LOG": "1"}
    return subprocess.run(command, env=env, capture_output=True, check=False).stderr.count(b"multiple times") == 3


CHECKS: dict[str, Callable[[Build], bool]] = {"exit-in-flight": _in_flight, "log-exit": _log}
