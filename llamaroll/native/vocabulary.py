"""A model's tokenizer."""

import functools
from typing import NamedTuple

from llamaroll._errors import VocabularyError
from llamaroll.native.model import Model


class Special(NamedTuple):
    token: int
    control: bool
    strips_left: bool
    """Whether the token swallows the white space before it."""
    strips_right: bool


class Vocabulary:
    """Tokens given to it must be in range: C asserts that."""

    def __init__(self, model: Model) -> None:
        self._model = model
        self._c, self._ffi = c, _ = model.library.c, model.library.ffi
        self._pointer = c.llama_model_get_vocab(model.pointer)
        self.has_text: bool = c.llama_vocab_type(self._pointer) != c.LLAMA_VOCAB_TYPE_NONE
        tokens = range(model.vocabulary if self.has_text else 0)
        self.ends = frozenset(token for token in tokens if c.llama_vocab_is_eog(self._pointer, token))
        """The tokens that end a text or a turn."""

    @property
    def _vocabulary(self) -> object:
        if self._model.pointer and not self.has_text:
            raise VocabularyError("this model has no tokenizer. Pass tokens instead of text.")
        return self._pointer

    def tokenize(self, text: str, *, add_special: bool, parse_special: bool) -> list[int]:
        data = text.encode(errors="replace")
        size = len(data) + 8
        while True:
            tokens = self._ffi.new("llama_token[]", size)
            with self._model.in_use():
                count = self._c.llama_tokenize(
                    self._vocabulary, data, len(data), tokens, size, add_special, parse_special
                )
            if count >= 0:
                return list(tokens[0:count])
            size = -count

    def piece(self, token: int, *, special: bool = False) -> bytes:
        size = 64
        while True:
            buffer = self._ffi.new("char[]", size)
            with self._model.in_use():
                count = self._c.llama_token_to_piece(self._vocabulary, token, buffer, size, 0, special)
            if count >= 0:
                return bytes(self._ffi.unpack(buffer, count))
            size = -count

    @functools.cached_property
    def pieces(self) -> list[bytes]:
        """The bytes of each token, with the text of a control token."""
        buffer, found = self._ffi.new("char[256]"), []
        with self._model.in_use():
            for token in range(self._model.vocabulary if self.has_text else 0):
                count = self._c.llama_token_to_piece(self._pointer, token, buffer, len(buffer), 0, True)
                found.append(self._ffi.unpack(buffer, count) if count >= 0 else self.piece(token, special=True))
        return found

    @functools.cached_property
    def markup(self) -> frozenset[int]:
        """The special tokens, but for those that are white space."""
        return self.ends | {each.token for text, each in self.specials.items() if each.control or text.strip()}

    @functools.cached_property
    def alphabetical(self) -> list[int]:
        """The tokens that are not markup, in the order of their bytes."""
        return sorted(set(range(len(self.pieces))) - self.markup, key=self.pieces.__getitem__)

    @functools.cached_property
    def suppressed(self) -> list[int]:
        """The tokens that the model's file says never to generate."""
        count = self._ffi.new("int32_t *")
        with self._model.in_use():
            tokens = self._c.llama_vocab_get_suppress_tokens(self._pointer, count) if self.has_text else []
            return [token for token in (tokens[i] for i in range(count[0])) if 0 <= token < self._model.vocabulary]

    @functools.cached_property
    def blanks(self) -> list[int]:
        """The tokens that are white space."""
        return [token for token in self.alphabetical if self.pieces[token].isspace()]

    @functools.cached_property
    def start(self) -> list[int]:
        """The tokens that come before every text."""
        with self._model.in_use():
            return [self._c.llama_vocab_bos(self._pointer)] * self._c.llama_vocab_get_add_bos(self._vocabulary)

    @functools.cached_property
    def specials(self) -> dict[str, Special]:
        """The tokens that the tokenizer looks for before it divides the rest, by their text."""
        c, found = self._c, {}
        control = c.LLAMA_TOKEN_ATTR_CONTROL | c.LLAMA_TOKEN_ATTR_UNKNOWN
        special = control | c.LLAMA_TOKEN_ATTR_USER_DEFINED
        with self._model.in_use():
            vocabulary = self._vocabulary
            for token in range(self._model.vocabulary):
                if (kind := c.llama_vocab_get_attr(vocabulary, token)) & special:
                    text = self._ffi.string(c.llama_vocab_get_text(vocabulary, token)).decode(errors="replace")
                    flags = (kind & flag for flag in (control, c.LLAMA_TOKEN_ATTR_LSTRIP, c.LLAMA_TOKEN_ATTR_RSTRIP))
                    found[text] = Special(token, *map(bool, flags))
        return found

    def chat_template(self) -> str | None:
        with self._model.in_use():
            found = self._c.llama_model_chat_template(self._model.pointer, self._ffi.NULL)
            return self._ffi.string(found).decode(errors="replace") if found else None
