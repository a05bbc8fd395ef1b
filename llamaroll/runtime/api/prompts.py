"""Turns text into a prompt's tokens, so that what looks like a control token in a message stays text.

Before the template sees a message, each such word gets a mark after its first character. The rendered prompt is
divided at the control tokens that have no mark, which are the template's own, and then the marks are removed.
"""

import functools
import json
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sized
from dataclasses import replace
from typing import Any
from weakref import WeakKeyDictionary

from llamaroll._errors import ContextFullError
from llamaroll.native.common import Request
from llamaroll.native.vocabulary import Vocabulary
from llamaroll.runtime.memory.sequence_state import common_prefix

_MARK = "\ufdd0"
"""Unicode keeps this character for a program's own use, so no text is meant to have it."""
_MARKS = re.compile(r"\ufdd0|\\ufdd0")
"""A template may write the mark as JSON's escape."""
_SLICE = 1 << 14
_SLACK = 16
"""Cutting a text in two adds at most about this many tokens."""
_TAIL = 256
"""What follows a text changes only the tokens of its last word, which is seldom as long as this."""


def unmarked(text: str) -> str:
    return _MARKS.sub("", text)


def excess(tokenize: Callable[[str], Sized], text: str, limit: int, times: int = 2) -> int:
    """Estimate the tokens of a text that has several times more than the limit, or else return 0.

    The time that this takes depends only on the limit.
    """
    count = 0
    for start in range(0, len(text) if len(text) > max(_SLICE, 2 * times * limit) else 0, _SLICE):
        if (count := count + len(tokenize(text[start : start + _SLICE])) - _SLACK) > times * limit:
            return count * len(text) // min(len(text), start + _SLICE)
    return 0


def require_fit(vocabulary: Vocabulary, text: str, limit: int, *, times: int = 2) -> None:
    if excess(lambda part: vocabulary.tokenize(part, add_special=False, parse_special=True), text, limit, times):
        raise ContextFullError(f"{len(text):,} characters do not fit in {limit} tokens. Shorten the text.")


def _strings(value: object) -> Iterator[str]:
    if isinstance(value, str):
        yield value
    elif isinstance(value, Mapping | list):
        for each in value.values() if isinstance(value, Mapping) else value:
            yield from _strings(each)


def require_room_for(vocabulary: Vocabulary, request: Request, limit: int) -> None:
    """Refuse a chat that is far too long, before marking and rendering make several copies of it.

    A template may drop earlier reasoning and ignore a variable, so the replies and the variables get more room.
    """
    given = [each["content"] for each in request.messages if each["role"] != "assistant"]
    require_fit(vocabulary, "".join(_strings([given, request.tools])), limit)
    require_fit(vocabulary, "".join(_strings([request.messages, request.variables])), limit, times=16)


def continued(vocabulary: Vocabulary, prompt: str, tokens: list[int], more: str, limit: int) -> tuple[int, list[int]]:
    """Return how many of a prompt's `tokens` stay when more text follows it, and the tokens that come after those."""
    require_fit(vocabulary, more, limit)
    tail = prompt[-_TAIL:]
    old, new = (vocabulary.tokenize(each, add_special=False, parse_special=True) for each in (tail, tail + more))
    kept = common_prefix(old, new)
    checked = len(old) - kept + _SLACK
    if len(old) < checked or old[-checked:] != tokens[-checked:]:
        old, new = tokens, vocabulary.tokenize(prompt + more, add_special=True, parse_special=True)
        kept = common_prefix(old, new)
    return len(tokens) - len(old) + kept, new[kept:]


def _any_of(words: Iterable[str]) -> str:
    return "|".join(map(re.escape, sorted(filter(None, words), key=len, reverse=True))) or "(?!)"


class Prompter:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._specials = specials = vocabulary.specials
        self._start = vocabulary.start
        controls = [word for word in specials if specials[word].control and word]
        whole = _any_of([*controls, r"\ufdd0"])
        self._controls = re.compile(f"(?={whole})(?s:.)")
        # Some templates delete words from a message's content, which could join two halves of a control token. So there
        # every bracket that can begin one is marked, unless it begins a tag that the template may look for.
        tags = set(re.findall(r"[<\[]/?\w+[>\]]", vocabulary.chat_template() or "")) - set(controls)
        brackets = _any_of({word[0] for word in controls} & set("<["))
        self._in_content = re.compile(f"(?={whole}|(?!{_any_of(tags)})(?:{brackets}))(?s:.)")
        # llama.cpp takes quadratic time to find special tokens. Those of white space overlap, so it keeps only them.
        self._dividers = re.compile(f"({_any_of(word for word in specials if word.strip())})(?!{_MARK})")

    def marked(self, request: Request) -> Request:
        messages = [self._marked_message(message) for message in request.messages]
        tools, variables = self._marked(request.tools), self._marked(request.variables)
        return replace(
            request, messages=messages, tools=tools, variables=variables, schema=self._marked(request.schema)
        )

    def _marked(self, value: Any, *, content: bool = False) -> Any:
        if isinstance(value, str):
            return (self._in_content if content else self._controls).sub(
                f"\\g<0>{_MARK}", value.replace(_MARK, "\ufffd")
            )
        if isinstance(value, Mapping):
            return {self._marked(key): self._marked(each, content=content) for key, each in value.items()}
        return [self._marked(each, content=content) for each in value] if isinstance(value, list) else value

    def _marked_message(self, message: Mapping[str, Any]) -> dict[str, Any]:
        made = {key: self._marked(each, content=key == "content") for key, each in message.items()}
        for part in made["content"][:-1] if isinstance(made["content"], list) else ():
            if kept := part["text"].rstrip():  # Two parts must not join into a control token.
                part["text"] = kept + _MARK + part["text"][len(kept) :]
        for call, given in zip(made.get("tool_calls", ()), message.get("tool_calls", ()), strict=True):
            arguments = json.loads(given["function"]["arguments"])  # An escape can hide a control token.
            if (marked := self._marked(arguments)) != arguments:
                call["function"]["arguments"] = json.dumps(marked, ensure_ascii=False)
        return made

    def tokenize(self, vocabulary: Vocabulary, prompt: str) -> list[int]:
        parts, tokens = self._dividers.split(prompt), list(self._start)
        specials = [None, *(self._specials[word] for word in parts[1::2]), None]
        plain = functools.cache(lambda text: vocabulary.tokenize(text, add_special=False, parse_special=False))
        for before, text, after in zip(specials, parts[::2], specials[1:], strict=False):
            text = text.lstrip() if before and before.strips_right else text
            text = text.rstrip() if after and after.strips_left else text
            tokens += plain(unmarked(text)) if text else []
            tokens += [after.token] if after else []
        return tokens


_prompters: WeakKeyDictionary[Vocabulary, Prompter] = WeakKeyDictionary()


def prompter(vocabulary: Vocabulary) -> Prompter:
    if vocabulary not in _prompters:
        _prompters[vocabulary] = Prompter(vocabulary)
    return _prompters[vocabulary]
