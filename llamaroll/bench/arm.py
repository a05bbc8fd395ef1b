"""An arm of the benchmark does one piece of work with one way of rolling back. Each arm runs in its own worker."""

import random
import time
from dataclasses import replace
from typing import ClassVar

from llamaroll.bench.work import Work
from llamaroll.harness.lab import Lab, Subject
from llamaroll.native.context import Context
from llamaroll.native.state_buffer import StateBuffer

_BEFORE_REWIND = 2
"""Single tokens come before each rewind, as in generation. Each turn then starts 3 further on, at another phase."""


class Arm:
    current: ClassVar["Arm | None"] = None

    def __init__(self, context: Context, way: str, work: Work) -> None:
        self.context, self._work = context, work
        self._runs = self._parts = 0
        self._rolls_back = way not in ("floor", "off")
        self._checkpoints = [StateBuffer(context, seq) for seq in range(work.sequences) if way == "checkpoints"]

    @property
    def saved_bytes(self) -> int:
        return sum(checkpoint.size for checkpoint in self._checkpoints)

    def _decode(self, count: int, outputs: int | None = None) -> None:
        words = range(self.context.model.vocabulary)
        batch = {seq: random.Random(seq + self._runs).choices(words, k=count) for seq in range(self._work.sequences)}
        self.context.submit(batch, outputs=outputs)

    def part(self) -> float:
        """Do one part of a turn, and return the seconds that it took for each time that it did the work."""
        if self._parts % self._work.parts == 0:
            self._prepare_turn()
        self._parts += 1
        started = time.perf_counter()
        for _ in range(self._work.repeats):
            self._run()
        return (time.perf_counter() - started) / self._work.repeats

    def _prepare_turn(self) -> None:
        """Do all that is not timed. Plain tokens and rewinds get the same positions in every way."""
        context, work = self.context, self._work
        if work.kind == "prefill":
            context.clear(data=False)
            return
        depth = work.tokens if work.kind == "rewind" else 0
        growth = depth + _BEFORE_REWIND + 1 if depth else work.batch * work.repeats * work.parts
        if not 0 < context.length(0) <= work.room - growth:
            context.clear(data=False)
            self._decode(work.prompt - depth, outputs=1)
            if not depth:
                self._run()  # This makes the graph and the buffers, which a steady loop has already.
        if depth:
            if self._rolls_back:
                self._decode(depth, outputs=1)
            for _ in range(_BEFORE_REWIND):
                self._decode(1)

    def _run(self) -> None:
        context, work, sequences = self.context, self._work, range(self._work.sequences)
        self._runs += 1
        if work.kind == "rewind" and self._rolls_back:
            context.truncate(0, length=context.length(0) - work.tokens)
        if work.kind != "round" or not self._rolls_back:
            self._decode(work.batch, outputs=1 if work.kind == "prefill" else None)
            return
        start, kept = context.length(0), 1 + (work.batch - 1 + self._runs % 2) // 2
        for checkpoint in self._checkpoints:
            checkpoint.save()
        self._decode(work.batch)
        if kept == work.batch:
            return
        for checkpoint in self._checkpoints:
            checkpoint.restore()
        for seq in sequences:
            context.truncate(seq, length=start if self._checkpoints else start + kept)
        if self._checkpoints:
            self._decode(kept)


def start(lab: Lab, subject: Subject, way: str, work: Work) -> bool:
    """Set up this worker's arm, and return whether the model can do the work in this way."""
    if Arm.current:
        Arm.current.context.close()
    settings = replace(work.settings(way, subject.threads), quantized=subject.q8_cache)
    context = Context(lab.model(subject), settings)
    Arm.current = Arm(context, way, work)
    return (context.window, context.replay) == (settings.window, settings.replay)


def part(_: Lab) -> tuple[float, int]:
    """Return the seconds that the work took in one part of a turn, and the size of the checkpoints in bytes."""
    assert Arm.current
    return Arm.current.part(), Arm.current.saved_bytes


def memory(lab: Lab, subject: Subject, way: str, work: Work) -> int:
    with Context(lab.model(subject), work.settings(way, subject.threads)) as context:
        return context.recurrent_bytes or 0
