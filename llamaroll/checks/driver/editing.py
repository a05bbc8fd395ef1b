"""The steps that take tokens back, move them, or copy them from one sequence to another."""

from llamaroll.checks.driver.stage import SkipError, Stage
from llamaroll.checks.oracle.verdict import BreachError, Verdict
from llamaroll.checks.scenario import steps
from llamaroll.native import unchecked
from llamaroll.native.library import RefusedError

_MOST_SEQUENCES = 256
"""LLAMA_MAX_SEQ. An attention cache of one stream takes every id below it, whatever `n_seq_max` is."""


def rewind(stage: Stage, step: steps.Rewind) -> None:
    entry = stage.entries[step.seq]
    if (length := stage.context.length(step.seq) - step.count) < 0:
        raise SkipError
    left = entry.cut(length)
    removed = len(entry.tokens) - len(left.tokens)
    promised = entry.exact and removed <= entry.reach
    announced = stage.context.reach(step.seq)
    try:
        stage.context.truncate(step.seq, length=length)
        accepted = True
    except RefusedError:
        accepted = False
    # A sequence that starts above position 0 can be removed whole although `length` is not 0.
    partial = length and stage.context.length(step.seq)
    if partial and announced is not None and accepted != (step.count <= announced) and (accepted or not promised):
        detail = f"a reach of {announced} was reported, and a rewind of {step.count} did not bear that out"
        raise BreachError(Verdict.WRONG, "query", detail)
    if length and entry.exact and (removed != step.count or left.length != length):
        stage.reached[f"rewinds over an image or a gap {'accepted' if accepted else 'refused'}"] += 1
    if not accepted:
        stage.reached["rewinds refused"] += 1
        if length and not stage.plain_attention and not promised:
            return
        if length and stage.model.recurrent and not stage.context.window:
            stage.lacks_rollback = True
            return
        raise BreachError(Verdict.REFUSED, "reach", f"a rewind of {step.count} was refused, inside the promised reach")
    stage.reached["rewinds accepted"] += bool(length)
    stage.reached["rewinds accepted at the limit"] += bool(length) and removed == entry.reach
    stage.reached["rewinds accepted after a rewind"] += bool(length) and entry.pending
    stage.entries[step.seq] = left


def fork(stage: Stage, step: steps.Fork) -> None:
    if stage.settings.unified and stage.entries[step.destination].tokens:
        raise SkipError
    source = stage.entries[step.source]
    wanted = source.cut(step.first) if step.first else source
    printed = len(stage.messages.records)
    stage.context.fork(source=step.source, destination=step.destination, length=step.first)
    stage.entries[step.source], stage.entries[step.destination] = source.forked(), wanted.forked()
    stage.reached["forks"] += bool(source.tokens)
    stage.reached["forks with a rewind pending"] += source.pending
    if wanted is not source:
        stage.reached["ranged forks"] += 1
        if wanted.tokens and not stage.plain_attention and not stage.context.length(step.destination):
            stage.forget(step.destination)
            if not stage.messages.error_since(printed):
                raise BreachError(Verdict.WRONG, "silent", "the fork left its destination empty, and no error said so")


def remove(stage: Stage, step: steps.Remove) -> None:
    """A range that takes the end of a sequence is a rewind, and must be exact. Any other cuts into its past."""
    entry = stage.entries[step.seq]
    try:
        stage.context.remove(step.seq, start=step.start, stop=step.stop)
    except RefusedError:
        stage.reached["closed ranges refused"] += 1
        return
    stage.reached["closed ranges"] += 1
    if entry.exact and step.stop >= entry.length:
        stage.entries[step.seq] = entry.cut(step.start)
    elif any(step.start <= token.position < step.stop for token in entry.tokens):
        stage.entries[step.seq] = entry.spoiled()


def shift(stage: Stage, step: steps.Shift | steps.Divide) -> None:
    """The call returns nothing, so an error message is its refusal. The sequence must then be as it was."""
    entry, printed = stage.entries[step.seq], len(stage.messages.records)
    move = stage.context.shift if isinstance(step, steps.Shift) else stage.context.divide
    move(step.seq, start=step.start, by=step.by)
    if stage.messages.error_since(printed):
        stage.reached["shifts refused"] += 1
    elif step.start < entry.length:
        stage.reached["shifts"] += 1
        stage.entries[step.seq] = entry.spoiled()


def misuse(stage: Stage, step: steps.Misuse) -> None:
    """A call on a sequence that does not exist must not claim to have found it, and must leave the others exact."""
    one_stream = stage.settings.unified or stage.settings.sequences == 1
    if one_stream and not stage.model.recurrent and 0 <= step.seq < _MOST_SEQUENCES:
        raise SkipError
    if step.call == "restore":
        stage.allow_eviction()
    if unchecked.claims_success(stage.context, step.call, step.seq):
        raise BreachError(Verdict.WRONG, "bad id", f"`{step.call}` succeeded on sequence {step.seq}, which is none")
    stage.reached["bad sequence ids"] += 1
    # llama.h lets these remove tokens: a negative id matches every sequence, and no token belongs to a bad one.
    everything = step.call == "keep" or (step.seq < 0 and step.call in ("drop", "rewind"))
    for seq, entry in enumerate(stage.entries):
        if (everything or (seq == 0 and step.call == "fork-from")) and entry.exact:
            length = stage.context.length(seq)
            stage.entries[seq] = entry.cut(length) if length <= (step.call == "rewind") else entry
