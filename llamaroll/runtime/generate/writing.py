"""The text of one generation: it takes logits, chooses and judges tokens, and goes back. It decodes nothing."""

import functools
import re
from typing import Literal, NoReturn

import numpy as np

from llamaroll._errors import ArgumentError
from llamaroll.native.common import Piece
from llamaroll.native.context import Logits
from llamaroll.native.vocabulary import Vocabulary
from llamaroll.runtime.generate import guide, logprobs
from llamaroll.runtime.generate.form import Form
from llamaroll.runtime.generate.guide import Guide
from llamaroll.runtime.generate.healing import Healing
from llamaroll.runtime.generate.judging import Verdicts
from llamaroll.runtime.generate.logprobs import Logprob
from llamaroll.runtime.generate.mending import Mender
from llamaroll.runtime.generate.next_token import TokenChooser
from llamaroll.runtime.generate.options import UNLIMITED, CheckedOptions
from llamaroll.runtime.generate.random_draw import Odds
from llamaroll.runtime.generate.schema import Complaint
from llamaroll.runtime.generate.statistics import Statistics
from llamaroll.runtime.generate.text import Text
from llamaroll.runtime.generate.tries import Tries
from llamaroll.runtime.memory.weights import Weights

Finish = Literal["end", "stop", "max_tokens", "full", "rejected", "cancelled"]


def _guide(vocabulary: Vocabulary, start: int, lark: str, index: int) -> Guide:
    return Guide(guide.tokenizer_of(vocabulary), lark, start + index)


