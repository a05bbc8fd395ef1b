"""A client for the checks of llama-server. It compares every answer with that of a server that caches nothing."""

import random
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from llamaroll.build.result import Build
from llamaroll.checks.server import models, process
from llamaroll.checks.server.process import Server
from llamaroll.models.architectures import VOCABULARY, Keys

FIRST_WORD = 10
"""The tokens below this one are left free for the checks to use as control tokens."""

NO_REPLAY = {"LLAMA_ARG_GDN_REPLAY": "0"}
"""The same as --no-gdn-replay, which a server without that flag would refuse."""

_TOLERANCE = 1e-3
"""For a probability or its logarithm. Rounding moves one by about 1e-5, and a wrong state by 1e-2 or more."""


class WrongAnswerError(Exception):
    """The server's answer differs from that of an uncached request."""


def text(length: int, seed: int) -> list[int]:
    """Random tokens. Two texts whose seeds are near each other differ in their first token."""
    words = range(FIRST_WORD, VOCABULARY)
    return [words[seed % len(words)], *random.Random(seed).choices(words, k=length - 1)]


def _probabilities(reply: Any) -> list[float]:
    found = []
    for entry in reply["completion_probabilities"]:
        key = "prob" if "prob" in entry else "logprob"
        found += [entry[key], *(other[key] for other in entry[f"top_{key}s"])]
    return found


@dataclass(frozen=True)
class Client:
    server: Server
    plain: Server
    """The same model on a server without drafts or a window, which is only asked with `cache_prompt` off."""

    def ask(self, prompt: Sequence[int], count: int = 3, **options: Any) -> Any:
        """Returns the server's reply, or raises WrongAnswerError."""
        reply = self.server.complete(prompt, count, n_probs=3, **options)
        options.pop("id_slot", None)
        right = self.plain.complete(prompt, count, n_probs=3, **options | {"cache_prompt": False})
        got, wanted = _probabilities(reply), _probabilities(right)
        if reply["tokens"] != right["tokens"] or len(got) != len(wanted) or not np.allclose(got, wanted, 0, _TOLERANCE):
            raise WrongAnswerError(f"got {reply['tokens']} and {got[:4]}, not {right['tokens']} and {wanted[:4]}")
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
    invocation: Sequence[int] = (),
    env: Mapping[str, str] | None = None,
) -> Iterator[Client]:
    """Runs a tiny model on a server with llama-server's own defaults, apart from `arguments`."""
    path = models.model(build, architecture, "target", keys)
    both = ["-m", path, "-t", 1, "-c", 4096, *process.EXACT]
    if lora:
        both += ["--lora", models.adapter(path, invocation=invocation)]
    with (
        process.serving(build, *both, *arguments, env=env, defaults=True) as server,
        process.serving(build, *both, env=NO_REPLAY) as plain,
    ):
        yield Client(server, plain)
