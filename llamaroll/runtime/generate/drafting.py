"""Drafters guess the next tokens, so that the target can verify several in one batch."""

import weakref
from array import array
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, Protocol, runtime_checkable

from llamaroll._errors import ArgumentError, VocabularyError
from llamaroll.native.context import Logits
from llamaroll.native.mtp import ContextWithHead
from llamaroll.native.pace import Pace
from llamaroll.runtime import arguments
from llamaroll.runtime.generate.history import WIDTH, History, pack
from llamaroll.runtime.memory.engine import Engine
from llamaroll.runtime.memory.prompt_cache import PromptCache
from llamaroll.runtime.memory.sequence_state import SequenceState, common_prefix
from llamaroll.runtime.memory.weights import Weights
from llamaroll.runtime.wrapper import Wrapper, unwrap

MAX_DEPTH = 64
_DEFAULT_DEPTH = 8
_PROBE_SHARE = 0.01
"""The share of a round that asking a drafter may cost while its drafts do not pay."""
_HEAD_COST = 0.1
"""The share of a round that an MTP head takes for a token. It runs one layer, and the output matrix."""
_UNKNOWN_COST = 0.02
"""The share that a caller's own drafter is assumed to take."""


@runtime_checkable
class Drafter(Protocol):
    def draft(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        """Return up to `count` tokens that may follow `tokens`. A wrong guess costs time, but changes no text."""


class PromptLookup:
    """Finds the last few tokens earlier in the text, and drafts what followed them there."""

    def __init__(self, *, shortest: int = 2, longest: int = 6) -> None:
        self._shortest = arguments.whole("shortest", shortest, 1)
        self._longest = arguments.whole("longest", longest, self._shortest)

    def draft(self, tokens: Sequence[int], count: int) -> list[int]:
        text = tokens.packed if isinstance(tokens, History) else pack(tokens)
        for size in range(min(self._longest, len(tokens) - 1), self._shortest - 1, -1):
            wanted, at = text[-size * WIDTH :], len(text) - WIDTH
            while (at := text.rfind(wanted, 0, at)) > 0 and at % WIDTH:  # the match starts inside a token
                at += len(wanted) - 1
            if at >= 0:
                following = array("i", text[at + len(wanted) : at + len(wanted) + count * WIDTH]).tolist()
                return (following * count)[:count]  # if the match runs into the end, the text is repeating itself
        return []


class ModelDrafter:
    """Drafts greedy tokens in the prompt cache of a small model."""

    def __init__(self, cache: PromptCache) -> None:
        self._cache, self._weights = cache, cache.weights
        self._matching: weakref.WeakSet[Weights] = weakref.WeakSet()
        self.size = self._weights.native.size

    def require_vocabulary_of(self, target: Weights) -> None:
        if target is self._weights:
            raise ArgumentError("a model cannot draft for itself. Load it a second time.")
        if target not in self._matching:
            ours, theirs, size = self._weights.vocabulary, target.vocabulary, target.native.vocabulary
            tokens = range(size if ours.has_text else 0)
            alike = (self._weights.native.vocabulary, ours.has_text) == (size, theirs.has_text)
            if not alike or any(ours.piece(i, special=True) != theirs.piece(i, special=True) for i in tokens):
                raise VocabularyError("the draft model's vocabulary is not the target's. Use a drafter of its family.")
            self._matching.add(target)

    def draft(self, tokens: Sequence[int], count: int) -> list[int]:
        history = tokens if isinstance(tokens, History) else None
        if history is None:
            tokens = arguments.tokens(tokens, self._weights.native.vocabulary)
        count = min(arguments.whole("count", count, 0), self._weights.trained_length - len(tokens))
        if count <= 0 or not tokens:
            return []
        with self._cache.lane(tokens, len(tokens) + count, history) as (engine, sequence):
            version, known = history.drafted_in if history else (None, 0)
            kept = known if version == sequence.version else 0
            kept += common_prefix(sequence.tokens[kept:], tokens[kept:])
            engine.replace({sequence: (kept, list(tokens[kept:]))}, prompts=len(tokens) - kept > MAX_DEPTH)
            draft = [int(engine.logits(sequence).argmax())]
            if count > 1:
                engine.checkpoint_for_draft(sequence, count - 1, stepwise=True)
            while len(draft) < count:
                engine.replace({sequence: (len(sequence.tokens), draft[-1:])})
                draft.append(int(engine.logits(sequence).argmax()))
            if history:
                history.drafted_in = sequence.version, len(tokens)
            return draft


def accept(rows: Logits, draft: list[int], choose: Callable[[Logits], int | None]) -> Iterator[int | None]:
    """Yield the accepted part of a draft, and one token more. `rows` has the logits for each of those positions.

    Every token is drawn from the target alone, and only when it is asked for. The draft only decides how many rows
    there are to draw from, so it changes neither the distribution nor the random numbers that are used.
    `choose` gives None where no token is allowed.
    """
    for row, guess in zip(rows, [*draft, None], strict=True):
        yield (token := choose(row))
        if token is None or token != guess:
            return


def _cost_of(drafter: Drafter | Literal["mtp"] | None, engine: Engine) -> float:
    """Return the share of a plain round that drafting one token takes. A round mostly reads the weights."""
    if isinstance(drafter, Wrapper):  # it is a DraftModel
        return float(unwrap(drafter).size / engine.native.model.size)
    return _HEAD_COST if isinstance(drafter, str) else 0 if isinstance(drafter, PromptLookup) else _UNKNOWN_COST


class Proposer:
    """Asks a drafter for drafts, at the depth that pays. Each call of `propose` is followed by one of `learn`."""

    def __init__(self, engine: Engine, drafter: Drafter | Literal["mtp"] | None, depth: int | None) -> None:
        self._drafter, self._depth, model = drafter, depth, engine.native.model
        window, self._cost = engine.native.window if model.recurrent else MAX_DEPTH, _cost_of(drafter, engine)
        self._pace, self._credit = Pace(model, drafting=self._cost, window=window), 0.0
        self._window, self._vocabulary_size = engine.native.window or _DEFAULT_DEPTH, model.vocabulary
        self._history = History()
        self._guess: list[int] = []
        self._probing = False

    def propose(self, sequence: SequenceState, limit: int) -> list[int]:
        """Return a draft of at most `limit` tokens to follow the sequence's."""
        self._guess = []
        if self._drafter is None:
            return []
        depth = self._pace.depth(min(limit, self._window)) if self._depth is None else min(limit, self._depth)
        self._probing = not depth and self._depth is None and self._probes()
        if depth or self._probing:
            if isinstance(self._drafter, str):
                assert isinstance(sequence.slot.native, ContextWithHead)
                offered: Sequence[int] = sequence.slot.native.draft(
                    sequence.slot.id, len(sequence.tokens) - 1, sequence.tokens[-1]
                )
            elif isinstance(self._drafter, PromptLookup | Wrapper):
                self._history.follow(sequence)
                offered = self._drafter.draft(self._history, depth or 1)
            else:
                offered = self._drafter.draft(tuple(sequence.tokens), depth or 1)
            self._guess = arguments.tokens(offered, self._vocabulary_size)[: depth or 1]
        return self._guess[:depth]

    def _probes(self) -> bool:
        """Return whether a round without a draft asks for one token all the same, to see if it would be right."""
        self._credit = min(self._credit, 0) + _PROBE_SHARE
        if due := self._credit >= 0:
            self._credit -= self._cost
        return due

    def learn(self, sequence: SequenceState, chosen: list[int | None]) -> None:
        """Note the tokens that the target chose in this round."""
        if isinstance(sequence.slot.native, ContextWithHead) and self._guess:
            sequence.slot.native.accept(sequence.slot.id, len(chosen) - 1)
        accepted = int(chosen[:1] == self._guess) if self._probing else len(chosen) - 1
        self._pace.judged(accepted, len(self._guess))
