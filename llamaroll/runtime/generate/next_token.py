"""Chooses the next token: the bias, the penalties and the hook change the logits, and a grammar limits the draw."""

import codecs
from collections.abc import Collection

import numpy as np

from llamaroll._errors import ArgumentError, VocabularyError
from llamaroll.native import common, penalties
from llamaroll.native.common import CommonError, Grammar
from llamaroll.native.context import Logits
from llamaroll.runtime import arguments
from llamaroll.runtime.generate.options import CheckedOptions
from llamaroll.runtime.memory.weights import Weights


def schema_to_gbnf(weights: Weights, field: str, schema: object) -> str:
    try:
        return common.schema_to_gbnf(weights.native.library, schema)
    except CommonError as error:
        raise ArgumentError(f"{field} is not a JSON schema that llama.cpp takes ({error}).") from None


def grammar_of(weights: Weights, options: CheckedOptions) -> Grammar | None:
    if options.schema is None and options.grammar is None:
        return None
    if not weights.vocabulary.has_text:
        raise VocabularyError("this model has no tokenizer, so it cannot follow a grammar or a schema.")
    try:
        return Grammar.parse(weights.native, options.grammar or schema_to_gbnf(weights, "schema", options.schema))
    except CommonError as error:
        what = "grammar is not GBNF with a rule named root" if options.grammar else "schema gives no usable grammar"
        raise ArgumentError(f"{what} ({error}).") from None


def _unfinished_character(data: bytes) -> bytes | None:
    """Return the bytes at the end that begin a character, or None if the data is not the beginning of valid UTF-8."""
    try:
        rest = data[codecs.utf_8_decode(data, "strict", False)[1] :]
    except UnicodeDecodeError:
        return None
    return None if b"\xed\xa0" <= rest < b"\xee" else rest  # Python rejects a surrogate only once it is whole


class TokenChooser:
    def __init__(self, weights: Weights, options: CheckedOptions, grammar: Grammar | None, start: int) -> None:
        """The grammar describes the tokens from the position `start` on."""
        self._weights, self._options, self._start = weights, options, start
        self._biased = arguments.tokens(options.logit_bias, weights.native.vocabulary)
        self._biases = np.array(list(options.logit_bias.values()), np.float32)
        self._plain = not (options.logit_bias or options.penalties or options.logits_hook or grammar)
        self._fresh_grammar = grammar
        self._grammar: Grammar | None = None
        self._accepted: list[int] = []
        """The tokens that have moved `_grammar` on from `_fresh_grammar`."""
        self._unfinished = b""

    def choose(self, row: Logits, tokens: list[int], banned: Collection[int] = ()) -> int | None:
        """Return the token to follow `tokens`, or None if every token is ruled out."""
        if self._plain and not banned:
            return self._options.draw(row)
        logits = self._adjusted(row, tokens)
        logits[list(banned)] = -np.inf
        masked = False
        while logits.max() > -np.inf:
            token = self._options.draw(logits)
            if self._fresh_grammar is None:
                return token
            # The first draw is usually allowed, which saves checking the whole vocabulary.
            grammar = self._grammar_after(tokens)
            if not masked and not grammar.allowed(np.array([token], np.int32))[0]:
                candidates = np.flatnonzero(logits > -np.inf).astype(np.int32)
                logits[candidates[~grammar.allowed(candidates)]], masked = -np.inf, True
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
        if self._grammar is None or self._accepted != tokens[self._start :]:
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
