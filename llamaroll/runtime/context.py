"""Contexts, and the sequences in them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Self, Unpack

from llamaroll._errors import ArgumentError, ConcurrentUseError, RewindError
from llamaroll.native.context import Logits
from llamaroll.native.library import ClosedError
from llamaroll.runtime import arguments, logprobs, saved
from llamaroll.runtime.checkpoints import How
from llamaroll.runtime.engine import Engine, require_room
from llamaroll.runtime.generation import Generation
from llamaroll.runtime.loaded import Loaded
from llamaroll.runtime.logprobs import Logprob
from llamaroll.runtime.options import Options, Plan
from llamaroll.runtime.run import Home, Run
from llamaroll.runtime.track import Image, Track, common_prefix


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

    def __init__(self, loaded: Loaded, engine: Engine, window: int) -> None:
        self._loaded, self._engine = loaded, engine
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
        with self._engine.guard.exclusive():
            return Sequence(self, self._engine.open())

    def load(self, path: str | os.PathLike[str]) -> "Sequence":
        """Open a sequence from a file that `Sequence.save` wrote."""
        return self._adopt(saved.read(Path(path), self._loaded.fingerprint))

    def _adopt(self, image: Image) -> "Sequence":
        self._checked_tokens(image.tokens)
        require_room(len(image.tokens), self.length)
        with self._engine.guard.exclusive():
            track = self._engine.open()
            self._engine.adopt(track, image)
            return Sequence(self, track)

    def extend(self, additions: "Mapping[Sequence, Iterable[int]]") -> "dict[Sequence, Logits]":
        """Extend several sequences in shared batches, and return the logits of each."""
        if not all(isinstance(sequence, Sequence) and sequence._context is self for sequence in additions):
            raise ArgumentError("a context extends its own sequences only.")
        with self._engine.guard.exclusive():
            checked = {sequence._require_open(): self._checked_tokens(tokens) for sequence, tokens in additions.items()}
            if not all(track.tokens or tokens for track, tokens in checked.items()):
                raise ArgumentError("an empty sequence has no logits. Pass at least one token.")
            self._engine.replace({track: (len(track.tokens), new) for track, new in checked.items()})
            for sequence in additions:
                sequence._edits += 1
            return {sequence: sequence.logits for sequence in additions}

    def close(self) -> None:
        with self._engine.guard.exclusive():
            self._engine.native.close()


class Sequence(Closing):
    """A list of tokens, and the model's memory of it. A call that raises leaves the tokens as they were."""

    def __init__(self, context: Context, track: Track) -> None:
        self._context, self._engine = context, context._engine
        self._track: Track | None = track
        self._edits = 0
        """How often the caller has changed the tokens. An open generation must not undo such a change."""

    def _require_open(self) -> Track:
        if self._engine.native.pointer and self._track is None:
            raise ClosedError("this sequence is closed. Open a new one.")
        assert self._track
        return self._track

    @contextmanager
    def _locked(self) -> Iterator[Track]:
        with self._engine.guard.exclusive():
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

    def score(self, tokens: Iterable[int], *, top: int = 0) -> list[Logprob]:
        """Return how likely each token is, if they followed the sequence. The sequence stays as it is."""
        top, checked = arguments.whole("top", top, 0, logprobs.MAX_TOP), self._context._checked_tokens(tokens)
        found: list[Logprob] = []
        with self._locked() as track:
            if not track.tokens:
                raise ArgumentError("an empty sequence has no logits. Extend it by the text's first token.")
            if checked:
                self._engine.look_ahead(
                    track, checked, lambda row: found.append(logprobs.of(row, checked[len(found)], top))
                )
        return found

    def rewind(self, count: int) -> Rewind:
        """Take back the last `count` tokens, exactly, in the cheapest way."""
        with self._locked() as track:
            if arguments.whole("count", count, 0) > len(track.tokens):
                raise RewindError(f"cannot rewind {count} tokens: the sequence has {len(track.tokens)}.")
            return self._replace(track, len(track.tokens) - count, [])

    def move_to(self, tokens: Iterable[int]) -> Rewind:
        """Replace the tokens, keeping the common prefix. The result tells how the old ones were taken back."""
        with self._locked() as track:
            checked = self._context._checked_tokens(tokens)
            kept = common_prefix(track.tokens, checked)
            return self._replace(track, kept, checked[kept:])

    def _replace(self, track: Track, kept: int, new: list[int]) -> Rewind:
        rewinds, decoded, version = track.rewinds.copy(), track.decoded, track.version
        self._engine.replace({track: (kept, new)})
        self._edits += track.version != version
        done = Rewind(next(iter(track.rewinds - rewinds), "window"), track.decoded - decoded - len(new))
        if done.decoded and len(new) < 2:  # more tokens are a prompt, which has had its junction marked
            track.checkpoints.landmarks["junction"] = len(track.tokens)  # the next decode takes the checkpoint
        return done

    def pin(self) -> int:
        """Keep a checkpoint at the current length, so that going back there decodes nothing. Return that length."""
        with self._locked() as track:
            self._engine.pin(track)
            return len(track.tokens)

    def unpin(self, length: int) -> None:
        """Let the checkpoint that `pin` took be dropped like any other. Going back before it also unpins it."""
        with self._locked() as track:
            track.checkpoints.pins -= {arguments.whole("length", length, 0)}

    def fork(self) -> "Sequence":
        """Return an independent copy, which can be rewound as cheaply as this sequence."""
        with self._locked() as track:
            return Sequence(self._context, self._engine.fork(track))

    def generate(self, **options: Unpack[Options]) -> Generation:
        """Continue the sequence, which grows by the new tokens."""
        edits = self._edits

        @contextmanager
        def enter(run: Run) -> Iterator[tuple[Engine, Track]]:
            nonlocal edits
            with self._locked() as track:
                if self._edits != edits and track.tokens != run.tokens:
                    raise ConcurrentUseError(
                        "the sequence was changed while this generation was open. Start a new one."
                    )
                edits = self._edits
                yield self._engine, track

        return Generation(Run(self._context._loaded, Home(self._engine.guard, enter, self), self.tokens, Plan(options)))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens, the memory and the checkpoints. The file appears whole, or not at all."""
        saved.write(Path(path), self._context._loaded.fingerprint, self._image())

    def _image(self) -> Image:
        with self._locked() as track:
            self._engine.catch_up(track)
            return self._engine.image(track)

    def close(self) -> None:
        with self._engine.guard.exclusive():
            if self._track:
                self._engine.release(self._track)
            self._track = None
