"""Turns chat messages into a prompt's tokens, so that what looks like a control token in a message stays text.

A chat handler renders the messages as one string, and tokenizes that with control tokens on. So each lookalike gets a
mark after its first character before the handler sees it, and the mark is taken out again as the prompt is tokenized.
"""

import copy
import functools
import json
import re
from typing import Any

import llama_cpp
from llama_cpp.llama_chat_format import ChatFormatterResponse, Jinja2ChatFormatter

from llamaroll.compat._openai import FieldError

_MARK = "\ufdd0\ufdef"
"""Unicode reserves these noncharacters for use inside a program."""


class Quoting:
    """The control tokens of one of llama-cpp-python's `LlamaModel` objects."""

    def __init__(self, model: Any) -> None:
        self._model = model

    @functools.cached_property
    def _controls(self) -> re.Pattern[str]:
        model, kinds = self._model, llama_cpp.LLAMA_TOKEN_ATTR_CONTROL | llama_cpp.LLAMA_TOKEN_ATTR_UNKNOWN
        texts = (model.token_get_text(token) for token in range(model.n_vocab()) if model.token_get_attr(token) & kinds)
        longest_first = sorted((text for text in texts if len(text) > 1), key=len, reverse=True)
        return re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def quote(self, value: Any) -> Any:
        """Return a copy of a JSON value, with marks in all of its strings."""
        if isinstance(value, dict):
            return {self.quote(key): self.quote(each) for key, each in value.items()}
        if isinstance(value, list | tuple):
            return [self.quote(each) for each in value]
        while isinstance(value, str) and self._controls.search(value):  # One lookalike can overlap another.
            value = self._controls.sub(lambda found: found[0][0] + _MARK + found[0][1:], value)
        return value

    def tokenize(self, text: bytes, *, add_bos: bool) -> list[int] | None:
        """Return the tokens of a prompt that has marks, or None if it has none."""
        if _MARK.encode() not in text:
            return None
        tokens: list[int] = []
        for part in filter(None, self._controls.split(text.decode(errors="replace"))):
            unmarked = part.replace(_MARK, "")
            tokens += self._model.tokenize(unmarked.encode(), add_bos and not tokens, special=unmarked == part)
        return tokens


class _Arguments(dict[str, Any]):
    """The arguments of a tool call. Some templates walk them as a dict, and others print or join them as JSON."""

    def __str__(self) -> str:
        return json.dumps(self, ensure_ascii=False)

    def __add__(self, other: str) -> str:
        return str(self) + other

    def __radd__(self, other: str) -> str:
        return other + str(self)


class Formatter(Jinja2ChatFormatter):
    """Renders a model's own template.

    It sets no stopping criteria, which would make a drafting model store all logits. A completion stops at the end
    token without them.
    """

    def __init__(self, template: str, quoting: Quoting, *, eos_token: str, bos_token: str) -> None:
        super().__init__(template, eos_token, bos_token)
        self._quoting = quoting

    def __call__(self, *, messages: Any, **options: Any) -> ChatFormatterResponse:
        if any(
            "image_url" in part for each in messages if isinstance(each["content"], list) for part in each["content"]
        ):
            raise FieldError("messages", "an image needs a vision handler. Choose one for this model.")
        messages = copy.deepcopy(messages)
        for message in messages:
            # DeepSeek's templates show the calls only of a message whose content is null, which most others fail on.
            if message.get("tool_calls") and "message['content'] is none" in self.template:
                message["content"] = message["content"] or None
        functions = [call["function"] for message in messages for call in message.get("tool_calls", ())]
        for function in functions:
            function["arguments"] = self._parsed(function.get("arguments") or {})
        try:
            return super().__call__(messages=messages, **self._quoting.quote(options))
        except Exception as error:  # a template can fail in any way that Python can
            cause = f"the model's chat template does not take these ({error})."
            if not all(isinstance(function["arguments"], dict) for function in functions):
                cause += " The arguments of a tool call are not a JSON object."
            raise FieldError("messages", cause) from error

    def _parsed(self, arguments: object) -> object:
        """What is not a JSON object stays as it is, since some templates can show the model its broken call."""
        try:
            parsed = json.loads(arguments) if isinstance(arguments, str) else arguments
        except ValueError:
            return arguments
        # JSON's escapes can have hidden a lookalike until now.
        return _Arguments(self._quoting.quote(parsed)) if isinstance(parsed, dict) else arguments