class Writing:
    """Indices count the tokens from `start` on."""

    def __init__(self, weights: Weights, prompt: list[int], options: CheckedOptions, form: Form, *, heal: bool) -> None:
        """With `heal`, the prompt was text that may end inside a word."""
        self._vocabulary, self.options, self._form = weights.vocabulary, options, form
        # A hook may take the tokens of its first call for the prompt.
        heal = heal and form.heals and options.max_tokens > 0 and not options.logits_hook
        self._healing = healing = Healing(weights.vocabulary, prompt if heal else [])
        self.start = len(prompt) - len(healing.tokens)
        """Where the tokens begin that the model chooses. The first few may be the prompt's own again."""
        self.tokens, self._logprobs, self.statistics = prompt[: self.start], list[Logprob](), Statistics()
        self.text = Text(options.stops, options.bans, hold_all=options.retries or form.held)
        grammar = form.grammar(healing.text) if form.grammar else None
        self._chooser = TokenChooser(weights, options, grammar, self.start, healing)
        guide_from = functools.partial(_guide, weights.vocabulary, self.start)
        if form.rules:
            self._chooser.guide(guide_from(form.lark(form.rules, healing.text), 0))
        self._mender = Mender(self.text, self.start, guide_from, form.strict and form.lark(form.strict, healing.text))
        self.complaints = self._mender.complaints
        self._tries, self._verdicts = Tries(), Verdicts(options)
        self._weighed_from = 0 if options.retries else UNLIMITED
        """The tries have the odds of the tokens from this index on. Those cost time, so they wait for a need."""
        self._odds: Odds | None = None
        """How likely each token was in the last draw, if it was weighed."""
        self._kept = self.start
        """How many of the tokens have not changed since this was last set."""
        self._finish: Finish | None = None

    @property
    def new_tokens(self) -> list[int]:
        return self.tokens[self.start + self._healing.retyped(self.tokens) :]

    @property
    def logprobs(self) -> list[Logprob]:
        return self._logprobs[self._healing.retyped(self.tokens) :]

    @property
    def _count(self) -> int:
        return len(self.tokens) - self.start

    def pieces(self, start: int, stop: int) -> list[Piece]:
        """Return a part of the text, split by token."""
        return [
            (text, None if i is None else self.tokens[self.start + i]) for text, i in self.text.by_token(start, stop)
        ]

    def ended(self, finish: Finish | None) -> bool:
        """Return whether it was the model that ended the text."""
        return finish == "end" or (finish == "stop" and self.text.stopped_by in self._form.ends)

    def _choose(self, row: Logits) -> int | None:
        if self._mender.before_a_bare_value:
            self._tries.rule_out(self._count, self._vocabulary.blanks)
        tried = self._tries.tried
        if self._count >= self._weighed_from:
            token, self._odds = self._chooser.weigh_and_choose(row, self.tokens, tried)
        else:
            token, self._odds = self._chooser.choose(row, self.tokens, tried), None
        if token is None and not (tried or self.complaints):
            raise ArgumentError("logit_bias, logits_hook and the grammar together rule out every token. Allow one.")
        return token

    def _take(self, token: int | None, row: Logits, length: int) -> bool:
        """Add a token to the text, and return whether the text then went back. None stands for a dead end.

        `length` is how many tokens the context has room for.
        """
        index, text, top = self._count, self.text, self.options.logprobs
        if token is None:
            return self._refuse(index)
        logprob = None if top is None else logprobs.of(row, [token], top)[0]
        self._tries.step(token, logprob, row, self._odds)
        if not (ended := token in self._vocabulary.ends):
            self._write(token, logprob)
            if (position := text.banned_at()) is not None:
                return self._rule_out(max(text.token_at(position), text.tokens_settled))
            if value := self._mender.repeated():
                return self._refuse_value(value, self._odds)
            if strict := self._mender.guide_for_a_number(self.tokens):
                return self._follow(strict)
        finish: Finish | None = "end" if ended else "stop" if text.stopped_by else self._limit(length)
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
        if not finish and self._mender.is_safe(self.tokens):
            text.settle()
        return False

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
        """Go back to a faulty value. A guide leads the next try, or else that value is ruled out."""
        place, floor = self._mender.place_of(complaint), self._floor
        if place is None:
            self._give_up()
        index = self.text.token_before(place.start)
        lead = self._healing.rest(self.tokens[: self.start + index]).decode(errors="replace")
        if found := self._mender.guide_for(place, self.tokens, floor, lead):
            return self._follow(found)
        if floor == self._count:
            self._give_up()
        self._mender.refuse(place)
        if (index := max(index, floor)) >= self._weighed_from:
            return self._refuse_value(value) if (value := self._mender.repeated()) else self._refuse(index)
        # The value's odds are not known. If it comes again they are, and it is ruled out as soon as it ends.
        self._weighed_from = index
        self._tries.forget(index, index)
        self._cut(index)
        return True

    def _give_up(self) -> NoReturn:
        self._finish = "rejected"
        raise self._mender.error()

    @property
    def _floor(self) -> int:
        """The first index at which a value can still be changed."""
        return 0 if self._form.hidden else self.text.tokens_settled

    def _follow(self, guide: Guide) -> bool:
        """Go back to the first token that breaks a guide, and keep to that guide."""
        followed = guide.follows(self.tokens) - self.start
        self._tries.forget(guide.start - self.start, followed)
        self._cut(followed)
        self._chooser.guide(guide)
        return True

    def _refuse_value(self, value: re.Match[str], odds: Odds | None = None) -> bool:
        """Rule out the token that ended a refused value. With the last draw's `odds`, rule out all that would have."""
        last = self.text.token_at(value.end() - 1)
        ending, odds = [self.tokens[self.start + last]], odds if last == self._count - 1 else None
        if odds is not None:
            begun, pieces = value.string[value.start() : self.text.start_of(last)], self._vocabulary.pieces
            lead = value.string[self.text.start_of(last) : value.start()].encode()
            ending += [
                token
                for token in np.flatnonzero(odds > -np.inf).tolist()
                if token not in self._vocabulary.ends
                and pieces[token].startswith(lead)
                and value.re.match(begun + pieces[token][len(lead) :].decode(errors="replace"))
            ]
        self._tries.rule_out(last, ending, odds)
        return self._retry(min(last, max(self.text.token_before(value.start()), self._floor)))

    def _refuse(self, index: int) -> bool:
        """Rule out the text as it is, and draw again from an index on."""
        self._tries.rule_out_the_rest()
        return self._retry(index)

    def _rule_out(self, index: int) -> bool:
        self._tries.rule_out(index, [self.tokens[self.start + index]])
        return self._retry(index)

    def _retry(self, index: int) -> bool:
        """Go back to an index, and on along the earlier tries for as long as the new one agrees with them."""
        floor = min(index, self.text.tokens_settled)
        index, worth_it = self._tries.go_back(index, floor, len(self.text.written))
        self._cut(index)
        if not worth_it:
            self._finish = "rejected"
            if self.complaints:
                self._give_up()
        for token, logprob in self._tries.walk(self.options.draw) if worth_it else ():
            self._write(token, logprob)
        return True

    def _cut(self, index: int) -> None:
        self.text.take_back(index)
        self._chooser.take_back(self.start + index)
        self._mender.take_back(index)
        del self.tokens[self.start + index :], self._logprobs[index:]
        self._kept = min(self._kept, len(self.tokens))
        self.statistics.tokens = index - self._healing.retyped(self.tokens)

    def _write(self, token: int, logprob: Logprob | None) -> None:
        vocabulary = self._vocabulary
        piece = vocabulary.piece(token, special=token in self._form.visible) if vocabulary.has_text else b""
        self.text.write(piece[len(self._healing.rest(self.tokens)) :])
        self.tokens.append(token)
        self._logprobs += [logprob] if logprob else []
        self.statistics.tokens = self._count - self._healing.retyped(self.tokens)

    def _room(self, length: int) -> int:
        return min(self.options.max_tokens - self.statistics.tokens, length - len(self.tokens))

    def _limit(self, length: int) -> Finish | None:
        if self._room(length) > 0:
            return None
        return "max_tokens" if self.statistics.tokens == self.options.max_tokens else "full"
