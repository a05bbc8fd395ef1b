"""Replays traces on each server, and compares the prompt tokens that they decode."""

import random
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from llamaroll import _files, _places
from llamaroll.bench.reuse import models
from llamaroll.bench.reuse.counting import Row, Way
from llamaroll.bench.reuse.trace import Trace
from llamaroll.build import shim
from llamaroll.harness.loopback import ServerError

_NO_ATTENTION = Path(__file__).with_name("no_attention.c")
_CONTEXT = 1 << 18
"""Qwen3.5's. A trace that needs more gets the next power of two."""
_REPLY_TOKEN = 5
_PROMPT_TOKENS = range(6, models.BARE_VOCABULARY)
_REPLY = {"logit_bias": [[_REPLY_TOKEN, 100]], "samplers": ["top_k"], "top_k": 1, "response_fields": ["timings"]}
"""Every reply repeats a token that no prompt has, so what a server can reuse does not depend on its model's weights."""


def prompts(trace: Trace, seed: int) -> Iterator[list[int]]:
    """Each block gets random tokens when it first appears, and the rest of each prompt is new."""
    generator = random.Random(seed)
    blocks: dict[int, list[int]] = {}
    for request in trace.requests:
        tokens: list[int] = []
        for block in request.blocks:
            if block not in blocks:
                blocks[block] = generator.choices(_PROMPT_TOKENS, k=trace.block_size)
            tokens += blocks[block]
        yield tokens[: request.prompt] + generator.choices(_PROMPT_TOKENS, k=request.prompt - len(tokens))


def _without_attention(way: Way) -> Way:
    """The same way, several times as fast, where a library can be preloaded."""
    if sys.platform != "linux" or way.build.manifest["options"]["sanitize"]:
        return way
    library = _places.cache() / "declarations" / f"no-attention-{_files.sha256(_NO_ATTENTION)[:16]}.so"
    shim.compile_once(_NO_ATTENTION, way.build, library)
    # LD_PRELOAD cannot hold a path with a space.
    return replace(way, env={**(way.env or {}), "LD_PRELOAD": library.name, "LD_LIBRARY_PATH": str(library.parent)})


def count(
    ways: Mapping[str, Way],
    traces: Sequence[Trace],
    *,
    seed: int = 0,
    threads: int = 1,
    advance: Callable[[int, int], None] = lambda done, total: None,
) -> list[Row]:
    """Each trace gets a new server in each way. `threads` servers run at once, and `advance` counts their requests."""
    build = next(iter(ways.values())).build
    families = [models.bare(build, max(_CONTEXT, 1 << each.context.bit_length())) for each in traces]
    decoded: list[dict[str, list[int]]] = [{name: [] for name in ways} for _ in traces]
    total, ended = len(ways) * sum(len(each.requests) for each in traces), threading.Event()

    def replay(way: Way, model: Path, trace: Trace, counts: list[int]) -> None:
        with way.serving(model) as server:
            for request, prompt in zip(trace.requests, prompts(trace, seed), strict=True):
                timings = server.complete(prompt, max(1, request.reply), **_REPLY)["timings"]
                if timings["cache_n"] + timings["prompt_n"] != len(prompt) or timings["predicted_n"] < request.reply:
                    raise ServerError(f"llama-server cut a request of {trace.name} short: {server.last_words}")
                counts.append(timings["prompt_n"])
                advance(sum(len(own) for each in decoded for own in each.values()), total)
                if ended.is_set():
                    return

    jobs = [
        (_without_attention(way), way.model(family), trace, counts[name])
        for trace, family, counts in zip(traces, families, decoded, strict=True)
        for name, way in ways.items()
    ]
    with ThreadPoolExecutor(threads) as pool:
        try:
            list(pool.map(lambda job: replay(*job), jobs))
        finally:
            ended.set()
    return [
        Row(trace.name, [each.prompt for each in trace.requests], counts)
        for trace, counts in zip(traces, decoded, strict=True)
    ]
