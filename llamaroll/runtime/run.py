"""One generation's state, and the steps that move it on. `rounds` calls the steps, for one run or for many."""

import itertools
from collections.abc import Callable, Container
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal

from llamaroll._errors import ArgumentError, ConcurrentUseError, VocabularyError
from llamaroll.native.common import Grammar
from llamaroll.native.context import Logits
from llamaroll.runtime import accepting, choosing, logprobs
from llamaroll.runtime.backtracking import Backtracker
from llamaroll.runtime.engine import Engine
from llamaroll.runtime.guard import Guard
from llamaroll.runtime.loaded import Loaded
from llamaroll.runtime.options import Plan
from llamaroll.runtime.proposing import Proposer
from llamaroll.runtime.statistics import Statistics, counting
from llamaroll.runtime.text import Text
from llamaroll.runtime.track import Track, common_prefix

Finish = Literal["end", "stop", "max_tokens", "full", "rejected", "cancelled"]

_numbers = itertools.count()


@dataclass(frozen=True)
class Home:
    """Where a run does its work."""

    guard: Guard
    enter: Callable[["Run"], AbstractContextManager[tuple[Engine, Track]]]
    """This takes the guard, and gives the track that the run may use for one round."""
    sequence: object
    """The sequence that owns the track, or None if the prompt cache chooses one."""


