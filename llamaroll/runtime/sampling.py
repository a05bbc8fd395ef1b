"""Draws a token from logits."""

import numpy as np

from llamaroll.native.context import Logits
from llamaroll.runtime import arguments


class Sampler:
    def __init__(self, *, temperature: float, top_k: int, top_p: float, min_p: float, seed: int | None) -> None:
        self._temperature = arguments.real("temperature", temperature, 0, 1e6)
        self._top_k = arguments.whole("top_k", top_k, 0)
        self._top_p = arguments.real("top_p", top_p, 0, 1)
        self._min_p = arguments.real("min_p", min_p, 0, 1)
        self._random = np.random.default_rng(None if seed is None else arguments.whole("seed", seed, 0, 2**64))

    def __call__(self, logits: Logits) -> int:
        if not self._temperature:
            return int(logits.argmax())
        tokens = None
        if 0 < self._top_k < len(logits):
            tokens = np.sort(np.argpartition(logits, -self._top_k)[-self._top_k :])
        weights = (logits if tokens is None else logits[tokens]).astype(np.float64)
        with np.errstate(over="ignore"):  # these work in place, because a vocabulary can be large
            weights -= logits.max()
            weights /= self._temperature
            np.exp(weights, out=weights)
        least = self._min_p
        if self._top_p < 1:
            # The tokens below this floor weigh less than 1 - top_p together, so they need not be sorted.
            heavy = np.sort(weights[weights >= min(1, (1 - self._top_p) * weights.sum() / len(weights))])[::-1]
            last = np.searchsorted(heavy.cumsum(), self._top_p * weights.sum())
            least = max(least, heavy[min(last, len(heavy) - 1)])
        sums = (np.where(weights >= least, weights, 0) if least else weights).cumsum()
        index = np.searchsorted(sums, self._random.random() * sums[-1], side="right")
        return int(index if tokens is None else tokens[index])
