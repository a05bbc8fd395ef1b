"""Log-probabilities of tokens."""

from dataclasses import dataclass

import numpy as np

from llamaroll.native.context import Logits

MAX_TOP = 1000


@dataclass(frozen=True)
class Logprob:
    """How likely the model found a token, before the temperature or any other option changed the odds."""

    token: int
    logprob: float
    top: dict[int, float]
    """The likeliest tokens at this position and their log-probabilities, likeliest first."""


def of(logits: Logits, token: int, top: int) -> Logprob:
    peak = logits.max()
    total = float(peak) + float(np.log(np.exp(logits - peak).sum(dtype=np.float64)))
    best = np.argpartition(logits, -min(top, len(logits)))[-top:].tolist() if top else []
    best.sort(key=lambda each: -logits[each])
    return Logprob(token, float(logits[token]) - total, {each: float(logits[each]) - total for each in best})
