"""One generation's state, and the steps that move it on. `loop` calls the steps, for one job or for many."""

import itertools
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

import numpy as np

from llamaroll._errors import ArgumentError, ConcurrentUseError, VocabularyError
from llamaroll.native.common import Piece
from llamaroll.native.context import Logits
from llamaroll.runtime.generate import drafting, guide, judging, logprobs, next_token
from llamaroll.runtime.generate.drafting import Proposer
from llamaroll.runtime.generate.form import Form, form_of
from llamaroll.runtime.generate.guide import Guide
from llamaroll.runtime.generate.healing import Healing
from llamaroll.runtime.generate.logprobs import Logprob
from llamaroll.runtime.generate.options import CheckedOptions
from llamaroll.runtime.generate.random_draw import Odds
from llamaroll.runtime.generate.schema import Complaint, SchemaError
from llamaroll.runtime.generate.statistics import Statistics, counting
from llamaroll.runtime.generate.text import Text
from llamaroll.runtime.generate.tries import Tries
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
        self._weights, self.options, self._question = weights, options, question
        self._form = form = form or form_of(weights, options)
        # A hook and a GBNF grammar expect their first token at the prompt's end.
        heal = heal and options.max_tokens > 0 and not (options.logits_hook or form.grammar)
        self._healing = Healing(weights.vocabulary, prompt if heal else [])
        self.start = len(prompt) - len(self._healing.tokens)
        """Where the tokens begin that the model chooses. The first few may be the prompt's own again."""
        self.access, self.number, self.tokens = access, next(_numbers), prompt[: self.start]
        self._chooser = next_token.TokenChooser(weights, options, form.grammar, self.start, self._healing)
        if form.rules:
            self._chooser.guide(self._guide(form.lark(form.rules, self._healing.text), 0))
        self._strict = self._guide(form.lark(form.strict, self._healing.text), 0) if form.strict else None
        self._logprobs: list[Logprob] = []
        self.calls_back = bool(options.logits_hook or options.retries)
        """Whether choosing a token runs the caller's code, which may decode something else in the same context."""
        self.text = Text(options.stops, options.bans, hold_all=options.retries or form.held)
        self.statistics = Statistics()
        self.complaints: list[Complaint] = []
        self._tries, self._verdicts = Tries(), judging.Verdicts(options)
        self._keeps_spacing = self._verdicts.spacing_wastes_tries
        self._odds: Odds | None = None
        """How likely each token was in the last draw, if texts can be ruled out."""
        self._kept = self.start
        """How many of the tokens have not changed in this round."""
        self._finish: Finish | None = None
        self.cancelled = False
        self._proposer: Proposer | None = None
        self._version: int | None = None
        """The sequence's version when it last held exactly this job's tokens."""
        self._caught_up = False

    @property
    def finish(self) -> Finish | None:
        return "cancelled" if self.cancelled else self._finish

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.start + self._healing.retyped(self.tokens) :]

    @property
    def logprobs(self) -> list[Logprob]:
        return self._logprobs[self._healing.retyped(self.tokens) :]

    @property
    def _count(self) -> int:
        return len(self.tokens) - self.start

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
            self._finish = self._limit(engine)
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
        self._version, self._kept, version = None, len(self.tokens), sequence.version
        chosen: list[int | None] = []
        for token in drafting.accept(rows, draft, self._choose):
            went_back = self._take(token, rows[len(chosen)], engine)
            chosen.append(token)
            if went_back or self.finish:
                break
        while not self.finish and (row := self._tries.row) is not None:  # The text has gone back to known logits.
            self._take(self._choose(row), row, engine)
        if sequence.version != version:
            raise ConcurrentUseError("a callback changed the sequence that was generating. Give it a fork instead.")
        kept = self._kept + common_prefix(sequence.tokens[self._kept :], self.tokens[self._kept :])
        sequence.cut(kept)
        sequence.append(self.tokens[kept:], verified=True)
        self._version, self._caught_up = sequence.version, True
        return chosen

    def _choose(self, row: Logits) -> int | None:
        tried = self._tries.tried
        if self.options.retries:
            spacing = self._keeps_spacing and not (
                judging.in_a_string(self.text.written) or self._healing.rest(self.tokens)
            )
            token, self._odds = self._chooser.weigh_and_choose(row, self.tokens, tried, spacing=spacing)
        else:
            token = self._chooser.choose(row, self.tokens, tried)
        if token is None and not (tried or self.complaints):
            raise ArgumentError("logit_bias, logits_hook and the grammar together rule out every token. Allow one.")
        return token

    def _take(self, token: int | None, row: Logits, engine: Engine) -> bool:
        """Add a token to the text, and return whether the text then went back. None stands for a dead end."""
        index, text, top = self._count, self.text, self.options.logprobs
        if token is None:
            self._tries.rule_out_the_rest()
            return self._retry(index)
        logprob = None if top is None else logprobs.of(row, [token], top)[0]
        self._tries.step(token, logprob, row, self._odds)
        if not (ended := token in self._weights.vocabulary.ends):
            self._write(token, logprob)
            if (position := text.banned_at()) is not None:
                return self._rule_out(max(text.token_at(position), text.tokens_settled))
        finish: Finish | None = "end" if ended else "stop" if text.stopped_by else self._limit(engine)
        try:
            position = (
                self._verdicts.rejected_at(text.written) if self.options.reject and not ended and text.grew else None
            )
            complaint, refused = self._judge(finish) if finish and position is None else (None, False)
        except BaseException:  # the token has not been judged, so it must not stay
            self._tries.forget(index, index)
            self._cut(index)
            raise
        if complaint:
            return self._mend(complaint)
        if refused or position is not None:
            return self._refuse(text.token_at(position) if position else 0)
        self._finish = finish
        if not finish and (self._strict is None or self._strict.follows(self.tokens) == len(self.tokens)):
            text.settle()
        return False

    def pieces(self, start: int, stop: int) -> list[Piece]:
        """Return a part of the text, split by token."""
        return [
            (text, None if i is None else self.tokens[self.start + i]) for text, i in self.text.by_token(start, stop)
        ]

    def ended(self, finish: Finish | None) -> bool:
        """Return whether it was the model that ended the text."""
        return finish == "end" or (finish == "stop" and self.text.stopped_by in self._form.ends)

    def _judge(self, finish: Finish) -> tuple[Complaint | None, bool]:
        """Return what the form has against the finished text, and whether `verify` refuses it."""
        form, ended = self._form, self.ended(finish)
        if not (form.judge or self.options.verify) or (self.options.constrained and not ended):
            return None, False
        pieces = self.pieces(0, len(self.text.written))
        if ended and form.judge and (complaint := form.judge(pieces)):
            return complaint, False
        return None, self._verdicts.refuses(lambda: form.answer(pieces))

    def _mend(self, complaint: Complaint) -> bool:
        """Go back to a faulty value. A guide leads the next try, or else it must begin with another token."""
        self.complaints.append(complaint)
        text, floor = self.text, 0 if self._form.hidden else self.text.tokens_settled
        if len(self.complaints) > _MOST_TRIES or floor == self._count:
            self._give_up()
        place = complaint.places[-len(self.complaints) % len(complaint.places)]  # Each try takes another, last first.
        index = text.token_before(place.start)
        before = self._healing.rest(self.tokens[: self.start + index]).decode(errors="replace")
        before += text.written[text.start_of(index) : place.start]
        lark = judging.mending(complaint, before, text.written[place.stop :])
        guides = [self._guide(lark, index)] if lark else []
        # The strict rules would also cut an earlier number that is right, so they wait until other ways have failed.
        if self._strict and (self._strict.follows(self.tokens) >= self.start + index or len(self.complaints) > 8):
            guides.append(self._strict)
        for each in guides:
            if floor <= (followed := each.follows(self.tokens) - self.start) < self._count:
                self._tries.forget(each.start - self.start, followed)
                self._cut(followed)
                self._chooser.guide(each)
                return True
        blanks = self._weights.vocabulary.spacings.get(b"", ())  # After a space, the same value could come again.
        return self._rule_out(max(index, floor), blanks)

    def _guide(self, lark: str, index: int) -> Guide:
        return Guide(guide.tokenizer_of(self._weights.vocabulary), lark, self.start + index)

    def _give_up(self) -> None:
        self._finish = "rejected"
        if self.complaints:
            cause = self.complaints[-1].message
            raise SchemaError(f"the model's text does not fit its schema ({cause}). Describe the schema in the prompt.")

    def _refuse(self, index: int) -> bool:
        """Rule out the text as it is, and draw again from an index on."""
        self._tries.rule_out_the_rest()
        if self._verdicts.spacing_wastes_tries and not self._keeps_spacing:
            self._keeps_spacing = True
            self._tries.forget(index, index)  # The odds in the tree count every spacing.
        return self._retry(index)

    def _rule_out(self, index: int, others: Iterable[int] = ()) -> bool:
        self._tries.rule_out(index, [self.tokens[self.start + index], *others])
        return self._retry(index)

    def _retry(self, index: int) -> bool:
        """Go back to an index, and on along the earlier tries for as long as the new one agrees with them."""
        floor = min(index, self.text.tokens_settled)
        index, worth_it = self._tries.go_back(index, floor, len(self.text.written))
        self._cut(index)
        if not worth_it:
            self._give_up()
        for token, logprob in self._tries.walk(self.options.draw) if worth_it else ():
            self._write(token, logprob)
        return True

    def _cut(self, index: int) -> None:
        self.text.take_back(index)
        self._chooser.take_back(self.start + index)
        if self._strict:
            self._strict.take_back(self.start + index)
        del self.tokens[self.start + index :], self._logprobs[index:]
        self._kept = min(self._kept, len(self.tokens))
        self.statistics.tokens = index - self._healing.retyped(self.tokens)

    def _write(self, token: int, logprob: Logprob | None) -> None:
        vocabulary = self._weights.vocabulary
        piece = vocabulary.piece(token, special=token in self._form.visible) if vocabulary.has_text else b""
        self.text.write(piece[len(self._healing.rest(self.tokens)) :])
        self.tokens.append(token)
        self._logprobs += [logprob] if logprob else []
        self.statistics.tokens = self._count - self._healing.retyped(self.tokens)

    def _room(self, engine: Engine) -> int:
        return min(self.options.max_tokens - self.statistics.tokens, engine.length - len(self.tokens))

    def _limit(self, engine: Engine) -> Finish | None:
        if self._room(engine) > 0:
            return None
        return "max_tokens" if self.statistics.tokens == self.options.max_tokens else "full"