class Run:
    """A run keeps its own list of tokens, so it can go on after something else has used its track."""

    def __init__(
        self,
        loaded: Loaded,
        home: Home,
        prompt: list[int],
        plan: Plan,
        *,
        visible: Container[int] = (),
        grammar: Grammar | None = None,
        question: bool = False,
    ) -> None:
        """Control tokens have no text, except for the `visible` ones. `grammar` replaces that of the plan.

        A prompt is a `question` if it ends with a user's message.
        """
        if not prompt:
            raise ArgumentError("there is nothing to continue. Pass a prompt of at least one token.")
        if (plan.bans or plan.reject) and not loaded.vocabulary.has_text:
            raise VocabularyError("this model has no tokenizer, so there is no text for `ban` or `reject` to judge.")
        if plan.drafter == "mtp" and not loaded.mtp:
            raise ArgumentError('draft is "mtp", but the head is not loaded. Pass mtp_depth=3 to llamaroll.load.')
        if check := getattr(plan.drafter, "_require_vocabulary", None):
            check(loaded.vocabulary, loaded.native.vocabulary)
        self._loaded, self._plan, self._question = loaded, plan, question
        # A grammar reads a control token as its text, so the text must show it.
        self._visible = range(loaded.native.vocabulary) if plan.constrained else visible
        self._chooser = choosing.Chooser(loaded, plan, grammar or choosing.grammar_of(loaded, plan), len(prompt))
        self.logprobs: list[logprobs.Logprob] = []
        self.calls_back = bool(plan.logits_hook or plan.reject)
        """Whether choosing a token runs the caller's code, which may decode something else in the same context."""
        self.home, self.number, self.tokens, self.start = home, next(_numbers), list(prompt), len(prompt)
        self.text, self.statistics = Text(plan.stops, plan.bans, hold_all=bool(plan.reject)), Statistics()
        self._backtracker = Backtracker(plan, self.text)
        self._finish: Finish | None = None
        self.cancelled = False
        self._proposer: Proposer | None = None
        self._version: int | None = None
        """The track's version when it last held exactly this run's tokens."""
        self._caught_up = False

    @property
    def finish(self) -> Finish | None:
        return "cancelled" if self.cancelled else self._finish

    def is_ready(self, track: Track) -> bool:
        """Return whether the next step is `propose`. Otherwise it is `catch_up`."""
        return self._caught_up and self._version == track.version

    def catch_up(self, engine: Engine, track: Track) -> None:
        """Decode one batch of what the track lacks. After the last batch, choose a token."""
        first = not self.statistics.tokens
        with counting(self.statistics, track, prompt=first, recovering=not first):
            if self._version != track.version:
                kept = common_prefix(track.tokens, self.tokens)
                engine.assign(track, kept, self.tokens[kept:], prompt=first)
                if first and self._question:
                    track.checkpoints.note_question()
                self._version, self._caught_up = track.version, False
            if not engine.catch_up_a_batch(track):
                return
            self._finish_if_out_of_room(engine)
            if not self.finish:
                self._extend(engine, track, engine.logits(track)[None], [])

    def propose(self, engine: Engine, track: Track) -> list[int]:
        self._proposer = self._proposer or Proposer(engine, self._plan.drafter, self._plan.depth)
        return self._proposer.propose(track, self._room(engine) - 1)

    def accept(self, engine: Engine, track: Track, rows: Logits, draft: list[int], seconds: float) -> None:
        """Take tokens from the logits that verifying the draft gave, which took `seconds`."""
        assert self._proposer
        chosen = self._extend(engine, track, rows, draft)
        self._proposer.learn(track, chosen, seconds)
        self.statistics.drafted += len(draft)
        self.statistics.accepted += len(chosen) - 1

    def _extend(self, engine: Engine, track: Track, rows: Logits, draft: list[int]) -> list[int | None]:
        """Choose tokens until one differs from the draft, ends the text or is taken back. Return what was chosen."""
        self._version, length, version = None, len(self.tokens), track.version
        chosen: list[int | None] = []
        for token in accepting.accept(rows, draft, self._choose):
            went_back = self._take(token, rows[len(chosen)])
            chosen.append(token)
            self._finish_if_out_of_room(engine)
            if went_back or self.finish:
                break
        if track.version != version:
            raise ConcurrentUseError("a callback changed the sequence that was generating. Give it a fork instead.")
        track.cut(len(self.tokens))
        track.append(self.tokens[length:], verified=True)
        self._version, self._caught_up = track.version, True
        return chosen

    def _choose(self, row: Logits) -> int | None:
        ruled_out = self._backtracker.ruled_out(len(self.tokens) - self.start)
        if (token := self._chooser.choose(row, self.tokens, ruled_out)) is None and not ruled_out:
            raise ArgumentError("logit_bias, logits_hook and the grammar together rule out every token. Allow one.")
        return token

    def _take(self, token: int | None, row: Logits) -> bool:
        """Add a token to the text, and return whether the text then went back. None stands for a dead end."""
        if token is None:
            index = len(self.tokens) - self.start - 1
            if index < self.text.tokens_settled:
                self._finish = "rejected"
            else:
                self._go_back(index)
            return True
        if token in self._loaded.vocabulary.ends:
            self._finish = "end"
            return False
        self._write(token, row)
        try:
            objection = self._backtracker.objection()
        except BaseException:  # the token has not been judged, so it must not stay
            self._cut(len(self.tokens) - self.start - 1)
            raise
        if objection is not None:
            self._go_back(objection)
        elif self.text.stopped_by:
            self._finish = "stop"
        else:
            self.text.settle()
        return objection is not None

    def _go_back(self, index: int) -> None:
        if not self._backtracker.rule_out(self.tokens[self.start :], index):
            self._finish = "rejected"
        self._cut(index)

    def _cut(self, index: int) -> None:
        self.text.take_back(index)
        del self.tokens[self.start + index :], self.logprobs[index:]
        self.statistics.tokens = index

    def _write(self, token: int, row: Logits) -> None:
        vocabulary = self._loaded.vocabulary
        self.text.write(vocabulary.piece(token, special=token in self._visible) if vocabulary.has_text else b"")
        self.tokens.append(token)
        if self._plan.logprobs is not None:
            self.logprobs.append(logprobs.of(row, token, self._plan.logprobs))
        self.statistics.tokens = len(self.tokens) - self.start

    def _room(self, engine: Engine) -> int:
        return min(self.start + self._plan.max_tokens, engine.length) - len(self.tokens)

    def _finish_if_out_of_room(self, engine: Engine) -> None:
        if not self.finish and self._room(engine) <= 0:
            self._finish = "max_tokens" if len(self.tokens) == self.start + self._plan.max_tokens else "full"
