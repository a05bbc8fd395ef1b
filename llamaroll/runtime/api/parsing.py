"""Parses a reply while it grows, in a time that grows no faster than the reply.

llama.cpp's parser reads its whole input again for each piece. So once it has passed a stretch of text on unchanged,
that stretch is left out of its input. Where nothing can be left out, as in a long tool call, it is asked less often.
"""

from collections.abc import Sequence
from typing import Any

from llamaroll._errors import LlamarollError
from llamaroll.native.common import CommonError, Piece, Session

_STRETCH = 64
"""The pieces that are left out at a time. As many stay on either side of them."""
_FIELDS = ("content", "reasoning")


def whole(session: Session, pieces: Sequence[Piece]) -> dict[str, Any]:
    """Return what a finished reply adds to its message."""
    try:
        message = session.parse(pieces, first=True, last=True)
    except CommonError as error:
        text = "".join(text for text, _ in pieces)
        message = GrowingParser(session).read(pieces, first=True)
        if message["calls"] or message["reasoning"]:
            raise LlamarollError(f"the reply does not have its template's format ({error}). Ask again.") from None
        return message | {"content": text}  # It only looked like the beginning of a call.
    return message | {field: message[field][len(session.begun[field]) :] for field in _FIELDS}


class GrowingParser:
    def __init__(self, session: Session) -> None:
        self._session, self._message = session, session.begun
        self._input: list[Piece] = []
        self._read = self._kept = 0
        """How many pieces of the input the parser has read, and how many at its start are never left out."""
        self._left_out = {name: (len(session.begun[name]), "") for name in _FIELDS}
        """For each field, how much of the parser's text is outdated, and the text that stands for that."""

    def field(self, name: str, start: int = 0) -> str:
        """Return what the reply has added to a field, from `start` on."""
        outdated, text = self._left_out[name]
        return text[start:] + str(self._message[name][outdated + max(0, start - len(text)) :])

    def feed(self, pieces: Sequence[Piece]) -> None:
        self._input += pieces
        if len(self._input) - self._read >= self._kept // (4 * _STRETCH):
            self._message = self.read(self._input[self._read :], first=not self._read)
            self._read = len(self._input)
            if self._read >= self._kept + 3 * _STRETCH:
                self._leave_out_a_stretch()

    def read(self, pieces: Sequence[Piece], *, first: bool) -> dict[str, Any]:
        try:
            return self._session.parse(pieces, first=first, last=False)
        except CommonError:  # Only a finished reply has to have its template's format.
            return self._message

    def _leave_out_a_stretch(self) -> None:
        start, stop, old = self._kept + _STRETCH, len(self._input) - _STRETCH, self._message
        around = "".join(text for text, _ in self._input[start - _STRETCH // 2 : stop + _STRETCH // 2])
        if any(around in old[name] for name in _FIELDS):
            shorter = self._input[:start] + self._input[stop:]
            new, gone = self.read(shorter, first=True), sum(len(text) for text, _ in self._input[start:stop])
            if sorted(len(old[name]) - len(new[name]) for name in _FIELDS) == [0, gone]:
                self._left_out = {name: (len(new[name]), self.field(name)) for name in _FIELDS}
                self._input, self._read, self._message = shorter, len(shorter), new
                return
            self._read = 0
        self._kept = start
