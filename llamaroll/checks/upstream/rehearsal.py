"""Makes the calls of a test for upstream's harness from Python, and records what a library answers.

The calls are those that `cpp` writes, with the same tokens. A sequence always reads one text, which a fork or a restore
passes on, so that the harness's `decode_gen` can rebuild any sequence in a fresh context.
"""

import tempfile
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from llamaroll._errors import LlamarollError
from llamaroll.checks.driver.lab import Lab, Subject
from llamaroll.checks.scenario import steps
from llamaroll.checks.scenario.steps import Step
from llamaroll.native.batch import Row
from llamaroll.native.context import Context, Settings
from llamaroll.native.library import NativeError
from llamaroll.native.model import Model


class UnwritableError(LlamarollError):
    """A scenario cannot become a test for upstream's harness. The message completes "There is no test, since"."""


@dataclass(frozen=True)
class Held:
    """What a sequence holds."""

    text: int
    """The id that the harness's `gen_token` makes its tokens from."""
    spans: tuple[range, ...] = ()
    """Its positions, in the pieces in which they were decoded."""

    @property
    def length(self) -> int:
        return self.spans[-1].stop if self.spans else 0

    def cut(self, length: int) -> "Held":
        spans = (range(span.start, min(span.stop, length)) for span in self.spans)
        return Held(self.text, tuple(filter(None, spans)))


@dataclass(frozen=True)
class Piece:
    """Consecutive rows of a batch."""

    seqs: tuple[int, ...]
    text: int
    span: range


@dataclass(frozen=True)
class Answer:
    step: Step
    accepted: bool
    """Whether the call reported success. A call that returns nothing counts as accepted."""
    lengths: tuple[int, ...]
    """The length of each sequence after the call."""
    pieces: tuple[Piece, ...] = ()
    """The batch of a decode."""
    position: int = 0
    """The first position that a rewind removes."""
    saved: steps.Save | None = None
    """The save that a restore reads."""


@dataclass(frozen=True)
class Rehearsal:
    answers: tuple[Answer, ...]
    witness: int
    """The sequence that decodes one more token at the end."""
    held: Held
    """What the witness should hold before that token."""
    drift: float
    """The NMSE of that token's logits against a fresh context's, as the harness computes it."""


def require_writable(step: Step) -> None:
    match step:
        case steps.Decode(chunks) if any(chunk.width for chunk in chunks):
            raise UnwritableError("its scenario decodes an image")
        case steps.Restore(damage=int()):
            raise UnwritableError("its scenario damages a state at a place that depends on the model")
        case steps.Save(seq=steps.ALL) | steps.Save(partial=True):
            raise UnwritableError("its scenario saves a whole context or a partial state")
        case steps.Adapter() | steps.Clear() | steps.Misuse() | steps.Reopen() | steps.Warned():
            raise UnwritableError(f"the step `{step}` of its scenario cannot be written for the harness")


def rehearse(lab: Lab, subject: Subject, settings: Settings, script: tuple[Step, ...], witness: int) -> Rehearsal:
    model = lab.model(subject)
    with Context(model, settings) as context, tempfile.TemporaryDirectory() as folder:
        player = _Player(context, settings.sequences, Path(folder) / "state")
        answers = tuple(player.play(step) for step in script)
        held = player.held[witness]
        last = range(held.length, held.length + 1)
        got = context.decode_rows(_rows(model, Piece((witness,), held.text, last), output=True))
    with Context(model, settings) as fresh:
        for span in held.spans:
            fresh.decode_rows(_rows(model, Piece((held.text,), held.text, span), output=False))
        wanted = fresh.decode_rows(_rows(model, Piece((held.text,), held.text, last), output=True)).astype(float)
    with np.errstate(all="ignore"):
        drift = float(np.nan_to_num(np.sum((got - wanted) ** 2) / np.sum(wanted**2), nan=np.inf))
    return Rehearsal(answers, witness, held, drift)


def _rows(model: Model, piece: Piece, *, output: bool, vectors: bool = False) -> list[Row]:
    if vectors:
        zeros = np.zeros(model.input_width, np.float32)
        return [(piece.seqs, (position, position, position, 0), zeros, output) for position in piece.span]
    return [(piece.seqs, (at,), (7 * at + 31 * piece.text + 1) % model.vocabulary, output) for at in piece.span]


