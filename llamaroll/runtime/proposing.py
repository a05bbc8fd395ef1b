"""Asks a drafter for drafts, at the depth that pays."""

import time
from collections.abc import Sequence
from typing import Literal

from llamaroll.native.mtp import ContextWithHead
from llamaroll.runtime import arguments
from llamaroll.runtime.drafters import Drafter
from llamaroll.runtime.engine import Engine
from llamaroll.runtime.pacing import Pacer
from llamaroll.runtime.track import Track

_DEFAULT_DEPTH = 8


class Proposer:
    """Each call of `propose` is followed by one of `learn`."""

    def __init__(self, engine: Engine, drafter: Drafter | Literal["mtp"] | None, depth: int | None) -> None:
        self._drafter, self._depth, self._pacer = drafter, depth, Pacer(engine.round_seconds)
        self._window, self._vocabulary_size = engine.native.window or _DEFAULT_DEPTH, engine.native.model.vocabulary
        self._guess: list[int] = []
        self._probing = False

    def propose(self, track: Track, limit: int) -> list[int]:
        """Return a draft of at most `limit` tokens to follow the track's."""
        self._guess = []
        if self._drafter is None:
            return []
        pacer = self._pacer
        depth = pacer.depth(min(limit, self._window)) if self._depth is None else min(limit, self._depth)
        self._probing = not depth and self._depth is None and pacer.may_probe
        if depth or self._probing:
            started = time.perf_counter()
            if isinstance(self._drafter, str):
                assert isinstance(track.slot.native, ContextWithHead)
                offered: Sequence[int] = track.slot.native.draft(track.slot.id, len(track.tokens) - 1, track.tokens[-1])
            else:
                offered = self._drafter.draft(tuple(track.tokens), depth or 1)
            self._guess = arguments.tokens(offered, self._vocabulary_size)[: depth or 1]
            pacer.drafted(len(self._guess), time.perf_counter() - started, probe=self._probing)
        return self._guess[:depth]

    def learn(self, track: Track, chosen: list[int | None], seconds: float) -> None:
        """Note the tokens that the target chose in this round, and how long verifying took."""
        if isinstance(track.slot.native, ContextWithHead) and self._guess:
            track.slot.native.accept(track.slot.id, len(chosen) - 1)
        accepted = int(chosen[:1] == self._guess) if self._probing else len(chosen) - 1
        self._pacer.verified(0 if self._probing else len(self._guess), seconds)
        self._pacer.judged(accepted, len(self._guess))
