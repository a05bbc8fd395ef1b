"""Asks the caller's `reject` and `verify` about a text."""

from collections.abc import Callable

from llamaroll._errors import ArgumentError
from llamaroll.runtime import arguments
from llamaroll.runtime.generate.options import CheckedOptions


class Verdicts:
    """Other tokens can spell a text that has been refused. The caller is not asked about it again."""

    def __init__(self, options: CheckedOptions) -> None:
        self._reject, self._verify = options.reject, options.verify
        self._rejected: dict[str, int] = {}
        self._refused: set[str] = set()

    def rejected_at(self, text: str) -> int | None:
        """Return the position of the first character that `reject` takes back."""
        if not self._reject:
            return None
        if not (
            count := self._rejected.get(text) or arguments.whole("the result of reject", self._reject(text) or 0, 0)
        ):
            return None
        self._rejected[text] = count
        return max(0, len(text) - count)

    def refuses(self, answer: Callable[[], str]) -> bool:
        if not self._verify:
            return False
        if (text := answer()) not in self._refused:
            if (verdict := self._verify(text)) is None:
                raise ArgumentError("verify returned None. Return True for a good text, and False for another try.")
            if verdict:
                return False
        self._refused.add(text)
        return True
