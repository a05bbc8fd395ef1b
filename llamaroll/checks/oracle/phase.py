"""Where a sequence stands in the cycle of a wide replay window.

In a window of K tokens that is wider than STRIDE, a sequence has two states. The near state is close behind it. The
anchor is K to K + STRIDE tokens behind. It steps forward when the replay log would overflow, and after a batch that is
longer than K. The library does not report this, so a phase is an estimate. The fuzzer aims and counts by it, and no
verdict rests on it.
"""

from typing import NamedTuple

STRIDE = 16


class Phase(NamedTuple):
    logged: int = 0
    """The number of tokens after the anchor."""
    since_step: int | None = None
    """The number of tokens after the point at which the anchor last stepped, or None if it has not."""
    rewound: int = 0
    """The depth of the pending rewind."""
    singles: int = 0
    """The number of single tokens that were decoded in a row."""

    def before_step(self, window: int) -> int:
        """How many more tokens the replay log holds before the anchor has to step."""
        return max(0, window + STRIDE - self.logged)

    @property
    def deeply_rewound(self) -> bool:
        """Whether the pending rewind is deeper than STRIDE, and so passes the near state after any short batch."""
        return self.rewound > STRIDE

    def decoded(self, count: int, window: int) -> "Phase":
        singles = self.singles + 1 if count == 1 else 0
        if count > min(window, self.before_step(window)):
            return Phase(window, 0, 0, singles)
        return Phase(self.logged + count, None if self.since_step is None else self.since_step + count, 0, singles)

    def cut(self, count: int) -> "Phase":
        since_step = None if self.since_step is None or count > self.since_step else self.since_step - count
        return Phase(max(0, self.logged - count), since_step, self.rewound + count)


def boundary_depths(window: int) -> dict[str, int]:
    """The depths of rewind that lie at a boundary of a wide window, by name."""
    shallow = {f"{depth:2}": depth for depth in range(1, STRIDE + 3)}
    return shallow | {"K-1": window - 1, "K": window, "K+1": window + 1}


def boundary_batches(window: int) -> dict[str, int]:
    """The sizes of batch that lie at a boundary of a wide window, by name."""
    near_stride = range(STRIDE - 1, STRIDE + 3)
    near_window = {f"K{more:+}" if more else "K": window + more for more in (-1, 0, 1, *near_stride)}
    return {str(size): size for size in near_stride} | near_window | {"2K+40": 2 * window + 40}
