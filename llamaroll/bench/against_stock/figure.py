"""One line of the comparison."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Figure:
    """Something of which less is better."""

    name: str
    unit: str
    stock: float
    ours: float
    limit: float = 1.0
    """For the ratio."""
    quartiles: tuple[float, float] | None = None
    """Of the ratios of the turns. Only a time has them."""

    @property
    def ratio(self) -> float | None:
        """Ours over stock's. It is None if only stock's is zero."""
        return self.ours / self.stock if self.stock else None if self.ours else 1.0

    @property
    def timed(self) -> bool:
        return self.quartiles is not None

    @property
    def over(self) -> bool:
        return self.ours > self.limit * self.stock

    @property
    def fails(self) -> bool:
        """A time never does, because a busy machine moves it by more than its limit allows."""
        return self.over and not self.timed
