"""The options of a generation, and their checks."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal, TypedDict

from llamaroll._errors import ArgumentError
from llamaroll.native.context import Logits
from llamaroll.runtime import arguments
from llamaroll.runtime.generate import logprobs
from llamaroll.runtime.generate.drafting import MAX_DEPTH, Drafter
from llamaroll.runtime.generate.random_draw import RandomDraw
from llamaroll.runtime.generate.schema import Schema


class Options(TypedDict, total=False):
    """The options that every way of generating takes. docs/python.md gives their defaults."""

    max_tokens: int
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
    ban: str | Sequence[str]
    reject: Callable[[str], int | None] | None
    progress: Callable[[int, int], object] | None


class CheckedOptions:
    """The options of one generation, after the checks that need no model."""

    def __init__(self, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise ArgumentError(f"there is no option {min(unknown)!r}. They are: {', '.join(Options.__annotations__)}.")
        self.max_tokens = arguments.whole("max_tokens", options.get("max_tokens", 256), 0)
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
        self.progress = options.get("progress")
        if self.progress is not None and not callable(self.progress):
            raise ArgumentError("progress takes a function of the tokens that are decoded, and of all in the prompt.")
        top = options.get("logprobs")
        self.logprobs = None if top is None else arguments.whole("logprobs", top, 0, logprobs.MAX_TOP)
        self.grammar, schema = options.get("grammar"), options.get("schema")
        self.schema = None if schema is None else Schema("schema", schema)
        if self.grammar is not None and not (
            isinstance(self.grammar, str) and self.grammar and "\0" not in self.grammar
        ):
            raise ArgumentError("grammar takes the text of a GBNF grammar.")
        if self.grammar and self.schema is not None:
            raise ArgumentError("grammar and schema both describe the whole text. Pass only one of them.")
        self.constrained = bool(self.grammar) or self.schema is not None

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
