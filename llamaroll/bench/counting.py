"""Counts what a speculative round costs in each way of rolling back. Unlike times, counts hold on any machine."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from statistics import fmean

from llamaroll._errors import LlamarollError
from llamaroll.bench.work import Work
from llamaroll.build.result import Build
from llamaroll.harness import pool, tested
from llamaroll.harness.lab import Lab, Subject
from llamaroll.harness.pool import CrashError, Worker
from llamaroll.harness.relay import relaying
from llamaroll.native import graph
from llamaroll.native.context import Context, Settings

WAYS = ("floor", "snapshots", "replay", "portable")
"""The floor decodes the same batch with rollback off, and takes nothing back."""
_WARM_UP, _ROUNDS = 4, 8


@dataclass(frozen=True)
class Counts:
    """The means over some rounds of one sequence."""

    launches: float
    """For each recurrent layer, those between its products with weights."""
    moves: float
    """The reads and writes of a whole state, for each recurrent layer."""
    graph_launches: float
    """All launches in the graph."""
    splits: int
    """The most graph splits in any round."""
    state_bytes: int
    """The size of one layer's state."""
    rpc_bytes: float | None = None
    """The bytes to and from the RPC server, if there is one."""


def count(build: Build, chosen: Sequence[tested.TestedModel], window: int) -> Iterator[tuple[str, dict[str, Counts]]]:
    """Yields the name of each recurrent model, and its counts in each way that it has."""

    def one(worker: Worker, model: tested.TestedModel) -> tuple[str, dict[str, Counts]]:
        if isinstance(subject := model.open(worker), str):
            return model.name, {}
        found: dict[str, Counts | None] = {}
        for way in WAYS:
            try:
                found[way] = worker.call(_count, subject, way, window)
            except CrashError as crash:
                cause = f"llama.cpp crashed on {model.name}, in the way `{way}` ({crash.detail})"
                raise LlamarollError(f"{cause}. Run `check` with the same options.") from None
        return model.name, {way: counts for way, counts in found.items() if counts}

    jobs, patience = tested.limits(chosen)
    return (row for row in pool.spread(build, one, chosen, jobs=jobs, patience=patience) if row[1])


def _count(lab: Lab, subject: Subject, way: str, window: int) -> Counts | None:
    length = max(256, (_WARM_UP + _ROUNDS) * (window + 1))
    settings = replace(Work("round", window).settings(way, subject.threads), length=length, batch=512)
    model = lab.model(subject)
    with graph.reporting_splits(lab.library) as splits, Context(model, settings, watch=True) as context:
        if not model.recurrent or (context.window, context.replay) != (settings.window, settings.replay):
            return None
        rounds = [(graph.count(context, verify), splits()) for verify in _rounds(context, window)]
    works = [work for work, _ in rounds]
    if not (layers := works[0].layers):
        raise LlamarollError("the recurrent memory's tensors were not found in the graph. Use a pinned base.")
    counts = Counts(
        launches=fmean(work.memory_launches for work in works) / layers,
        moves=fmean(work.moves for work in works) / layers,
        graph_launches=fmean(work.launches for work in works),
        splits=max(number for _, number in rounds),
        state_bytes=works[0].state_bytes,
    )
    return replace(counts, rpc_bytes=_rpc_bytes(lab, subject, settings, window))


def _rpc_bytes(lab: Lab, subject: Subject, settings: Settings, window: int) -> float | None:
    """Counts in a context of its own, since a graph that is watched is sent to the server again in each round."""
    if not (endpoint := lab.rpc_server(subject)):
        return None
    with (
        relaying(endpoint) as relay,
        lab.open(subject, endpoint=relay.endpoint) as model,
        Context(model, settings) as context,
    ):
        marks = []
        for verify in _rounds(context, window):
            marks.append(relay.bytes)
            verify()
        return (relay.bytes - marks[0]) / len(marks)


def _rounds(context: Context, window: int) -> Iterator[Callable[[], None]]:
    """Yields a function for each round of a steady run. It verifies `window` + 1 tokens, and keeps half the draft."""

    def verify() -> None:
        start = context.length(0)
        context.decode({0: [(start + i) % context.model.vocabulary for i in range(window + 1)]})
        if context.window:
            context.truncate(0, length=start + 1 + window // 2)

    for _ in range(_WARM_UP):
        verify()
    for _ in range(_ROUNDS):
        yield verify
