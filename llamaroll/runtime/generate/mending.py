"""Finds how to go on after a text has broken its schema. The drop-in uses this too.

If a grammar can describe the right values, it guides the next try. Otherwise only the faulty value is ruled out.
"""

import functools
import re
from collections.abc import Callable
from typing import NamedTuple

from llamaroll.runtime.generate import guide
from llamaroll.runtime.generate.guide import Guide
from llamaroll.runtime.generate.schema import Complaint, SchemaError
from llamaroll.runtime.generate.text import Text

_MOST_TRIES = 32
_PATIENT_TRIES = 8
"""After these, the strict rules hold everywhere. They also cut a number that is right but has an exponent."""
_DIGITS = "-+.0123456789eE"
_HOPEFUL = re.compile(r"[^\d]*(\d{0,2}(\.\d{0,20})?\Z|[\d.]+[eE][-+]?\d{0,3}(?!\d))")
"""A number that has an exponent, or may yet get one."""


class _Refused(NamedTuple):
    before: str
    value: re.Pattern[str]
    """It matches the value and what ends it."""
    bare: bool
    """Whether the value has no quotes or tags around it, so that white space before it means nothing."""


class Mender:
    """Indices count the tokens of the text, and `start` is the position of the first among all the tokens."""

    def __init__(self, text: Text, start: int, guide_from: Callable[[str, int], Guide], strict: str) -> None:
        """`guide_from` makes a guide from a grammar and an index. `strict` is the grammar with all bounds, if any."""
        self._text, self._start, self._guide_from = text, start, guide_from
        self._strict = guide_from(strict, 0) if strict else None
        self._tight: set[str] = set()
        """After these texts, a number has to follow the strict rules."""
        self._refused: list[_Refused] = []
        self.complaints: list[Complaint] = []
        if self._strict:
            self._strict.applies = functools.partial(_is_tight, text, self._tight, self.complaints)

    def take_back(self, index: int) -> None:
        if self._strict:
            self._strict.take_back(self._start + index)

    def is_safe(self, tokens: list[int]) -> bool:
        """Return whether the numbers so far are sure to be right."""
        return self._strict is None or self._strict.follows(tokens) == len(tokens)

    def guide_for_a_number(self, tokens: list[int]) -> Guide | None:
        """Return the strict guide if a number has left it, and no exponent can excuse that."""
        if self.is_safe(tokens) or _HOPEFUL.match(self._text.written, len(before := self._before_the_break(tokens))):
            return None
        self._tight.add(before)
        return self._strict

    def _before_the_break(self, tokens: list[int]) -> str:
        """Return the text before the number at which the strict guide stops."""
        assert self._strict
        index = self._strict.follows(tokens) - self._start
        stop = self._text.start_of(index) if index < len(tokens) - self._start else None
        return self._text.written[:stop].rstrip(_DIGITS)

    def place_of(self, complaint: Complaint) -> range | None:
        """Note a complaint, and return which value to replace, or None to give up. Each try takes another place."""
        self.complaints.append(complaint)
        count = len(self.complaints)
        return complaint.places[-count % len(complaint.places)] if count <= _MOST_TRIES else None

    def error(self) -> SchemaError:
        cause = self.complaints[-1].message
        return SchemaError(f"the model's text does not fit its schema ({cause}). Describe the schema in the prompt.")

    def guide_for(self, place: range, tokens: list[int], floor: int, lead: str = "") -> Guide | None:
        """Return a guide that the text breaks, but not before `floor`. `lead` is the prompt's text in that token."""
        index, written = self._text.token_before(place.start), self._text.written
        before = lead + written[self._text.start_of(index) : place.start]
        lark = _with_a_fitting_value(self.complaints[-1], before, written[place.stop :])
        guides = [self._guide_from(lark, index)] if lark else []
        if self._strict and len(self.complaints) > _PATIENT_TRIES:
            guides.insert(0, self._strict)
        elif self._strict and self._strict.follows(tokens) >= self._start + index:
            self._tight.add(self._before_the_break(tokens))
            guides.append(self._strict)
        usable = (each for each in guides if self._start + floor <= each.follows(tokens))
        return next((each for each in usable if not each.is_complete(tokens)), None)

    def refuse(self, place: range) -> None:
        """Remember a value, so that `repeated` knows it after the same text."""
        written = self._text.written
        if closing := re.match(r'"|\n?<', written[place.stop :]):
            pattern = re.escape(written[place.start : place.stop] + closing[0])
        else:  # An empty place stands for a value that was not found.
            pattern = re.escape(written[place.start : place.stop if place else None]) + r"[^-+.\deE]"
        self._refused.append(_Refused(written[: place.start], re.compile(pattern), not closing))

    @property
    def before_a_bare_value(self) -> bool:
        """Whether the text ends where such a value was refused. After more white space, it could come again."""
        return any(each.bare and each.before == self._text.written for each in self._refused)

    def repeated(self) -> re.Match[str] | None:
        """Return a refused value that the text has, with what ends it."""
        written = self._text.written
        found = (
            each.value.match(written, len(each.before)) for each in self._refused if written.startswith(each.before)
        )
        return next(filter(None, found), None)


def _is_tight(text: Text, tight: set[str], complaints: list[Complaint]) -> bool:
    return len(complaints) > _PATIENT_TRIES or text.written.rstrip(_DIGITS) in tight


def _with_a_fitting_value(complaint: Complaint, before: str, after: str) -> str | None:
    """Return the grammar of any text that has a fitting value between the two texts, if the complaint tells of one."""
    if not (value := guide.rule_of_value(complaint.wanted)):
        return None
    if value.startswith("%"):
        return f"start: {guide.literal(before)} value TEXT?\nvalue: {value}\nTEXT: /[^-+.0-9eE]/ {guide.ANYTHING}"
    ending = re.findall(r"^\s*(?:<[^<>]*>\n?|.?.?)", after)[0]  # This ends the string.
    return f"start: TEXT\nTEXT: {guide.literal(before)} ({value}) {guide.literal(ending)} {guide.ANYTHING}"
