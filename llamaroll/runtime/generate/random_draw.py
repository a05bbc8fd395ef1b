"""Draws a token from logits, with a temperature and the limits `top_k`, `top_p` and `min_p`.

A draw lines up the tokens' weights in the order of their ids, and one random number picks a point on that line. So
rounding in the logits seldom changes the token. Without `top_k`, llama.cpp's samplers take several times as long.
"""

import numpy as np
from numpy.typing import NDArray

from llamaroll.native.context import Logits
from llamaroll.runtime import arguments
from llamaroll.runtime.generate.logprobs import log_sum

Odds = NDArray[np.float64]
"""Logarithms of probabilities."""
LAST_RESORT = -1e4
"""This is added to the weight of a token that may come only when all the others have been ruled out."""
_BLOCK = 256
"""A running sum over a whole vocabulary is slow, so a draw first picks a block of this many tokens."""
_LOWEST_TEMPERATURE = 1e-30
"""float32 cannot hold a much lower temperature."""


def _locate(point: float, weights: Logits) -> tuple[int, float]:
    """Return which weight covers a point from 0 to 1, and where in that weight the point lies, also from 0 to 1."""
    ends = weights.cumsum(dtype=np.float64)
    at = min(point * ends[-1], np.nextafter(ends[-1], 0))
    index = int(ends.searchsorted(at, side="right"))
    start = ends[index - 1] if index else 0
    return index, (at - start) / (ends[index] - start)


class RandomDraw:
    def __init__(self, *, temperature: float, top_k: int, top_p: float, min_p: float, seed: int | None) -> None:
        self._temperature = arguments.real("temperature", temperature, 0, 1e6)
        self._greedy = not self._temperature
        self._top_k = arguments.whole("top_k", top_k, 0)
        self._top_p = arguments.real("top_p", top_p, 0, 1)
        self._min_p = arguments.real("min_p", min_p, 0, 1)
        self._random = np.random.default_rng(None if seed is None else arguments.whole("seed", seed, 0, 2**64))

    def __call__(self, logits: Logits) -> int:
        if self._greedy or not np.isfinite(peak := logits.max()):
            return int(logits.argmax())
        if (tokens := self._likeliest(logits)) is not None:
            return int(tokens[self._draw(logits[tokens] - peak)])
        return self._draw(logits - peak)

    def weights(self, logits: Logits) -> Odds:
        """Return how likely a draw is to give each token. For a greedy draw, they are the model's own odds."""
        weights: Odds = (logits.astype(np.float64) - logits.max()) / max(self._temperature or 1, _LOWEST_TEMPERATURE)
        if not self._greedy:
            tokens = np.arange(len(logits)) if (found := self._likeliest(logits)) is None else found
            shares = np.exp(weights[tokens]).astype(np.float32)
            outside = np.ones(len(logits), bool)
            outside[tokens[shares >= self._least_weight(shares)]] = False
            weights[outside] += LAST_RESORT
        return weights - log_sum(weights)

    def among(self, weights: Odds) -> int:
        """Return an index by its weight alone, or the heaviest if the draws are greedy."""
        return int(weights.argmax()) if self._greedy else self._pick(np.exp(weights - weights.max()).astype(np.float32))

    def _likeliest(self, logits: Logits) -> NDArray[np.intp] | None:
        """Return the tokens that `top_k` allows, unless it allows all."""
        if not 0 < self._top_k < len(logits):
            return None
        tokens = np.flatnonzero(logits >= np.partition(logits, -self._top_k)[-self._top_k])
        return np.sort(tokens[np.argpartition(logits[tokens], -self._top_k)[-self._top_k :]])  # this breaks a tie

    def _draw(self, logits: Logits) -> int:
        """Return an index into `logits`, whose highest is 0. They are overwritten."""
        with np.errstate(over="ignore"):
            logits /= max(self._temperature, _LOWEST_TEMPERATURE)
        weights = np.exp(logits, out=logits)
        if self._top_p == 1 and not self._min_p:
            return self._pick(weights)
        allowed = np.flatnonzero(weights >= self._least_weight(weights))
        return int(allowed[self._pick(weights[allowed])])

    def _least_weight(self, weights: Logits) -> float:
        """Return the least weight that `top_p` and `min_p` allow. The likeliest token weighs 1."""
        if self._top_p == 1:
            return self._min_p
        total = float(weights.sum())
        # All the tokens below this weigh less together than `top_p` leaves out, so they need no sorting.
        floor = min(1, (1 - self._top_p) * total / len(weights))
        ordered = np.sort(weights[weights >= max(floor, self._min_p)])[::-1]
        last = int(ordered.cumsum(dtype=np.float64).searchsorted(self._top_p * total))
        return float(ordered[min(last, len(ordered) - 1)])

    def _pick(self, weights: Logits) -> int:
        block, point = _locate(self._random.random(), np.add.reduceat(weights, np.arange(0, len(weights), _BLOCK)))
        return block * _BLOCK + _locate(point, weights[block * _BLOCK :][:_BLOCK])[0]
