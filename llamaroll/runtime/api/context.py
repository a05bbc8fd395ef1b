"""Contexts, and the sequences in them."""

import os
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Unpack

from llamaroll._errors import ArgumentError, ConcurrentUseError, RewindError
from llamaroll.native.context import Logits
from llamaroll.runtime import arguments
from llamaroll.runtime.api.generation import Generation, Reader
from llamaroll.runtime.generate import logprobs
from llamaroll.runtime.generate.job import Job, SequenceAccess
from llamaroll.runtime.generate.logprobs import Logprob
from llamaroll.runtime.generate.options import CheckedOptions, Options
from llamaroll.runtime.memory import saved_file
from llamaroll.runtime.memory.checkpoints import How
from llamaroll.runtime.memory.engine import Engine
from llamaroll.runtime.memory.sequence_handle import SequenceHandle
from llamaroll.runtime.memory.sequence_state import SequenceState, common_prefix
from llamaroll.runtime.memory.weights import Weights
from llamaroll.runtime.wrapper import Closing, Wrapper, unwrap


@dataclass(frozen=True)
class Rewind:
    """What a rewind cost."""

    how: How
    """Whether the sequence went back through the window, from a checkpoint, or from the start."""
    decoded: int
    """The number of tokens that were decoded again."""


class Context(Wrapper[tuple[Weights, Engine]], Closing):
    """A context holds sequences of one model, and serves one thread at a time. `Model.context` makes it."""

    def __init__(self, weights: Weights, engine: Engine, window: int) -> None:
        self._inner = self._weights, self._engine = weights, engine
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
        self.same_bits = native.same_bits
        """Whether a token's logits are the same bits whatever the batches, drafts, forks and threads."""

    def sequence(self) -> "Sequence":
        """Open an empty sequence. Its place is free again once it is closed or garbage-collected."""
        return Sequence(self, SequenceHandle.open(*self._inner))

    def load(self, path: str | os.PathLike[str]) -> "Sequence":
        """Open a sequence from a file that `Sequence.save` wrote."""
        stored = saved_file.read(Path(path), self._weights.origin)
        return Sequence(self, SequenceHandle.open(*self._inner, stored))

    def extend(self, additions: "Mapping[Sequence, Iterable[int]]") -> "dict[Sequence, Logits]":
        """Extend several sequences in shared batches, and return the logits of each."""
        if not all(
            isinstance(sequence, Sequence) and unwrap(sequence).engine is self._engine for sequence in additions
        ):
            raise ArgumentError("a context extends its own sequences only.")
        with self._engine.exclusive():
            size = self._weights.native.vocabulary
            checked = {unwrap(each).state(): arguments.tokens(tokens, size) for each, tokens in additions.items()}
            if not all(state.tokens or tokens for state, tokens in checked.items()):
                raise ArgumentError("an empty sequence has no logits. Pass at least one token.")
            self._engine.replace({state: (len(state.tokens), new) for state, new in checked.items()})
            for sequence in additions:
                unwrap(sequence).edits += 1
            return {sequence: sequence.logits for sequence in additions}

    def close(self) -> None:
        if self._engine.guard.held_here:
            raise ConcurrentUseError("a context cannot be closed by a callback that it is running. Close it later.")
        with self._engine.guard.exclusive():
            self._engine.native.close()


