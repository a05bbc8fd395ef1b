"""Contexts, and the sequences in them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, Unpack

from llamaroll._errors import ArgumentError, RewindError
from llamaroll.native.context import Logits
from llamaroll.native.library import ClosedError
from llamaroll.native.vocabulary import Vocabulary
from llamaroll.runtime import arguments, saved
from llamaroll.runtime.checkpoints import How
from llamaroll.runtime.engine import Engine, Track
from llamaroll.runtime.generation import Generation, Options, Plan


@dataclass(frozen=True)
class Rewind:
    """What a rewind cost."""

    how: How
    """Whether the sequence went back through the window, from a checkpoint, or from the start."""
    decoded: int
    """The number of tokens that were decoded again."""


class Closing:
    """A base class for objects that a `with` block closes."""

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class Context(Closing):
    """A context holds sequences of one model, and serves one thread at a time. `Model.context` makes it."""

    def __init__(self, engine: Engine, vocabulary: Vocabulary, fingerprint: bytes, window: int) -> None:
        self._engine, self._vocabulary, self._fingerprint = engine, vocabulary, fingerprint
        self._round_seconds: dict[int, float] = {}
        native = engine.native
        self.length = engine.length
        """The largest number of tokens that a sequence can hold."""
        self.window = min(window, native.window)
        self.mode: Literal["replay", "snapshots", "checkpoints", "attention"] = (
            "replay"
            if native.replay
            else "snapshots"
            if native.window
            else "checkpoints"
            if native.model.recurrent
            else "attention"
        )
        """How the last few tokens are taken back."""

    def _checked_tokens(self, tokens: Iterable[int]) -> list[int]:
        return arguments.tokens(tokens, self._engine.native.model.vocabulary)

    def sequence(self) -> "Sequence":
        """Open an empty sequence. Its place is free again once it is closed or garbage-collected."""
        with self._engine.exclusive():
            return Sequence(self, self._engine.open())

    def load(self, path: str | os.PathLike[str]) -> "Sequence":
        """Open a sequence from a file that `Sequence.save` wrote."""
        tokens, state = saved.read(Path(path), self._fingerprint)
        self._engine.require_room(len(tokens))
        with self._engine.exclusive():
            tokens, track = self._checked_tokens(tokens), self._engine.open()
            # A state of another mode or cache type does not load. The tokens are then decoded when they are needed.
            if track.slot.restore(state, partial=False) and track.slot.length() == len(tokens):
                track.agreed = len(tokens)
            track.tokens = tokens
            return Sequence(self, track)

    def extend(self, additions: "Mapping[Sequence, Iterable[int]]") -> "dict[Sequence, Logits]":
        """Extend several sequences in shared batches, and return the logits of each."""
        if not all(isinstance(sequence, Sequence) and sequence._context is self for sequence in additions):
            raise ArgumentError("a context extends its own sequences only.")
        with self._engine.exclusive():
            checked = {sequence._require_open(): self._checked_tokens(tokens) for sequence, tokens in additions.items()}
            if not all(track.tokens or tokens for track, tokens in checked.items()):
                raise ArgumentError("an empty sequence has no logits. Pass at least one token.")
            self._engine.extend(checked)
            return {sequence: sequence.logits for sequence in additions}

    def close(self) -> None:
        with self._engine.exclusive():
            self._engine.native.close()


class Sequence(Closing):
    """A list of tokens, and the model's memory of it. A call that raises leaves the tokens as they were."""

    def __init__(self, context: Context, track: Track) -> None:
        self._context, self._engine = context, context._engine
        self._track: Track | None = track

    def _require_open(self) -> Track:
        if self._engine.native.pointer and self._track is None:
            raise ClosedError("this sequence is closed. Open a new one.")
        assert self._track
        return self._track

    @contextmanager
    def _locked(self) -> Iterator[Track]:
        with self._engine.exclusive():
            yield self._require_open()

    def __len__(self) -> int:
        return len(self._require_open().tokens)

    @property
    def tokens(self) -> list[int]:
        return list(self._require_open().tokens)

    @property
    def logits(self) -> Logits:
        """A copy of the logits for the next token. After a rewind, reading them may decode one token."""
        with self._locked() as track:
            if not track.tokens:
                raise ArgumentError("an empty sequence has no logits. Extend it first.")
            return self._engine.logits(track).copy()

    def extend(self, tokens: Iterable[int]) -> Logits:
        """Append tokens, and return the logits for the token after them."""
        return self._context.extend({self: tokens})[self]

    def rewind(self, count: int) -> Rewind:
        """Take back the last `count` tokens, exactly, in the cheapest way."""
        with self._locked() as track:
            if arguments.whole("count", count, 0) > len(track.tokens):
                raise RewindError(f"cannot rewind {count} tokens: the sequence has {len(track.tokens)}.")
            return self._move(track, track.tokens[: len(track.tokens) - count])

    def move_to(self, tokens: Iterable[int]) -> Rewind:
        """Replace the tokens, keeping the common prefix. The result tells how the old ones were taken back."""
        with self._locked() as track:
            return self._move(track, self._context._checked_tokens(tokens))

    def _move(self, track: Track, tokens: list[int]) -> Rewind:
        rewinds, decoded, new = track.rewinds.copy(), track.decoded, len(tokens) - track.common_prefix(tokens)
        self._engine.move_to(track, tokens, prompts=new > 0)
        return Rewind(next(iter(track.rewinds - rewinds), "window"), track.decoded - decoded - new)

    def fork(self) -> "Sequence":
        """Return an independent copy, which can be rewound as cheaply as this sequence."""
        with self._locked() as track:
            return Sequence(self._context, self._engine.fork(track))

    def generate(self, **options: Unpack[Options]) -> Generation:
        """Continue the sequence, which grows by the new tokens."""
        return self._generate(self.tokens, Plan(options))

    def _generate(self, prompt: list[int], plan: Plan) -> Generation:
        context = self._context
        if check := getattr(plan.drafter, "_require_vocabulary", None):
            check(context._vocabulary, self._engine.native.model.vocabulary)
        return Generation(self._engine, self._locked, context._vocabulary, prompt, plan, context._round_seconds)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens and the memory. The file appears whole, or not at all."""
        with self._locked() as track:
            self._engine.catch_up([track])
            saved.write(Path(path), self._context._fingerprint, track.tokens, self._engine.native.save(track.slot.id))

    def close(self) -> None:
        with self._engine.exclusive():
            if self._track:
                self._engine.release(self._track)
            self._track = None
