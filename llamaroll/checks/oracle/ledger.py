"""What the contract says that a sequence holds, and how far it is promised to go back."""

from dataclasses import dataclass, field, replace

from llamaroll.checks.oracle.reference import Tokens
from llamaroll.native.context import Logits


@dataclass(frozen=True)
class Entry:
    """One sequence."""

    tokens: Tokens = ()
    reach: int = 0
    """The deepest rewind that is promised now."""
    pending: bool = False
    """Rewound, and not decoded since."""
    lineage: object = None
    """Equal for two sequences only if the same arithmetic, in the same order, made their states."""
    relocated: bool = False
    """A restore has moved its attention cells, so that later sums may run in another order."""
    logits: Logits | None = field(default=None, compare=False)
    replay: bool = False
    """Its state has a log, so that its reach is promise 4's and not promise 3's."""

    def decoded(self, new: Tokens, logits: Logits, *, window: int, replay: bool, repeatable: bool) -> "Entry":
        """`repeatable`: another sequence with this lineage would have rounded in the same way."""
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
        """Either side of a fork. Snapshot mode refuses to rewind a shared cell."""
        return self if self.replay else replace(self, reach=0)

    def restored(self) -> "Entry":
        return replace(self.forked(), pending=False, relocated=True) if self.tokens else Entry()