class Sequence(Wrapper[SequenceHandle], Closing):
    """A list of tokens, and the model's memory of it. A call that raises leaves the tokens as they were."""

    def __init__(self, context: Context, handle: SequenceHandle) -> None:
        self._inner, self._context, self._engine = handle, context, handle.engine

    def __len__(self) -> int:
        return len(self._inner.state().tokens)

    @property
    def tokens(self) -> list[int]:
        return list(self._inner.state().tokens)

    @property
    def logits(self) -> Logits:
        """A copy of the logits for the next token. After a rewind, reading them may decode one token."""
        with self._inner.locked() as state:
            if not state.tokens:
                raise ArgumentError("an empty sequence has no logits. Extend it first.")
            return self._engine.logits(state).copy()

    def extend(self, tokens: Iterable[int]) -> Logits:
        """Append tokens, and return the logits for the token after them."""
        return self._context.extend({self: tokens})[self]

    def score(self, tokens: Iterable[int], *, top: int = 0) -> list[Logprob]:
        """Return how likely each token is, if they followed the sequence. The sequence stays as it is."""
        top = arguments.whole("top", top, 0, logprobs.MAX_TOP)
        checked = arguments.tokens(tokens, self._inner.weights.native.vocabulary)
        found: list[Logprob] = []
        with self._inner.locked() as state:
            if not state.tokens:
                raise ArgumentError("an empty sequence has no logits. Extend it by the text's first token.")
            if checked:
                self._engine.look_ahead(
                    state, checked, lambda row: found.extend(logprobs.of(row, [checked[len(found)]], top))
                )
        return found

    def rewind(self, count: int) -> Rewind:
        """Take back the last `count` tokens, exactly, in the cheapest way."""
        with self._inner.locked() as state:
            if arguments.whole("count", count, 0) > len(state.tokens):
                raise RewindError(f"cannot rewind {count} tokens: the sequence has {len(state.tokens)}.")
            return self._replace(state, len(state.tokens) - count, [])

    def move_to(self, tokens: Iterable[int]) -> Rewind:
        """Replace the tokens, keeping the common prefix. The result tells how the old ones were taken back."""
        with self._inner.locked() as state:
            checked = arguments.tokens(tokens, self._inner.weights.native.vocabulary)
            kept = common_prefix(state.tokens, checked)
            return self._replace(state, kept, checked[kept:])

    def _replace(self, state: SequenceState, kept: int, new: list[int]) -> Rewind:
        rewinds, decoded, version = state.rewinds.copy(), state.decoded, state.version
        self._engine.replace({state: (kept, new)})
        self._inner.edits += state.version != version
        done = Rewind(next(iter(state.rewinds - rewinds), "window"), state.decoded - decoded - len(new))
        if done.decoded and len(new) < 2:  # more tokens are a prompt, which has had its junction marked
            state.checkpoints.landmarks["junction"] = len(state.tokens)  # the next decode takes the checkpoint
        return done

    def pin(self) -> int:
        """Keep a checkpoint at the current length, so that going back there decodes nothing. Return that length."""
        with self._inner.locked() as state:
            self._engine.pin(state)
            return len(state.tokens)

    def unpin(self, length: int) -> None:
        """Let the checkpoint that `pin` took be dropped like any other. Going back before it also unpins it."""
        with self._inner.locked() as state:
            state.checkpoints.pins -= {arguments.whole("length", length, 0)}

    def fork(self) -> "Sequence":
        """Return an independent copy, which can be rewound as cheaply as this sequence."""
        return Sequence(self._context, self._inner.fork())

    def generate(self, **options: Unpack[Options]) -> Generation:
        """Continue the sequence, which grows by the new tokens."""
        edits = self._inner.edits

        @contextmanager
        def enter(job: Job) -> Iterator[tuple[Engine, SequenceState]]:
            nonlocal edits
            with self._inner.locked() as state:
                if self._inner.edits != edits and state.tokens != job.tokens:
                    raise ConcurrentUseError(
                        "the sequence was changed while this generation was open. Give each generation a fork."
                    )
                edits = self._inner.edits = self._inner.edits + 1
                yield self._engine, state

        access = SequenceAccess(self._engine.guard, enter, self)
        return Generation(Reader(Job(self._inner.weights, access, self.tokens, CheckedOptions(options))))

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the tokens, the memory and the checkpoints. The file appears whole, or not at all."""
        self._inner.save(Path(path))

    def close(self) -> None:
        self._inner.close()
