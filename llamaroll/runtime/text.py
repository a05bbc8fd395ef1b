"""Turns the bytes of generated tokens into text, and ends it at a stop string."""

import codecs
from collections.abc import Sequence

from llamaroll._errors import ArgumentError


class Stream:
    """Holds back an incomplete character, and any text that may be the start of a stop string."""

    def __init__(self, stop: str | Sequence[str]) -> None:
        self._stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(each, str) and each for each in self._stops):
            raise ArgumentError("stop takes strings that are not empty.")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def feed(self, data: bytes) -> str:
        text = self._held + self._decoder.decode(data)
        if found := [at for each in self._stops if (at := text.find(each)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        sizes = [size for each in self._stops for size in range(1, len(each)) if text.endswith(each[:size])]
        safe = len(text) - max(sizes, default=0)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)
