"""Limits a text to a JSON schema, or to one of a few beginnings, with llguidance."""

import json
import re
from collections.abc import Sequence
from typing import Any
from weakref import WeakKeyDictionary, proxy

import llguidance
import numpy as np
from numpy.typing import NDArray

from llamaroll._errors import ArgumentError, VocabularyError
from llamaroll.native.vocabulary import Vocabulary
from llamaroll.runtime.generate.schema import Schema, SchemaError, changed

ANYTHING = "/(?s:.*)/"
_SPACE = r"[\x20\x0A\x09]{1,40}"
"""Without a limit, a model that wants to write something else writes white space for ever."""
_LIMITS = llguidance.LLParserLimits(initial_lexer_fuel=50_000_000, step_lexer_fuel=5_000_000, verbose_errors=False)


class _Tokens:
    """A vocabulary as llguidance reads it. A control token counts as its text, unless it ends the reply."""

    def __init__(self, vocabulary: Vocabulary, size: int) -> None:
        self._vocabulary = proxy(vocabulary)
        self.tokens = [vocabulary.piece(token, special=True) for token in range(size)]
        self.special_token_ids, self.eos_token_id, self.bos_token_id = (
            sorted(vocabulary.ends),
            min(vocabulary.ends),
            None,
        )

    def __call__(self, data: bytes) -> list[int]:
        tokens: list[int] = self._vocabulary.tokenize(
            data.decode(errors="replace"), add_special=False, parse_special=True
        )
        return tokens


_tokenizers: WeakKeyDictionary[Vocabulary, llguidance.LLTokenizer] = WeakKeyDictionary()


class Guide:
    """A grammar in llguidance's Lark, which the tokens from the position `start` on must follow."""

    def __init__(self, vocabulary: Vocabulary, size: int, lark: str, start: int) -> None:
        if not (vocabulary.has_text and vocabulary.ends):
            raise VocabularyError("this model has no tokenizer, so it cannot follow a grammar or a schema.")
        if vocabulary not in _tokenizers:
            wrapper = llguidance.TokenizerWrapper(_Tokens(vocabulary, size))
            _tokenizers[vocabulary] = llguidance.LLTokenizer(wrapper, eos_token=sorted(vocabulary.ends))
        lark = (
            f'%llguidance {{"no_forcing": true}}\n{lark}'  # Forced text would spell out the start of a control token.
        )
        self._matcher = llguidance.LLMatcher(_tokenizers[vocabulary], lark, log_level=0, limits=_LIMITS)
        self.start = self._read = start
        self._size = size

    def take_back(self, length: int) -> None:
        if length < self._read:
            self._matcher.rollback(self._read - length)
            self._read = length

    def allowed(self, tokens: list[int]) -> NDArray[np.bool_]:
        """Return for each token of the vocabulary whether it may follow `tokens`."""
        self._matcher.consume_tokens(tokens[self._read :])
        self._read = len(tokens)
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._size] > 0
        if self._matcher.is_error():
            raise SchemaError(f"the text cannot go on within its schema ({_first_line(self._matcher.get_error())}).")
        return mask


def _first_line(error: str) -> str:
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error).partition("\n")[0][:200]


def _closed(schema: dict[str, Any]) -> dict[str, Any]:
    """A caller who lists an object's properties expects no others, although the standard would allow them."""
    open_ = schema.keys() & {"additionalProperties", "patternProperties", "minProperties", "anyOf", "oneOf", "$ref"}
    return schema | {"additionalProperties": False} if schema.get("properties") and not open_ else schema


def _without_pattern(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in schema.items() if key != "pattern"}


def rule_of(schema: Schema) -> tuple[str, bool]:
    """Return a Lark rule for a schema, and whether every text that follows the rule is sure to be valid."""
    text = json.dumps(schema.json)
    closed = schema.json if '"allOf"' in text else changed(schema.json, _closed)
    tries = [closed, closed, schema.json, changed(schema.json, _without_pattern), *[{}] * schema.older]
    for attempt, simpler in enumerate(tries):
        options = {"whitespace_pattern": _SPACE, "lenient": bool(attempt), "coerce_one_of": bool(attempt)}
        rule = f"%json {json.dumps(simpler | {'x-guidance': options})}"
        failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(f"start: {rule}", limits=_LIMITS)
        if not failed:
            return rule, not (attempt or schema.model or schema.older or re.search('"(format|minProperties)":', text))
    raise ArgumentError(f"{schema.field} gives no usable grammar ({_first_line(messages[0])}).")


def literal(text: str) -> str:
    return json.dumps(text, ensure_ascii=False) if text else ""


def one_of(beginnings: Sequence[str]) -> str:
    """Return the grammar of any text that starts with one of these."""
    return f"start: TEXT\nTEXT: ({' | '.join(map(literal, beginnings))}) {ANYTHING}"
