"""Lets a reply finish the word that its prompt ends in.

A text that ends inside a word has tokens that the model has never seen together: `pyp` is `py` and `p`, where `pyplot`
is one token. So the prompt's last tokens are taken back. At each of their positions, the model then either writes that
token again, or a longer one that begins with all the bytes that are left.
"""

import bisect
from collections.abc import Callable, Sequence

import numpy as np

from llamaroll.native.context import Logits
from llamaroll.native.vocabulary import Vocabulary
from llamaroll.runtime.generate.logprobs import log_sum
from llamaroll.runtime.memory.sequence_state import common_prefix

_MOST_TOKENS = 6
"""The default window takes this many back."""


def _longer(vocabulary: Vocabulary, data: bytes) -> list[int]:
    """Return the ordinary tokens that begin with the data, and go on."""
    tokens, pieces = vocabulary.alphabetical, vocabulary.pieces
    first = bisect.bisect_right(tokens, data, key=pieces.__getitem__)
    return tokens[first : bisect.bisect_right(tokens, data, first, key=lambda token: pieces[token][: len(data)])]


class Healing:
    def __init__(self, vocabulary: Vocabulary, prompt: Sequence[int]) -> None:
        """An empty prompt gives a healing that does nothing."""
        self._rests: list[bytes] = []
        """The bytes from each token that was taken back to the prompt's end."""
        rests = [b""]
        for token in prompt[:0:-1][:_MOST_TOKENS]:
            if token in vocabulary.markup or not vocabulary.pieces[token]:
                break
            rests.append(vocabulary.pieces[token] + rests[-1])
            if not 0x80 <= rests[-1][0] < 0xC0 and _longer(vocabulary, rests[-1]):  # It begins with a whole character.
                self._rests = rests[:0:-1]
        self._start = len(prompt) - len(self._rests)
        self.tokens = list(prompt[self._start :])
        """The tokens that were taken back."""
        self.text = b"".join(self._rests[:1]).decode(errors="replace")
        self._longer = [_longer(vocabulary, rest) for rest in self._rests]
        self._logits: list[float] = []

    @property
    def weighed(self) -> bool:
        return len(self._logits) == len(self.tokens)

    def retyped(self, tokens: list[int]) -> int:
        """Return how many of the tokens that were taken back the whole list of `tokens` has again."""
        return common_prefix(self.tokens, tokens[self._start : self._start + len(self.tokens)])

    def rest(self, tokens: list[int]) -> bytes:
        """Return the bytes of the prompt that `tokens` lack."""
        level = len(tokens) - self._start
        return self._rests[level] if 0 <= level < len(self._rests) and self.retyped(tokens) == level else b""

    def weigh(self, rows: Logits, tokens: list[int], allowed: Callable[[Logits, list[int]], Logits]) -> None:
        """Give each token that was taken back the odds of those texts after it that have the rest of the prompt.

        `rows` are the logits after `tokens`, and after each token that was taken back. Without this, `py` would also
        have the odds of `python`, and would win over `pyplot`.
        """
        found = [0.0] * len(self.tokens)
        for level in range(len(self.tokens), 0, -1):
            logits = allowed(rows[level], tokens + self.tokens[:level])
            share = log_sum(self._limited(logits, level, found) if level < len(found) else logits)
            found[level - 1] = float(rows[level - 1][self.tokens[level - 1]]) + share - log_sum(rows[level])
        self._logits = found

    def limit(self, logits: Logits, tokens: list[int]) -> Logits:
        """Rule out the tokens after `tokens` that would change the prompt's text."""
        return self._limited(logits, len(tokens) - self._start, self._logits) if self.rest(tokens) else logits

    def _limited(self, logits: Logits, level: int, odds: list[float]) -> Logits:
        limited = np.full_like(logits, -np.inf)
        limited[self._longer[level]], limited[self.tokens[level]] = logits[self._longer[level]], odds[level]
        return limited
