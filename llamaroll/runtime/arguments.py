"""Checks of callers' arguments, so that no invalid value reaches C."""

import json
import numbers
import operator
from collections.abc import Iterable, Mapping
from typing import Any

from llamaroll._errors import ArgumentError, TokenError

_INT32_MAX = 2**31 - 1
MAX_NESTING = 100
"""Parsers and validators recurse through JSON's objects and arrays, and llguidance's stops at 128."""


def whole(name: str, value: int, low: int, high: int = _INT32_MAX) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or not low <= value <= high:
        span = f"from {low} to {high}" if high < _INT32_MAX else f"of {low} or more"
        raise ArgumentError(f"{name} is {value!r}. Pass a whole number {span}.")
    return int(value)


def real(name: str, value: float, low: float, high: float) -> float:
    if not isinstance(value, numbers.Real) or not low <= float(value) <= high:
        raise ArgumentError(f"{name} is {value!r}. Pass a number from {low:g} to {high:g}.")
    return float(value)


def tokens(values: Iterable[int], vocabulary: int) -> list[int]:
    try:
        if isinstance(values, str | bytes):
            raise TypeError
        found = list(map(operator.index, values))
    except TypeError:
        raise TokenError("tokens are a list of whole numbers. For text, call the model's tokenize first.") from None
    if found and not 0 <= min(found) <= max(found) < vocabulary:
        bad = next(token for token in found if not 0 <= token < vocabulary)
        raise TokenError(f"token {bad} is outside the vocabulary. Tokens go from 0 to {vocabulary - 1}.")
    return found


def strings(name: str, value: str | Iterable[str]) -> list[str]:
    found = list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]
    if not all(isinstance(each, str) and each for each in found):
        raise ArgumentError(f"{name} takes strings that are not empty.")
    return found


def require_shallow(name: str, value: object) -> None:
    level = [value]
    for _ in range(MAX_NESTING + 1):
        containers = {id(each): each for each in level if isinstance(each, Mapping | list | tuple)}.values()
        if not containers:
            return
        level = [part for each in containers for part in (each.values() if isinstance(each, Mapping) else each)]
    raise ArgumentError(f"{name} is nested more than {MAX_NESTING} levels deep. Make it flatter.")


def json_object(name: str, value: object) -> dict[str, Any]:
    """Return a copy that is made of plain JSON values."""
    if not isinstance(value, Mapping):
        raise ArgumentError(f"{name} is a {type(value).__name__}. Pass a dict.")
    require_shallow(name, value)
    try:
        return dict(json.loads(json.dumps(dict(value), allow_nan=False)))
    except (TypeError, ValueError) as error:
        raise ArgumentError(f"{name} cannot be written as JSON ({error}).") from None
