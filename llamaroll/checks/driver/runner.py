"""Run one scenario on one model, and hold every call to the contract."""

import logging
import tempfile
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from llamaroll.checks.oracle.ledger import Entry
from llamaroll.checks.oracle.reference import Reference, State, Tokens, state_of
from llamaroll.checks.oracle.verdict import BreachError, Outcome, Verdict
from llamaroll.checks.scenario import steps
from llamaroll.checks.scenario.steps import ALL, Step
from llamaroll.native import library
from llamaroll.native.context import AbortedError, Context, FullError, Logits, Settings
from llamaroll.native.library import NativeError, RefusedError
from llamaroll.native.model import Model

_BLOB_HEADER = 8
"""A saved sequence starts with a magic number and its sequence's id."""


class _SkipError(Exception):
    """The step is impossible now, or outside the contract."""


@dataclass(frozen=True)
class _Saved:
    how: steps.Save
    data: bytes
    entries: list[Entry]
    stranded: bool = False
    """Its tensors were on the device of a context that has been closed."""
    replay: bool = False


@dataclass(frozen=True)
class _Seen:
    step: int
    seq: int
    tokens: Tokens
    logits: Logits
    """Of the last tokens."""
    state: State | None


class _Records(logging.Handler):
    def __init__(self) -> None:
        super().__init__(logging.WARNING)
        self.records: list[logging.LogRecord] = []

    def emit(self, record: logging.LogRecord) -> None:
        self.records.append(record)


def run(
    model: Model, reference: Reference, script: tuple[Step, ...], settings: Settings, beat: Callable[[int], None]
) -> Outcome:
    """`beat` is told each step's index before it runs, so that a crash or a hang can be placed."""
    state = _Run(model, settings, with_states=reference.compares_states)
    library.log.addHandler(state.log)
    try:
        outcome = state.play(script, beat)
    finally:
        library.log.removeHandler(state.log)
        state.close()
    # Logits are compared last: one reference decode then serves every sequence that is a prefix of another.
    outcome = _first_wrong(state.seen, reference, settings, beat) or outcome
    if not outcome.verdict.failed and not (found := reference.calibration).conclusive:
        detail = f"a planted wrong state moves the logits by {found.planted:.1e}, and rounding by {found.noise:.1e}"
        outcome = Outcome(Verdict.INCONCLUSIVE, settings, detail=detail)
    return replace(outcome, reached=state.reached, skipped=tuple(state.skipped))


def _first_wrong(
    seen: list[_Seen], reference: Reference, settings: Settings, beat: Callable[[int], None]
) -> Outcome | None:
    longest: dict[Tokens, Tokens] = {}
    current: Tokens = ()
    for tokens in sorted({item.tokens for item in seen}, reverse=True):
        longest[tokens] = current = current if current[: len(tokens)] == tokens else tokens
    for item in seen:
        beat(item.step)
        if (far := reference.logits_error(item.tokens, item.logits, within=longest[item.tokens])).any():
            position = len(item.tokens) - len(far) + int(np.argmax(far > 0))
            detail = f"the logits of sequence {item.seq} are off by {far.max():.1e}, from position {position} on"
            return Outcome(Verdict.WRONG, settings, item.step, "logits", detail)
        if item.state is not None and (error := reference.state_error(item.tokens, item.state)):
            detail = f"the recurrent state of sequence {item.seq} is off by {error:.1e}"
            return Outcome(Verdict.WRONG, settings, item.step, "state", detail)
    return None


