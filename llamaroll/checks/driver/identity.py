"""The `same` step: two states that the same arithmetic made must be equal, byte for byte."""

from dataclasses import replace

from llamaroll.checks.driver.saving import Saves
from llamaroll.checks.driver.stage import SkipError, Stage
from llamaroll.checks.oracle.verdict import BreachError, Verdict
from llamaroll.checks.scenario import steps
from llamaroll.native.context import Context

_HEADER = 8
"""A saved sequence starts with a magic number and the id of its sequence."""


def same(stage: Stage, saves: Saves, step: steps.Same) -> None:
    one = stage.entries[step.seq]
    if isinstance(step.other, int):
        other, data = stage.entries[step.other], None
    elif (saved := saves.named.get(step.other)) and (saved.replay, saved.window) == (
        stage.context.replay,
        stage.context.window,
    ):
        other, data = saved.entries[0], saved.data
    else:
        raise SkipError
    if not one.tokens or not one.exact or one.tokens != other.tokens or one.lineage != other.lineage:
        raise SkipError
    stage.reached["byte comparisons"] += 1
    if one.logits is not None and other.logits is not None and one.logits.tobytes() != other.logits.tobytes():
        detail = f"sequence {step.seq} and {step.other} ran the same batches, and their logits differ"
        raise BreachError(Verdict.WRONG, "bytes", detail)
    if data is None:
        data = stage.context.save(int(step.other), partial=True)
    if not _equal(stage, stage.context.save(step.seq, partial=True), data):
        detail = f"the state of sequence {step.seq} is not that of {step.other}, byte for byte"
        raise BreachError(Verdict.WRONG, "bytes", detail)


def _equal(stage: Stage, one: bytes, other: bytes) -> bool:
    if one[_HEADER:] == other[_HEADER:]:
        return True
    # Sliding-window cells carry the id of their sequence. Passing both states through one sequence evens that out.
    with Context(stage.model, replace(stage.settings, dirty=None)) as scratch:
        copies = []
        for data in (one, other):
            scratch.clear()
            scratch.restore(0, data, partial=True)
            copies.append(scratch.save(0, partial=True))
    return copies[0] == copies[1]
