"""Renders chat messages as a prompt, through the model's own template."""

import datetime
import json
from collections.abc import Mapping, Sequence
from typing import NoReturn

from jinja2.ext import Extension, loopcontrols
from jinja2.nodes import Node
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment

from llamaroll._errors import ArgumentError, VocabularyError
from llamaroll.native.vocabulary import Vocabulary


class _GenerationTag(Extension):
    """A `generation` block marks the assistant's words for training. A prompt includes the block's body as is."""

    tags = {"generation"}  # noqa: RUF012 (the base class declares it so)

    def parse(self, parser: Parser) -> list[Node]:
        next(parser.stream)
        return parser.parse_statements(("name:endgeneration",), drop_needle=True)


def _raise_exception(message: str) -> NoReturn:
    raise ValueError(message)


def prompt(vocabulary: Vocabulary, messages: Sequence[Mapping[str, object]]) -> list[int]:
    if not (template := vocabulary.chat_template()):
        raise VocabularyError("this model has no chat template. Write the prompt yourself, and call generate.")
    if not messages or not all(isinstance(each, Mapping) and "role" in each for each in messages):
        raise ArgumentError('messages are a list such as [{"role": "user", "content": "Hello"}].')
    # The template comes from a downloaded file, so it runs in a sandbox.
    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols, _GenerationTag]
    )
    jinja.filters["tojson"] = lambda value, **options: json.dumps(value, **{"ensure_ascii": False} | options)
    jinja.globals |= {"raise_exception": _raise_exception, "strftime_now": datetime.datetime.now().strftime}
    marks = vocabulary.marks()
    try:
        text = jinja.from_string(template).render(messages=messages, add_generation_prompt=True, **marks)
    except Exception as error:  # a template can fail in any way that Python can
        raise ArgumentError(f"the model's chat template does not take these messages ({error}).") from None
    has_start = bool(marks["bos_token"]) and text.startswith(marks["bos_token"])
    return vocabulary.tokenize(text, add_special=not has_start, parse_special=True)
