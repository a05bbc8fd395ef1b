"""Compare what a run's decodes gave with the reference."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from llamaroll.checks.oracle.inputs import Tokens
from llamaroll.checks.oracle.reference import Reference, State
from llamaroll.checks.oracle.verdict import Outcome, Verdict
from llamaroll.native.context import Logits, Settings


@dataclass(frozen=True)
class Observation:
    """What one decode gave one sequence."""

    step: int
    seq: int
    tokens: Tokens
    """The whole sequence, after the decode."""
    outputs: Logits
    """One row for each of the new tokens."""
    state: State | None
    embeddings: bool = False
    """Whether the outputs are embeddings. Some models compute no logits in a decode that puts those out."""


def first_wrong(
    observations: list[Observation], reference: Reference, settings: Settings, beat: Callable[[int], None]
) -> Outcome | None:
    """The earliest observation that differs from the reference, if any does."""
    # One reference decode serves every sequence that is a prefix of it.
    longest: dict[Tokens, Tokens] = {}
    current: Tokens = ()
    for tokens in sorted({item.tokens for item in observations}, reverse=True):
        longest[tokens] = current = current if current[: len(tokens)] == tokens else tokens
    for item in observations:
        beat(item.step)
        if item.embeddings:
            kind, far = "embeddings", reference.embeddings_error(item.tokens, item.outputs)
        else:
            kind, far = "logits", reference.logits_error(item.tokens, item.outputs, within=longest[item.tokens])
        if far.any():
            position = item.tokens[int(np.argmax(far > 0)) - len(far)].position
            detail = f"the {kind} of sequence {item.seq} are off by {far.max():.1e}, from position {position} on"
            return Outcome(Verdict.WRONG, settings, item.step, kind, detail)
        if item.state is not None and (error := reference.state_error(item.tokens, item.state)):
            detail = f"the recurrent state of sequence {item.seq} is off by {error:.1e}"
            return Outcome(Verdict.WRONG, settings, item.step, "state", detail)
    return None
