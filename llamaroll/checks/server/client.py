"""A client for the checks of llama-server. It compares every answer with that of a server that caches nothing."""

import math
import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from llamaroll.build.result import Build
from llamaroll.checks.server import vision
from llamaroll.checks.server.probabilities import TOLERANCE, distance
from llamaroll.harness import llama_server, server_models
from llamaroll.harness.llama_server import Prompt, Server
from llamaroll.models.architectures import VOCABULARY, Keys

FIRST_WORD = 10
"""The tokens below this one are left free for the checks to use as control tokens."""


class WrongAnswerError(Exception):
    """The server's answer differs from that of an uncached request."""


def text(length: int, seed: int) -> list[int]:
    """Random tokens. Two texts whose seeds are near each other differ in their first token."""
    words = range(FIRST_WORD, VOCABULARY)
    return [words[seed % len(words)], *random.Random(seed).choices(words, k=length - 1)]


def drafter(build: Build, architecture: str = "llama", name: str = "drafter") -> list[object]:
    """The flags for a tiny draft model."""
    return ["--spec-type", "draft-simple", "-md", server_models.model(build, architecture, name), "-td", 1]


@dataclass(frozen=True)
class Client:
    server: Server
    plain: Server
    """The same model on a server without drafts or a window, which is only asked with `cache_prompt` off."""
    shifts: bool = False
    """Whether the server may shift cells, which rounds them a second time."""

    def ask(self, prompt: Prompt, count: int = 3, **options: Any) -> Any:
        """Returns the server's reply, or raises WrongAnswerError."""
        return self.compare(self.server.complete(prompt, count, n_probs=3, **options), prompt, count, **options)

    def ask_all(self, prompts: Sequence[Prompt], count: int = 3, **options: Any) -> list[Any]:
        """Asks for two or more prompts in one request, so that they start in the same batch."""
        replies = self.server.complete(prompts, count, n_probs=3, **options)
        return [self.compare(reply, prompt, count, **options) for reply, prompt in zip(replies, prompts, strict=True)]

    def compare(self, reply: Any, prompt: Prompt, count: int, **options: Any) -> Any:
        options.pop("id_slot", None)
        right = self.plain.complete(prompt, count, n_probs=3, **options | {"cache_prompt": False})
        got, wanted = reply["completion_probabilities"], right["completion_probabilities"]
        gap = max(map(distance, got, wanted), default=0.0) if len(got) == len(wanted) else math.inf
        allowed = 0 if self.server.same_bits and not self.shifts else TOLERANCE
        if reply["tokens"] != right["tokens"] or not gap <= allowed:
            raise WrongAnswerError(f"got {reply['tokens']} for {right['tokens']}, with log-probabilities off by {gap}")
        return reply

    def again(self, old: Sequence[int], new: Sequence[int], **options: Any) -> int:
        """Asks for `old` followed by `new`, and returns how many tokens of `old` the server decoded."""
        return int(self.ask([*old, *new], **options)["timings"]["prompt_n"]) - len(new)


@contextmanager
def connected(
    build: Build,
    *arguments: object,
    architecture: str = "qwen35",
    keys: Keys | None = None,
    lora: bool = False,
    images: bool = False,
    invocation: Sequence[int] = (),
    env: Mapping[str, str] | None = None,
) -> Iterator[Client]:
    """Runs a tiny model on a server with llama-server's own defaults, apart from `arguments`."""
    path = server_models.model(build, architecture, "target", keys)
    both = ["-m", path, "-t", 1, "-c", 4096, *llama_server.EXACT]
    if lora:
        both += ["--lora", server_models.adapter(path, invocation=invocation)]
    if images:
        both += ["--mmproj", vision.projector(), "--image-min-tokens", 1]
    shared = llama_server.SAME_BITS | vision.ENVIRONMENT
    with (
        llama_server.serving(build, *both, *arguments, env=shared | dict(env or {}), defaults=True) as server,
        llama_server.serving(build, *both, env=shared | llama_server.NO_REPLAY) as plain,
    ):
        yield Client(
            server,
            plain,
            shifts=architecture == "llama" and bool({"--cache-reuse", "--context-shift"} & set(arguments)),
        )
