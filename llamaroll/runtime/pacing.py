"""How many tokens to draft, from what drafts have cost and gained so far."""

_MEMORY = 0.85
"""What is left of the acceptance's past after each token. Copying and free text take turns within a few dozen."""
_SMOOTHING = 0.25
_HOPE = 0.1
"""What an untried depth is taken to cost per token, in plain tokens. It is low, so that the depth gets tried."""
_PROBING = 0.01
"""The share of the time that asking a drafter may take while its drafts do not pay."""
_LEAST_GAIN = 1.1
_DOUBT = 0.5
"""Rejections that are always assumed: in free text, a few right guesses in a row are mostly luck."""


def _blend(old: float | None, new: float) -> float:
    """A single slow round is more likely the machine's than the depth's."""
    return new if old is None else old + _SMOOTHING * (min(new, 1.5 * old) - old)


class Pacer:
    def __init__(self, costs: dict[int, float]) -> None:
        """`costs` are the seconds of a round by its depth. They outlive a text, so their context keeps them."""
        self._costs = costs
        self._drafting: float | None = None
        self._accepted, self._tried = 1.0, 2.0
        self._credit = 0.0

    def depth(self, most: int) -> int:
        if 0 not in self._costs:
            return 0
        plain, chance = self._costs[0], self._accepted / (self._tried + _DOUBT)
        best, best_rate, tokens, cost = 0, _LEAST_GAIN / plain, 1.0, plain
        for depth in range(1, most + 1):
            tokens += chance**depth
            cost = self._costs.get(depth, cost + _HOPE * plain)
            if (rate := tokens / (cost + depth * (self._drafting or 0))) > best_rate:
                best, best_rate = depth, rate
        return best

    @property
    def may_probe(self) -> bool:
        """Whether to ask for one token only to see if it would have been right."""
        return self._credit >= 0

    def drafted(self, count: int, seconds: float, *, probe: bool) -> None:
        if probe:
            self._credit -= seconds
        elif count:
            self._drafting = _blend(self._drafting, seconds / count)

    def verified(self, depth: int, seconds: float) -> None:
        self._costs[depth] = _blend(self._costs.get(depth), seconds)
        self._credit = min(self._credit, 0) + _PROBING * seconds

    def judged(self, accepted: int, offered: int) -> None:
        for right in [True] * accepted + [False] * (accepted < offered):
            self._accepted, self._tried = _MEMORY * self._accepted + right, _MEMORY * self._tried + 1
