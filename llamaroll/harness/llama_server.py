"""A llama-server on loopback, and what its log says about speculation."""

import re
import resource
import signal
import subprocess
import sys
import time
import uuid
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import httpx2

from llamaroll import _files, _places
from llamaroll._errors import LlamarollError
from llamaroll.build import bundled, shim
from llamaroll.build.result import Build
from llamaroll.harness.loopback import PATIENCE, Listener
from llamaroll.harness.loopback import ServerError as ServerError

Prompt = str | Sequence[int] | Mapping[str, object]

EXACT = ("-fa", "off", "-ctk", "f32", "-ctv", "f32", "-ctkd", "f32", "-ctvd", "f32")
"""Under these, rounding is too small to change a greedy token."""
SAME_BITS = {"LLAMA_SAME_BITS": "1"}
"""In this environment, a server that can has the same bits with any model and cache."""

REPLAY = {"LLAMA_ARG_GDN_REPLAY": "1"}
NO_REPLAY = {"LLAMA_ARG_GDN_REPLAY": "0"}
"""These environments stand for --gdn-replay and --no-gdn-replay. A server that lacks a flag ignores its variable."""

_LIMITS = httpx2.Limits(keepalive_expiry=1)
"""The server closes a connection that has been idle for 5 seconds, and a request sent at that moment is lost."""
_MINIMAL = {"N_PARALLEL": 1, "CTX_SIZE": 2048, "CACHE_RAM": 0, "CTX_CHECKPOINTS": 0}


