"""An arm of the benchmark does one piece of work with one way of rolling back. Each arm runs in its own worker."""

import time
from dataclasses import dataclass
from typing import ClassVar

from llamaroll.checks.driver.lab import Lab, Subject
from llamaroll.checks.scenario.steps import token
from llamaroll.native.context import Context, Settings
from llamaroll.native.state_buffer import StateBuffer

WAYS = ("floor", "checkpoints", "snapshots", "replay", "portable")
"""The floor decodes the same batch with rollback off, and takes nothing back."""

_PROMPT = 16
_ROOM = 256
"""llama.cpp pads the attention cells in use to this number, so below it attention costs the same in every way."""


@dataclass(frozen=True)
class Work:
    kind: str
    """A `round` verifies a draft of `window` tokens and keeps half. A `token` decodes one, and a `prefill` `tokens`."""
    window: int
    sequences: int = 1
    tokens: int = 0

    @property
    def batch(self) -> int:
        return {"round": self.window + 1, "token": 1}.get(self.kind, self.tokens)

    def __str__(self) -> str:
        what = {"round": "round", "token": "plain token", "prefill": f"prefill of {self.tokens}"}[self.kind]
        return f"{what}, K={self.window}" + f", {self.sequences} sequences" * (self.sequences > 1)

    def settings(self, way: str, threads: int) -> Settings:
        return Settings(
            window=0 if way in ("floor", "checkpoints") else self.window,
            replay=way in ("replay", "portable"),
            portable=way == "portable",
            sequences=self.sequences,
            length=max(_ROOM, 4 * self.batch + _PROMPT),
            batch=max(2048, self.batch * self.sequences),
            ubatch=512,
            flash=True,
            threads=threads,
        )


class Arm:
    current: ClassVar["Arm | None"] = None

    def __init__(self, context: Context, way: str, work: Work) -> None:
        self.context, self._way, self._work = context, way, work
        self._turn = 0
        self._checkpoints = [StateBuffer(context, seq) for seq in range(work.sequences) if way == "checkpoints"]

    @property
    def saved_bytes(self) -> int:
        return sum(checkpoint.size for checkpoint in self._checkpoints)

    def _decode(self, count: int, outputs: int | None = None) -> None:
        words = self.context.model.vocabulary
        batch = {seq: [token(seq + self._turn, i, words) for i in range(count)] for seq in range(self._work.sequences)}
        self.context.submit(batch, outputs=outputs)

    def turn(self) -> float:
        """Does the work once, and returns the seconds that it took."""
        length, work = self.context.length(0), self._work
        if work.kind == "prefill":
            self.context.clear(data=False)
        elif not length or length + work.batch > max(_ROOM, 4 * work.batch):
            self.context.clear(data=False)
            self._decode(_PROMPT, outputs=1)
            self._run()  # This untimed run makes the graph and the buffers, which a steady loop has already.
        started = time.perf_counter()
        self._run()
        return time.perf_counter() - started

    def _run(self) -> None:
        context, work, sequences = self.context, self._work, range(self._work.sequences)
        self._turn += 1
        if work.kind != "round" or self._way == "floor":
            self._decode(work.batch, outputs=1 if work.kind == "prefill" else None)
            return
        start, kept = context.length(0), 1 + (work.window + self._turn % 2) // 2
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
    """Sets up this worker's arm, and returns whether the model can do the work in this way."""
    if Arm.current:
        Arm.current.context.close()
    settings = work.settings(way, subject.threads)
    context = Context(lab.model(subject), settings)
    Arm.current = Arm(context, way, work)
    return (context.window, context.replay) == (settings.window, settings.replay)


def turn(_: Lab) -> tuple[float, int]:
    """Returns the seconds that one turn took, and the size of its checkpoints in bytes."""
    assert Arm.current
    return Arm.current.turn(), Arm.current.saved_bytes


def memory(lab: Lab, subject: Subject, way: str, work: Work) -> int:
    with Context(lab.model(subject), work.settings(way, subject.threads)) as context:
        return context.recurrent_bytes or 0
