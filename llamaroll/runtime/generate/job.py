"""One generation's state, and the steps that move it on. `loop` calls the steps, for one job or for many."""

import itertools
import re
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

from llamaroll._errors import ArgumentError, ConcurrentUseError, VocabularyError
from llamaroll.native.common import Piece
from llamaroll.native.context import Logits
from llamaroll.runtime.generate import drafting, guide, logprobs, next_token
from llamaroll.runtime.generate.backtracking import Backtracker
from llamaroll.runtime.generate.drafting import Proposer
from llamaroll.runtime.generate.form import Form, form_of
from llamaroll.runtime.generate.options import CheckedOptions
from llamaroll.runtime.generate.schema import Complaint, SchemaError
from llamaroll.runtime.generate.statistics import Statistics, counting
from llamaroll.runtime.generate.text import Text
from llamaroll.runtime.memory.engine import Engine, Guard
from llamaroll.runtime.memory.sequence_state import SequenceState, common_prefix
from llamaroll.runtime.memory.weights import Weights
from llamaroll.runtime.wrapper import Wrapper, unwrap

Finish = Literal["end", "stop", "max_tokens", "full", "rejected", "cancelled"]

_MOST_TRIES = 32
"""How often a text that does not fit its schema is sampled again."""
_numbers = itertools.count()


@dataclass(frozen=True)
class SequenceAccess:
    """How a job gets at the sequence that it works in."""

    guard: Guard
    enter: Callable[["Job"], AbstractContextManager[tuple[Engine, SequenceState]]]
    """This takes the guard, and gives the sequence that the job may use for one round."""
    owner: object
    """The caller's sequence that the job continues, or None if the prompt cache chooses one for each round."""


