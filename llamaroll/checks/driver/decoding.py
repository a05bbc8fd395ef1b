"""The steps that decode. Their logits are recorded here, and compared when the run is over."""

from llamaroll.checks.driver.stage import SkipError, Stage
from llamaroll.checks.oracle.comparison import Observation
from llamaroll.checks.oracle.ledger import Entry
from llamaroll.checks.oracle.reference import Tokens, state_of
from llamaroll.checks.scenario import steps
from llamaroll.native.context import AbortedError, FullError, Logits


def decode(stage: Stage, step: steps.Decode, *, closing: bool = False) -> None:
    """A closing decode may take a sequence's last cell, which the other decodes leave free for it."""
    batch: dict[int, Tokens] = {}
    for chunk in step.chunks:
        start, text = len(stage.entries[chunk.seq].tokens), chunk.text_at(stage.index)
        if start + chunk.count >= stage.settings.length and not closing:
            raise SkipError
        batch[chunk.seq] = tuple(steps.token(text, start + i, stage.model.vocabulary) for i in range(chunk.count))
    stage.allow_eviction()
    idle = [entry for seq, entry in enumerate(stage.entries) if seq not in batch]
    try:
        logits = stage.context.decode(batch, abort_after=step.abort_after)
    except FullError:
        if not stage.may_fill:
            raise
        stage.reached["decodes without room"] += 1
        return
    except AbortedError:
        _record_abort(stage, batch)
        return
    stage.reached["decodes"] += 1
    stage.reached["ragged decodes"] += len({len(new) for new in batch.values()}) > 1
    stage.reached["decodes beside a pending rewind"] += any(entry.pending for entry in idle)
    for seq, new in batch.items():
        _record(stage, seq, new, logits[seq], alone=len(batch) == 1)


def decode_once_more(stage: Stage, seq: int) -> None:
    """The closing decode of a sequence, which shows any harm that the last steps did to it."""
    count = 1
    if stage.compares_states and stage.context.replay:  # push all earlier tokens out of the replay log, into the state
        count = max(1, min(stage.context.window, stage.settings.length - len(stage.entries[seq].tokens)))
    decode(stage, steps.Decode((steps.Chunk(seq, count),)), closing=True)


def _record(stage: Stage, seq: int, new: Tokens, logits: Logits, *, alone: bool) -> None:
    context, settings = stage.context, stage.settings
    window = context.window if context.replay else settings.window
    if not stage.model.recurrent and not (alone and len(new) <= settings.ubatch):
        window = 0
    entry = stage.entries[seq] = stage.entries[seq].decoded(
        new, logits, window=window, replay=context.replay, repeatable=alone and not settings.unified
    )
    # In replay mode, a state equals the reference's only when its replay log is full.
    comparable = not entry.replay or entry.reach == window < len(entry.tokens)
    state = state_of(context, seq) if stage.compares_states and comparable else None
    stage.observations.append(Observation(stage.index, seq, entry.tokens, logits, state))
    stage.reached["decodes past a sliding window"] += 0 < stage.model.sliding_window < len(entry.tokens)


def _record_abort(stage: Stage, batch: dict[int, Tokens]) -> None:
    """After an abort, each sequence must be exact at the length that it reports."""
    stage.reached["aborted decodes"] += 1
    for seq, entry in enumerate(stage.entries):
        length = stage.context.length(seq)
        if seq in batch:
            stage.entries[seq] = Entry((entry.tokens + batch[seq])[:length], lineage=object())
        elif not length:
            stage.entries[seq] = Entry()
