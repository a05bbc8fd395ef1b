"""Limits a text to a JSON schema, a regular expression or a few choices, with llguidance."""

import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary, proxy

import llguidance
import numpy as np
from numpy.typing import NDArray

from llamaroll._errors import ArgumentError, VocabularyError
from llamaroll.native.vocabulary import Vocabulary
from llamaroll.runtime.generate import objects
from llamaroll.runtime.generate.formats import FORMATS
from llamaroll.runtime.generate.schema import BOUNDS, Schema, SchemaError, changed

ANYTHING = "/(?s:.*)/"
_SPACE = r"[\x20\x0A\x09]{1,40}"
"""Without a limit, a model that wants to write something else writes white space for ever."""
_MOST_LEVELS = 1000
"""llguidance follows references by recursion, and a few thousand levels overflow the stack."""
_LIMITS = llguidance.LLParserLimits(initial_lexer_fuel=50_000_000, step_lexer_fuel=5_000_000, verbose_errors=False)


class _Tokens:
    """A vocabulary as llguidance reads it."""

    def __init__(self, pieces: Sequence[bytes], ends: Collection[int], encode: Callable[[bytes], list[int]]) -> None:
        self.tokens, self._encode = pieces, encode
        self.special_token_ids, self.eos_token_id, self.bos_token_id = sorted(ends), min(ends), None

    def __call__(self, data: bytes) -> list[int]:
        return self._encode(data)


def tokenizer(
    pieces: Sequence[bytes], ends: Collection[int], encode: Callable[[bytes], list[int]]
) -> llguidance.LLTokenizer:
    if not ends:
        raise VocabularyError("this model has no tokenizer, so it cannot follow a grammar or a schema.")
    return llguidance.LLTokenizer(llguidance.TokenizerWrapper(_Tokens(pieces, ends, encode)), eos_token=sorted(ends))


_tokenizers: WeakKeyDictionary[Vocabulary, llguidance.LLTokenizer] = WeakKeyDictionary()


def tokenizer_of(vocabulary: Vocabulary) -> llguidance.LLTokenizer:
    """A control token counts as its text, unless it ends the reply."""
    if vocabulary not in _tokenizers:
        tokenize = proxy(vocabulary)
        _tokenizers[vocabulary] = tokenizer(
            vocabulary.pieces,
            vocabulary.ends,
            lambda data: tokenize.tokenize(data.decode(errors="replace"), add_special=False, parse_special=True),
        )
    return _tokenizers[vocabulary]


class Guide:
    """A grammar in llguidance's Lark, which the tokens from the position `start` on must follow."""

    def __init__(self, tokens: llguidance.LLTokenizer, lark: str, start: int) -> None:
        lark = f'%llguidance {{"no_forcing": true}}\n{lark}'  # Forced text would spell out a control token's start.
        self._matcher = llguidance.LLMatcher(tokens, lark, log_level=0, limits=_LIMITS)
        self.start = self._read = start
        self._tokenizer, self._size = tokens, tokens.vocab_size
        self.applies: Callable[[], bool] | None = None
        """If this is set, the guide allows every token while it is false, and after tokens that break the grammar."""

    def take_back(self, length: int) -> None:
        if length < self._read:
            self._matcher.rollback(self._read - length)
            self._read = length

    def follows(self, tokens: list[int]) -> int:
        """Return how many of the tokens come before the first one that breaks the grammar."""
        self.take_back(len(tokens))
        self._read += self._matcher.try_consume_tokens(tokens[self._read :])
        return self._read

    def is_complete(self, tokens: list[int]) -> bool:
        return self.follows(tokens) == len(tokens) and self._matcher.is_accepting()

    def allowed(self, tokens: list[int]) -> NDArray[np.bool_]:
        """Return for each token of the vocabulary whether it may follow `tokens`."""
        if self.applies and not (self.applies() and self.follows(tokens) == len(tokens)):
            return np.ones(self._size, bool)
        self.take_back(len(tokens))
        self._matcher.consume_tokens(tokens[self._read :])
        self._read = len(tokens)
        mask = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8)[: self._size] > 0
        if self._matcher.is_error():
            raise SchemaError(f"the text cannot go on within its schema ({_first_line(self._matcher.get_error())}).")
        return mask

    def respellings(self, allowed: list[int]) -> Iterator[int]:
        """Yield the allowed tokens whose text, with all that must follow it, the tokenizer begins with another one."""
        spelled = self._tokenizer.decode_bytes
        pieces = {token: spelled([token]) for token in allowed if token not in self._tokenizer.eos_tokens}
        usual = {piece: token for token, piece in pieces.items()}  # A byte token comes before its ordinary twin.
        for token, piece in pieces.items():
            (after := self._matcher.deep_copy()).consume_token(token)
            found = self._tokenizer.tokenize_bytes(data := piece + after.compute_ff_bytes())
            if (first := spelled(found[:1])) and spelled(found) == b" " + data:  # Some tokenizers add a space.
                first = first[1:] or spelled(found[1:2])
            if usual.get(first, token) != token and data.startswith(first):
                yield token