class _Player:
    def __init__(self, context: Context, sequences: int, file: Path) -> None:
        self._context, self._file = context, file
        self.held = [Held(seq) for seq in range(sequences)]
        self._saves: dict[str, tuple[steps.Save, bytes, Held]] = {}

    def play(self, step: Step) -> Answer:
        pieces = self._pieces(step) if isinstance(step, steps.Decode) else ()
        position = self.held[step.seq].length - step.count if isinstance(step, steps.Rewind) else 0
        try:
            self._call(step, pieces, position)
            accepted = True
        except NativeError:
            accepted = False
        lengths = tuple(max(0, self._context.length(seq)) for seq in range(len(self.held)))
        if isinstance(step, steps.Shift | steps.Divide) and lengths[step.seq] not in (0, self.held[step.seq].length):
            raise UnwritableError("its scenario shifts a sequence, which is inexact by design")
        if accepted and isinstance(step, steps.Decode) and step.chunks[0].vectors:
            raise UnwritableError("its scenario decodes input vectors")
        self.held = [self.held[seq].cut(length) if length else Held(seq) for seq, length in enumerate(lengths)]
        saved = self._saves[step.name][0] if isinstance(step, steps.Restore) else None
        return Answer(step, accepted, lengths, pieces, position, saved)

    def _pieces(self, step: steps.Decode) -> tuple[Piece, ...]:
        pieces: list[Piece] = []
        for chunk in step.chunks:
            held = _extended(self.held, pieces)[chunk.seq]
            gap = chunk.gap or steps.Gap(0)
            middle = held.length + gap.after
            spans = range(held.length, middle), range(middle + gap.size, held.length + gap.size + chunk.count)
            pieces += [Piece(chunk.seqs, held.text, span) for span in spans if span]
        return tuple(pieces)

    def _call(self, step: Step, pieces: tuple[Piece, ...], position: int) -> None:
        context = self._context
        match step:
            case steps.Decode():
                self._decode(step, pieces)
            case steps.Rewind(seq):
                context.truncate(seq, length=position)
            case steps.Remove(seq, start, stop):
                context.remove(seq, start=start, stop=stop)
            case steps.Drop(seq):
                context.truncate(seq, length=0)
            case steps.Keep(seq):
                context.keep(seq)
            case steps.Shift(seq, start, by):
                context.shift(seq, start=start, by=by)
            case steps.Divide(seq, start, by):
                context.divide(seq, start=start, by=by)
            case steps.Fork(source, destination, first):
                context.fork(source=source, destination=destination, length=first)
                self.held[destination] = self.held[source]
            case steps.Save(seq, name, _, device, file):
                if file:
                    context.save_file(seq, self._file)
                data = self._file.read_bytes() if file else context.save(seq, device=device)
                self._saves[name] = step, data, self.held[seq]
            case steps.Restore(seq, name, cut):
                how, data, held = self._saves[name]
                data = data if cut is None else data[: len(data) * cut // 100]
                if how.file:
                    self._file.write_bytes(data)
                    context.restore_file(seq, self._file)
                else:
                    context.restore(seq, data, device=how.device)
                self.held[seq] = held

    def _decode(self, step: steps.Decode, pieces: tuple[Piece, ...]) -> None:
        context, vectors = self._context, step.chunks[0].vectors
        rows = [row for piece in pieces for row in _rows(context.model, piece, output=step.embeddings, vectors=vectors)]
        self.held = _extended(self.held, pieces)  # After a refusal, the reported lengths cut this back.
        context.set_embeddings(step.embeddings)
        try:
            context.decode_rows(rows, abort_after=step.abort_after)
        finally:
            context.set_embeddings(False)


def _extended(held: list[Held], pieces: Iterable[Piece]) -> list[Held]:
    held = list(held)
    for piece in pieces:
        for seq in piece.seqs:
            held[seq] = replace(held[seq], text=piece.text, spans=(*held[seq].spans, piece.span))
    return held
