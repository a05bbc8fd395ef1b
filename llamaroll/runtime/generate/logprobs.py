"""Log-probabilities of tokens."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaroll.native.context import Logits

MAX_TOP = 1000


@dataclass(frozen=True)
class Logprob:
    """How likely the model found a token, before the temperature or any other option changed the odds."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at this position and their log-probabilities, likeliest first."""


def log_sum(logits: NDArray[np.floating[Any]]) -> float:
    """Return the logarithm of the sum of the exponentials."""
    if (peak := logits.max()) == -np.inf:
        return -np.inf
    return float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))


def of(logits: Logits, tokens: Iterable[int], top: int) -> list[Logprob]:
    """Return the odds of several tokens at one position."""
    total = log_sum(logits)
    best = np.argpartition(logits, -min(top, len(logits)))[-top:].tolist() if top else []
    best.sort(key=lambda each: -logits[each])
    likeliest = {each: float(logits[each]) - total for each in best}
    return [Logprob(token, float(logits[token]) - total, dict(likeliest)) for token in tokens]
