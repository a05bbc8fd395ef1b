"""Chat templates, reply parsers and grammars. They come from llama.cpp's libllama-common by way of common.h."""

import functools
import json
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import cffi
import numpy as np
from numpy.typing import NDArray

from llamaroll._errors import LlamarollError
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


_loaded = functools.cache(Common)


def load(library: Library, *, sessions: bool = True) -> Common:
    """Without `sessions`, the caller only renders prompts, which every base can do."""
    if sessions and not common_build.has_sessions(library.build):
        raise LlamarollError(f"base {library.build.base} is too old for this. Use the default base.")
    return _loaded(library)


class Grammar:
    """A grammar, and how far a text has come in it. It may be used only while its model is open."""

    def __init__(self, common: Common, pointer: Any) -> None:
        self._common, self._pointer = common, common.owned(pointer, "grammar")

    @classmethod
    def parse(cls, model: Model, gbnf: str) -> "Grammar":
        common = load(model.library)
        model.library.first_error = ""
        with model.in_use():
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
    def __init__(self, model: Model, source: str) -> None:
        self.model, self.common = model, load(model.library, sessions=False)
        with model.in_use():
            self.pointer = self.common.owned(self.common.c.llamaroll_templates_init(model.pointer), "templates")
            able = json.loads(self.common.text(self.common.c.llamaroll_templates_capabilities(self.pointer)))
        self.parses = common_build.has_sessions(model.library.build)
        """Whether replies are parsed. Otherwise all of a reply is its answer."""
        self.jinja = "{" in source or source == "chatml"
        """Otherwise the template is the name of one that is built into libllama."""
        self.thinks: bool = self.jinja and able["thinks"]
        self.takes_tools: bool = self.parses and (able["supports_tools"] or able["supports_tool_calls"])
        self.takes_parallel_calls: bool = able["supports_parallel_tool_calls"]
        self.shows_schema = "response_format" in source


@dataclass(frozen=True)
class Request:
    """What a template is given, in OpenAI's format."""

    messages: Sequence[Mapping[str, Any]]
    tools: Sequence[Mapping[str, Any]]
    variables: Mapping[str, Any]
    tool_choice: str = "auto"
    parallel_tool_calls: bool = True
    schema: str = ""
    resume: bool = False
    """Whether the reply continues the last message."""


Piece = tuple[str, int | None]
"""A part of a reply, and the token that it begins, if any."""
Split = Callable[[str], tuple[str, str]]
"""A function that divides a reply into its reasoning and its answer."""
_EMPTY: dict[str, Any] = {"content": "", "reasoning": "", "calls": []}


def _all_answer(text: str) -> tuple[str, str]:
    return "", text


class Session:
    """The prompt and the parser of one reply. A parsed message has `content`, `reasoning` and `calls`."""

    def __init__(self, templates: Templates, request: Request) -> None:
        """The defaults are llama-server's, so that both make the same prompt of a request."""
        self._model, self._common = model, common = templates.model, templates.common
        self._split: Split | None = None if templates.parses else _all_answer
        fields = vars(request) | {"jinja": templates.jinja}
        fields["variables"] = {"preserve_reasoning": True, **request.variables}
        fields["thinking"] = request.variables.get("enable_thinking", templates.thinks)
        fields["parallel_tool_calls"] &= templates.takes_parallel_calls
        with model.in_use():
            pointer = common.c.llamaroll_session_init(model.pointer, templates.pointer, _encoded(fields))
        self._pointer = common.owned(pointer, "session")
        found = json.loads(common.text(common.c.llamaroll_session_describe(self._pointer)))
        self.prompt: str = found["prompt"]
        self.stops: list[str] = found["stops"]
        self.preserved = frozenset[int](found.get("preserved", ()))
        """The control tokens that the parser needs to see."""
        self.has_grammar: bool = found.get("has_grammar", False)
        self.thinking_ends: list[str] = found.get("thinking_ends", [])
        self.begun: dict[str, Any] = found.get("message") or _EMPTY
        """The message before any of the reply has been parsed."""
        self._text = ""

    def parse_with(self, split: Split = _all_answer) -> None:
        """Let a function take the place of the template's parser, for a reply whose form is known."""
        self._split, self.begun = split, _EMPTY

    def grammar(self) -> Grammar:
        with self._model.in_use():
            pointer = self._common.c.llamaroll_grammar_of_session(self._model.pointer, self._pointer)
        return Grammar(self._common, pointer)

    def parse(self, pieces: Sequence[Piece], *, first: bool, last: bool) -> dict[str, Any]:
        """Add text, and parse all that came since the `first` pieces. Only new first pieces may follow the `last`."""
        if self._split:
            self._text = ("" if first else self._text) + "".join(text for text, _ in pieces)
            return _EMPTY | dict(zip(("reasoning", "content"), self._split(self._text), strict=True))
        listed = _encoded([{"text": text, "token": -1 if token is None else token} for text, token in pieces])
        found = self._common.text(self._common.c.llamaroll_session_feed(self._pointer, listed, first, last))
        return dict(json.loads(found))
