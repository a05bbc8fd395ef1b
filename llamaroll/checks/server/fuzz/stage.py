"""Starts the servers of a run."""

import re
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import cached_property, partial
from pathlib import Path

from llamaroll._process import run
from llamaroll.build.result import Build
from llamaroll.checks.server import vision
from llamaroll.checks.server.fuzz.episode import Settings
from llamaroll.checks.server.fuzz.oracle import Failure
from llamaroll.checks.server.fuzz.session import MOST_CLIENTS, Session
from llamaroll.harness import server_models
from llamaroll.harness.llama_server import EXACT, SAME_BITS, Server, bad_disk, serving
from llamaroll.harness.loopback import ServerError

_COMMON = ("-t", 1, "--threads-http", MOST_CLIENTS + 4, "--no-warmup", *EXACT)
_ENVIRONMENT = SAME_BITS | vision.ENVIRONMENT


class Stage:
    """Holds what episodes share: the models, and a plain server for each."""

    def __init__(self, build: Build) -> None:
        self._build = build
        self._lock, self._running = threading.Lock(), ExitStack()
        self._plain: dict[tuple[object, ...], Server] = {}
        self._shifts: dict[str, bool] = {}

    def close(self) -> None:
        self._running.close()

    @cached_property
    def offered(self) -> set[str]:
        """The options that the server knows."""
        return set(re.findall(r"(?<!\S)--?[a-z][\w-]*", run(self._build.bin_dir / "llama-server", "--help")))

    def can_shift(self, architecture: str) -> bool:
        """Whether the server heeds --context-shift for this architecture. Only its log says so."""
        with self._lock:
            if architecture not in self._shifts:
                model = self._model(Settings(architecture))
                with serving(self._build, "-m", model, *_COMMON, "--context-shift", "--swa-full") as server:
                    self._shifts[architecture] = not re.search("shift(ing)? is not supported", server.log)
            return self._shifts[architecture]

    @contextmanager
    def session(self, settings: Settings) -> Iterator[Session]:
        with self._lock:
            target = self._model(settings)
            model: tuple[object, ...] = ("-m", target)
            if settings.lora:
                model += ("--lora", server_models.adapter(target))
            if settings.images:
                model += ("--mmproj", vision.projector(), "--image-min-tokens", 1)
            drafter: tuple[object, ...] = ()
            if settings.drafter:
                own = settings.drafter == settings.architecture
                drafter = ("-md", target if own else self._model(Settings(settings.drafter)), "-td", 1)
            if model not in self._plain:
                plain = serving(self._build, *model, *_COMMON, "-c", 1024, env=_ENVIRONMENT)
                self._plain[model] = self._running.enter_context(plain)
        with tempfile.TemporaryDirectory() as folder:
            fixed, env = (*model, *drafter, *_COMMON, "--metrics", "--slot-save-path", folder), _ENVIRONMENT
            if "--cache-disk-size" in settings.flags:
                fixed = (*fixed, "--cache-disk", folder)
                if sys.platform == "linux":  # Elsewhere the disk does not fill.
                    env = env | bad_disk(self._build, Path(folder))
            start = partial(self._serving, fixed, env)
            with Session(settings, start, self._plain[model], Path(folder)) as session:
                yield session

    @contextmanager
    def _serving(self, fixed: tuple[object, ...], env: dict[str, str], settings: Settings) -> Iterator[Server]:
        with ExitStack() as stack:
            try:
                server = stack.enter_context(serving(self._build, *fixed, *settings.words(), env=env, defaults=True))
            except ServerError as error:
                raise Failure("no start", str(error)) from None
            yield server

    def _model(self, settings: Settings) -> Path:
        keys = server_models.MTP if settings.mtp else {"block_count": 1} if settings.one_layer else None
        return server_models.model(self._build, settings.architecture, "target", keys)
