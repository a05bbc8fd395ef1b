"""Makes the drop-in follow a JSON schema with the Python interface's own code, and refuse a GBNF that does not parse.

llama-cpp-python turns every schema into GBNF in one function. Its result now carries the schema along.
"""

import ctypes
import functools
import json
from contextlib import suppress
from typing import Any

import llama_cpp
import llguidance
import numpy as np
from llama_cpp import llama_grammar

from llamaroll.compat._openai import FieldError, rules_of
from llamaroll.native.context import Logits
from llamaroll.runtime.generate import guide
from llamaroll.runtime.generate.schema import Schema, SchemaError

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
    """A logits processor that keeps one completion to its schema.

    An error in a processor would be lost in C, so `accept` prepares the next mask outside the sampler.
    """

    def __init__(self, model: Any, tokenizer: llguidance.LLTokenizer, schema: Schema, rule: str) -> None:
        self._model, self._schema, self._guide = model, schema, guide.Guide(tokenizer, f"start: {rule}", 0)
        self._ends, self._tokens = tokenizer.eos_tokens, list[int]()
        self._allowed = self._guide.allowed([])

    def __call__(self, _: object, logits: Logits) -> Logits:
        return np.where(self._allowed, logits, np.float32(-np.inf))

    def accept(self, token: int) -> None:
        if token not in self._ends:
            self._tokens.append(token)
            self._allowed = self._guide.allowed(self._tokens)
            return
        text = self._model.detokenize(self._tokens).decode(errors="replace")
        if complaint := self._schema.complaint(text, text, 0):
            raise SchemaError(f"the model's text does not fit its schema ({complaint.message}). Ask again.")


class Grammars:
    """The grammars of one of llama-cpp-python's `LlamaModel` objects."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @functools.cached_property
    def _tokenizer(self) -> llguidance.LLTokenizer:
        """A control token has no text in a completion, so no schema allows it."""
        model, tokens = self._model, range(self._model.n_vocab())
        ends = [token for token in tokens if llama_cpp.llama_vocab_is_eog(model.vocab, token)]
        pieces = [_piece(model, token) for token in tokens]
        return guide.tokenizer(pieces, ends, lambda data: model.tokenize(data, False, False))

    def follower(self, grammar: llama_grammar.LlamaGrammar) -> Follower | None:
        """Return None for a grammar that is plain GBNF."""
        text, root = vars(grammar)["_grammar"], vars(grammar)["_root"]
        if isinstance(text, _Gbnf):
            return Follower(self._model, self._tokenizer, *rules_of("schema", json.loads(text.schema)))
        # llama-cpp-python would go on with a null pointer.
        if not (sampler := llama_cpp.llama_sampler_init_grammar(self._model.vocab, text.encode(), root.encode())):
            raise FieldError("grammar", f"this is not GBNF with a rule named {root}.")
        llama_cpp.llama_sampler_free(sampler)
        return None


def _piece(model: Any, token: int, size: int = 64) -> bytes:
    buffer = ctypes.create_string_buffer(size)
    count = llama_cpp.llama_token_to_piece(model.vocab, token, buffer, size, 0, False)
    return buffer.raw[:count] if count >= 0 else _piece(model, token, -count)
