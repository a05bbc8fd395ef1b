"""Draws a token from logits.

A draw lines up the tokens' float64 weights in the order of their ids, and one random number picks a point on that
line. Doing so for a whole vocabulary is slow, so a draw first tries float32 weights. It keeps their answer only if
their rounding cannot have changed it, so a seed gives the same token either way.
"""

import math

import numpy as np
from numpy.typing import NDArray

from llamaroll.native.context import Logits
from llamaroll.runtime import arguments

_Weights = NDArray[np.float64]

_MARGIN = 1e-5
"""Twice the error of a sum of float32 weights, as a share of the total. A weight e^x is off by 2e-7 |x| + 3e-7 of
itself, |x| averages at most 14 over a million tokens, and adding up a block loses 1.2e-6."""
_BLOCK = 256
_FLOAT32_TEMPERATURE = 1e-30
"""float32 cannot hold a much lower temperature."""


def _likeliest(logits: Logits, count: int) -> NDArray[np.intp]:
    """Return the `count` likeliest tokens, in the order of their ids."""
    tokens = np.flatnonzero(logits >= np.partition(logits, -count)[-count])
    return tokens if len(tokens) == count else np.sort(np.argpartition(logits, -count)[-count:])  # this breaks a tie


def _index_at(point: float, weights: _Weights, least: float) -> int:
    """Return which weight covers a point from 0 to 1, among those that are at least `least`."""
    sums = (np.where(weights >= least, weights, 0) if least else weights).cumsum()
    return int(sums.searchsorted(point * sums[-1], side="right"))


class RandomDraw:
    def __init__(self, *, temperature: float, top_k: int, top_p: float, min_p: float, seed: int | None) -> None:
        self._temperature = arguments.real("temperature", temperature, 0, 1e6)
        self._top_k = arguments.whole("top_k", top_k, 0)
        self._top_p = arguments.real("top_p", top_p, 0, 1)
        self._min_p = arguments.real("min_p", min_p, 0, 1)
        self._random = np.random.default_rng(None if seed is None else arguments.whole("seed", seed, 0, 2**64))

    def __call__(self, logits: Logits) -> int:
        if not self._temperature:
            return int(logits.argmax())
        point, token = self._random.random(), None
        with np.errstate(over="ignore"):
            if 0 < self._top_k < len(logits):
                tokens = _likeliest(logits, self._top_k)
                return int(tokens[self._draw(logits[tokens], point)])
            if self._temperature >= _FLOAT32_TEMPERATURE:
                limited = self._top_p < 1 or self._min_p
                token = self._draw_from_heavy(logits, point) if limited else self._draw_roughly(logits, point)
            return self._draw(logits, point) if token is None else token

    def _weigh(self, logits: NDArray[np.floating]) -> None:
        """Turn logits into weights in place. The likeliest token weighs 1."""
        logits -= logits.max()
        logits /= self._temperature
        np.exp(logits, out=logits)

    def _floor(self, total: float, count: int) -> float:
        """Return a weight such that all the lighter tokens together weigh less than `top_p` leaves out."""
        return min(1, (1 - self._top_p) * total / count)

    def _least_weights(self, weights: _Weights, totals: list[float]) -> set[float]:
        """Return the least weight that `top_p` and `min_p` allow, for each guess at the weight of all tokens."""
        if self._top_p == 1:
            return {self._min_p}
        ordered = np.sort(weights)[::-1]
        lasts = ordered.cumsum().searchsorted([self._top_p * total for total in totals])
        return {max(self._min_p, ordered[min(last, len(ordered) - 1)]) for last in lasts}

    def _draw(self, logits: Logits, point: float) -> int:
        self._weigh(weights := logits.astype(np.float64))
        least = self._min_p
        if self._top_p < 1:
            total = weights.sum()
            [least] = self._least_weights(weights[weights >= self._floor(total, len(weights))], [total])
        return _index_at(point, weights, least)

    def _draw_from_heavy(self, logits: Logits, point: float) -> int | None:
        """Draw from the few tokens that `top_p` and `min_p` may allow. Return None if rounding leaves a doubt."""
        total = 0.0
        if self._top_p < 1:
            self._weigh(rough := logits.copy())
            total = float(rough.sum())
        floor = max(self._min_p, self._floor(total, len(logits)))
        tokens = np.flatnonzero(logits >= float(logits.max()) + self._temperature * (math.log(floor) - 0.01))
        if not len(tokens):  # the logits are not numbers
            return None
        self._weigh(weights := logits[tokens].astype(np.float64))
        least, *others = self._least_weights(weights, [total * (1 - _MARGIN), total * (1 + _MARGIN)])
        return None if others else int(tokens[_index_at(point, weights, least)])

    def _draw_roughly(self, logits: Logits, point: float) -> int | None:
        """Find the block that covers the point, and then the token. Return None if rounding leaves a doubt."""
        self._weigh(rough := logits.copy())
        blocks = np.add.reduceat(rough, np.arange(0, len(rough), _BLOCK)).cumsum(dtype=np.float64)
        low, high = (point - _MARGIN) * blocks[-1], (point + _MARGIN) * blocks[-1]
        block = int(blocks.searchsorted(low))
        sums = rough[block * _BLOCK :][:_BLOCK].cumsum(dtype=np.float64) + (blocks[block - 1] if block else 0)
        first, last = sums.searchsorted([low, high])
        return block * _BLOCK + int(first) if first == last < len(sums) else None
