"""Chooses how many tokens to draft, from what drafts have cost and gained so far."""

_KEPT_AT_A_REJECTION = 0.5
"""How much of the record of guesses survives a wrong one. A text can change from copied to free at any token."""
_SMOOTHING = 0.25
_UNTRIED_COST = 0.1
"""The assumed cost of one more draft token, as a share of a plain round. It is low, so that new depths get tried."""
_PROBE_SHARE = 0.01
"""The share of the time that asking a drafter may take while its drafts do not pay."""
_MIN_SPEEDUP = 1.1
_PRIOR_REJECTIONS = 0.5
"""This many rejections are always assumed, because a few right guesses in a row in free text are mostly luck."""


def _blend(old: float | None, new: float) -> float:
    """Update a moving average. A rise is capped, because one slow round usually means that the machine was busy."""
    return new if old is None else old + _SMOOTHING * (min(new, 1.5 * old) - old)


class Pacer:
    def __init__(self, costs: dict[int, float]) -> None:
        """`costs` maps a depth to the seconds of a round. The context keeps it from one generation to the next."""
        self._costs = costs
        self._drafting: float | None = None
        self._right, self._wrong = 1.0, 0.5
        self._credit = 0.0

    def depth(self, most: int) -> int:
        if 0 not in self._costs:
            return 0
        plain, chance = self._costs[0], 1.0
        best, best_rate, tokens, cost = 0, _MIN_SPEEDUP / plain, 1.0, plain
        for depth in range(1, most + 1):
            right = self._right + depth - 1  # Each guess that is right makes the next one more likely.
            chance *= right / (right + self._wrong + _PRIOR_REJECTIONS)
            tokens += chance
            cost = self._costs.get(depth, cost + _UNTRIED_COST * plain)
            if (rate := tokens / (cost + depth * (self._drafting or 0))) > best_rate:
                best, best_rate = depth, rate
        return best

    @property
    def may_probe(self) -> bool:
        """Whether there is time to ask the drafter for one token, only to see if it would have been right."""
        return self._credit >= 0

    def drafted(self, count: int, seconds: float, *, probe: bool) -> None:
        if probe:
            self._credit -= seconds
        elif count:
            self._drafting = _blend(self._drafting, seconds / count)

    def verified(self, depth: int, seconds: float) -> None:
        self._costs[depth] = _blend(self._costs.get(depth), seconds)
        self._credit = min(self._credit, 0) + _PROBE_SHARE * seconds

    def judged(self, accepted: int, offered: int) -> None:
        self._right += accepted
        if accepted < offered:
            self._right *= _KEPT_AT_A_REJECTION
            self._wrong = _KEPT_AT_A_REJECTION * self._wrong + 1
