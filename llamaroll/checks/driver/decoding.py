"""The steps that decode. Their logits are recorded here, and compared when the run is over."""

import itertools
from dataclasses import replace

from llamaroll.checks.driver.stage import SkipError, Stage
from llamaroll.checks.oracle import inputs
from llamaroll.checks.oracle.comparison import Observation
from llamaroll.checks.oracle.inputs import Tokens
from llamaroll.checks.oracle.ledger import Entry
from llamaroll.checks.oracle.phase import STRIDE
from llamaroll.checks.oracle.reference import state_of
from llamaroll.checks.scenario import steps
from llamaroll.native.context import AbortedError, FullError, Logits
from llamaroll.native.library import NativeError

_LAST_POSITION = 2**31 - 2**20
"""A batch that starts beyond this might not fit its positions into a llama_pos."""


def decode(stage: Stage, step: steps.Decode, *, closing: bool = False) -> None:
    """A closing decode may take a sequence's last cell, which the other decodes leave free for it."""
    parts, inexact = _plan(stage, step, closing=closing)
    batch: dict[int, Tokens] = {}
    for chunk, new in zip(step.chunks, parts, strict=True):
        batch |= {seq: batch.get(seq, ()) + new for seq in chunk.seqs}
    rows = [
        row for chunk, new in zip(step.chunks, parts, strict=True) for row in inputs.rows(stage.model, chunk.seqs, new)
    ]
    # A library may refuse anything but plain text, as long as it changes nothing.
    features = _features(step) + ["decodes of inexact sequences"] * bool(inexact)
    stage.allow_eviction()
    stage.context.set_embeddings(step.embeddings)
    try:
        logits = stage.context.decode_rows(rows, abort_after=step.abort_after)
    except AbortedError:
        _record_abort(stage, batch, inexact)
        return
    except NativeError as error:
        if not features and not (stage.may_fill and isinstance(error, FullError)):
            raise
        stage.reached.update([f"{feature} refused" for feature in features] or ["decodes without room"])
        return
    stage.reached.update(["decodes", *features])
    stage.reached["ragged decodes"] += len({len(new) for new in batch.values()}) > 1
    stage.reached["decodes beside a pending rewind"] += any(
        entry.pending for seq, entry in enumerate(stage.entries) if seq not in batch
    )
    outputs = stage.context.embeddings(len(rows)) if step.embeddings else logits
    for seq, new in batch.items():
        if seq in inexact:
            stage.entries[seq] = stage.entries[seq].spoiled(new)
    shared = {seq for chunk in step.chunks if chunk.others for seq in chunk.seqs}
    for chunk, new, end in zip(step.chunks, parts, itertools.accumulate(map(len, parts)), strict=True):
        mine = slice(end - len(new), end)
        reach = min(stage.entries[seq].reach for seq in chunk.seqs)  # sharers go on from the replay log of any one
        for seq in set(chunk.seqs) - inexact:
            stage.entries[seq] = replace(stage.entries[seq], reach=reach) if chunk.others else stage.entries[seq]
            seen = _record(
                stage, seq, new, outputs[mine], alone=len(batch) == 1 and not step.embeddings, shared=seq in shared
            )
            stage.observations.append(replace(seen, embeddings=True) if step.embeddings else seen)


def decode_once_more(stage: Stage, seq: int) -> None:
    """The closing decode of a sequence, which shows any harm that the last steps did to it."""
    count = 1
    if stage.compares_states and stage.context.replay:  # push all earlier tokens out of the replay log, into the state
        needed = stage.context.window + (stage.context.window > STRIDE)
        count = max(1, min(needed, stage.settings.length - len(stage.entries[seq].tokens)))
    if stage.context.length(seq) < _LAST_POSITION:
        decode(stage, steps.Decode((steps.Chunk(seq, count),)), closing=True)


def _plan(stage: Stage, step: steps.Decode, *, closing: bool) -> tuple[list[Tokens], set[int]]:
    """The inputs of each chunk, and the sequences of the batch whose logits the contract does not cover."""
    parts, inexact = [], set[int]()
    held = {seq: stage.entries[seq].tokens for chunk in step.chunks for seq in chunk.seqs}
    position = {seq: stage.next_position(seq) for seq in held}
    for chunk in step.chunks:
        before, start = held[chunk.seq], position[chunk.seq]
        room = stage.settings.length - max(len(held[seq]) for seq in chunk.seqs)
        if (chunk.count >= room and not closing) or start >= _LAST_POSITION:
            raise SkipError
        text = chunk.text_at(stage.index)
        new = inputs.of_chunk(stage.model, chunk, before=before, text=text, position=start, adapter=stage.adapter)
        # A token that several sequences share is computed once, from the past of any one of them.
        if any(not stage.entries[seq].exact or seq in inexact or held[seq] != before for seq in chunk.seqs):
            inexact.update(chunk.seqs)
        for seq in chunk.seqs:
            held[seq], position[seq] = held[seq] + new, new[-1].next_position
        parts.append(new)
    return parts, inexact


def _features(step: steps.Decode) -> list[str]:
    """What the batch has beyond plain text, in the words that the fuzzer counts it by."""
    chunks = step.chunks
    found = {
        "images": any(chunk.width for chunk in chunks),
        "embedding inputs": any(chunk.vectors and not chunk.width for chunk in chunks),
        "shared tokens": any(chunk.others for chunk in chunks),
        "gaps": any(chunk.gap for chunk in chunks),
        "embedding outputs": step.embeddings,
    }
    return [name for name, present in found.items() if present]


def _record(stage: Stage, seq: int, new: Tokens, logits: Logits, *, alone: bool, shared: bool) -> Observation:
    context, settings = stage.context, stage.settings
    window = context.window if context.replay else settings.window
    if (not stage.model.recurrent and not (alone and len(new) <= settings.ubatch)) or (shared and not context.replay):
        window = 0
    entry = stage.entries[seq] = stage.entries[seq].decoded(
        new, logits, window=window, replay=context.replay, repeatable=alone and not settings.unified
    )
    # In replay mode, a state equals the reference's only when its replay log is full.
    comparable = not shared and (not entry.replay or entry.reach == window < len(entry.tokens))
    if entry.replay and window > STRIDE:  # The anchor must also stand where the reference's does.
        comparable &= alone and window < len(new) <= max(settings.ubatch, window + 1)
    state = state_of(context, seq) if stage.compares_states and comparable else None
    stage.reached["decodes past a sliding window"] += 0 < stage.model.sliding_window < len(entry.tokens)
    return Observation(stage.index, seq, entry.tokens, logits, state)


def _record_abort(stage: Stage, batch: dict[int, Tokens], inexact: set[int]) -> None:
    """After an abort, each sequence must be exact at the length that it reports."""
    stage.reached["aborted decodes"] += 1
    for seq, entry in enumerate(stage.entries):
        length = stage.context.length(seq)
        if seq in inexact:
            stage.entries[seq] = entry.spoiled(batch[seq])
        elif seq in batch:
            kept = tuple(token for token in entry.tokens + batch[seq] if token.position < length)
            stage.entries[seq] = Entry(kept, lineage=object())
        elif not length and entry.exact:
            stage.entries[seq] = Entry()
