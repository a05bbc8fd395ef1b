"""Chooses the next token: the bias, the penalties and the hook change the logits, and a grammar limits the draw."""

import codecs
import re
from collections.abc import Callable, Collection

import numpy as np

from llamaroll._errors import ArgumentError, VocabularyError
from llamaroll.native import penalties
from llamaroll.native.common import CommonError, Grammar
from llamaroll.native.context import Logits
from llamaroll.runtime import arguments
from llamaroll.runtime.generate.guide import Guide
from llamaroll.runtime.generate.healing import Healing
from llamaroll.runtime.generate.options import CheckedOptions
from llamaroll.runtime.generate.random_draw import LAST_RESORT, Odds
from llamaroll.runtime.memory.weights import Weights

_GBNF_PART = re.compile(r'"(?:\\.|[^"\\])*"|\[(?:\\.|[^]\\])*]|<[^>]*>|#.*|[\w-]+')
"""A string, a class of characters, a token, a comment or a name."""
_FEW = 256
"""Where a guide allows more tokens, the text is mostly free, and a model seldom spells that in a strange way."""


def grammar_of(weights: Weights, gbnf: str, lead: str = "") -> Grammar:
    """`lead` is a text that comes before the grammar's own."""
    if not weights.vocabulary.has_text:
        raise VocabularyError("this model has no tokenizer, so it cannot follow a grammar or a schema.")
    try:
        grammar = Grammar.parse(weights.native, gbnf)
        if not lead:
            return grammar
        name = "root-" + "x" * max(map(len, re.findall(r"[\w-]+", gbnf)))  # No rule has so long a name.
        renamed = _GBNF_PART.sub(lambda part: name if part[0] == "root" else part[0], gbnf)
        spelled = "".join(f"\\U{ord(each):08X}" for each in lead)
        return Grammar.parse(weights.native, f'root ::= "{spelled}" {name}\n{renamed}')
    except CommonError as error:
        raise ArgumentError(f"grammar is not GBNF with a rule named root ({str(error)[:200]}).") from None


def _unfinished_character(data: bytes) -> bytes | None:
    """Return the bytes at the end that begin a character, or None if the data is not the beginning of valid UTF-8."""
    try:
        rest = data[codecs.utf_8_decode(data, "strict", False)[1] :]
    except UnicodeDecodeError:
        return None
    return None if b"\xed\xa0" <= rest < b"\xee" else rest  # Python rejects a surrogate only once it is whole


