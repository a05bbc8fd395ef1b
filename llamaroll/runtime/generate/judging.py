"""Asks the caller's `ban`, `reject` and `verify` about a text, and finds how to mend one that breaks its schema."""

import re
from collections.abc import Callable

from llamaroll._errors import ArgumentError
from llamaroll.runtime import arguments
from llamaroll.runtime.generate import guide
from llamaroll.runtime.generate.options import CheckedOptions
from llamaroll.runtime.generate.schema import Complaint

_MOST_RESPACINGS = 8
"""After so many refusals of a value that was refused before, sampling keeps to the spacing that it has."""


class Verdicts:
    """Other tokens can spell a text that has been refused. The caller is not asked about it again."""

    def __init__(self, options: CheckedOptions) -> None:
        self._reject, self._verify = options.reject, options.verify
        self._rejected: dict[str, int] = {}
        self._refused: set[str] = set()
        self._json, self._greedy = options.schema is not None, options.draw.greedy
        self._unspaced: set[str] = set()

    @property
    def spacing_wastes_tries(self) -> bool:
        """Whether the text is JSON, and the tries would mostly differ in their white space.

        A value has countless spacings, so a likely one never runs out. A greedy search would try nothing else.
        """
        respacings = len(self._rejected) + len(self._refused) - len(self._unspaced)
        return self._json and (self._greedy or respacings >= _MOST_RESPACINGS)

    def rejected_at(self, text: str) -> int | None:
        """Return the position of the first character that `reject` takes back."""
        if not self._reject:
            return None
        if not (
            count := self._rejected.get(text) or arguments.whole("the result of reject", self._reject(text) or 0, 0)
        ):
            return None
        self._rejected[text] = count
        self._unspaced.add("".join(text.split()))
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
        self._unspaced.add("".join(text.split()))
        return True


def in_a_string(json: str) -> bool:
    return bool((json.count('"') - json.replace("\\\\", "").count('\\"')) % 2)


def mending(complaint: Complaint, before: str, after: str) -> str | None:
    """Return the grammar of any text that has a fitting value between the two texts, if the complaint tells of one."""
    if not (value := guide.rule_of_value(complaint.wanted)):
        return None
    ending = re.findall(r"^\s*(?:<[^<>]*>\n?|.?.?)", after)[0]  # This ends the value.
    if value.startswith("%"):
        return (
            f"start: {guide.literal(before)} value TEXT\nvalue: {value}\nTEXT: {guide.literal(ending)} {guide.ANYTHING}"
        )
    return f"start: TEXT\nTEXT: {guide.literal(before)} ({value}) {guide.literal(ending)} {guide.ANYTHING}"
