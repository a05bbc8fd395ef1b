"""What the contract says that a sequence holds, and how far it is promised to go back."""

from dataclasses import dataclass, field, replace

from llamaroll.checks.oracle.reference import Tokens
from llamaroll.native.context import Logits


@dataclass(frozen=True)
class Entry:
    """The expected contents of one sequence."""

    tokens: Tokens = ()
    reach: int = 0
    """The deepest rewind that is promised now."""
    pending: bool = False
    """Whether it has been rewound, and has not decoded since."""
    lineage: object = None
    """Two sequences have equal lineages only if the same arithmetic, in the same order, made their states."""
    relocated: bool = False
    """Whether a restore has moved its attention cells, so that later sums may run in another order."""
    logits: Logits | None = field(default=None, compare=False)
    replay: bool = False
    """Whether its state has a replay log. Its reach then follows promise 4 of the contract, and otherwise promise 3."""

    def decoded(self, new: Tokens, logits: Logits, *, window: int, replay: bool, repeatable: bool) -> "Entry":
        """The entry after a decode, which is `repeatable` if any sequence of this lineage would round the same."""
        lineage = hash((self.lineage, new)) if repeatable and not self.relocated else object()
        inside_batch = len(new) - 1 if len(new) <= window + 1 else 0
        reach = min(window, self.reach + len(new)) if replay else inside_batch
        return Entry(self.tokens + new, reach, False, lineage, self.relocated, logits[-1], replay)

    def cut(self, length: int) -> "Entry":
        if not length:
            return Entry()
        if length >= len(self.tokens):
            return self
        reach = max(0, self.reach - (len(self.tokens) - length)) if self.replay else 0
        return Entry(self.tokens[:length], reach, True, hash((self.lineage, length)), self.relocated, None, self.replay)

    def forked(self) -> "Entry":
        """The entry of a fork's source or destination. Snapshot mode refuses to rewind a shared cell."""
        return self if self.replay else replace(self, reach=0)

    def restored(self) -> "Entry":
        return replace(self.forked(), pending=False, relocated=True) if self.tokens else Entry()
