"""Turns the bytes of generated tokens into text, and ends it at a stop string."""

import bisect
import codecs
import itertools
from collections.abc import Sequence


def _find(strings: Sequence[str], text: str, new: int) -> tuple[int, str] | None:
    """Return the first of the strings that reaches past the position `new`, and where it begins."""
    found = ((text.find(each, max(0, new - len(each) + 1)), each) for each in strings)
    return min((match for match in found if match[0] >= 0), default=None)


def _unfinished(strings: Sequence[str], text: str) -> int:
    """Return where the text ends in the beginning of one of the strings, or else the text's length."""
    sizes = (size for each in strings for size in range(1, len(each)) if text.endswith(each[:size]))
    return len(text) - max(sizes, default=0)


class Text:
    """The text of one generation. It holds back an incomplete character, and what may begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self._stops = stops
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._written, self._shown = "", 0
        self._starts: list[int] = []
        """Where each token's text begins."""
        self.stopped_by: str | None = None

    def write(self, data: bytes) -> None:
        """Append the bytes of one token."""
        self._starts.append(len(self._written))
        self._written += self._decoder.decode(data)
        if stop := _find(self._stops, self._written, self._starts[-1]):
            self._written, self.stopped_by = self._written[: stop[0]], stop[1]

    def show(self, *, final: bool) -> str:
        """Return the text that has become certain since the last call."""
        if final and not self.stopped_by:
            self._written += self._decoder.decode(b"", final=True)
        start, self._shown = self._shown, len(self._written) if final else _unfinished(self._stops, self._written)
        return self._written[start : self._shown]

    def show_by_token(self, *, final: bool) -> list[tuple[str, int | None]]:
        """Do `show`, and split the text by token. A part that begins a token comes with that token's index."""
        start = self._shown
        self.show(final=final)
        first = bisect.bisect_left(self._starts, start)
        edges = [start, *(min(each, self._shown) for each in self._starts[first:]), self._shown]
        parts = enumerate(itertools.pairwise(edges), first - 1)
        return [(self._written[left:right], i if i >= first else None) for i, (left, right) in parts if left < right]
