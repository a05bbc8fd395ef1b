"""Replays traces on each server, and compares the prompt tokens that they decode."""

import itertools
import random
import struct
import sys
import tempfile
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from llamaroll.bench.reuse.counting import Row, Way
from llamaroll.bench.reuse.trace import Trace
from llamaroll.harness import chat_models, proxy
from llamaroll.harness.llama_server import Server, preloading
from llamaroll.harness.loopback import ServerError

_NO_ATTENTION = Path(__file__).with_name("no_attention.c")
_CONTEXT = 1 << 18
"""Qwen3.5's. A trace that needs more gets the next power of two."""
_REPLY_TOKEN = 5
_PROMPT_TOKENS = range(6, chat_models.BARE_VOCABULARY)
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
    # The kernels that have the same bits would not call the function that this replaces.
    return replace(way, env={**way.env, **preloading(_NO_ATTENTION, way.build), "LLAMA_SAME_BITS": "0"})


@contextmanager
def _serving(way: Way, model: Path, folder: str) -> Iterator[Server]:
    flags = ("--cache-disk", folder) if way.disk else ()
    with ExitStack() as stack:
        servers = [stack.enter_context(way.serving("-m", model, "-t", 1, *flags)) for _ in range(way.servers)]
        with proxy.round_robin(servers) if way.servers > 1 else nullcontext(servers[0]) as server:
            yield server
        for server in servers:
            server.stop()


def _written(folder: Path, trace: Trace, seed: int) -> float:
    """Divides what the servers wrote by what the trace's distinct tokens and one state for each request hold."""
    prefixes: set[tuple[int, int]] = set()
    for prompt in prompts(trace, seed):
        prefixes.update(enumerate(itertools.accumulate(prompt, lambda before, token: hash((before, token)))))
    cell = min(_cell_bytes(path) for path in folder.glob("*/*/*.cells"))
    state = min(path.stat().st_size for path in folder.glob("*/*/*.state"))
    tokens = len(prefixes) + sum(request.reply for request in trace.requests)
    written = sum(int(path.stem.split("-")[1]) for path in folder.glob("*/servers/*.written"))
    return written / (tokens * cell + len(trace.requests) * state)


def _cell_bytes(path: Path) -> float:
    with path.open("rb") as file:
        first, end, size = struct.unpack("<40xii8xQ", file.read(64))
    return float(size / (end - first))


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
    families = [chat_models.bare(build, max(_CONTEXT, 1 << each.context.bit_length())) for each in traces]
    rows = [Row(trace.name, [each.prompt for each in trace.requests], {name: [] for name in ways}) for trace in traces]
    total, ended = len(ways) * sum(len(each.requests) for each in traces), threading.Event()

    def replay(name: str, way: Way, model: Path, trace: Trace, row: Row) -> None:
        turns = zip(trace.requests, prompts(trace, seed), strict=True)
        step = way.restart_every or len(trace.requests)
        with tempfile.TemporaryDirectory() as folder:
            for _ in range(0, len(trace.requests), step):
                with _serving(way, model, folder) as server:
                    for request, prompt in itertools.islice(turns, step):
                        timings = server.complete(prompt, max(1, request.reply), **_REPLY)["timings"]
                        if (
                            timings["cache_n"] + timings["prompt_n"] != len(prompt)
                            or timings["predicted_n"] < request.reply
                        ):
                            raise ServerError(f"llama-server cut a request of {trace.name} short: {server.last_words}")
                        row.decoded[name].append(timings["prompt_n"])
                        advance(sum(len(own) for each in rows for own in each.decoded.values()), total)
                        if ended.is_set():
                            return
            if way.disk:
                row.written[name] = _written(Path(folder), trace, seed)

    jobs = [
        (name, _without_attention(way), way.model(family), trace, row)
        for trace, family, row in zip(traces, families, rows, strict=True)
        for name, way in ways.items()
    ]
    with ThreadPoolExecutor(threads) as pool:
        try:
            list(pool.map(lambda job: replay(*job), jobs))
        finally:
            ended.set()
    return rows
