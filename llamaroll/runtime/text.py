"""Turns the bytes of generated tokens into text, and ends it at a stop string."""

import codecs
from collections.abc import Sequence


def _find(strings: Sequence[str], text: str, new: int) -> int | None:
    """Return where the first of the strings begins, among those that reach past the position `new`."""
    return min((at for each in strings if (at := text.find(each, max(0, new - len(each) + 1))) >= 0), default=None)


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
        self.stopped = False

    def write(self, data: bytes) -> None:
        """Append the bytes of one token."""
        start = len(self._written)
        self._written += self._decoder.decode(data)
        if (at := _find(self._stops, self._written, start)) is not None:
            self._written, self.stopped = self._written[:at], True

    def show(self, *, final: bool) -> str:
        """Return the text that has become certain since the last call."""
        if final and not self.stopped:
            self._written += self._decoder.decode(b"", final=True)
        start, self._shown = self._shown, len(self._written) if final else _unfinished(self._stops, self._written)
        return self._written[start : self._shown]
