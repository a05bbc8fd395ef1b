"""Generates text, with or without drafts."""

import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Literal, TypedDict

from llamaroll._errors import ArgumentError
from llamaroll.native.vocabulary import Vocabulary
from llamaroll.runtime import arguments
from llamaroll.runtime.drafters import Drafter
from llamaroll.runtime.engine import Engine, Track
from llamaroll.runtime.pacing import Pacer
from llamaroll.runtime.sampling import Sampler
from llamaroll.runtime.text import Stream

MAX_DEPTH = 64
_DEFAULT_DEPTH = 8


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


@dataclass
class Statistics:
    tokens: int = 0
    prompt_decoded: int = 0
    """The number of tokens decoded before the first new one. A reused prefix does not count."""
    drafted: int = 0
    accepted: int = 0
    rewinds: Counter[str] = field(default_factory=Counter)
    """The number of rewinds of each kind: window, checkpoint or start."""
    decoded_again: int = 0
    prompt_seconds: float = 0.0
    seconds: float = 0.0
    """The time spent after the prompt. The caller's own time between pieces does not count."""

    @property
    def tokens_per_second(self) -> float:
        return self.tokens / self.seconds if self.seconds else 0.0


class Plan:
    """The options of one generation, after they have been checked."""

    def __init__(self, options: Options) -> None:
        if unknown := options.keys() - Options.__annotations__.keys():
            raise ArgumentError(f"there is no option {min(unknown)!r}. They are: {', '.join(Options.__annotations__)}.")
        self.max_tokens = arguments.whole("max_tokens", options.get("max_tokens", 256), 0)
        self.stream = Stream(options.get("stop") or ())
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


class Generation(Iterator[str]):
    """An iterator over pieces of text. Each piece is generated when it is asked for."""

    def __init__(
        self,
        engine: Engine,
        locked: Callable[[], AbstractContextManager[Track]],
        vocabulary: Vocabulary,
        prompt: list[int],
        plan: Plan,
        costs: dict[int, float],
    ) -> None:
        if not prompt:
            raise ArgumentError("there is nothing to continue. Pass a prompt of at least one token.")
        engine.require_room(len(prompt))
        self._engine, self._locked, self._vocabulary, self._plan = engine, locked, vocabulary, plan
        self._all, self._start, self._pacer = list(prompt), len(prompt), Pacer(costs)
        self.text = ""
        """The text of all the pieces so far."""
        self.statistics = Statistics()
        self.finish: Literal["end", "stop", "max_tokens", "full"] | None = None
        """Why the text ended: the model's end token, a stop string, `max_tokens`, or a full context."""

    @property
    def tokens(self) -> list[int]:
        return self._all[self._start :]

    def read(self) -> str:
        """Run to the end, and return the whole text."""
        for _ in self:
            pass
        return self.text

    def __next__(self) -> str:
        while not self.finish:
            with self._locked() as track:
                piece = self._step(track)
            if piece:
                self.text += piece
                return piece
        raise StopIteration

    def _step(self, track: Track) -> str:
        engine, counts = self._engine, self.statistics
        started, rewinds, again, decoded = time.perf_counter(), track.rewinds.copy(), track.decoded_again, track.decoded
        room = min(self._plan.max_tokens - counts.tokens, engine.length - len(self._all))
        tokens: list[int] = []
        if not counts.tokens or track.tokens != self._all:  # the caller may have used the sequence between pieces
            engine.move_to(track, self._all)
            if room:
                tokens = [self._plan.sampler(engine.logits(track))]
            if not counts.tokens:
                counts.prompt_decoded, counts.prompt_seconds = track.decoded - decoded, time.perf_counter() - started
                started = time.perf_counter()
        else:
            tokens = self._round(track, room - 1)
        kept, piece = self._as_text(tokens)
        engine.keep(track, kept, decoded=min(len(kept), len(tokens) - 1))
        self._all += kept
        counts.tokens += len(kept)
        if not self.finish and len(kept) == room:
            self.finish = "max_tokens" if counts.tokens == self._plan.max_tokens else "full"
        counts.rewinds.update({str(how): count for how, count in (track.rewinds - rewinds).items()})
        counts.decoded_again += track.decoded_again - again
        counts.seconds += time.perf_counter() - started
        return piece + self._plan.stream.flush() if self.finish else piece

    def _round(self, track: Track, most: int) -> list[int]:
        plan, pacer, native = self._plan, self._pacer, self._engine.native
        depth = pacer.depth(min(most, native.window or _DEFAULT_DEPTH)) if plan.depth is None else min(most, plan.depth)
        probe = not depth and plan.depth is None and pacer.may_probe
        guess: list[int] = []
        if plan.drafter is not None and (depth or probe):
            started = time.perf_counter()
            offered = plan.drafter.draft(tuple(self._all), depth or 1)
            guess = arguments.tokens(offered, native.model.vocabulary)[: depth or 1]
            pacer.drafted(len(guess), time.perf_counter() - started, probe=probe)
        draft, started = guess[:depth], time.perf_counter()
        tokens = plan.sampler.verify(self._engine.verify(track, draft), draft)
        pacer.verified(len(draft), time.perf_counter() - started)
        pacer.judged(int(tokens[:1] == guess) if probe else len(tokens) - 1, len(guess))
        self.statistics.drafted += len(draft)
        self.statistics.accepted += len(tokens) - 1
        return tokens

    def _as_text(self, tokens: list[int]) -> tuple[list[int], str]:
        """Return the tokens up to the end of the text, and the part of their text that can be shown now."""
        text, stream = "", self._plan.stream
        for i, token in enumerate(tokens):
            if token in self._vocabulary.ends:
                self.finish = "end"
                return tokens[:i], text
            text += stream.feed(self._vocabulary.piece(token)) if self._vocabulary.has_text else ""
            if stream.stopped:
                self.finish = "stop"
                return tokens[: i + 1], text
        return tokens, text
