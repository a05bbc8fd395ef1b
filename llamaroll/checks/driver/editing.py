"""The steps that take tokens back, or copy them from one sequence to another."""

from llamaroll.checks.driver.stage import SkipError, Stage
from llamaroll.checks.oracle.verdict import BreachError, Verdict
from llamaroll.checks.scenario import steps
from llamaroll.native.library import RefusedError


def rewind(stage: Stage, step: steps.Rewind) -> None:
    entry = stage.entries[step.seq]
    if (length := len(entry.tokens) - step.count) < 0:
        raise SkipError
    announced = stage.context.reach(step.seq)
    try:
        stage.context.truncate(step.seq, length=length)
        accepted = True
    except RefusedError:
        accepted = False
    broken_promise = not accepted and step.count <= entry.reach
    if length and announced is not None and accepted != (step.count <= announced) and not broken_promise:
        detail = f"a reach of {announced} was reported, and a rewind of {step.count} did not bear that out"
        raise BreachError(Verdict.WRONG, "query", detail)
    if not accepted:
        stage.reached["rewinds refused"] += 1
        if length and not stage.plain_attention and step.count > entry.reach:
            return
        if length and stage.model.recurrent and not stage.context.window:
            stage.lacks_rollback = True
            return
        raise BreachError(Verdict.REFUSED, "reach", f"a rewind of {step.count} was refused, inside the promised reach")
    stage.reached["rewinds accepted"] += bool(length)
    stage.reached["rewinds accepted at the limit"] += bool(length) and step.count == entry.reach
    stage.reached["rewinds accepted after a rewind"] += bool(length) and entry.pending
    stage.entries[step.seq] = entry.cut(length)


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
        if not stage.plain_attention and not stage.context.length(step.destination):
            stage.forget(step.destination)
            if not stage.messages.error_since(printed):
                raise BreachError(Verdict.WRONG, "silent", "the fork left its destination empty, and no error said so")