class Job:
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
    ) -> None:
        """`form` replaces the options' grammar or schema. A prompt is a `question` if it ends with a user's message."""
        if not prompt:
            raise ArgumentError("there is nothing to continue. Pass a prompt of at least one token.")
        if (options.bans or options.reject) and not weights.vocabulary.has_text:
            raise VocabularyError("this model has no tokenizer, so there is no text for `ban` or `reject` to judge.")
        if options.drafter == "mtp" and not weights.mtp:
            raise ArgumentError('draft is "mtp", but the head is not loaded. Pass mtp_depth=3 to llamaroll.load.')
        if isinstance(options.drafter, Wrapper):  # it is a DraftModel
            unwrap(options.drafter).require_vocabulary_of(weights)
        self._weights, self._options, self._question = weights, options, question
        self._form = form or form_of(weights, options)
        self._chooser = next_token.TokenChooser(weights, options, self._form.grammar, len(prompt))
        if self._form.lark:
            self._chooser.guide(self._form.lark, len(prompt))
        self.logprobs: list[logprobs.Logprob] = []
        self.calls_back = bool(options.logits_hook or options.reject)
        """Whether choosing a token runs the caller's code, which may decode something else in the same context."""
        self.access, self.number, self.tokens, self.start = access, next(_numbers), list(prompt), len(prompt)
        self.text = Text(options.stops, options.bans, hold_all=bool(options.reject) or self._form.held)
        self.statistics = Statistics()
        self.complaints: list[Complaint] = []
        self._backtracker = Backtracker(options, self.text)
        self._finish: Finish | None = None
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
            if first and self._options.progress:
                self._options.progress(sequence.slot.length(), len(self.tokens))
            if not done or self._version != sequence.version:
                return
            self._finish_if_out_of_room(engine)
            if not self.finish:
                self._extend(engine, sequence, engine.logits(sequence)[None], [])

    def propose(self, engine: Engine, sequence: SequenceState) -> list[int]:
        self._proposer = self._proposer or Proposer(engine, self._options.drafter, self._options.depth)
        return self._proposer.propose(sequence, self._room(engine) - 1)

    def accept(self, engine: Engine, sequence: SequenceState, rows: Logits, draft: list[int]) -> None:
        """Take tokens from the logits that verifying the draft gave."""
        assert self._proposer
        chosen = self._extend(engine, sequence, rows, draft)
        self._proposer.learn(sequence, chosen)
        self.statistics.drafted += len(draft)
        self.statistics.accepted += len(chosen) - 1

    def _extend(self, engine: Engine, sequence: SequenceState, rows: Logits, draft: list[int]) -> list[int | None]:
        """Choose tokens until one differs from the draft, ends the text or is taken back. Return what was chosen."""
        self._version, length, version = None, len(self.tokens), sequence.version
        chosen: list[int | None] = []
        for token in drafting.accept(rows, draft, self._choose):
            went_back = self._take(token, rows[len(chosen)])
            chosen.append(token)
            self._finish_if_out_of_room(engine)
            if went_back or self.finish:
                break
        if sequence.version != version:
            raise ConcurrentUseError("a callback changed the sequence that was generating. Give it a fork instead.")
        sequence.cut(len(self.tokens))
        sequence.append(self.tokens[length:], verified=True)
        self._version, self._caught_up = sequence.version, True
        return chosen

    def _choose(self, row: Logits) -> int | None:
        ruled_out = self._backtracker.ruled_out(len(self.tokens) - self.start)
        if (token := self._chooser.choose(row, self.tokens, ruled_out)) is None and not (ruled_out or self.complaints):
            raise ArgumentError("logit_bias, logits_hook and the grammar together rule out every token. Allow one.")
        return token

    def _take(self, token: int | None, row: Logits) -> bool:
        """Add a token to the text, and return whether the text then went back. None stands for a dead end."""
        if token is None:
            index = len(self.tokens) - self.start - 1
            if index < self.text.tokens_settled:
                self._give_up()
            else:
                self._go_back(index)
            return True
        if token in self._weights.vocabulary.ends:
            return self._end("end")
        self._write(token, row)
        try:
            objection = self._backtracker.objection()
        except BaseException:  # the token has not been judged, so it must not stay
            self._cut(len(self.tokens) - self.start - 1)
            raise
        if objection is not None:
            self._go_back(objection)
        elif (stop := self.text.stopped_by) and stop in self._form.ends:
            return self._end("stop")
        elif stop:
            self._finish = "stop"
        else:
            self.text.settle()
        return objection is not None

    def pieces(self, start: int, stop: int) -> list[Piece]:
        """Return a part of the text, split by token."""
        return [
            (text, None if i is None else self.tokens[self.start + i]) for text, i in self.text.by_token(start, stop)
        ]

    def _end(self, finish: Finish) -> bool:
        """End the text, unless its judge complains. Return whether it went back instead."""
        written, form = self.text.written, self._form
        if not (complaint := form.judge and form.judge(self.pieces(0, len(written)))):
            self._finish = finish
            return False
        self.complaints.append(complaint)
        if len(self.complaints) > _MOST_TRIES or not (form.held or form.hidden):
            self._give_up()
        place = complaint.places[-len(self.complaints) % len(complaint.places)]  # Each try takes another, last first.
        index = self.text.token_before(place.start)
        if complaint.choices:
            self._cut(index)
            before = written[len(self.text.written) : place.start]
            after = re.findall(r"^\s*(?:<[^<>]*>\n?|.?.?)", written[place.stop :])[0]  # This ends the value.
            self._chooser.guide(guide.one_of([before + each + after for each in complaint.choices]), len(self.tokens))
        else:
            self._go_back(index, self._weights.vocabulary.blanks)  # After a space, the same value could come again.
        return True

    def _give_up(self) -> None:
        self._finish = "rejected"
        if self.complaints:
            cause = self.complaints[-1].message
            raise SchemaError(f"the model's text does not fit its schema ({cause}). Describe the schema in the prompt.")

    def _go_back(self, index: int, others: Iterable[int] = ()) -> None:
        worth_it = self._backtracker.rule_out([self.tokens[self.start + index], *others], index)
        self._cut(index)
        if not worth_it:
            self._give_up()

    def _cut(self, index: int) -> None:
        self.text.take_back(index)
        self._chooser.take_back(self.start + index)
        del self.tokens[self.start + index :], self.logprobs[index:]
        self.statistics.tokens = index

    def _write(self, token: int, row: Logits) -> None:
        vocabulary = self._weights.vocabulary
        self.text.write(vocabulary.piece(token, special=token in self._form.visible) if vocabulary.has_text else b"")
        self.tokens.append(token)
        if self._options.logprobs is not None:
            self.logprobs.append(logprobs.of(row, token, self._options.logprobs))
        self.statistics.tokens = len(self.tokens) - self.start

    def _room(self, engine: Engine) -> int:
        return min(self.start + self._options.max_tokens, engine.length) - len(self.tokens)

    def _finish_if_out_of_room(self, engine: Engine) -> None:
        if not self.finish and self._room(engine) <= 0:
            self._finish = "max_tokens" if len(self.tokens) == self.start + self._options.max_tokens else "full"
