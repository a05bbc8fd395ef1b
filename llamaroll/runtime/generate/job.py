"""The steps that get a generation's logits from a sequence. `loop` calls the steps, for one job or for many."""

import itertools
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass

import numpy as np

from llamaroll._errors import ArgumentError, ConcurrentUseError, VocabularyError
from llamaroll.native.context import Logits
from llamaroll.runtime.generate import drafting
from llamaroll.runtime.generate.drafting import Proposer
from llamaroll.runtime.generate.form import Form, form_of
from llamaroll.runtime.generate.options import CheckedOptions
from llamaroll.runtime.generate.statistics import counting
from llamaroll.runtime.generate.writing import Finish, Writing
from llamaroll.runtime.memory.branches import Branches
from llamaroll.runtime.memory.engine import Engine, Guard
from llamaroll.runtime.memory.sequence_state import SequenceState, common_prefix
from llamaroll.runtime.memory.weights import Weights
from llamaroll.runtime.wrapper import Wrapper, unwrap

_numbers = itertools.count()


@dataclass(frozen=True)
class SequenceAccess:
    """How a job gets at the sequence that it works in."""

    guard: Guard
    enter: Callable[["Job"], AbstractContextManager[tuple[Engine, SequenceState]]]
    """This takes the guard, and gives the sequence that the job may use for one round."""
    owner: object
    """The caller's sequence that the job continues, or None if the prompt cache chooses one for each round."""


class Job(Writing):
    """A job keeps its own list of tokens, so it can go on after something else has used its sequence."""

    def __init__(
        self,
        weights: Weights,
        access: SequenceAccess,
        prompt: list[int],
        options: CheckedOptions,
        *,
        form: Form | None = None,
        question: bool = False,
        heal: bool = False,
    ) -> None:
        """`form` replaces the options' grammar or schema. A prompt is a `question` if it ends with a user's message.

        With `heal`, the prompt was text that may end inside a word.
        """
        if not prompt:
            raise ArgumentError("there is nothing to continue. Pass a prompt of at least one token.")
        if (options.bans or options.retries) and not weights.vocabulary.has_text:
            raise VocabularyError("this model has no tokenizer, so there is no text for `ban`, `reject` or `verify`.")
        if options.drafter == "mtp" and not weights.mtp:
            raise ArgumentError('draft is "mtp", but the head is not loaded. Pass mtp_depth=3 to llamaroll.load.')
        if isinstance(options.drafter, Wrapper):  # it is a DraftModel
            unwrap(options.drafter).require_vocabulary_of(weights)
        super().__init__(weights, prompt, options, form or form_of(weights, options), heal=heal)
        self.access, self.number, self._question = access, next(_numbers), question
        self.calls_back = bool(options.logits_hook or options.retries)
        """Whether choosing a token runs the caller's code, which may decode something else in the same context."""
        self._branches = Branches()
        self.cancelled = False
        self._proposer: Proposer | None = None
        self._version: int | None = None
        """The sequence's version when it last held exactly this job's tokens."""
        self._caught_up = False

    @property
    def finish(self) -> Finish | None:
        return "cancelled" if self.cancelled else self._finish

    def is_ready(self, sequence: SequenceState) -> bool:
        """Return whether the next step is `propose`. Otherwise it is `catch_up`."""
        return self._caught_up and self._version == sequence.version

    def catch_up(self, engine: Engine, sequence: SequenceState) -> None:
        """Decode one batch of what the sequence lacks. After the last batch, choose a token."""
        first = not self.statistics.tokens
        with counting(self.statistics, sequence, prompt=first, recovering=not first):
            if self._version != sequence.version:
                kept = common_prefix(sequence.tokens, self.tokens)
                engine.assign(sequence, kept, self.tokens[kept:], prompt=first)
                if first and self._question:
                    sequence.checkpoints.note_question()
                self._version, self._caught_up = sequence.version, False
            done = engine.catch_up_a_batch(sequence)
            if first and self.options.progress:
                self.options.progress(sequence.slot.length(), len(self.tokens))
            if not done or self._version != sequence.version:
                return
            self._finish = self._limit(engine.length)
            if self.finish:
                return
            rows, draft = engine.logits(sequence)[None], [] if self._healing.weighed else self._healing.tokens
            if draft:  # Most prompts end with a whole word, so their own tokens make a good draft.
                sequence.append(draft[:1])
                rows = np.concatenate([rows, engine.verify({sequence: draft[1:]})[sequence]])
                self._healing.weigh(rows, self.tokens, self._chooser.allowed)
            self._extend(engine, sequence, rows, draft)

    def propose(self, engine: Engine, sequence: SequenceState) -> list[int]:
        if self.options.retries:
            engine.keep_within_reach(sequence)
        self._proposer = self._proposer or Proposer(engine, self.options.drafter, self.options.depth)
        return self._proposer.propose(sequence, self._room(engine.length) - 1)

    def accept(self, engine: Engine, sequence: SequenceState, rows: Logits, draft: list[int]) -> None:
        """Take tokens from the logits that verifying the draft gave."""
        assert self._proposer
        chosen = self._extend(engine, sequence, rows, draft)
        self._proposer.learn(sequence, chosen)
        self.statistics.drafted += len(draft)
        self.statistics.accepted += len(chosen) - 1

    def _extend(self, engine: Engine, sequence: SequenceState, rows: Logits, draft: list[int]) -> list[int | None]:
        """Choose tokens until one differs from the draft, ends the text or is taken back. Return what was chosen."""
        self._version, self._kept, version = None, len(self.tokens), sequence.version
        chosen: list[int | None] = []
        for token in drafting.accept(rows, draft, self._choose):
            went_back = self._take(token, rows[len(chosen)], engine.length)
            chosen.append(token)
            if went_back or self.finish:
                break
        while not self.finish and (row := self._tries.row) is not None:  # The text has gone back to known logits.
            self._take(self._choose(row), row, engine.length)
        if sequence.version != version:
            raise ConcurrentUseError("a callback changed the sequence that was generating. Give it a fork instead.")
        if self.finish:
            self._branches = Branches()
        elif went_back and self.options.retries:
            self._branches.turn_to(engine, sequence, self.tokens)
            self._kept = min(self._kept, self.start)
        kept = self._kept + common_prefix(sequence.tokens[self._kept :], self.tokens[self._kept :])
        sequence.cut(kept)
        sequence.append(self.tokens[kept:], verified=True)
        self._version, self._caught_up = sequence.version, True
        return chosen
