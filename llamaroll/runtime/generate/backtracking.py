"""Decides when a generation goes back to sample again, and remembers which tokens it has ruled out."""

from collections.abc import Collection

from llamaroll.runtime import arguments
from llamaroll.runtime.generate.options import CheckedOptions
from llamaroll.runtime.generate.text import Text

_PATIENCE = 256
"""A generation gives up after going back this often without getting further than it had been."""


class Backtracker:
    """Indices count the generated tokens."""

    def __init__(self, options: CheckedOptions, text: Text) -> None:
        self._reject, self._text = options.reject, text
        self._ruled_out: dict[int, set[int]] = {}
        self._furthest = self._setbacks = 0

    def ruled_out(self, index: int) -> Collection[int]:
        return self._ruled_out.get(index, ())

    def objection(self) -> int | None:
        """Return the index of the first token to take back, if the last one has made the text unacceptable."""
        position = self._text.banned_at()
        if position is None and self._reject and self._text.grew:
            text = self._text.written
            if count := arguments.whole("the result of reject", self._reject(text) or 0, 0):
                position = max(0, len(text) - count)
        return None if position is None else max(self._text.token_at(position), self._text.tokens_settled)

    def rule_out(self, tokens: Collection[int], index: int) -> bool:
        """Note that the text goes back to an index, where `tokens` may not come. Return whether to try again."""
        while self._ruled_out and next(reversed(self._ruled_out)) > index:
            self._ruled_out.popitem()
        self._ruled_out.setdefault(index, set()).update(tokens)
        self._setbacks = 1 if len(self._text.written) > self._furthest else self._setbacks + 1
        self._furthest = max(self._furthest, len(self._text.written))
        return self._setbacks < _PATIENCE
