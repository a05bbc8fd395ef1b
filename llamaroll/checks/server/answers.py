"""Checks that llama-server neither answers from a wrong state nor fails a request that it can serve."""

import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import closing
from pathlib import Path
from typing import Any

from llamaroll.build.result import Build
from llamaroll.checks.server.client import FIRST_WORD, connected, text
from llamaroll.checks.server.status import counters
from llamaroll.harness import lab, llama_server, server_models
from llamaroll.harness.pool import Worker
from llamaroll.models.architectures import VOCABULARY, with_heads_of

LOOKUP = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 1, "--spec-ngram-simple-size-m", 48)
UNPACED = {"LLAMA_ARG_SPEC_PACE": "0"}
"""The server then verifies every draft in full. Stock ignores the variable, but would refuse the flag."""
EVERY_TOKEN = [*range(5, VOCABULARY)] * 2
"""After this prompt, LOOKUP always finds a draft."""
_HANG = 20
"""The seconds after which a request of a few milliseconds counts as never answered."""
REPEAT = {"logit_bias": [[FIRST_WORD, 100]]}
"""The model then repeats one token, so that an n-gram drafter's drafts are long and right."""


def _cache_reuse(build: Build) -> bool:
    """The second prompt lacks two tokens from the middle of the first."""
    start, rest = text(10, 1), text(70, 3)
    with connected(build, "-np", 1, "--cache-reuse", 32, architecture="nemotron_h") as client:
        client.ask([*start, *text(2, 2), *rest], 1)
        client.ask([*start, *rest, FIRST_WORD])
    return True


def _shifted(build: Build) -> bool:
    """The second prompt is what a context shift has left of the first prompt and its reply."""
    prompt, shift = text(250, 1), {"n_keep": 0, "n_discard": 20}
    with connected(build, "-np", 1, "-c", 256, "--context-shift", architecture="nemotron_h") as client:
        reply = client.server.complete(prompt, 8, **shift)
        client.ask([prompt[0], *prompt[21:], *reply["tokens"]])
        return bool(reply["truncated"])


def _slot_lora(build: Build) -> bool:
    """A slot that was saved under one scale is restored over a slot that has used another, and the other way round."""
    prompt, found = text(60, 1), []
    with (
        tempfile.TemporaryDirectory() as folder,
        connected(build, "-np", 1, "--cache-ram", 0, "--slot-save-path", folder, lora=True) as client,
    ):
        reply = client.ask(prompt, lora=[{"id": 0, "scale": 0.3}])
        client.server.post("/slots/0?action=save", filename="slot")
        for scale in (1.0, 0.3):
            client.ask(text(9, 2), lora=[{"id": 0, "scale": 1.0}])
            client.server.post("/slots/0?action=restore", filename="slot")
            found.append(client.again(prompt, reply["tokens"], lora=[{"id": 0, "scale": scale}]) > 0)
    return found == [True, False]


def _draft_probs(build: Build) -> bool:
    """A bias makes most drafts right, and leaves each token a probability below 1."""
    sampling = {"temperature": 1.0, "seed": 1, "top_k": 5, "top_p": 1.0, "min_p": 0.0, "post_sampling_probs": True}
    with connected(build, *LOOKUP, "--gdn-replay", env=UNPACED) as client:
        reply = client.ask([FIRST_WORD] * 60, 30, logit_bias=[[FIRST_WORD, 6]], **sampling)
        return bool(reply["timings"].get("draft_n_accepted"))


def _draft_batch(build: Build) -> bool:
    """One draft is longer than the batch. Then eight slots draft at once."""
    with connected(build, "-b", 64, "--spec-type", "ngram-mod", env=UNPACED) as client:
        drafted = [client.ask([FIRST_WORD] * 200, 150, **REPEAT)["timings"].get("draft_n")]
    with connected(build, "-np", 8, "-b", 64, *LOOKUP, "--gdn-replay", env=UNPACED) as client:
        replies = client.server.post("/completion", prompt=[EVERY_TOKEN] * 8, n_predict=60, ignore_eos=True)
        drafted += [reply["timings"].get("draft_n") for reply in replies]
    return all(drafted)


def _request_draft_limit(build: Build) -> bool:
    with connected(build, *LOOKUP, "--gdn-replay", env=UNPACED) as client:
        limits: list[dict[str, Any]] = [{"speculative.n_max": 0}, {"speculative.n_max": 2}, {}]
        longest = []
        for limit in limits:
            client.ask(EVERY_TOKEN, 20, **limit)
            longest.append(max((offered for _, offered in client.server.rounds), default=0))
    return longest[:2] == [0, 2] and longest[2] > 2


def _draft_cache(build: Build) -> bool:
    """Two prompts leave room in a unified cache for their short replies, but not for their drafts."""
    short = {"n_predict": 100, "temperature": 0, "grammar": "root ::= [a-z]{6}"}
    with connected(build, "-np", 2, "-c", 512, "--kv-unified", *LOOKUP, env=UNPACED) as client:
        replies = client.server.post("/completion", prompt=[EVERY_TOKEN] * 2, **short)
        right = client.plain.post("/completion", prompt=EVERY_TOKEN, **short)
        return all(reply["content"] == right["content"] and reply["timings"].get("draft_n") for reply in replies)


