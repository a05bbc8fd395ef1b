"""From measured rounds to the llama-server flags that generate fastest."""

from collections.abc import Sequence
from dataclasses import dataclass

from llamaroll.bench.measure import Line

_FLAGS = {"replay": "--gdn-replay ", "snapshots": "--no-gdn-replay ", "checkpoints": "--no-gdn-replay --rs-window 0 "}


@dataclass(frozen=True)
class Advice:
    way: str | None
    """None if plain decoding is fastest."""
    depth: int
    speedup: float
    flags: str


def advise(lines: Sequence[Line], *, acceptance: float, draft_cost: float) -> Advice:
    """Assume that a draft token is accepted with the chance `acceptance`, and costs `draft_cost` plain tokens."""
    plain = next(line for line in lines if line.work.kind == "token").figures["floor"].seconds
    best = Advice(None, 0, 1.0, "")
    for line in lines:
        if line.work.kind == "round" and line.work.sequences == 1:
            depth = line.work.window
            tokens = sum(acceptance**i for i in range(depth + 1))
            for way in [way for way in _FLAGS if way in line.figures]:
                seconds = line.figures[way].ratio * line.figures["floor"].seconds + depth * draft_cost * plain
                if (speedup := tokens * plain / seconds) > best.speedup:
                    best = Advice(way, depth, speedup, f"{_FLAGS[way]}--spec-draft-n-max {depth}")
    return best
