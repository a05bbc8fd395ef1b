"""Sends an episode's waves to a running server, and checks what comes back."""

import json
import math
import random
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, Self

import httpx2

from llamaroll.checks.server.fuzz import disk, images, oracle
from llamaroll.checks.server.fuzz.damage import damaged
from llamaroll.checks.server.fuzz.episode import ADAPTERS, COMPLETION, Request, Settings, Wave
from llamaroll.checks.server.fuzz.oracle import Failure, Reply
from llamaroll.checks.server.fuzz.tally import Outcome, Tally
from llamaroll.harness.llama_server import Server

MOST_CLIENTS = 24
_PATIENCE = 20
"""The seconds after which a request counts as hung."""


class Session:
    def __init__(
        self,
        settings: Settings,
        start: Callable[[Settings], AbstractContextManager[Server]],
        plain: Server,
        files: Path,
    ) -> None:
        """`start` runs a server that keeps its slot files and its disk cache in `files`."""
        self._tally = Tally(settings)
        self.reached = self._tally.reached
        self.noise = 0.0
        """The largest difference in log-probability among the answers that passed."""
        self._settings, self._start, self._plain, self._files = settings, start, plain, files
        self._running, self._clients = ExitStack(), ThreadPoolExecutor(MOST_CLIENTS)
        self._other: tuple[ExitStack, Server, float] | None = None
        """The second server on the disk cache, which gets no requests now, and its adapter's scale."""

    def __enter__(self) -> Self:
        self._launch(self._settings)
        return self

    def __exit__(self, *error: Any) -> None:
        self._clients.shutdown()
        with self._other[0] if self._other else ExitStack():
            self._running.__exit__(*error)

    def play(self, wave: Wave) -> list[Reply]:
        """Returns each request's first reply, or raises a Failure."""
        with self._watching():
            self._prepare(wave)
            outcomes = list(self._clients.map(self._send, wave))
            if self._settings.tight and any(request.hang_up is not None for request in wave):
                self._await_idle()  # the next wave counts on having the whole cache
            self._check_bytes()
        self._tally.wave(wave, outcomes)
        same_bits = self._plain.same_bits and not self._settings.one_layer  # Shifted cells are rounded twice.
        for request, outcome in zip(wave, outcomes, strict=True):
            if request.path == ADAPTERS:
                self._scale = request.body[0]["scale"]
            for index, reply in enumerate(outcome.replies):
                plain = partial(self._ask_plain, request, index)
                self.noise = max(
                    self.noise, oracle.judge(request.body, reply, self._settings, plain, same_bits=same_bits)
                )
                self.reached["replies compared bit for bit"] += same_bits
        return [outcome.replies[0] if outcome.replies else Reply() for outcome in outcomes]

    def finish(self) -> None:
        """Checks that the server comes to rest, and reads its own counters."""
        with self._watching():
            self._await_idle()
            self._tally.server(self._server)
        limit = self._settings.flags.get("--cache-disk-size", math.inf) * 2**20
        _await(lambda: disk.size(self._files) <= limit, "the disk cache is still over its limit")

    def _launch(self, settings: Settings) -> None:
        self._running.close()
        self._server, self._scale = self._running.enter_context(self._start(settings)), 1.0

    def _befall(self, request: Request) -> None:
        self.reached[f"disk cache events: {request.disk}"] += 1
        if request.disk == "switch":
            mine, self._running = (self._running, self._server, self._scale), ExitStack()
            if self._other:
                self._running, self._server, self._scale = self._other
            else:
                self._launch(self._settings)
            self._other = mine
        elif request.disk == "kill":  # The server is then at work on a request, or on writing it.
            with suppress(httpx2.TimeoutException):
                if request.path == COMPLETION:
                    self._server.http.post(
                        COMPLETION, json=images.spelled(request.body), timeout=0.002 + request.delay_ms / 1000
                    )
            self._server.kill()
            self._launch(self._settings)
        elif request.disk == "stop":
            self.finish()
            self._server.stop()
            self._launch(self._settings)
        elif request.disk:
            disk.befall(self._files, request.disk, random.Random(json.dumps(request.body)))

    def _prepare(self, wave: Wave) -> None:
        for request in [request for request in wave if request.disk]:
            self._befall(request)
        for flags in [request.restart for request in wave if request.restart is not None]:
            self.finish()
            self._launch(self._settings.with_rollback(flags))
            self.reached["restarts"] += 1
        if "--sleep-idle-seconds" in self._settings.flags and any(request.asleep for request in wave):
            _await(lambda: self._get("/props").json()["is_sleeping"], "an idle server is still awake", pause=0.1)
            self.reached["wakes from sleep"] += 1

    @contextmanager
    def _watching(self) -> Iterator[None]:
        try:
            yield
        except httpx2.TimeoutException:
            raise Failure("hang", f"a request got no answer in {_PATIENCE} seconds") from None
        except httpx2.HTTPStatusError as error:
            raise Failure("error", f"HTTP {error.response.status_code}: {error.response.text[:300]}") from None
        except httpx2.TransportError as error:
            if self._server.exited():
                raise Failure("crash", " | ".join(self._server.log.splitlines()[-2:])) from None
            raise Failure("dropped connection", str(error)) from None

    def _get(self, path: str) -> httpx2.Response:
        return self._server.http.get(path, timeout=_PATIENCE).raise_for_status()

    def _send(self, request: Request) -> Outcome:
        time.sleep(request.delay_ms / 1000)
        if request.path == COMPLETION:
            return Outcome(self._complete(request))
        with ExitStack() as stack:
            broken = False
            if request.damage:
                broken = stack.enter_context(damaged(self._files / request.body["filename"], request.damage))
            response = self._server.http.post(request.path, json=request.body, timeout=_PATIENCE)
        # In a tight cache, the saved slot may not fit beside the others.
        refused = response.status_code == 400 and request.path.endswith("restore") and (broken or self._settings.tight)
        if not refused:
            response.raise_for_status()
        return Outcome(damaged=broken, refused=refused)

    def _complete(self, request: Request) -> list[Reply]:
        with self._server.http.stream(
            "POST", request.path, json=images.spelled(request.body), timeout=_PATIENCE
        ) as response:
            if response.is_error:
                response.read()
                response.raise_for_status()
            replies = [Reply() for _ in range(request.body.get("n_cmpl", 1))]
            for part in _parts(request, response):
                if "error" in part:
                    raise Failure("error", f"in a stream: {part['error']}")
                replies[part["index"]].add(part)
                if request.hang_up is not None and len(replies[0].tokens) >= request.hang_up:
                    return replies
        if request.hang_up is None and not all(reply.timings for reply in replies):
            raise Failure("error", "a stream ended before its reply did")
        return replies

    def _ask_plain(self, request: Request, index: int, body: dict[str, Any]) -> Reply:
        if "seed" in body:
            body = body | {"seed": body["seed"] + index}  # as the server does for each further completion
        # The backend cannot draw several completions from one output, nor count a draft's tokens for the penalties.
        penalized = "repeat_penalty" in body and not body.keys() & {"samplers", "mirostat"}
        if "n_cmpl" in request.body or (penalized and "--spec-type" in self._settings.flags):
            body = body | {"backend_sampling": False}
        if self._settings.lora:
            body = body | {"lora": request.body.get("lora", [{"id": 0, "scale": self._scale}])}
        reply = Reply()
        reply.add(self._plain.post(COMPLETION, **images.spelled(body), cache_prompt=False))
        return reply

    def _await_idle(self) -> None:
        _await(lambda: not any(slot["is_processing"] for slot in self._get("/slots").json()), "a slot is still busy")

    def _check_bytes(self) -> None:
        if not (total := self._get("/props").json().get("rollback")):
            return  # stock does not report them
        slots = [slot["rollback"] for slot in self._get("/slots").json()]
        limit = self._settings.flags.get("--checkpoint-ram", math.inf) * 2**20  # --cache-ram binds only spare ones
        used = max(each["checkpoint_bytes"] for each in [total, *slots])
        if used > limit:
            raise Failure("over the limit", f"checkpoints take {used} bytes, and the limit is {limit:.0f}")
        self.reached["checks of the checkpoints' bytes"] += used > 0
        self.reached["checks with the checkpoints over half of their limit"] += used > limit / 2


def _await(holds: Callable[[], bool], complaint: str, pause: float = 0.002) -> None:
    deadline = time.monotonic() + _PATIENCE
    while not holds():
        if time.monotonic() > deadline:
            raise Failure("hang", f"{complaint} {_PATIENCE} seconds after the last client left")
        time.sleep(pause)


def _parts(request: Request, response: httpx2.Response) -> Iterator[Any]:
    """The events of a stream, or the whole response for each completion."""
    if request.body.get("stream"):
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
    else:
        whole = json.loads(response.read())
        yield from whole if isinstance(whole, list) else [whole]
