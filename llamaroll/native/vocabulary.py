"""A model's tokenizer."""

from llamaroll._errors import VocabularyError
from llamaroll.native.model import Model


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
            count = self._c.llama_tokenize(self._vocabulary, data, len(data), tokens, size, add_special, parse_special)
            if count >= 0:
                return list(tokens[0:count])
            size = -count

    def piece(self, token: int, *, special: bool = False) -> bytes:
        size = 64
        while True:
            buffer = self._ffi.new("char[]", size)
            count = self._c.llama_token_to_piece(self._vocabulary, token, buffer, size, 0, special)
            if count >= 0:
                return bytes(self._ffi.unpack(buffer, count))
            size = -count

    def marks(self) -> dict[str, str]:
        """The texts of the first and last token, as chat templates name them."""
        tokens = {name: getattr(self._c, f"llama_vocab_{name}")(self._vocabulary) for name in ("bos", "eos")}
        texts = {name: self.piece(token, special=True) if token >= 0 else b"" for name, token in tokens.items()}
        return {f"{name}_token": text.decode(errors="replace") for name, text in texts.items()}

    def chat_template(self) -> str | None:
        found = self._c.llama_model_chat_template(self._model.pointer, self._ffi.NULL)
        return self._ffi.string(found).decode(errors="replace") if found else None
