"""Count the steps that meet a boundary of a wide replay window."""

from collections.abc import Iterator, Sequence

from llamaroll.checks.driver.saving import Saves
from llamaroll.checks.driver.stage import Stage
from llamaroll.checks.oracle.ledger import Entry
from llamaroll.checks.oracle.phase import STRIDE, boundary_batches, boundary_depths
from llamaroll.checks.scenario import steps
from llamaroll.checks.scenario.steps import ALL, Step


def count(stage: Stage, saves: Saves, step: Step, before: Sequence[Entry]) -> None:
    """Count a step that has just run. `before` is what the sequences held until then."""
    if not stage.context.replay:
        return
    window = stage.context.window
    if window >= STRIDE:
        stage.reached[f"steps in replay mode with a window of {window:3}"] += 1
    if window > STRIDE or isinstance(step, steps.Restore):
        stage.reached.update(f"wide: {what}" for what in _met(stage, saves, step, before))


def _met(stage: Stage, saves: Saves, step: Step, before: Sequence[Entry]) -> Iterator[str]:
    window, after = stage.context.window, stage.entries
    match step:
        case steps.Decode(chunks, abort_after=None):
            yield from _batch({seq: (before[seq], after[seq]) for chunk in chunks for seq in chunk.seqs}, window)
        case steps.Rewind(seq, depth) if before[seq].exact and after[seq].tokens:
            taken = len(before[seq].tokens) - len(after[seq].tokens)
            names = [name for name, each in boundary_depths(window).items() if each == depth]
            if taken:
                yield from (f"rewinds of {name} accepted" for name in names)
            elif depth == window + 1:
                yield "rewinds of K+1 refused"
            if (since := before[seq].phase.since_step) is not None and taken > since:
                yield "rewinds across the anchor's step accepted"
        case steps.Fork(source, destination) if after[destination].tokens:
            yield from _moments("forks", [before[source]], window)
        case steps.Save(seq):
            yield from _moments("saves", before if seq == ALL else [before[seq]], window)
        case steps.Restore(seq, name, cut=None, damage=None):
            saved = saves.named[name]
            empty = not any(entry.tokens for entry in saved.entries)
            if empty or not saved.replay or max(window, saved.window) <= STRIDE:
                return
            loaded = any(entry.tokens for entry in (after if seq == ALL else [after[seq]]))
            what = "restores"
            if saved.window != window:
                what += f" into a {'wider' if window > saved.window else 'narrower'} window"
                folded = any(entry.reach > window for entry in saved.entries)
                yield f"{what} {'refused' if not loaded else 'folded' if folded else 'accepted'}"
            if loaded and saved.window > STRIDE:
                yield from _moments(what, saved.entries, saved.window)


def _moments(what: str, entries: Sequence[Entry], window: int) -> Iterator[str]:
    phases = [entry.phase for entry in entries]
    if any(not phase.before_step(window) for phase in phases):
        yield f"{what}, just before the anchor's step"
    if any(phase.since_step == 0 and not phase.rewound for phase in phases):
        yield f"{what}, just after the anchor's step"
    if any(phase.deeply_rewound for phase in phases):
        yield f"{what}, with a deep rewind pending"


def _batch(changes: dict[int, tuple[Entry, Entry]], window: int) -> Iterator[str]:
    """`changes` holds each sequence's entry before and after the batch. A refused batch changed none."""
    grown = [(old, new) for old, new in changes.values() if new.exact and len(new.tokens) > len(old.tokens)]
    sizes = {len(new.tokens) - len(old.tokens) for old, new in grown}
    yield from (f"batches of {name}" for name, size in boundary_batches(window).items() if size in sizes)
    if any(new.phase.singles == window + STRIDE + 1 for _, new in grown):
        yield "runs of single tokens that wrap the ring"
    if len({old.phase.logged for old, _ in grown}) > 1:
        yield "batches of sequences at different phases"
        if any(old.phase.deeply_rewound for old, _ in grown):
            yield "batches of sequences at different phases, one deeply rewound"
        if len({new.phase.since_step == 0 for _, new in grown}) > 1:
            yield "batches in which only some anchors step"
