"""Drafters guess the next tokens, so that the target can verify several in one batch."""

from array import array
from collections.abc import Sequence
from typing import Protocol, runtime_checkable

from llamaroll.runtime import arguments


@runtime_checkable
class Drafter(Protocol):
    def draft(self, tokens: Sequence[int], count: int) -> Sequence[int]:
        """Return up to `count` tokens that may follow `tokens`. A wrong guess costs time, but changes no text."""


class PromptLookup:
    """Finds the last few tokens earlier in the text, and drafts what followed them there."""

    def __init__(self, *, shortest: int = 2, longest: int = 6) -> None:
        self._shortest = arguments.whole("shortest", shortest, 1)
        self._longest = arguments.whole("longest", longest, self._shortest)

    def draft(self, tokens: Sequence[int], count: int) -> list[int]:
        packed = array("i", tokens)
        text, width = packed.tobytes(), packed.itemsize
        for size in range(min(self._longest, len(tokens) - 1), self._shortest - 1, -1):
            wanted, at = text[-size * width :], len(text) - width
            while (at := text.rfind(wanted, 0, at)) > 0 and at % width:  # the match starts inside a token
                at += len(wanted) - 1
            if at >= 0:
                following = packed[at // width + size :][:count].tolist()
                return (following * count)[:count]  # if the match runs into the end, the text is repeating itself
        return []
