"""Makes the drop-in follow a JSON schema with the Python interface's own code, and refuse a GBNF that does not parse.

llama-cpp-python turns every schema into GBNF in one function. Its result now carries the schema along.
"""

import ctypes
import functools
import json
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import llama_cpp
import llguidance
import numpy as np
from llama_cpp import llama_grammar

from llamaroll.compat._openai import FieldError, rules_of
from llamaroll.native.context import Logits
from llamaroll.runtime.generate import guide
from llamaroll.runtime.generate.guide import Guide, Rules
from llamaroll.runtime.generate.mending import Mender
from llamaroll.runtime.generate.schema import Complaint, Schema, SchemaError
from llamaroll.runtime.generate.text import Text

_plain_gbnf = llama_grammar.json_schema_to_gbnf


class _Gbnf(str):
    """The text is llama-cpp-python's own, for any `Llama` that is not the drop-in."""

    schema: str


def _to_gbnf(schema: str, prop_order: list[str] | None = None) -> str:
    if prop_order:  # A schema cannot say this.
        return str(_plain_gbnf(schema, prop_order))
    rules_of("schema", json.loads(schema))
    made = _Gbnf(llama_grammar.JSON_GBNF)
    with suppress(Exception):  # It fails in many ways on valid schemas.
        made = _Gbnf(_plain_gbnf(schema))
    made.schema = schema
    return made


llama_grammar.json_schema_to_gbnf = _to_gbnf


class Follower:
    """A logits processor that keeps one completion to its schema, and takes back the values that break it.

    An error in a processor would be lost in C, so `accept` prepares the next mask outside the sampler.
    """

    def __init__(self, pieces: list[bytes], tokenizer: llguidance.LLTokenizer, schema: Schema, rules: Rules) -> None:
        def guide_from(lark: str, index: int) -> Guide:
            return Guide(tokenizer, lark, index)

        self._pieces, self._ends, self._schema = pieces, tokenizer.eos_tokens, schema
        self._text, self._guides = Text((), hold_all=not rules.exact), [guide_from(f"start: {rules.loose}", 0)]
        self._mender = Mender(self._text, 0, guide_from, f"start: {rules.strict}" * (rules.strict != rules.loose))
        self._ruled_out: dict[tuple[int, ...], list[int]] = {}
        self.tokens: list[int] = []
        self._prepare()

    def __call__(self, _: object, logits: Logits) -> Logits:
        return np.where(self._allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> bool:
        """Return whether the token stays. Otherwise the completion has to go on from `tokens`, which got shorter."""
        text = self._text
        if token in self._ends:
            if complaint := self._schema.complaint(text.written, text.written, 0):
                self._mend(complaint)
            return not complaint
        self.tokens.append(token)
        text.write(self._pieces[token])
        if strict := self._mender.guide_for_a_number(self.tokens):
            self._follow(strict)
            return False
        if self._mender.is_safe(self.tokens):
            text.settle()
        count = len(self.tokens)
        self._prepare()
        return len(self.tokens) == count

    def run(self, generate: Callable[[list[int]], Iterator[int]], most: int) -> Iterator[int]:
        """Yield each token once it is sure to stay. `generate` continues the tokens that it is given.

        From `most` tokens on, nothing is held back. The caller stops there, or a little later to finish a character.
        """
        given = 0
        while True:
            for token in generate(self.tokens):
                if not self.accept(token):
                    break
                if token in self._ends:
                    yield from [*self.tokens[given:], token]
                    return
                sure = len(self.tokens) if len(self.tokens) >= most else self._text.tokens_settled
                yield from self.tokens[given:sure]
                given = sure
            else:
                yield from self.tokens[given:]
                return
            if len(self.tokens) < given:
                raise SchemaError("the model's text broke its schema as it reached its limit. Raise `max_tokens`.")

    def _mend(self, complaint: Complaint) -> None:
        floor = self._text.tokens_settled
        if (place := self._mender.place_of(complaint)) is None:
            raise self._mender.error()
        if found := self._mender.guide_for(place, self.tokens, floor):
            self._follow(found)
        else:
            self._rule_out(max(self._text.token_before(place.start), floor))

    def _follow(self, found: Guide) -> None:
        self._cut(found.follows(self.tokens))
        self._guides += [found] * (found not in self._guides)
        self._prepare()

    def _rule_out(self, index: int) -> None:
        """llama.cpp's samplers give no odds to weigh tries by, so a value has to begin with another token."""
        if not self._text.tokens_settled <= index < len(self.tokens):
            raise self._mender.error()
        first = self._pieces[self.tokens[index]]
        alike = (token for token, piece in enumerate(self._pieces) if piece == first or piece.isspace())
        self._ruled_out.setdefault(tuple(self.tokens[:index]), []).extend(alike)
        self._cut(index)
        self._prepare()

    def _cut(self, index: int) -> None:
        del self.tokens[index:]
        self._text.take_back(index)
        self._mender.take_back(index)
        self._guides = [each for each in self._guides if each.start <= index]
        for each in self._guides:
            each.take_back(index)

    def _prepare(self) -> None:
        self._allowed = np.logical_and.reduce([each.allowed(self.tokens) for each in self._guides])
        if self._mender.complaints:
            self._allowed[self._ruled_out.get(tuple(self.tokens), [])] = False
            if not self._allowed.any():
                self._rule_out(len(self.tokens) - 1)


class Grammars:
    """The grammars of one of llama-cpp-python's `LlamaModel` objects."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @functools.cached_property
    def _pieces(self) -> list[bytes]:
        """A control token has no text in a completion, so no schema allows it."""
        return [_piece(self._model, token) for token in range(self._model.n_vocab())]

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        model, tokens = self._model, range(self._model.n_vocab())
        ends = [token for token in tokens if llama_cpp.llama_vocab_is_eog(model.vocab, token)]
        return guide.tokenizer(self._pieces, ends, lambda data: model.tokenize(data, False, False))

    def follower(self, grammar: llama_grammar.LlamaGrammar) -> Follower | None:
        """Return None for a grammar that is plain GBNF."""
        text, root = vars(grammar)["_grammar"], vars(grammar)["_root"]
        if isinstance(text, _Gbnf):
            return Follower(self._pieces, self._tokenizer, *rules_of("schema", json.loads(text.schema)))
        # llama-cpp-python would go on with a null pointer.
        if not (sampler := llama_cpp.llama_sampler_init_grammar(self._model.vocab, text.encode(), root.encode())):
            raise FieldError("grammar", f"this is not GBNF with a rule named {root}.")
        llama_cpp.llama_sampler_free(sampler)
        return None


def _piece(model: Any, token: int, size: int = 64) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    count = llama_cpp.llama_token_to_piece(model.vocab, token, buffer, size, 0, False)
    return buffer.raw[:count] if count >= 0 else _piece(model, token, -count)