class _Run:
    def __init__(self, model: Model, settings: Settings, *, with_states: bool) -> None:
        self.log = _Records()
        self.seen: list[_Seen] = []
        self.skipped: list[int] = []
        self.reached: Counter[str] = Counter()
        self._model, self._settings, self._with_states = model, settings, with_states
        self._opened: Context | None = None
        self._entries = [Entry()] * settings.sequences
        self._saves: dict[str, _Saved] = {}
        self._index = 0
        self._no_rollback = self._no_replay = False
        self._plain = not model.recurrent and not model.sliding_window
        # Cells that forks share are never evicted, so a small shared sliding-window cache can honestly fill up.
        self._may_fill = bool(model.sliding_window) and settings.unified and not settings.swa_full

    @property
    def _context(self) -> Context:
        if self._opened is None:
            self._opened = Context(self._model, self._settings)
            wanted = self._model.recurrent and self._settings.replay and self._settings.window > 0
            self._no_replay |= wanted and not self._opened.replay
        return self._opened

    def close(self) -> None:
        if self._opened:
            self._opened.close()
        self._opened = None

    def play(self, script: tuple[Step, ...], beat: Callable[[int], None]) -> Outcome:
        try:
            for self._index, step in enumerate(script):
                beat(self._index)
                try:
                    self._step(step)
                    self.reached["steps"] += 1
                    self.reached["steps in replay mode"] += self._context.replay
                except _SkipError:
                    self.skipped.append(self._index)
                self._check_lengths()
            self._index = len(script)
            for seq, entry in enumerate(list(self._entries)):
                beat(self._index)
                if entry.tokens:
                    self._decode(steps.Decode((steps.Chunk(seq, self._closing_tokens(entry)),)), closing=True)
        except BreachError as breach:
            return Outcome(breach.verdict, self._settings, self._index, breach.kind, str(breach))
        except NativeError as error:
            return Outcome(Verdict.REFUSED, self._settings, self._index, "call", str(error))
        if self._no_replay:
            return Outcome(Verdict.NO_REPLAY, self._settings)
        return Outcome(Verdict.NO_ROLLBACK if self._no_rollback else Verdict.EXACT, self._settings)

    def _closing_tokens(self, entry: Entry) -> int:
        """Where states are compared, enough to push all earlier tokens out of the log and into the state."""
        if not (self._with_states and self._context.replay):
            return 1
        return max(1, min(self._context.window, self._settings.length - len(entry.tokens)))

    def _step(self, step: Step) -> None:
        match step:
            case steps.Decode():
                self._decode(step)
            case steps.Rewind():
                self._rewind(step)
            case steps.Fork():
                self._fork(step)
            case steps.Keep(seq):
                self._context.keep(seq)
                self._entries = [entry if i == seq else Entry() for i, entry in enumerate(self._entries)]
            case steps.Drop(seq):
                self._context.truncate(seq, length=0)
                self._forget(seq)
            case steps.Clear(data):
                self._context.clear(data=data)
                self._forget(ALL)
            case steps.Save():
                self._save(step)
            case steps.Restore():
                self._restore(step)
            case steps.Reopen(replay):
                self.close()
                if replay is not None:
                    self._with_states &= replay == self._settings.replay  # the reference's states are of one mode
                    self._settings = replace(self._settings, replay=replay)
                self._forget(ALL)
                self._saves = {name: replace(saved, stranded=saved.how.device) for name, saved in self._saves.items()}
            case steps.Same():
                self._same(step)
            case steps.Warned():
                short = self._model.recurrent and self._context.window < self._settings.window
                if short and not any("n_rs_seq" in record.getMessage() for record in self.log.records):
                    raise BreachError(Verdict.WRONG, "silent", "the window was not granted, and no warning said so")

    def _forget(self, seq: int) -> None:
        self._entries = [Entry() if seq in (ALL, i) else entry for i, entry in enumerate(self._entries)]

    def _check_lengths(self) -> None:
        for seq, entry in enumerate(self._entries):
            if (length := self._context.length(seq)) != len(entry.tokens):
                detail = f"sequence {seq} reports {length} tokens, and should have {len(entry.tokens)}"
                raise BreachError(Verdict.WRONG, "length", detail)

    def _may_evict(self) -> None:
        """Sliding-window attention alone gets no window, so its reach lasts until the cache next takes cells."""
        if not self._model.recurrent:
            self._entries = [replace(entry, reach=0) for entry in self._entries]

    def _decode(self, step: steps.Decode, *, closing: bool = False) -> None:
        batch: dict[int, Tokens] = {}
        for chunk in step.chunks:
            start, text = len(self._entries[chunk.seq].tokens), chunk.text_at(self._index)
            if start + chunk.count >= self._settings.length and not closing:
                raise _SkipError
            batch[chunk.seq] = tuple(steps.token(text, start + i, self._model.vocabulary) for i in range(chunk.count))
        self._may_evict()
        idle = [entry for seq, entry in enumerate(self._entries) if seq not in batch]
        try:
            logits = self._context.decode(batch, abort_after=step.abort_after)
        except FullError:
            if not self._may_fill:
                raise
            self.reached["decodes without room"] += 1
            return
        except AbortedError:
            self._aborted(batch)
            return
        self.reached["decodes"] += 1
        self.reached["ragged decodes"] += len({len(new) for new in batch.values()}) > 1
        self.reached["decodes beside a pending rewind"] += any(entry.pending for entry in idle)
        alone = len(batch) == 1
        for seq, new in batch.items():
            window = self._context.window if self._context.replay else self._settings.window
            if not self._model.recurrent and not (alone and len(new) <= self._settings.ubatch):
                window = 0
            repeatable = alone and not self._settings.unified
            entry = self._entries[seq] = self._entries[seq].decoded(
                new, logits[seq], window=window, replay=self._context.replay, repeatable=repeatable
            )
            # A state with a log is the reference's only when the log is full.
            comparable = not entry.replay or entry.reach == window < len(entry.tokens)
            state = state_of(self._context, seq) if self._with_states and comparable else None
            self.seen.append(_Seen(self._index, seq, entry.tokens, logits[seq], state))
            self.reached["decodes past a sliding window"] += 0 < self._model.sliding_window < len(entry.tokens)

    def _aborted(self, batch: dict[int, Tokens]) -> None:
        self.reached["aborted decodes"] += 1
        for seq, entry in enumerate(self._entries):
            length = self._context.length(seq)
            if seq in batch:
                self._entries[seq] = Entry((entry.tokens + batch[seq])[:length], lineage=object())
            elif not length:
                self._entries[seq] = Entry()

    def _rewind(self, step: steps.Rewind) -> None:
        entry = self._entries[step.seq]
        if (length := len(entry.tokens) - step.count) < 0:
            raise _SkipError
        announced = self._context.reach(step.seq)
        try:
            self._context.truncate(step.seq, length=length)
            accepted = True
        except RefusedError:
            accepted = False
        broken_promise = not accepted and step.count <= entry.reach
        if length and announced is not None and accepted != (step.count <= announced) and not broken_promise:
            detail = f"a reach of {announced} was reported, and a rewind of {step.count} did not bear that out"
            raise BreachError(Verdict.WRONG, "query", detail)
        if not accepted:
            self.reached["rewinds refused"] += 1
            if length and not self._plain and step.count > entry.reach:
                return
            if length and self._model.recurrent and not self._context.window:
                self._no_rollback = True
                return
            detail = f"a rewind of {step.count} was refused, inside the promised reach"
            raise BreachError(Verdict.REFUSED, "reach", detail)
        self.reached["rewinds accepted"] += bool(length)
        self.reached["rewinds accepted at the limit"] += bool(length) and step.count == entry.reach
        self.reached["rewinds accepted after a rewind"] += bool(length) and entry.pending
        self._entries[step.seq] = entry.cut(length)

    def _fork(self, step: steps.Fork) -> None:
        if self._settings.unified and self._entries[step.target].tokens:
            raise _SkipError
        source = self._entries[step.source]
        wanted = source.cut(step.first) if step.first else source
        logged = len(self.log.records)
        self._context.fork(source=step.source, target=step.target, length=step.first)
        self._entries[step.source], self._entries[step.target] = source.forked(), wanted.forked()
        self.reached["forks"] += bool(source.tokens)
        self.reached["forks with a rewind pending"] += source.pending
        if wanted is not source:
            self.reached["ranged forks"] += 1
            if not self._plain and not self._context.length(step.target):
                self._forget(step.target)
                if not any(record.levelno >= logging.ERROR for record in self.log.records[logged:]):
                    raise BreachError(Verdict.WRONG, "silent", "the fork left its target empty, and no error said so")

    def _save(self, step: steps.Save) -> None:
        if step.file:
            with tempfile.NamedTemporaryFile() as file:
                self._context.save_file(step.seq, Path(file.name))
                data = file.read()
        else:
            data = self._context.save(step.seq, partial=step.partial, device=step.device)
        if step.device:  # llama.h: it takes the place of that sequence's earlier ones
            self._saves = {k: v for k, v in self._saves.items() if not (v.how.device and v.how.seq == step.seq)}
        entries = list(self._entries) if step.seq == ALL else [self._entries[step.seq]]
        self._saves[step.name] = _Saved(step, data, entries, replay=self._context.replay)
        self.reached["saves with a rewind pending"] += any(entry.pending for entry in entries)

    def _restore(self, step: steps.Restore) -> None:
        saved = self._saves.get(step.name)
        if saved is None or (saved.how.seq == ALL) != (step.seq == ALL):
            raise _SkipError
        how, first = saved.how, saved.entries[0]
        if how.partial and self._entries[step.seq].tokens[: len(first.tokens)] != first.tokens:
            raise _SkipError
        data = saved.data if step.cut is None else saved.data[: len(saved.data) * step.cut // 100]
        self._may_evict()
        try:
            if how.file:
                with tempfile.NamedTemporaryFile(buffering=0) as file:
                    file.write(data)
                    self._context.restore_file(step.seq, Path(file.name))
            else:
                self._context.restore(step.seq, data, partial=how.partial, device=how.device)
        except NativeError:
            unreadable = saved.stranded or (saved.replay and not self._context.replay)
            if step.cut is None and not self._may_fill and not unreadable:
                raise
            self.reached["failed restores"] += 1
            self._forget(step.seq)
            return
        self.reached["partial restores" if how.partial else "restores from files" if how.file else "restores"] += 1
        self.reached["restores from snapshots into replay"] += self._context.replay and not saved.replay
        if step.seq == ALL:
            self.reached["whole-context restores"] += 1
            self._entries = [entry.restored() for entry in saved.entries]
            return
        self._entries[step.seq] = first.restored()
        if how.partial:
            self._context.truncate(step.seq, length=len(first.tokens))

    def _same(self, step: steps.Same) -> None:
        one = self._entries[step.seq]
        if isinstance(step.other, int):
            other, data = self._entries[step.other], None
        elif saved := self._saves.get(step.other):
            if saved.replay != self._context.replay:
                raise _SkipError
            other, data = saved.entries[0], saved.data
        else:
            raise _SkipError
        if not one.tokens or one.tokens != other.tokens or one.lineage != other.lineage:
            raise _SkipError
        self.reached["byte comparisons"] += 1
        if one.logits is not None and other.logits is not None and one.logits.tobytes() != other.logits.tobytes():
            detail = f"sequence {step.seq} and {step.other} ran the same batches, and their logits differ"
            raise BreachError(Verdict.WRONG, "bytes", detail)
        if isinstance(step.other, int):
            data = self._context.save(step.other, partial=True)
        assert data is not None
        if not self._equal(self._context.save(step.seq, partial=True), data):
            detail = f"the state of sequence {step.seq} is not that of {step.other}, byte for byte"
            raise BreachError(Verdict.WRONG, "bytes", detail)

    def _equal(self, one: bytes, other: bytes) -> bool:
        if one[_BLOB_HEADER:] == other[_BLOB_HEADER:]:
            return True
        # Sliding-window cells carry their sequence's id. Passing both through one sequence takes that away.
        with Context(self._model, replace(self._settings, dirty=None)) as scratch:
            copies = []
            for data in (one, other):
                scratch.clear()
                scratch.restore(0, data, partial=True)
                copies.append(scratch.save(0, partial=True))
        return copies[0] == copies[1]
