"""What the contract says that a sequence holds, and how far it is promised to go back."""

import bisect
from dataclasses import dataclass, field, replace

from llamaroll.checks.oracle.inputs import Tokens
from llamaroll.checks.oracle.phase import Phase
from llamaroll.native.context import Logits


@dataclass(frozen=True)
class Entry:
    """The expected contents of one sequence."""

    tokens: Tokens = ()
    reach: int = 0
    """The deepest rewind that is promised now, in tokens. Over an image or a gap, those differ from positions."""
    pending: bool = False
    """Whether it has been rewound, and has not decoded since."""
    lineage: object = None
    """Two sequences have equal lineages only if the same arithmetic, in the same order, made their states."""
    relocated: bool = False
    """Whether a restore has moved its attention cells, so that later sums may run in another order."""
    logits: Logits | None = field(default=None, compare=False)
    replay: bool = False
    """Whether its state has a replay log. Its reach then follows promise 4 of the contract, and otherwise promise 3."""
    exact: bool = True
    """False after a step that is inexact by design. `tokens` then only bounds the cells that the sequence holds."""
    phase: Phase = field(default=Phase(), compare=False)

    @property
    def length(self) -> int:
        """One more than its last position."""
        return self.tokens[-1].position + 1 if self.tokens else 0

    def spoiled(self, new: Tokens = ()) -> "Entry":
        """The entry after a step that is inexact by design, and that may have added `new` tokens."""
        return Entry(self.tokens + new, lineage=object(), exact=False)

    def decoded(self, new: Tokens, logits: Logits, *, window: int, replay: bool, repeatable: bool) -> "Entry":
        """The entry after a decode, which is `repeatable` if any sequence of this lineage would round the same."""
        lineage = hash((self.lineage, new)) if repeatable and not self.relocated else object()
        consecutive = new[-1].position - new[0].position == len(new) - 1
        inside_batch = len(new) - 1 if consecutive and len(new) <= window + 1 else 0
        reach = min(window, self.reach + len(new)) if replay else inside_batch
        phase = self.phase.decoded(len(new), window) if replay else Phase()
        return Entry(self.tokens + new, reach, False, lineage, self.relocated, logits[-1], replay, phase=phase)

    def cut(self, length: int) -> "Entry":
        """The entry without its tokens at positions from `length` on."""
        if not length:
            return Entry()
        if not self.exact or length >= self.length:
            return self
        if not (kept := bisect.bisect_left(self.tokens, length, key=lambda token: token.position)):
            return Entry()
        reach = max(0, self.reach - (len(self.tokens) - kept)) if self.replay else 0
        lineage, phase = hash((self.lineage, kept)), self.phase.cut(len(self.tokens) - kept)
        return Entry(self.tokens[:kept], reach, True, lineage, self.relocated, None, self.replay, phase=phase)

    def forked(self) -> "Entry":
        """The entry of a fork's source or destination. Snapshot mode refuses to rewind a shared cell."""
        return self if self.replay else replace(self, reach=0)

    def restored(self, window: int, *, replay: bool) -> "Entry":
        """The entry after a restore into a context with this window and mode."""
        logged = self.replay and replay
        reach = min(window, self.reach) if logged else 0
        return replace(self, reach=reach, pending=False, relocated=True, replay=logged) if self.tokens else Entry()
