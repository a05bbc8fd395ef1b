"""Make a failing scenario small, while it goes on failing in the same way."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import assert_never

from llamaroll.checks.oracle.verdict import Outcome
from llamaroll.checks.scenario import steps
from llamaroll.checks.scenario.steps import Step
from llamaroll.native.context import Settings

Script = tuple[Step, ...]

_MOST_RUNS = 1500
_MOST_HANGS = 3
_MOST_LARGE_RUNS = 12
"""For a failure that takes gigabytes of memory, and seconds to fill them."""


def shrink(script: Script, failure: Outcome, run: Callable[[Script, Settings], Outcome]) -> tuple[Script, Outcome]:
    runs = _MOST_HANGS if "hung" in failure.kind else _MOST_LARGE_RUNS if failure.kind == "memory" else _MOST_RUNS
    improved = True
    while improved:
        improved = False
        for candidates in (_shorter, _plainer_settings, _simpler_steps):
            position = 0
            while runs and position < len(options := list(candidates(script, failure))):
                runs -= 1
                outcome = run(*options[position])
                if (outcome.verdict, outcome.kind) == (failure.verdict, failure.kind):
                    script, failure, improved = options[position][0], outcome, True
                else:
                    position += 1
    return script, failure


def _shorter(script: Script, failure: Outcome) -> Iterator[tuple[Script, Settings]]:
    if failure.step is not None and failure.step + 1 < len(script) and _readable(script[: failure.step + 1]):
        yield script[: failure.step + 1], failure.settings
    if isinstance(script[-1], steps.Restore) and script[-1].damage is not None:  # only its save is likely to matter
        setup = itertools.takewhile(lambda step: not isinstance(step, steps.Restore), script)
        if len(shorter := (*setup, script[-1])) < len(script) and _readable(shorter):
            yield shorter, failure.settings
    for size in (*[64] * (len(script) > 128), 16, 8, 4, 2, 1):
        for start in range(0, len(script) - size + 1, max(1, size // 2)):
            shorter = script[:start] + script[start + size :]
            if _readable(shorter):
                yield shorter, failure.settings


def _readable(script: Script) -> bool:
    """Whether it would be accepted as a file: it decodes, and each restore has its kind of save."""
    whole: dict[str, bool] = {}
    for step in script:
        if isinstance(step, steps.Save):
            whole[step.name] = step.seq == steps.ALL
        elif isinstance(step, steps.Restore) and whole.get(step.name) != (step.seq == steps.ALL):
            return False
    return any(isinstance(step, steps.Decode) for step in script)


def _plainer_settings(script: Script, failure: Outcome) -> Iterator[tuple[Script, Settings]]:
    for name, value in vars(Settings()).items():
        current = getattr(failure.settings, name)
        if name == "sequences" and any(isinstance(step, steps.Misuse) for step in script):
            continue  # more sequences would make its bad id a good one
        if name == "batch" and any(_size(step) > value for step in script):
            continue
        if current != value and not (name in ("sequences", "length") and current > value):
            yield script, replace(failure.settings, **{name: value})


def _size(step: Step) -> int:
    return sum(chunk.count for chunk in step.chunks) if isinstance(step, steps.Decode) else 0


def _simpler_steps(script: Script, failure: Outcome) -> Iterator[tuple[Script, Settings]]:
    for i, step in enumerate(script):
        for simpler in _simpler(step):
            if simpler != step:
                yield (*script[:i], simpler, *script[i + 1 :]), failure.settings


def _simpler(step: Step) -> Iterator[Step]:
    match step:
        case steps.Decode(chunks):
            yield replace(step, abort_after=None)
            yield replace(step, embeddings=False)
            for i, chunk in enumerate(chunks):
                if len(chunks) > 1:
                    yield replace(step, chunks=chunks[:i] + chunks[i + 1 :])
                for simpler in _simpler_chunks(chunk, alone=len(chunks) == 1):
                    yield replace(step, chunks=(*chunks[:i], simpler, *chunks[i + 1 :]))
        case steps.Rewind(count=count):
            yield from (replace(step, count=fewer) for fewer in (1, max(1, count // 2), max(1, count - 1)))
        case steps.Reopen():
            yield replace(step, window=None)
        case steps.Fork():
            yield replace(step, first=None)
        case steps.Save():
            yield from (replace(step, partial=False), replace(step, device=False), replace(step, file=False))
        case steps.Restore():
            yield replace(step, cut=None, damage=None)
        case steps.Remove(start=start, stop=stop):
            yield from (replace(step, start=start // 2), replace(step, stop=(start + stop + 1) // 2))
        case steps.Shift(start=start) | steps.Divide(start=start):
            yield from (replace(step, start=0), replace(step, start=start // 2))
        case steps.Keep() | steps.Drop() | steps.Clear() | steps.Same() | steps.Warned():
            pass
        case steps.Adapter() | steps.Misuse():
            pass
        case _:
            assert_never(step)


def _simpler_chunks(chunk: steps.Chunk, *, alone: bool) -> Iterator[steps.Chunk]:
    yield replace(chunk, vectors=False, width=None, more=False)
    yield replace(chunk, more=False)
    yield replace(chunk, gap=None)
    if gap := chunk.gap:
        yield from (
            replace(chunk, gap=simpler) for simpler in (replace(gap, size=1), replace(gap, after=gap.after // 2))
        )
    if alone:  # another chunk might name the sequences that are left, and a batch cannot do that twice
        yield from (replace(chunk, others=chunk.others[:i] + chunk.others[i + 1 :]) for i in range(len(chunk.others)))
    for count in sorted({1, 2, chunk.count // 2, chunk.count - 1}):
        if (gap.after if gap else 0) < count < chunk.count:
            width = chunk.width and (count if count % chunk.width else chunk.width)
            yield replace(chunk, count=count, width=width)