def _first_line(error: str) -> str:
    return re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?", "", error).partition("\n")[0][:200]


def _fault(rule: str) -> str | None:
    failed, messages = llguidance.LLMatcher.validate_grammar_with_warnings(f"start: {rule}", limits=_LIMITS)
    return messages[0] if failed else None


def _without_pattern(schema: dict[str, Any]) -> dict[str, Any]:
    return {key: each for key, each in schema.items() if key != "pattern"}


def as_number(schema: dict[str, Any]) -> dict[str, Any]:
    """Let an integer be written as any number, such as `1e3`. No grammar has exponents for it, or keeps their bounds.

    An integer that has at most two digits needs none.
    """
    kinds = found if isinstance(found := schema.get("type"), list) else [found]
    low, high = (schema.get(f"m{end}", schema.get(f"exclusiveM{end}")) for end in ("inimum", "aximum"))
    if "integer" not in kinds or (low is not None and high is not None and low > -100 and high < 100):
        return schema
    kinds = [each for each in kinds if each not in ("integer", "number")]
    return _unbounded(schema | {"type": [*kinds, "number"] if kinds else "number"})


def _unbounded(schema: dict[str, Any]) -> dict[str, Any]:
    kinds = schema.get("type", "number")
    fractional = "number" in kinds if isinstance(kinds, list) else kinds == "number"
    return {key: each for key, each in schema.items() if not (fractional and key in BOUNDS)}


class Rules(NamedTuple):
    """The Lark rules of a schema."""

    strict: str
    exact: bool
    """Whether every text that follows `strict` is sure to be valid."""
    loose: str
    """This has no bounds on numbers. With bounds, llguidance allows no exponent, and would cut `1e-05` to `1`."""


def rules_of(schema: Schema, space: str | None = _SPACE) -> Rules:
    """`space` is the regular expression of the white space that may stand between two parts.

    None leaves a value few spellings: one space follows each comma and colon, and an integer has only digits.
    """
    spacing: dict[str, object] = {"whitespace_pattern": space}
    if space is None:
        spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}

    def rule(value: dict[str, Any], *, lenient: bool) -> str:
        options = spacing | {"lenient": lenient, "coerce_one_of": lenient}
        return f"%json {json.dumps(value | {'x-guidance': options | {'json_allow_general_unicode_escapes': True}})}"

    if objects.depth(schema.json) > _MOST_LEVELS:
        raise ArgumentError(
            f"{schema.field} has references that lead more than {_MOST_LEVELS} levels deep. Make it flatter."
        )
    closed = objects.closed(schema.json)
    closed = closed if objects.depth(closed) <= _MOST_LEVELS else schema.json
    tries = [closed, closed, schema.json, changed(schema.json, _without_pattern), *[{}] * schema.older]
    for attempt, simpler in enumerate(tries):
        if not (fault := _fault(strict := rule(simpler, lenient=bool(attempt)))):
            unsure = re.search('"(format|minProperties)":', json.dumps(schema.json))
            free = changed(simpler, lambda each: _unbounded(each if space is None else as_number(each)))
            loose = strict if free == changed(simpler, dict) else rule(free, lenient=True)
            loose = strict if loose is strict or _fault(loose) else loose
            return Rules(strict, not (attempt or schema.model or schema.older or unsure), loose)
    raise ArgumentError(f"{schema.field} gives no usable grammar ({_first_line(fault or '')}).")


def rule_of_value(schema: dict[str, Any]) -> str | None:
    """Return a Lark rule for a number, or for a string without its quotes, if the schema limits that in a known way."""
    if "enum" in schema:
        rule = one_of(schema["enum"])
    elif schema.get("format") in FORMATS:
        rule = _slashed(FORMATS[schema["format"]])
    elif pattern := schema.get("pattern"):
        around = '/[^"<\\n]*/'  # A pattern may match anywhere in its string.
        rule = f"{around * (pattern[0] != '^')} {_slashed(pattern, 'd')} {around * (pattern[-1] != '$')}"
    elif (bounds := {key: schema[key] for key in BOUNDS if key in schema}) or schema.get("type") == "integer":
        rule = f"%json {json.dumps(bounds | {'type': 'integer' if schema.get('type') == 'integer' else 'number'})}"
    else:
        return None
    return None if not rule or _fault(rule) else rule


def rule_of_regex(pattern: str) -> str:
    if fault := _fault(rule := _slashed(pattern)):
        cause = re.findall(r"error: (\w.*)|\(in regex\): (.*)", fault) or [[_first_line(fault)]]
        raise ArgumentError(f"regex cannot guide a text ({''.join(cause[-1])[:200]}).")
    return rule


def _slashed(pattern: str, ascii_classes: str = "") -> str:
    return f"/{llguidance.regex_to_lark(pattern, ascii_classes)}/"


def literal(text: str) -> str:
    """Lark's strings are JSON's, except that DEL needs an escape too."""
    return json.dumps(text, ensure_ascii=False).replace("\x7f", "\\u007f") if text else ""


def one_of(texts: Iterable[str]) -> str:
    return " | ".join(literal(text) or "/(?:)/" for text in texts)