def preloading(source: Path, build: Build) -> dict[str, str]:
    """The environment in which a tool has the functions of this C file in place of its own."""
    if sys.platform != "linux":
        raise LlamarollError("this preloads a library into llama.cpp's tools, which works on Linux only. Run it there.")
    library = _places.cache() / "declarations" / f"{source.stem}-{_files.sha256(source)[:16]}.so"
    shim.compile_once(source, build, library, "-ldl")
    # LD_PRELOAD cannot hold a path with a space.
    return {"LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)}


def spy(build: Build) -> dict[str, str]:
    """The environment in which a tool reports its checkpoints."""
    return preloading(Path(__file__).with_name("spy.c"), build)


def bad_disk(build: Build, folder: Path) -> dict[str, str]:
    """The environment in which the disk cache is full or hangs, while `folder` has a file named "full" or "hang"."""
    return preloading(Path(__file__).with_name("bad_disk.c"), build) | {"BAD_DISK": str(folder)}


@dataclass(frozen=True)
class Server:
    http: httpx2.Client
    _listener: Listener

    @property
    def pid(self) -> int:
        return self._listener.process.pid

    @cached_property
    def same_bits(self) -> bool:
        return bool(self.http.get("/props").json().get("same_bits"))

    @property
    def log(self) -> str:
        """Everything that the server has logged up to this moment.

        A thread of the server writes the lines in order, but some time later. So this sends a request that is not
        JSON, which the server quotes in its log and otherwise ignores, and waits until that line has been written.
        """
        mark, deadline, listener = uuid.uuid4().hex, time.monotonic() + PATIENCE, self._listener
        if listener.process.poll() is None:
            with suppress(httpx2.TransportError):
                self.http.post("/tokenize", content=f'"{mark}')
        while listener.process.poll() is None and mark.encode() not in listener.output():
            if time.monotonic() > deadline:
                raise ServerError(f"llama-server stopped writing its log: {self.last_words}")
            time.sleep(0.005)
        return listener.output().decode(errors="replace")

    @property
    def last_words(self) -> str:
        return self._listener.last_words

    def exited(self) -> bool:
        """Whether the process has ended, or does so within a moment."""
        with suppress(subprocess.TimeoutExpired):
            self._listener.process.wait(5)
        return self._listener.process.returncode is not None

    def stop(self) -> None:
        """Ends the server as a service manager does, and waits for it."""
        self.http.close()
        if self._listener.end(signal.SIGTERM):
            raise ServerError(f"llama-server did not end cleanly: {self.last_words}")

    def ends_on(self, how: signal.Signals) -> bool:
        """Whether the signal ends the server cleanly while its clients stay connected. If not, it is killed."""
        with suppress(subprocess.TimeoutExpired):
            return self._listener.end(how, patience=20) == 0
        self.kill()
        return False

    def kill(self) -> None:
        self._listener.end(signal.SIGKILL)

    def limit(self, kind: int, value: int) -> None:
        """Lowers one of the process's resource limits. Only Linux can."""
        resource.prlimit(self.pid, kind, (value, value))

    def pause(self, paused: bool) -> None:
        """Stops the process from being scheduled, or lets it go on."""
        self._listener.process.send_signal(signal.SIGSTOP if paused else signal.SIGCONT)

    def post(self, path: str, **body: object) -> Any:
        try:
            return self.http.post(path, json=body).raise_for_status().json()
        except httpx2.HTTPError as error:
            raise self._failure(error) from None

    @contextmanager
    def stream(self, path: str, **body: object) -> Iterator[Iterator[str]]:
        """Yields the lines of a response as they arrive. Leaving the block early hangs up."""
        try:
            with self.http.stream("POST", path, json=body) as response:
                if not response.is_success:
                    response.read()
                yield response.raise_for_status().iter_lines()
        except httpx2.HTTPError as error:
            raise self._failure(error) from None

    def _failure(self, error: httpx2.HTTPError) -> ServerError:
        if isinstance(error, httpx2.HTTPStatusError):
            reply = error.response
            return ServerError(f"llama-server failed a request (HTTP {reply.status_code}): {reply.text[:500]}")
        return ServerError(f"llama-server failed a request ({error}): {self.last_words}")

    def complete(self, prompt: Prompt | Sequence[Prompt], count: int, **options: object) -> Any:
        greedy = {"temperature": 0, "ignore_eos": True, "return_tokens": True}
        return self.post("/completion", prompt=prompt, n_predict=count, **greedy | options)

    @property
    def rounds(self) -> list[tuple[int, int]]:
        """Draft tokens accepted and offered. Verifying the accepted ones again after a checkpoint is no round."""
        found = []
        again: set[str] = set()
        for slot, kept, offered, restored in re.findall(
            r"id +(\d+) \|.*accepted +(\d+)/ *(\d+) draft tokens( \()?", self.log
        ):
            if slot not in again:
                found.append((int(kept), int(offered)))
            again = again | {slot} if restored else again - {slot}
        return found

    @property
    def rejections(self) -> int:
        return sum(kept < offered for kept, offered in self.rounds)

    @property
    def checkpoints(self) -> set[str]:
        """The names of the models that have taken any, if the server is spied on."""
        return set(re.findall(r"spy: checkpoint of (.*)", self.log))


@contextmanager
def serving(
    build: Build, *arguments: object, env: Mapping[str, str] | None = None, defaults: bool = False
) -> Iterator[Server]:
    """Runs a server until the block ends.

    Unless `arguments` say otherwise, the server has one slot of 2,048 tokens, no checkpoints for prompts and no prompt
    cache. With `defaults`, it has llama-server's own defaults instead.
    """
    variables = {
        name: value for name, value in bundled.inherited_environment().items() if not name.startswith("LLAMA_")
    }
    variables |= {f"LLAMA_ARG_{name}": str(value) for name, value in _MINIMAL.items() if not defaults}
    variables |= {"LLAMA_TRACE": "1", "GGML_NO_BACKTRACE": "1", **build.backend_path(), **(env or {})}
    with (
        Listener("llama-server", [build.bin_dir / "llama-server", *arguments], variables) as listener,
        httpx2.Client(
            base_url=f"http://{listener.endpoint}", trust_env=False, timeout=PATIENCE, limits=_LIMITS
        ) as http,
    ):
        try:
            listener.wait_until(lambda: _ready(http))
            yield Server(http, listener)
        except ServerError:
            listener.status(wait=3)  # A server that is ending fails its requests before it has an exit status.
            raise
        finally:
            listener.status()  # This raises if the server was killed, which may be why something else failed.


def _ready(http: httpx2.Client) -> bool:
    with suppress(httpx2.TransportError):
        return http.get("/health").is_success
    return False
