"""One line of the comparison."""

import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from llamaroll.bench import pairing


@dataclass(frozen=True)
class Figure:
    """What one rival needed for a piece of work. Less is better."""

    name: str
    unit: str
    rival: str
    turns: Mapping[str, Sequence[float]]
    """What every rival needed in each turn. The first rival is the floor, and a count has only one turn."""
    tokens: int = 0
    """How many tokens a turn has, if it is timed."""
    summed: bool = True
    """Whether the ratio is that of all turns together, or else the median of the turns' ratios."""
    rejected: float | None = None
    """The share of drafts with a wrong token in them."""
    in_python: float | None = None
    """The share of the time that is spent outside llama.cpp's decoding."""
    limit: float | None = None
    """For the ratio."""

    @property
    def own(self) -> Sequence[float]:
        return self.turns[self.rival]

    @property
    def floor(self) -> Sequence[float]:
        return next(iter(self.turns.values()))

    @property
    def is_floor(self) -> bool:
        return self.rival == next(iter(self.turns))

    @property
    def ratio(self) -> float | None:
        """It is None if only the floor's count is zero."""
        if not self.summed:
            return pairing.ratio(self.own, self.floor)[0]
        return sum(self.own) / sum(self.floor) if any(self.floor) else None if any(self.own) else 1.0

    @property
    def value(self) -> float:
        """A time is taken from the ratio, in which the machine's drift cancels."""
        return statistics.median(self.floor) * self.ratio if self.tokens and self.ratio else self.own[0]

    @property
    def over_stock(self) -> float | None:
        """How many times as fast the rival "ours, X" is as "stock, X", if that ran too."""
        server, *drafter = self.rival.split(", ")[:2]
        twin = self.turns.get(", ".join(["stock", *drafter])) if server == "ours" and drafter else None
        return pairing.ratio(twin, self.own)[0] if twin else None

    @property
    def over(self) -> bool:
        return self.limit is not None and (self.ratio is None or self.ratio > self.limit)

    @property
    def fails(self) -> bool:
        """A time never does, because a busy machine moves it by more than its limit allows."""
        return self.over and not self.tokens