def _drafter_full(build: Build) -> bool:
    """The target has no cells, and the two prompts have more tokens than its draft model has."""
    drafter = ("--spec-type", "draft-simple", "-md", server_models.model(build, "llama", "drafter"), "-td", 1)
    flags = ("-np", 2, "-c", 512, "--kv-unified", "--cache-ram", 0, *drafter)
    with connected(build, *flags, architecture="mamba2") as client:
        return all(client.ask(text(400, slot), 20, id_slot=slot)["timings"]["draft_n"] for slot in (0, 1))


def _deferred(build: Build) -> bool:
    """A save and then a request wait for the only slot. The save takes its turn without occupying the slot."""
    endless = {"prompt": text(9, 1), "ignore_eos": True, "stream": True}
    with (
        ThreadPoolExecutor() as threads,
        tempfile.TemporaryDirectory() as folder,
        connected(
            build, "-np", 1, "--context-shift", "--metrics", "--slot-save-path", folder, architecture="mamba2"
        ) as client,
    ):
        server, waiting = client.server, []
        with server.stream("/completion", **endless):
            for path, body in (("/slots/0?action=save", {"filename": "slot"}), ("/completion", {"n_predict": 1})):
                waiting.append(threads.submit(server.post, path, prompt=text(9, 2), **body))
                while counters(server)["requests_deferred"] < len(waiting) and not waiting[-1].done():
                    time.sleep(0.01)
        return not wait(waiting, _HANG).not_done and all(each.result() for each in waiting)


def _waiting_slot(build: Build) -> bool:
    """A long prompt fills every batch, while a short one waits in a slot whose old prompt takes up the room."""
    with connected(build, "-np", 2, "-c", 512, "--kv-unified", "-b", 32, "--cache-ram", 0) as client:
        client.ask(text(300, 1), id_slot=1)
        return len(client.server.post("/completion", prompt=[text(400, 2), text(2, 3)], n_predict=2)) == 2


def _lora_cells(build: Build) -> bool:
    """As in `_waiting_slot`, but the waiting request has another LoRA scale than its slot's old prompt."""
    with connected(build, "-np", 2, "-c", 512, "--kv-unified", "-b", 32, "--cache-ram", 0, lora=True) as client:
        client.ask(text(300, 1), id_slot=1)
        both = {"prompt": [text(400, 2), text(2, 3)], "n_predict": 2, "lora": [{"id": 0, "scale": 0.3}]}
        return len(client.server.post("/completion", **both)) == 2


def _shared_window(build: Build) -> bool:
    """Two completions share a prompt that has filled the sliding-window cache, and need new cells in it."""
    with connected(build, "-np", 2, "--kv-unified", "-ub", 16, architecture="gemma3") as client:
        right = client.plain.complete(text(300, 1), 40)["tokens"]
        return [reply["tokens"] for reply in client.server.complete(text(300, 1), 40, n_cmpl=2)] == [right, right]


def _alora_reuse(build: Build) -> bool:
    """The adapter applies from the last invocation on, so the second prompt needs the first one's end without it."""
    invocation = [5, 6]
    first = [*text(40, 1), *invocation, *text(30, 2)]
    with connected(build, lora=True, invocation=invocation) as client:
        client.ask(first)
        client.ask([*first, *text(5, 3), *invocation, *text(5, 4)])
    return True


def _small_heads(build: Build) -> bool:
    """RWKV-7's heads are no whole number of vectors. The cached prompt is decoded in other batches than a fresh one."""
    with connected(build, architecture="rwkv7", keys=with_heads_of("rwkv7", 20)) as client:
        client.ask(text(30, 1) + client.ask(text(30, 1), 9)["tokens"])
    return True


def _quantized_norms(build: Build) -> bool:
    with tempfile.TemporaryDirectory() as folder, closing(Worker(build)) as worker:
        worker.call(lab.quantize, server_models.model(build, "qwen4exp", "target"), path := Path(folder, "q8"), "Q8_0")
        with llama_server.serving(build, "-m", path) as server:
            return len(server.complete(text(9, 1), 3)["tokens"]) == 3


CHECKS: dict[str, Callable[[Build], bool]] = {
    "cache-reuse": _cache_reuse,
    "prompt-shifted": _shifted,
    "slot-lora": _slot_lora,
    "draft-probs": _draft_probs,
    "draft-batch": _draft_batch,
    "draft-cache": _draft_cache,
    "request-draft-limit": _request_draft_limit,
    "drafter-full": _drafter_full,
    "deferred-task": _deferred,
    "waiting-slot": _waiting_slot,
    "lora-cells": _lora_cells,
    "shared-window": _shared_window,
    "alora-reuse": _alora_reuse,
    "small-heads": _small_heads,
    "quantized-norms": _quantized_norms,
}
