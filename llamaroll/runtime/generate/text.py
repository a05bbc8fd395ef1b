"""Turns the bytes of generated tokens into text, finds stop strings and banned phrases, and can take tokens back."""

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
    """The text of one generation. Its settled part is final and can be shown, and the rest may still change.

    The text settles after each token, and not when it is shown, so that drafts do not change how far it can go back.
    """

    def __init__(self, stops: Sequence[str], bans: Sequence[str] = (), *, hold_all: bool = False) -> None:
        self._stops, self._bans, self._hold_all = stops, bans, hold_all
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._written, self._settled, self._shown = "", 0, 0
        self._starts: list[int] = []
        """Where each token's text begins."""
        self._states: list[tuple[bytes, int]] = []
        """The decoder's state before each token."""
        self._stop: tuple[int, str] | None = None
        self.retractions = 0
        """How often text was taken back that had been shown."""

    @property
    def written(self) -> str:
        """The text up to a stop string, whether it has settled or not."""
        return self._written[: max(self._stop[0], self._settled)] if self._stop else self._written

    @property
    def stopped_by(self) -> str | None:
        return self._stop[1] if self._stop else None

    @property
    def grew(self) -> bool:
        """Whether the last token completed a character."""
        return len(self._written) > self._starts[-1]

    @property
    def tokens_settled(self) -> int:
        """The number of tokens that have settled, at least in part."""
        return bisect.bisect_left(self._starts, self._settled)

    def write(self, data: bytes) -> None:
        """Append the bytes of one token."""
        self._starts.append(len(self._written))
        self._states.append(self._decoder.getstate())
        self._written += self._decoder.decode(data)
        self._stop = _find(self._stops, self._written, self._starts[-1])

    def banned_at(self) -> int | None:
        """Return where a banned phrase begins that the last token has completed."""
        found = _find(self._bans, self.written, self._starts[-1])
        return found[0] if found else None

    def token_at(self, position: int) -> int:
        """Return the index of the token that completed the character at a position."""
        return bisect.bisect_right(self._starts, position) - 1

    def start_of(self, index: int) -> int:
        return self._starts[index]

    def token_before(self, position: int) -> int:
        """Return the index of the last token that begins with a whole character, at a position or before it."""
        index = self.token_at(position)
        while self._states[index][0]:
            index -= 1
        return index

    def take_back(self, index: int) -> None:
        """Remove the token at an index and those after it, even if they have settled or been shown."""
        if index == len(self._starts):
            return
        self._written, self._stop = self._written[: self._starts[index]], None
        self.retractions += self._shown > len(self._written)
        self._settled, self._shown = min(self._settled, len(self._written)), min(self._shown, len(self._written))
        self._decoder.setstate(self._states[index])
        del self._starts[index:], self._states[index:]

    def show(self, *, final: bool) -> str:
        """Return the text that has settled since the last call."""
        if final and not self._stop:
            self._written += self._decoder.decode(b"", final=True)
        start, self._shown = self._shown, len(self.written) if final else self._settled
        return self._written[start : self._shown]

    def settle(self) -> None:
        """Make the text final, up to what may begin a stop string, or the token that may begin a banned phrase."""
        if not (self._hold_all or self._stop):
            end, ban = _unfinished(self._stops, self._written), _unfinished(self._bans, self._written)
            end = min(end, self._starts[self.token_at(ban)]) if ban < len(self._written) else end
            self._settled = max(self._settled, end)

    @property
    def shown(self) -> int:
        return self._shown

    def by_token(self, start: int, stop: int) -> list[tuple[str, int | None]]:
        """Split a part of the text by token. A piece that begins a token comes with that token's index."""
        first, last = (bisect.bisect_left(self._starts, position) for position in (start, stop))
        parts = enumerate(itertools.pairwise([start, *self._starts[first:last], stop]), first - 1)
        return [(self._written[left:right], i if i >= first else None) for i, (left, right) in parts if left < right]
