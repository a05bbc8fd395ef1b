"""The rows that run on a talking model: memory, tokens decoded, and time."""

import random
import re
import statistics
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, closing
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from llamaroll.bench import serving
from llamaroll.bench.against_stock.figure import Figure
from llamaroll.bench.pairing import ratio
from llamaroll.bench.reuse import cost
from llamaroll.bench.reuse.client import Client, Message
from llamaroll.build.result import Build
from llamaroll.harness.llama_server import Server

MODELS = {"hybrid": "talking-large", "attention": "smollm2"}
_MEMORY_LIMIT = 3.0
_TIME_LIMIT = 1.02
_WORDS = re.findall(r"\b[a-z]+\b", serving.PASSAGE)
_TOKENS = range(1000, 9000)
_REPLY = [[_TOKENS.stop, 100]]
"""A logit bias, so that both servers give the same reply."""
Start = Callable[..., AbstractContextManager[Server]]
"""Runs a server, with any further flags."""


@dataclass(frozen=True)
class Pair:
    """Both builds on one model."""

    stock: Build
    ours: Build
    model: str
    threads: int
    seconds: float
    """What each server gets for each figure that is timed."""
    draft: int
    served: tuple[str, ...] = ()
    """The flags for drafts that `serve` adds."""

    def serving(self, build: Build, *flags: object) -> AbstractContextManager[Server]:
        return serving.talking(build, self.model, self.threads, *flags)

    def our_ways(self) -> dict[str, Start]:
        """Our server as it is, and as `serve` starts it. The keys go before the names of their figures."""
        ways = {"": (), "serve: ": self.served}
        return {way: partial(self.serving, self.ours, *flags) for way, flags in ways.items() if flags or not way}

    def figures(
        self, count: Callable[[Start], Sequence[float]], names: Sequence[str], unit: str, limit: float = 1.0
    ) -> Iterator[Figure]:
        stock = count(partial(self.serving, self.stock))
        for way, start in self.our_ways().items():
            for name, theirs, ours in zip(names, stock, count(start), strict=True):
                yield Figure(way + name, unit, theirs, ours, limit)


def _decoded(server: Server, prompt: int, reply: int) -> int:
    tokens = random.Random(0).choices(_TOKENS, k=prompt)
    return int(server.complete(tokens, reply, logit_bias=_REPLY)["timings"]["prompt_n"])


def _mib(server: Server, field: str) -> float:
    [kib] = re.findall(rf"^{field}:\s*(\d+) kB", Path(f"/proc/{server.pid}/status").read_text(), re.MULTILINE)
    return int(kib) / 1024


def memory(pair: Pair) -> Iterator[Figure]:
    def growth_and_peak(start: Start) -> tuple[float, float]:
        with start() as server:
            idle, loading = _mib(server, "VmRSS"), _mib(server, "VmHWM")
            Path(f"/proc/{server.pid}/clear_refs").write_text("5")  # The kernel forgets the peak of loading.
            _decoded(server, 1500, 1200)
            peak = _mib(server, "VmHWM")
            return peak - idle, max(loading, peak)

    return pair.figures(growth_and_peak, ("memory growth", "peak memory"), "MiB", _MEMORY_LIMIT)


def regenerate(pair: Pair) -> Iterator[Figure]:
    def again(start: Start) -> tuple[int]:
        with start("--cache-ram", 16) as server:
            _decoded(server, 400, 400)
            return (_decoded(server, 400, 1),)

    return pair.figures(again, ("regenerate, --cache-ram 16",), "tokens")


def chat(pair: Pair) -> Iterator[Figure]:
    """The user regenerates the second reply, and then replaces the second message."""

    def regenerated_and_all(start: Start) -> tuple[int, int]:
        with closing(Client(start, _WORDS, "chat")) as client:

            def message(role: str) -> Message:
                return {"role": role, "content": client.text(100)}

            history = [message("system"), message("user")]
            history.append(client.chat(history, 50))
            question = message("user")
            for last, reply in [(question, 400), (question, 1), (message("user"), 1)]:
                client.chat([*history, last], reply)
            return client.counts[2].decoded, sum(each.decoded for each in client.counts)

    return pair.figures(regenerated_and_all, ("regenerate in a chat", "the whole chat"), "tokens")


def time(pair: Pair) -> Iterator[Figure]:
    for way, start in pair.our_ways().items():
        with start() as ours, pair.serving(pair.stock) as stock:
            for each in cost.compare([ours, stock], seconds=pair.seconds):
                # A median would hide the cost of checkpoints, which only some turns pay.
                taken, name = 1000 / each.tokens_per_second, way + each.work
                yield Figure(name, "ms/token", taken, taken * each.ratio_of_sums, _TIME_LIMIT, each.quartiles)


def drafts(pair: Pair) -> Iterator[Figure]:
    plan = serving.Plan(pair.threads, pair.seconds, pair.model, draft=pair.draft)
    for task in ("copy", "prose"):
        times = serving.drafted({"stock": pair.stock, "ours": pair.ours}, task, plan)
        middle, quartiles = ratio(times["ours"], times["stock"])
        taken = 1000 * statistics.median(times["stock"])
        yield Figure(f"{task}, n-gram drafts", "ms/token", taken, taken * middle, quartiles=quartiles)


ROWS = {"memory": memory, "regenerate": regenerate, "chat": chat, "time": time, "drafts": drafts}
