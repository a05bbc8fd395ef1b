"""Sends an episode's waves to a running server, and checks what comes back."""

import json
import math
import tempfile
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import httpx2

from llamaroll.build.result import Build
from llamaroll.checks.server import models
from llamaroll.checks.server.fuzz import oracle
from llamaroll.checks.server.fuzz.episode import ADAPTERS, COMPLETION, Request, Settings, Wave
from llamaroll.checks.server.fuzz.oracle import Failure, Reply
from llamaroll.checks.server.process import EXACT, Server, ServerError, serving
from llamaroll.checks.server.status import counters

_PATIENCE = 20
"""The seconds after which a request counts as hung."""
_MOST_CLIENTS = 16
_COMMON = ("-t", 1, "--threads-http", _MOST_CLIENTS + 4, "--no-warmup", *EXACT)


class Stage:
    """Holds what episodes share: the models, and a plain server for each."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._lock, self._running = threading.Lock(), ExitStack()
        self._plain: dict[tuple[object, ...], Server] = {}

    def close(self) -> None:
        self._running.close()

    @contextmanager
    def session(self, settings: Settings) -> Iterator["Session"]:
        with self._lock:
            target = self._model(settings.architecture, mtp=settings.mtp)
            model = ("-m", target, *(("--lora", models.adapter(target)) if settings.lora else ()))
            drafter = ("-md", self._model(settings.drafter), "-td", 1) if settings.drafter else ()
            if model not in self._plain:
                self._plain[model] = self._running.enter_context(serving(self._build, *model, *_COMMON, "-c", 1024))
        with ExitStack() as stack:
            folder = stack.enter_context(tempfile.TemporaryDirectory())
            flags = (*model, *drafter, *_COMMON, "--metrics", "--slot-save-path", folder, *settings.words())
            try:
                server = stack.enter_context(serving(self._build, *flags, defaults=True))
            except ServerError as error:
                raise Failure("no start", str(error)) from None
            yield Session(settings, server, self._plain[model], stack.enter_context(ThreadPoolExecutor(_MOST_CLIENTS)))

    def _model(self, architecture: str, *, mtp: bool = False) -> Path:
        return models.model(self._build, architecture, "target", models.MTP if mtp else None)


class Session:
    def __init__(self, settings: Settings, server: Server, plain: Server, clients: ThreadPoolExecutor) -> None:
        self.reached: Counter[str] = Counter()
        self.noise = 0.0
        """The largest difference in log-probability among the answers that passed."""
        self._settings, self._server, self._plain, self._clients = settings, server, plain, clients
        self._scale = 1.0
        self._reports_bytes = "rollback" in server.http.get("/props").json()

    def play(self, wave: Wave) -> list[list[int]]:
        """Returns the tokens of each request's first reply, or raises a Failure."""
        with self._watching():
            answers = list(self._clients.map(self._send, wave))
            if self._settings.tight and any(request.hang_up is not None for request in wave):
                self._await_idle()  # the next wave counts on having the whole cache
            if self._reports_bytes:
                self._check_bytes()
        self.reached["waves of several requests"] += len(wave) > 1
        for request, replies in zip(wave, answers, strict=True):
            self._count(request, replies)
            if request.path == ADAPTERS:
                self._scale = request.body[0]["scale"]
            for reply in replies or []:
                self.noise = max(self.noise, oracle.judge(request.body, reply, partial(self._ask_plain, request)))
        return [replies[0].tokens if replies else [] for replies in answers]

    def finish(self) -> None:
        """Checks that the server comes to rest, and reads its own counters."""
        with self._watching():
            self._await_idle()
            for name, value in counters(self._server).items():
                if name.startswith(("rewinds_total", "tokens_decoded_again_total")):
                    self.reached[name] += int(value)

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

    def _send(self, request: Request) -> list[Reply] | None:
        """Returns one reply for each completion, or None if the server was entitled to refuse and did."""
        time.sleep(request.delay_ms / 1000)
        with self._server.http.stream("POST", request.path, json=request.body, timeout=_PATIENCE) as response:
            if response.is_error or request.path != COMPLETION:
                response.read()
                if response.status_code == 400 and request.path.endswith("restore") and self._settings.tight:
                    return None  # the saved slot may not fit beside the others
                response.raise_for_status()
                return []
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

    def _ask_plain(self, request: Request, body: dict[str, Any]) -> Reply:
        if self._settings.lora:
            body = body | {"lora": request.body.get("lora", [{"id": 0, "scale": self._scale}])}
        reply = Reply()
        reply.add(self._plain.post(COMPLETION, **body, cache_prompt=False))
        return reply

    def _await_idle(self) -> None:
        deadline = time.monotonic() + _PATIENCE
        while any(slot["is_processing"] for slot in self._get("/slots").json()):
            if time.monotonic() > deadline:
                raise Failure("hang", f"a slot is still busy {_PATIENCE} seconds after its client left")
            time.sleep(0.002)

    def _check_bytes(self) -> None:
        total = self._get("/props").json()["rollback"]
        slots = [slot["rollback"] for slot in self._get("/slots").json()]
        limit = math.inf if total["checkpoint_bytes_limit"] is None else total["checkpoint_bytes_limit"]
        if "--checkpoint-ram" in self._settings.flags:
            limit = min(limit, self._settings.flags["--checkpoint-ram"] * 2**20)
        used = max(each["checkpoint_bytes"] for each in [total, *slots])
        if used > limit:
            raise Failure("over the limit", f"checkpoints take {used} bytes, and the limit is {limit:.0f}")
        self.reached["checks of the checkpoints' bytes"] += used > 0

    def _count(self, request: Request, replies: list[Reply] | None) -> None:
        reached, body = self.reached, request.body
        reached["requests"] += 1
        if request.path == ADAPTERS:
            reached["changes of the adapter's scale"] += 1
        elif request.path != COMPLETION:
            reached[f"slot {request.path.partition('=')[2]}s{' refused' * (replies is None)}"] += 1
        elif replies:
            timings = replies[0].timings
            reached["requests that reused a prefix"] += timings.get("cache_n", 0) > 0
            reached["prompt tokens reused"] += timings.get("cache_n", 0)
            reached["cancellations"] += not timings
            reached["requests with several completions"] += len(replies) > 1
            reached["stop strings met"] += bool(timings) and len(replies[0].tokens) < body["n_predict"]
            for reply in replies:
                accepted = reply.timings.get("draft_n_accepted", 0)
                reached["draft tokens accepted"] += accepted
                reached["draft tokens rejected"] += reply.timings.get("draft_n", 0) - accepted
                reached["tokens compared"] += len(reply.probabilities)
                reached["tokens compared after sampling"] += len(reply.probabilities) * ("post_sampling_probs" in body)


def _parts(request: Request, response: httpx2.Response) -> Iterator[Any]:
    """The events of a stream, or the whole response for each completion."""
    if request.body.get("stream"):
        yield from (json.loads(line[6:]) for line in response.iter_lines() if line.startswith("data: "))
    else:
        whole = json.loads(response.read())
        yield from whole if isinstance(whole, list) else [whole]
