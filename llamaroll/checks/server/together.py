"""Checks that several requests at once share their prefix, the batches and a full cache."""

import itertools
import json
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

from llamaroll.build.result import Build
from llamaroll.checks.server import vision
from llamaroll.checks.server.client import Client, connected, text
from llamaroll.checks.server.status import counters

TIGHT = ("-np", 2, "--kv-unified", "-c", 1024)
SET_ASIDE = "setting the request aside"
"""The server logs this each time."""


def decoded_together(client: Client, shared: int) -> int:
    """Sends four prompts at once that share a new prefix. Returns how many of its tokens the server decoded in all."""
    replies = client.ask_all([[*text(shared, 1), *text(20, seed)] for seed in range(2, 6)])
    return sum(reply["timings"]["prompt_n"] - 20 for reply in replies)


def _shared_prefix(build: Build) -> bool:
    for architecture in ("qwen35", "llama"):
        with connected(build, architecture=architecture) as client:
            if decoded_together(client, 600) != 600:
                return False
    return True


def _owner_cancelled(build: Build) -> bool:
    """Tiny batches keep the owner busy until its client has hung up."""
    shared = text(2500, 1)
    with ThreadPoolExecutor() as threads, connected(build, "-b", 4, "--metrics") as client:
        server = client.server
        with server.stream("/completion", prompt=[*shared, 5], n_predict=1, stream=True, return_progress=True):
            others = threads.submit(client.ask_all, [[*shared, 6], [*shared, 7]])
            while counters(server)["requests_processing"] < 3 and not others.done():
                time.sleep(0.002)
        took_over = max(reply["timings"]["prompt_n"] for reply in others.result()) > 1
        return took_over and counters(server)["prompt_tokens_total"] == len(shared) + 2


def _short_beside_long(build: Build) -> bool:
    """The short request has more tokens to write than the long prompt has batches, and still ends first."""
    body = {"prompt": [text(1500, 1), text(5, 2)], "n_predict": 40, "ignore_eos": True, "stream": True}
    with connected(build, "-b", 64) as client, client.server.stream("/completion", **body) as lines:
        order = [json.loads(line[6:])["index"] for line in lines if line.startswith("data: {")]
    return order == sorted(order, reverse=True) and set(order) == {0, 1}


def _short_follows_long(build: Build) -> bool:
    """The short request shares its start with the second of two long ones, and ends before the first is half done."""
    shared = text(100, 2)
    prompts = [text(1500, 1), [*shared, *text(1400, 3)], [*shared, *text(5, 4)]]
    body = {"prompt": prompts, "n_predict": 1, "stream": True, "return_progress": True}
    with connected(build, "-b", 128) as client, client.server.stream("/completion", **body) as lines:
        events = [json.loads(line[6:]) for line in lines if line.startswith("data: {")]
    before = itertools.takewhile(lambda event: not event["stop"], events)
    return all(event["prompt_progress"]["processed"] < 750 for event in before if "prompt_progress" in event)


def _idle_sharing(build: Build) -> bool:
    """One agent goes on while three are idle, in a cache that has no room for a second copy of what they share."""
    prompts = [[*text(600, 1), *text(40, seed)] for seed in range(2, 6)]
    for architecture in ("qwen35", "llama"):
        with connected(build, "-c", 1024, architecture=architecture) as client:
            replies = client.ask_all(prompts)
            turns = [[*prompt, *reply["tokens"], 5] for prompt, reply in zip(prompts, replies, strict=True)]
            client.ask(turns[0])
            if any(reply["timings"]["prompt_n"] > 2 for reply in client.ask_all(turns[1:])):
                return False
    return True


def _set_aside(build: Build) -> bool:
    with connected(build, *TIGHT) as client:
        client.ask_all([text(450, 1), text(450, 2)], 200, temperature=1, seed=1)
        return SET_ASIDE in client.server.log


def _set_aside_media(build: Build) -> bool:
    """The cache has room for one of the two pictures."""
    with connected(build, *TIGHT, "-c", 256, images=True) as client:
        client.ask_all([vision.prompt(f"a{vision.MARKER}b", vision.image(seed, 12, 12)) for seed in (1, 2)], 9)
        return SET_ASIDE in client.server.log


def _children_split_batch(build: Build) -> bool:
    """The second prompt fits only in two parts, between which the completions of the first one end."""
    with connected(build, "-np", 4, "--kv-unified", "-c", 512, "-b", 300, architecture="llama") as client:
        prompts = [text(300, 1), text(280, 2)]
        replies = client.server.complete(prompts, 2, n_cmpl=2, n_probs=3)
        for index, reply in enumerate(replies):
            client.compare(reply, prompts[index // 2], 2)
    return len(replies) == 4


CHECKS: dict[str, Callable[[Build], bool]] = {
    "shared-prefix": _shared_prefix,
    "owner-cancelled": _owner_cancelled,
    "short-beside-long": _short_beside_long,
    "short-follows-long": _short_follows_long,
    "idle-sharing": _idle_sharing,
    "set-aside": _set_aside,
    "set-aside-media": _set_aside_media,
    "children-split-batch": _children_split_batch,
}
