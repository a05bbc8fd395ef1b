"""Paired timing. A machine's speed drifts, so the rivals take turns, and each turn gives a ratio."""

import time
from collections.abc import Callable, Mapping, Sequence

import numpy as np

LEAST_TURNS = 5
_SETTLE = 0.02
"""Seconds for the threads of the last turn to stop spinning."""


def paired(turns: Mapping[str, Callable[[], float]], *, seconds: float, parts: int = 1) -> dict[str, list[float]]:
    """Call the functions in turn, for about `seconds` each, and return the times that each one reported.

    A time is the mean of `parts` calls. The order rotates, so that none always runs on the caches that the same other
    one left. A first turn only warms up.
    """
    for name in [*turns] * parts:
        turns[name]()
    times: dict[str, list[float]] = {name: [] for name in turns}
    names, calls, spent = list(turns), 0, 0.0
    while calls < LEAST_TURNS * parts or calls % parts or spent < seconds * len(names):
        for name in names:
            time.sleep(_SETTLE)
            started = time.perf_counter()
            times[name].append(turns[name]())
            spent += time.perf_counter() - started
        calls += 1
        names = names[1:] + names[:1] if calls % 2 else names[::-1]
    return {name: np.reshape(own, (-1, parts)).mean(axis=1).tolist() for name, own in times.items()}


def ratio(times: Sequence[float], over: Sequence[float]) -> tuple[float, tuple[float, float]]:
    """Returns the median of the turns' ratios, and their quartiles."""
    low, middle, high = map(float, np.percentile(np.divide(times, over), [25, 50, 75]))
    return middle, (low, high)
