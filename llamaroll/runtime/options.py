"""The options of a generation, and their checks."""

from collections.abc import Sequence
from typing import TypedDict

from llamaroll._errors import ArgumentError
from llamaroll.runtime import arguments
from llamaroll.runtime.drafters import Drafter
from llamaroll.runtime.sampling import Sampler

MAX_DEPTH = 64


class Options(TypedDict, total=False):
    """The options that every way of generating takes. docs/python.md gives their defaults."""

    max_tokens: int
    stop: str | Sequence[str]
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int | None
    draft: Drafter | None
    depth: int | None


class Plan:
    """The options of one generation, after the checks that need no model."""

    def __init__(self, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise ArgumentError(f"there is no option {min(unknown)!r}. They are: {', '.join(Options.__annotations__)}.")
        self.max_tokens = arguments.whole("max_tokens", options.get("max_tokens", 256), 0)
        self.stops = arguments.strings("stop", options.get("stop") or ())
        self.sampler = Sampler(
            temperature=options.get("temperature", 0),
            top_k=options.get("top_k", 0),
            top_p=options.get("top_p", 1),
            min_p=options.get("min_p", 0),
            seed=options.get("seed"),
        )
        self.drafter = options.get("draft")
        if self.drafter is not None and not isinstance(self.drafter, Drafter):
            raise ArgumentError("draft takes PromptLookup(), DraftModel(model), or an object with a `draft` method.")
        self.depth = None if (depth := options.get("depth")) is None else arguments.whole("depth", depth, 0, MAX_DEPTH)
