"""Text on its way in, through a chat template, and on its way out, through stop strings."""

import codecs
import datetime
import json
from collections.abc import Mapping, Sequence
from typing import NoReturn

from llamaroll._errors import ArgumentError, VocabularyError
from llamaroll.native.vocabulary import Vocabulary


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def chat_prompt(vocabulary: Vocabulary, messages: Sequence[Mapping[str, object]]) -> list[int]:
    from jinja2.sandbox import ImmutableSandboxedEnvironment  # the template comes out of a downloaded file

    if not (template := vocabulary.chat_template()):
        raise VocabularyError("this model has no chat template. Write the prompt yourself, and call generate.")
    if not messages or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise ArgumentError('messages are a list such as [{"role": "user", "content": "Hello"}].')
    jinja = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals |= {"raise_exception": _refuse, "strftime_now": datetime.datetime.now().strftime}
    marks = vocabulary.marks()
    try:
        text = jinja.from_string(template).render(messages=messages, add_generation_prompt=True, **marks)
    except Exception as error:  # a template can fail in any way that Python can
        raise ArgumentError(f"the model's chat template does not take these messages ({error}).") from None
    has_start = bool(marks["bos_token"]) and text.startswith(marks["bos_token"])
    return vocabulary.tokenize(text, add_special=not has_start, parse_special=True)


class Stream:
    """Holds back half a character, and what may be the start of a stop string."""

    def __init__(self, stop: str | Sequence[str]) -> None:
        self._stops = [stop] if isinstance(stop, str) else list(stop)
        if not all(isinstance(each, str) and each for each in self._stops):
            raise ArgumentError("stop takes strings that are not empty.")
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._held = ""
        self.stopped = False

    def feed(self, data: bytes) -> str:
        text = self._held + self._decoder.decode(data)
        if found := [at for each in self._stops if (at := text.find(each)) >= 0]:
            self._held, self.stopped = "", True
            return text[: min(found)]
        sizes = [size for each in self._stops for size in range(1, len(each)) if text.endswith(each[:size])]
        safe = len(text) - max(sizes, default=0)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        return "" if self.stopped else self._held + self._decoder.decode(b"", final=True)
