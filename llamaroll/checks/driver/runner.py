"""Run one scenario on one model, and hold every call to the contract."""

from collections.abc import Callable
from dataclasses import replace
from typing import assert_never

from llamaroll.checks.driver import boundaries, decoding, editing, identity
from llamaroll.checks.driver.saving import Saves
from llamaroll.checks.driver.stage import SkipError, Stage
from llamaroll.checks.oracle import inputs
from llamaroll.checks.oracle.comparison import first_wrong
from llamaroll.checks.oracle.ledger import Entry
from llamaroll.checks.oracle.reference import Reference
from llamaroll.checks.oracle.verdict import BreachError, Outcome, Verdict
from llamaroll.checks.scenario import steps
from llamaroll.checks.scenario.steps import ALL, Step
from llamaroll.native import library
from llamaroll.native.context import Settings
from llamaroll.native.library import LackError, NativeError
from llamaroll.native.model import Model


def run(
    model: Model, reference: Reference, script: tuple[Step, ...], settings: Settings, beat: Callable[[int], None]
) -> Outcome:
    """`beat` is given each step's number before the step runs, so that a crash or a hang can be placed."""
    stage = Stage(model, settings, compares_states=reference.compares_states)
    library.log.addHandler(stage.messages)
    try:
        outcome = _play(stage, script, beat)
    finally:
        library.log.removeHandler(stage.messages)
        stage.close()
    outcome = replace(first_wrong(stage.observations, reference, settings, beat) or outcome, skipped=outcome.skipped)
    if not outcome.verdict.failed and not (found := reference.calibration).conclusive:
        detail = f"a planted wrong state moves the logits by {found.planted:.1e}, and rounding by {found.noise:.1e}"
        outcome = Outcome(Verdict.INCONCLUSIVE, settings, detail=detail, skipped=outcome.skipped)
    return replace(outcome, reached=stage.reached)


def _play(stage: Stage, script: tuple[Step, ...], beat: Callable[[int], None]) -> Outcome:
    """Run the steps, and then the closing decodes. The outcome takes no account of logits yet."""
    saves, skipped = Saves(stage), []
    try:
        for stage.index, step in enumerate(script):
            beat(stage.index)
            try:
                before = list(stage.entries)
                _step(stage, saves, step)
                boundaries.count(stage, saves, step, before)
                stage.reached["steps"] += 1
                stage.reached["steps in replay mode"] += stage.context.replay
                stage.reached["steps with flash attention"] += stage.settings.flash or stage.settings.quantized
                stage.reached["steps with a quantized cache"] += stage.settings.quantized
            except SkipError:
                skipped.append(stage.index)
            stage.check_lengths()
        stage.index = len(script)
        for seq, entry in enumerate(list(stage.entries)):
            beat(stage.index)
            if entry.tokens:
                decoding.decode_once_more(stage, seq)
    except BreachError as breach:
        outcome = Outcome(breach.verdict, stage.settings, stage.index, breach.kind, str(breach))
    except LackError as error:
        outcome = Outcome(Verdict.NOT_CHECKED, stage.settings, stage.index, "lack", str(error))
    except NativeError as error:
        outcome = Outcome(Verdict.REFUSED, stage.settings, stage.index, "call", str(error))
    else:
        held = Verdict.NO_ROLLBACK if stage.lacks_rollback else Verdict.EXACT
        outcome = Outcome(Verdict.NO_REPLAY if stage.lacks_replay else held, stage.settings)
    return replace(outcome, skipped=tuple(skipped))


def _step(stage: Stage, saves: Saves, step: Step) -> None:
    match step:
        case steps.Decode():
            decoding.decode(stage, step)
        case steps.Rewind():
            editing.rewind(stage, step)
        case steps.Fork():
            editing.fork(stage, step)
        case steps.Remove():
            editing.remove(stage, step)
        case steps.Shift() | steps.Divide():
            editing.shift(stage, step)
        case steps.Misuse():
            editing.misuse(stage, step)
        case steps.Adapter(percent):
            inputs.set_adapter(stage.context, percent)
            stage.reached["adapter changes"] += percent != stage.adapter
            stage.adapter = percent
        case steps.Keep(seq):
            stage.context.keep(seq)
            stage.entries = [entry if i == seq else Entry() for i, entry in enumerate(stage.entries)]
        case steps.Drop(seq):
            stage.context.truncate(seq, length=0)
            stage.forget(seq)
        case steps.Clear(data):
            stage.context.clear(data=data)
            stage.forget(ALL)
        case steps.Save():
            saves.save(step)
        case steps.Restore():
            saves.restore(step)
        case steps.Reopen(replay, window):
            stage.reopen(replay=replay, window=window)
            saves.context_closed()
        case steps.Same():
            identity.same(stage, saves, step)
        case steps.Warned():
            if not stage.model.library.has("llama_n_rs_seq"):
                raise LackError("this llama.cpp has no n_rs_seq")
            short = stage.model.recurrent and stage.context.window < stage.settings.window
            if short and not any("n_rs_seq" in record.getMessage() for record in stage.messages.records):
                raise BreachError(Verdict.WRONG, "silent", "the window was not granted, and no warning said so")
        case _:
            assert_never(step)
