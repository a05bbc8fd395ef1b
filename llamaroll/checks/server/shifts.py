"""Checks of the calls that move tokens to other positions, which the library can refuse."""

import itertools
import json
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from llamaroll.build.result import Build
from llamaroll.checks.server.client import FIRST_WORD, connected, drafter, text
from llamaroll.harness.llama_server import Server
from llamaroll.harness.loopback import ServerError

_ROOM = 8192
"""A slot's context. The sibling takes seconds to fill it, and is hung up on long before."""
_SHIFTING_ROOM = 2048
"""The same where a request has to fill it. The sibling gains one token on that request for each of its batches."""
_SHARING = ("-np", 2, "-c", 3 * _ROOM, "--kv-unified")


@contextmanager
def _sibling(server: Server, prompt: Sequence[int]) -> Iterator[None]:
    """Leaves the prompt in slot 0, which is idle, while another completion of the same request goes on in slot 1."""
    endless = "root ::= [ab] rest\nrest ::= [c-z] rest"
    either = {"grammar": endless, "stop": ["a"], "samplers": ["temperature"], "temperature": 100}
    for seed in itertools.count():
        body = {"prompt": prompt, "n_cmpl": 2, "id_slot": 0, "seed": seed, "stream": True}
        with server.stream("/completion", **body, **either) as lines:
            events = (json.loads(line[6:]) for line in lines if line.startswith("data: "))
            starts: dict[int, str] = {}
            while len(starts) < 2:
                if (event := next(events))["tokens"]:
                    starts.setdefault(event["index"], event["content"])
            if starts == {0: "", 1: "b"}:
                yield
                if not server.http.get("/slots").json()[1]["is_processing"]:
                    raise ServerError(f"llama-server ended the other completion: {server.last_words}")
                return


def _cache_reuse(build: Build) -> bool:
    """A token's cells in a model of one layer do not depend on the tokens before it, so its shifts are exact."""
    prompt, keys = text(200, 1), {"block_count": 1, "context_length": _ROOM}
    flags = (*_SHARING, "--cache-reuse", 8)
    with connected(build, *flags, architecture="llama", keys=keys) as client, _sibling(client.server, prompt):
        return client.again([*prompt[:50], *prompt[70:]], [FIRST_WORD], id_slot=0) == 0


def _context_shift(build: Build) -> bool:
    """The second request fills its context, and the shift moves tokens that it shares with the sibling."""
    prompt, found = text(200, 1), []
    longer, shift = [*prompt, *text(_SHIFTING_ROOM - 205, 2)], {"n_keep": 10, "n_discard": 50, "id_slot": 0}
    for architecture in ("nemotron_h", "lfm2", "llama"):
        flags, keys = (*_SHARING, "--context-shift"), {"context_length": _SHIFTING_ROOM}
        with connected(build, *flags, architecture=architecture, keys=keys) as client:
            with _sibling(client.server, prompt):
                beside = client.server.complete(longer, 20, **shift)
            alone = client.server.complete(longer, 20, cache_prompt=False, **shift)
            found.append(beside["truncated"] and beside["tokens"] == alone["tokens"])
    return all(found)


def _own_shift(build: Build) -> bool:
    """Two completions shift so far that the start of their shared prompt comes back into a sliding window."""
    flags = ("-np", 2, "-c", 1024, "--kv-unified", "--context-shift", "--swa-full")
    shift = {"n_keep": 20, "n_discard": 231, "cache_prompt": False}
    with connected(build, *flags, architecture="gemma3", keys={"context_length": 256}) as client:
        alone = client.server.complete(text(254, 1), 20, **shift)
        both = client.server.complete(text(254, 1), 20, n_cmpl=2, **shift)
    return bool(alone["truncated"]) and [reply["tokens"] for reply in both] == [alone["tokens"]] * 2


def _drafter_shift(build: Build) -> bool:
    """The target can shift. Its draft models cannot, and DeepSeek-V4 also refuses to remove the tokens before that."""
    replies = []
    for architecture in ("", "qwen35", "deepseek4"):
        flags = ["-np", 1, "-c", 256, "--context-shift", *(drafter(build, architecture) if architecture else ())]
        with connected(build, *flags, architecture="llama") as client:
            replies.append(client.server.complete(text(240, 1), 40))
    right = replies[0]["tokens"]
    if build.base == "0.3.35":  # It turns shifts off, so the reply ends where the context is full.
        right = right[: 256 - 240]
    return all(reply["truncated"] and reply["tokens"] == right for reply in replies[1:])


CHECKS: dict[str, Callable[[Build], bool]] = {
    "shared-cache-reuse": _cache_reuse,
    "shared-context-shift": _context_shift,
    "shared-own-shift": _own_shift,
    "drafter-shift": _drafter_shift,
}
