"""The options of a generation, and their checks."""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

import regex

from llamaroll._errors import ArgumentError
from llamaroll.native.context import Logits
from llamaroll.runtime import arguments
from llamaroll.runtime.generate import logprobs
from llamaroll.runtime.generate.drafting import MAX_DEPTH, Drafter
from llamaroll.runtime.generate.random_draw import RandomDraw
from llamaroll.runtime.generate.schema import Schema

UNLIMITED = 2**31


class Options(TypedDict, total=False):
    """The options that every way of generating takes. docs/python.md gives their defaults."""

    max_tokens: int | None
    stop: str | Sequence[str]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    draft: Drafter | Literal["mtp"] | None
    depth: int | None
    repeat_penalty: float
    frequency_penalty: float
    presence_penalty: float
    penalty_window: int
    logit_bias: Mapping[int, float] | None
    logits_hook: Callable[[Sequence[int], Logits], Logits | None] | None
    logprobs: int | None
    grammar: str | None
    schema: Mapping[str, Any] | type | None
    regex: str | re.Pattern[str] | None
    choices: Sequence[str] | None
    ban: str | Sequence[str]
    reject: Callable[[str], int | None] | None
    verify: Callable[[str], object] | None
    progress: Callable[[int, int], object] | None


def _pattern(given: object) -> str:
    flags = ""
    if isinstance(given, re.Pattern):
        if given.flags & re.VERBOSE:
            raise ArgumentError("regex does not take re.VERBOSE. Write the expression without comments and spaces.")
        letters = {re.IGNORECASE: "i", re.DOTALL: "s"}
        given, flags = given.pattern, "".join(letter for flag, letter in letters.items() if given.flags & flag)
    if not (isinstance(given, str) and given):
        raise ArgumentError("regex takes a regular expression that is not empty.")
    try:
        regex.compile(pattern := f"(?{flags})" * bool(flags) + given)
    except (regex.error, RecursionError) as error:
        raise ArgumentError(f"regex is not a regular expression ({error}).") from None
    return pattern


class CheckedOptions:
    """The options of one generation, after the checks that need no model."""

    def __init__(self, options: Options, *, chat: bool = False) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise ArgumentError(f"there is no option {min(unknown)!r}. They are: {', '.join(Options.__annotations__)}.")
        self._read_form(options)
        limit = options.get("max_tokens", None if chat or self.schema or self.choices else 256)
        self.max_tokens = UNLIMITED if limit is None else arguments.whole("max_tokens", limit, 0)
        self.stops = arguments.strings("stop", options.get("stop") or ())
        self.draw = RandomDraw(
            temperature=options.get("temperature", 0),
            top_k=options.get("top_k", 0),
            top_p=options.get("top_p", 1),
            min_p=options.get("min_p", 0),
            seed=options.get("seed"),
        )
        self.drafter = options.get("draft")
        if self.drafter not in (None, "mtp") and not isinstance(self.drafter, Drafter):
            raise ArgumentError(
                'draft takes PromptLookup(), DraftModel(model), "mtp", or an object with a `draft` method.'
            )
        self.depth = None if (depth := options.get("depth")) is None else arguments.whole("depth", depth, 0, MAX_DEPTH)
        self._read_adjustments(options)
        self.bans, self.reject = arguments.strings("ban", options.get("ban") or ()), options.get("reject")
        if self.reject is not None and not callable(self.reject):
            raise ArgumentError("reject takes a function of the text, which returns how many characters to take back.")
        self.verify = options.get("verify")
        if self.verify is not None and not callable(self.verify):
            raise ArgumentError("verify takes a function of the finished text, which returns whether that is good.")
        self.retries = bool(self.reject or self.verify)
        self.progress = options.get("progress")
        if self.progress is not None and not callable(self.progress):
            raise ArgumentError("progress takes a function of the tokens that are decoded, and of all in the prompt.")
        top = options.get("logprobs")
        self.logprobs = None if top is None else arguments.whole("logprobs", top, 0, logprobs.MAX_TOP)

    def _read_form(self, options: Options) -> None:
        given = [name for name in ("grammar", "schema", "regex", "choices") if options.get(name) is not None]
        if given[1:]:
            raise ArgumentError(f"{given[0]} and {given[1]} both describe the whole text. Pass only one of them.")
        self.constrained = bool(given)
        self.grammar, schema = options.get("grammar"), options.get("schema")
        self.schema = None if schema is None else Schema("schema", schema)
        if self.grammar is not None and not (
            isinstance(self.grammar, str) and self.grammar and "\0" not in self.grammar
        ):
            raise ArgumentError("grammar takes the text of a GBNF grammar.")
        self.regex = None if (pattern := options.get("regex")) is None else _pattern(pattern)
        self.choices = [] if (choices := options.get("choices")) is None else arguments.strings("choices", choices)
        if choices is not None and (isinstance(choices, str) or not self.choices):
            raise ArgumentError("choices takes a list of one or more strings.")

    def _read_adjustments(self, options: Options) -> None:
        penalties = (
            arguments.real("repeat_penalty", options.get("repeat_penalty", 1), 0.01, 100),
            arguments.real("frequency_penalty", options.get("frequency_penalty", 0), -100, 100),
            arguments.real("presence_penalty", options.get("presence_penalty", 0), -100, 100),
        )
        self.penalties = None if penalties == (1, 0, 0) else penalties
        self.penalty_window = arguments.whole("penalty_window", options.get("penalty_window", 64), 1)
        if not isinstance(biases := options.get("logit_bias") or {}, Mapping):
            raise ArgumentError("logit_bias takes a dict from tokens to numbers.")
        self.logit_bias = {
            arguments.whole("a token in logit_bias", token, 0): arguments.real(
                f"logit_bias[{token}]", bias, -math.inf, 1e6
            )
            for token, bias in biases.items()
        }
        self.logits_hook = options.get("logits_hook")
        if self.logits_hook is not None and not callable(self.logits_hook):
            raise ArgumentError("logits_hook takes a function of the tokens and the logits.")
