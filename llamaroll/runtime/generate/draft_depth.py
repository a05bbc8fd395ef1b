"""Chooses how many tokens to draft, from how many guesses have been right so far.

Only counts go into this, and never times. The sizes of the batches round the logits, and a seed has to give one text.
"""

from typing import NamedTuple


class Costs(NamedTuple):
    """Shares of a round without a draft. The values are those of llama-server's server-draft-pacer.cpp."""

    token: float
    checkpoint: float


ON_CPU, ON_GPU, MIXTURE_ON_GPU = Costs(0.2, 0.15), Costs(0.015, 1.4), Costs(0.07, 1.3)
_KEPT_AT_A_REJECTION = 0.5
"""How much of the record of guesses survives a wrong one. A text can change from copied to free at any token."""
_PROBE_SHARE = 0.01
"""The share of a round that asking a drafter may cost while its drafts do not pay."""
_MIN_SPEEDUP = 1.1
_PRIOR_REJECTIONS = 0.5
"""This many rejections are always assumed, because a few right guesses in a row in free text are mostly luck."""


class Pacer:
    def __init__(self, costs: Costs, *, drafting: float, window: int) -> None:
        """`drafting` is the cost of making one token. A draft that is longer than `window` needs a checkpoint."""
        (self._verifying, self._checkpoint), self._drafting, self._window = costs, drafting, window
        self._right, self._wrong = 1.0, 0.5
        self._credit = 0.0

    def depth(self, most: int) -> int:
        best, best_rate, tokens, chance = 0, _MIN_SPEEDUP, 1.0, 1.0
        for depth in range(1, most + 1):
            right = self._right + depth - 1  # Each guess that is right makes the next one more likely.
            chance *= right / (right + self._wrong + _PRIOR_REJECTIONS)
            tokens += chance
            cost = 1 + depth * (self._verifying + self._drafting)
            if depth > self._window:  # The right part of a draft that fails is then decoded again.
                cost += self._checkpoint * (2 - chance) + self._verifying * (tokens - 1 - depth * chance)
            if tokens / cost > best_rate:
                best, best_rate = depth, tokens / cost
        return best

    def probes(self) -> bool:
        """Return whether a round without a draft asks for one token all the same, to see if it would be right."""
        self._credit = min(self._credit, 0) + _PROBE_SHARE
        if due := self._credit >= 0:
            self._credit -= self._drafting
        return due

    def judged(self, accepted: int, offered: int) -> None:
        self._right += accepted
        if accepted < offered:
            self._right *= _KEPT_AT_A_REJECTION
            self._wrong = _KEPT_AT_A_REJECTION * self._wrong + 1
