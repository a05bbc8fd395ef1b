"""What running a scenario comes to."""

import enum
from collections import Counter
from dataclasses import dataclass, field

from llamaroll.native.context import Settings


class Verdict(enum.StrEnum):
    """The verdicts, ordered from best to worst."""

    EXACT = "exact"
    NO_REPLAY = "no replay"
    """Nothing was wrong, but the scenario is for replay mode, which this model or library does not have."""
    NO_ROLLBACK = "no rollback"
    """Nothing was wrong, but the architecture got no window, so the scenario's rewinds were refused."""
    NOT_CHECKED = "not checked"
    """The scenario needs a call, a flag or a field that the library lacks."""
    INCONCLUSIVE = "inconclusive"
    REFUSED = "refused"
    WRONG = "wrong"
    CRASHED = "crashed"

    @property
    def rank(self) -> int:
        return list(Verdict).index(self)

    @property
    def failed(self) -> bool:
        return self.rank >= Verdict.REFUSED.rank


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    settings: Settings
    step: int | None = None
    """The index of the step that failed. One past the last is the closing decode of each sequence."""
    kind: str = ""
    """A label that failures of one sort share. The shrinker keeps to it."""
    detail: str = ""
    reached: Counter[str] = field(default_factory=Counter)
    skipped: tuple[int, ...] = ()
    """Steps that were impossible or outside the contract when their turn came."""


class BreachError(Exception):
    """The library broke the contract."""

    def __init__(self, verdict: Verdict, kind: str, detail: str) -> None:
        super().__init__(detail)
        self.verdict, self.kind = verdict, kind
