"""Chat templates, reply parsers and grammars. They come from llama.cpp's libllama-common by way of common.h."""

import functools
import json
from collections.abc import Sequence
from typing import Any

import cffi
import numpy as np
from numpy.typing import NDArray

from llamaroll.native import common_build
from llamaroll.native.context import Logits
from llamaroll.native.library import Library, NativeError
from llamaroll.native.model import Model


class CommonError(NativeError):
    """libllama-common rejected its input. The message is its own."""


def _encoded(value: object) -> bytes:
    return json.dumps(value, ensure_ascii=False).encode(errors="replace")


class Common:
    def __init__(self, library: Library) -> None:
        common, shim = common_build.prepare(library.build)
        self.ffi: Any = cffi.FFI()
        self.ffi.cdef(common_build.HEADER.read_text())
        try:
            self._common = self.ffi.dlopen(str(common))
            self.c: Any = self.ffi.dlopen(str(shim))
        except OSError as error:
            raise NativeError(f"{str(error).partition('.  Additionally')[0]}. Run `llamaroll cache --clear`.") from None

    def checked(self, result: Any) -> Any:
        if not result:
            raise CommonError(" ".join(self.ffi.string(self.c.llamaroll_error()).decode(errors="replace").split()))
        return result

    def owned(self, pointer: Any, kind: str) -> Any:
        """Return a pointer that frees its object when it is dropped."""
        return self.ffi.gc(self.checked(pointer), getattr(self.c, f"llamaroll_{kind}_free"))

    def text(self, result: Any) -> str:
        return str(self.ffi.string(self.checked(result)).decode(errors="replace"))


@functools.cache
def load(library: Library) -> Common:
    return Common(library)


def schema_to_gbnf(library: Library, schema: object) -> str:
    common = load(library)
    return common.text(common.c.llamaroll_schema_to_gbnf(_encoded(schema)))


class Grammar:
    """A grammar, and how far a text has come in it. It may be used only while its model is open."""

    def __init__(self, common: Common, pointer: Any) -> None:
        self._common, self._pointer = common, common.owned(pointer, "grammar")

    @classmethod
    def parse(cls, model: Model, gbnf: str) -> "Grammar":
        common = load(model.library)
        model.library.first_error = ""
        pointer = common.c.llamaroll_grammar_init(model.pointer, gbnf.encode(errors="replace"))
        if not pointer and model.library.first_error:
            raise CommonError(model.library.first_error)
        return cls(common, pointer)

    def copy(self) -> "Grammar":
        return Grammar(self._common, self._common.c.llamaroll_grammar_clone(self._pointer))

    def allowed(self, tokens: NDArray[np.int32]) -> NDArray[np.bool_]:
        """Return for each token whether it may come next."""
        logits: Logits = np.zeros(len(tokens), np.float32)
        buffers = self._common.ffi.from_buffer("int32_t[]", tokens), self._common.ffi.from_buffer("float[]", logits)
        self._common.checked(self._common.c.llamaroll_grammar_mask(self._pointer, *buffers, len(tokens)))
        return np.isfinite(logits)

    def accept(self, token: int) -> bool:
        """Move on by an allowed token that does not end the text. After a result of False, the grammar is spoiled.

        That happens when one token both triggers a lazy grammar and goes on in a way that breaks it.
        """
        return bool(self._common.c.llamaroll_grammar_accept(self._pointer, token))


class Templates:
    def __init__(self, model: Model) -> None:
        self.model, self.common = model, load(model.library)
        self.pointer = self.common.owned(self.common.c.llamaroll_templates_init(model.pointer), "templates")
        capabilities = json.loads(self.common.text(self.common.c.llamaroll_templates_capabilities(self.pointer)))
        self.takes_tools: bool = capabilities["supports_tools"] or capabilities["supports_tool_calls"]
        self.takes_parallel_calls: bool = capabilities["supports_parallel_tool_calls"]


class Session:
    """The prompt and the parser of one reply. A parsed message has `content`, `reasoning` and `calls`."""

    def __init__(
        self,
        templates: Templates,
        messages: Sequence[object],
        tools: Sequence[object],
        variables: object,
        *,
        tool_choice: str,
        schema: object = None,
        resume: bool = False,
    ) -> None:
        self._model, self._common = model, common = templates.model, templates.common
        request = {"messages": messages, "tools": tools, "variables": variables, "tool_choice": tool_choice}
        request |= {"schema": "" if schema is None else _encoded(schema).decode(), "resume": resume}
        request["parallel_tool_calls"] = templates.takes_parallel_calls
        pointer = common.c.llamaroll_session_init(model.pointer, templates.pointer, _encoded(request))
        self._pointer = common.owned(pointer, "session")
        found = json.loads(common.text(common.c.llamaroll_session_describe(self._pointer)))
        self.prompt: list[tuple[str, bool]] = found["prompt"]
        """Its parts, each with whether it comes from the messages rather than from the template."""
        self.stops: list[str] = found["stops"]
        self.preserved = frozenset[int](found["preserved"])
        """The control tokens that the parser needs to see."""
        self.has_grammar: bool = found["has_grammar"]
        self.message: dict[str, Any] = found["message"]

    def grammar(self) -> Grammar:
        return Grammar(self._common, self._common.c.llamaroll_grammar_of_session(self._model.pointer, self._pointer))

    def feed(self, pieces: Sequence[tuple[str, int | None]], *, last: bool) -> None:
        """Parse more text into `message`. Each piece names the token that it begins, if any. Nothing follows `last`."""
        listed = _encoded([{"text": text, "token": -1 if token is None else token} for text, token in pieces])
        self.message = json.loads(self._common.text(self._common.c.llamaroll_session_feed(self._pointer, listed, last)))