class TokenChooser:
    def __init__(
        self, weights: Weights, options: CheckedOptions, grammar: Grammar | None, start: int, healing: Healing
    ) -> None:
        """The grammar describes the tokens from the position `start` on."""
        self._weights, self._options, self._start, self._healing = weights, options, start, healing
        self._biased = arguments.tokens(options.logit_bias, weights.native.vocabulary)
        self._biases = np.array(list(options.logit_bias.values()), np.float32)
        self._suppressed = weights.vocabulary.suppressed
        self._plain = not (
            options.logit_bias or options.penalties or options.logits_hook or grammar or self._suppressed
        )
        self._guides: list[Guide] = []
        self._fresh_grammar = grammar
        self._grammar: Grammar | None = None
        self._accepted: list[int] = []
        """The tokens that have moved `_grammar` on from `_fresh_grammar`."""
        self._unfinished = b""

    def guide(self, guide: Guide) -> None:
        """Make the tokens follow a guide, until they go back before its start."""
        self._guides += [guide] * (guide not in self._guides)

    def take_back(self, length: int) -> None:
        self._grammar, self._guides = None, [guide for guide in self._guides if guide.start <= length]
        for guide in self._guides:
            guide.take_back(length)

    def choose(self, row: Logits, tokens: list[int], tried: Collection[int]) -> int | None:
        """Return the token to follow `tokens`, or None if every token is ruled out or has been tried."""
        if self._plain and not (tried or self._guides or self._healing.rest(tokens)):
            return self._options.draw(row)
        logits = self._healing.limit(self._guided(row, tokens), tokens)
        logits[list(tried)] = -np.inf
        return self._draw(logits, tokens, self._options.draw, masked=False)

    def weigh_and_choose(
        self, row: Logits, tokens: list[int], tried: Collection[int]
    ) -> tuple[int | None, Odds | None]:
        """Do `choose`, and also return how likely each token is when none has been tried."""
        logits, draw = self._healing.limit(self.allowed(row, tokens), tokens), self._options.draw
        if not len(allowed := np.flatnonzero(logits > -np.inf)):
            return None, None
        # Countless lists of tokens spell a refused text, and they would all come before a text that is unlikely.
        if self._options.retries and self._guides and len(allowed) <= _FEW and not self._healing.rest(tokens):
            logits[list(self._guides[0].respellings(allowed.tolist()))] = -np.inf
        odds = draw.weights(logits)
        logits[list(tried)] = -np.inf

        def redraw(logits: Logits) -> int:
            """`top_p` and its kin have had their say in the odds, unless all that they allow has been tried."""
            left = np.where(logits > -np.inf, odds, -np.inf)
            if left.max() > LAST_RESORT / 2:
                return draw.among(left)
            return draw(np.where(left > left.max() + LAST_RESORT / 2, logits, np.float32(-np.inf)))

        return self._draw(logits, tokens, redraw if tried else draw, masked=True), odds

    def allowed(self, row: Logits, tokens: list[int]) -> Logits:
        """Return the logits after the options, the guides and the grammar have changed them."""
        logits = self._guided(row, tokens)
        if self._fresh_grammar:
            self._mask(logits, self._grammar_after(tokens))
        return logits

    def _guided(self, row: Logits, tokens: list[int]) -> Logits:
        logits = self._adjusted(row, tokens)
        logits[self._suppressed] = -np.inf
        for guide in self._guides:
            logits[~guide.allowed(tokens)] = -np.inf
        return logits

    @staticmethod
    def _mask(logits: Logits, grammar: Grammar) -> None:
        candidates = np.flatnonzero(logits > -np.inf).astype(np.int32)
        logits[candidates[~grammar.allowed(candidates)]] = -np.inf

    def _draw(self, logits: Logits, tokens: list[int], draw: Callable[[Logits], int], *, masked: bool) -> int | None:
        """`masked` tells whether the grammar has been applied to the logits."""
        while logits.max() > -np.inf:
            token = draw(logits)
            if self._fresh_grammar is None:
                return token
            # The first draw is usually allowed, which saves checking the whole vocabulary.
            grammar = self._grammar_after(tokens)
            if not masked and not grammar.allowed(np.array([token], np.int32))[0]:
                self._mask(logits, grammar)
                masked = True
            elif token in self._weights.vocabulary.ends or self._accept(grammar, token):
                return token
            else:
                logits[token] = -np.inf
        return None

    def _adjusted(self, row: Logits, tokens: list[int]) -> Logits:
        options, logits = self._options, row.copy()
        logits[self._biased] += self._biases
        if options.penalties:
            penalties.apply(self._weights.native.library, logits, tokens[-options.penalty_window :], options.penalties)
        if options.logits_hook:
            if (result := options.logits_hook(tuple(tokens), logits)) is not None:
                if not isinstance(result, np.ndarray) or result.shape != row.shape:
                    raise ArgumentError("logits_hook must return None, or an array with one logit for each token.")
                logits = result.astype(np.float32)
            if not logits.max() < np.inf:
                raise ArgumentError("logits_hook left NaN or +inf in the logits. Use -inf to rule a token out.")
        return logits

    def _grammar_after(self, tokens: list[int]) -> Grammar:
        """Return the grammar's state after `tokens`. A grammar cannot go back, so going back reads them all again."""
        assert self._fresh_grammar
        if self._grammar is None or len(self._accepted) != len(tokens) - self._start:
            self._grammar, self._accepted = None, tokens[self._start :]
            grammar = self._fresh_grammar.copy()
            for token in self._accepted:
                grammar.accept(token)
            self._unfinished = _unfinished_character(b"".join(map(self._piece, self._accepted))) or b""
            self._grammar = grammar
        return self._grammar

    def _accept(self, grammar: Grammar, token: int) -> bool:
        # llama.cpp lets invalid UTF-8 pass for one character, which the text would show as several.
        if (unfinished := _unfinished_character(self._unfinished + self._piece(token))) is None:
            return False
        self._grammar = None
        if grammar.accept(token):
            self._accepted.append(token)
            self._grammar, self._unfinished = grammar, unfinished
        return self._grammar is not None

    def _piece(self, token: int) -> bytes:
        return self._weights.vocabulary.piece(token, special=True)
