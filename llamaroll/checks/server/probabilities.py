"""Compares what two servers report on the probabilities of one position."""

import math
from collections.abc import Mapping
from typing import Any

TOLERANCE = 3e-4
"""For a log-probability. docs/fuzzing.md gives the rounding noise that it was chosen from."""


def _log(entry: Mapping[str, Any]) -> float:
    """The server writes a value that is not a number as null."""
    value = entry.get("logprob", entry.get("prob"))
    if value is None:
        return math.inf
    return float(value) if "logprob" in entry else math.log(max(value, 1e-30))


def likeliest(entry: Mapping[str, Any]) -> dict[int, float]:
    return {each["id"]: _log(each) for each in entry.get("top_logprobs", entry.get("top_probs"))}


def distance(found: Mapping[str, Any], expected: Mapping[str, Any]) -> float:
    """The largest difference in log-probability between two reports on one position.

    Tokens that nearly tie may swap places, or swap in and out of the list. So the lists are compared rank by rank, and
    a token that only one of them has is compared with the last of the other.
    """
    ours, theirs = likeliest(found), likeliest(expected)
    if len(ours) != len(theirs):
        return math.inf
    gaps = [a - b for a, b in zip(ours.values(), theirs.values(), strict=True)]
    for one, other in ((ours, theirs), (theirs, ours)):
        gaps += [value - other.get(token, min(other.values())) for token, value in one.items()]
    if found["id"] == expected["id"]:
        gaps.append(_log(found) - _log(expected))
    elif found["id"] in ours:
        gaps.append(_log(found) - ours[found["id"]])
    return max(map(abs, gaps))
