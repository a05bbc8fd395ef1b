"""Runs each workload on each server, and compares the prompt tokens that they decode."""

import tempfile
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.bench.comparison.rivals import Rival
from llamaroll.bench.reuse.client import Client
from llamaroll.bench.reuse.workloads import WORKLOADS
from llamaroll.build.result import Build
from llamaroll.harness import chat_models, llama_server

CONTROL, OUR_CONTROL, OURS, REPLAY = "control", "our control", "ours", "ours, replay"


@dataclass(frozen=True, kw_only=True)
class Way(Rival):
    hybrid: bool
    disk: bool = False
    """Whether the servers of a trace share a disk cache."""
    restart_every: int = 0
    """The server of a trace is started again after this many requests."""
    servers: int = 1
    """More than one take a trace's requests in turn, through nginx."""

    def model(self, family: chat_models.Family) -> Path:
        return family.hybrid if self.hybrid else family.control


@dataclass(frozen=True)
class Row:
    workload: str
    prompt_tokens: list[int]
    """The length of each request's prompt."""
    decoded: dict[str, list[int]]
    """For each way, how many of those tokens the server decoded."""
    written: dict[str, float] = field(default_factory=dict)
    """For each way that has a disk cache, the bytes written over those of all cells and of one state for each turn."""
    seconds: dict[str, float] = field(default_factory=dict)
    """For a workload that is timed, how long each way took until all of its clients had finished."""

    def again(self, way: str) -> int:
        """The tokens that this way decoded beyond the control's. It is negative if the way decoded fewer."""
        return sum(self.decoded[way]) - sum(self.decoded[CONTROL])


@dataclass(frozen=True)
class Total:
    decoded: int
    again: int
    ratio: float
    """The tokens decoded, over the control's."""
    ratio_without_gains: float
    """The same, if a workload that beats the control counts only as equal to it."""
    ratio_to_our_control: float


def ways(stock: Build, patched: Build) -> dict[str, Way]:
    """Both builds need their tools."""
    return {
        CONTROL: Way(stock, hybrid=False),
        OUR_CONTROL: Way(patched, hybrid=False),
        "stock": Way(stock, hybrid=True),
        OURS: Way(patched, hybrid=True),
        REPLAY: Way(patched, hybrid=True, env=llama_server.REPLAY),
        "ours, no replay": Way(patched, hybrid=True, env=llama_server.NO_REPLAY),
    }


def interrupted_ways(stock: Build, patched: Build) -> dict[str, Way]:
    found = {name: way for name, way in ways(stock, patched).items() if name in (CONTROL, OUR_CONTROL)}
    for name, build, disk in (("stock", stock, False), ("disk", patched, True)):
        found[f"{name}, restarts"] = Way(build, hybrid=True, disk=disk, restart_every=5)
        found[f"{name}, two servers"] = Way(build, hybrid=True, disk=disk, servers=2)
    return found


def count(ways: Mapping[str, Way], workloads: Sequence[str], *, seed: int = 0, threads: int = 1) -> Iterator[Row]:
    """`seed` chooses the texts and their lengths. `threads` servers run at once, unless they are timed."""
    build = next(iter(ways.values())).build
    families = {name: chat_models.family(build, name) for name in {WORKLOADS[each].architecture for each in workloads}}
    with ThreadPoolExecutor(threads) as pool:
        for name in workloads:
            run = partial(_run, name, families[WORKLOADS[name].architecture], seed)
            timed = WORKLOADS[name].timed
            clients = dict(zip(ways, map(run, ways.values()) if timed else pool.map(run, ways.values()), strict=True))
            prompts = [[each.prompt for each in own.counts] for own in clients.values()]
            if any(own != prompts[0] for own in prompts):
                raise LlamarollError(f"the servers made different prompts of {name}. Compare builds of one base.")
            decoded = {way: [each.decoded for each in own.counts] for way, own in clients.items()}
            yield Row(name, prompts[0], decoded, seconds={way: own.seconds for way, own in clients.items() if timed})


def _run(name: str, family: chat_models.Family, seed: int, way: Way) -> Client:
    with tempfile.TemporaryDirectory() as folder:
        start = partial(way.serving, "-m", way.model(family), "-t", 1, "--slot-save-path", folder)
        with closing(Client(start, family.words, f"{seed} {name}")) as client:
            WORKLOADS[name].run(client)
            return client


def totals(rows: Sequence[Row]) -> dict[str, Total]:
    decoded = {way: sum(sum(row.decoded[way]) for row in rows) for way in rows[0].decoded}
    control = decoded[CONTROL]
    return {
        way: Total(
            own,
            own - control,
            own / control,
            1 + sum(max(0, row.again(way)) for row in rows) / control,
            own / decoded[OUR_CONTROL],
        )
        for way, own in decoded.items()
    }
