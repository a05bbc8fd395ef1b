"""The state of a sequence is a list of tokens, and libllama's memory of them.

The list is what counts. The memory may lag behind the list, or still hold tokens that have been taken back. The next
decode corrects it, so an interruption at any point loses only time.
"""

import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from llamaroll.native.context import Context, Logits
from llamaroll.native.library import NativeError, RefusedError
from llamaroll.runtime.memory.checkpoints import Checkpoints, How, size

_versions = itertools.count()


def common_prefix(one: Sequence[int], other: Sequence[int]) -> int:
    differences = itertools.compress(itertools.count(), map(operator.ne, one, other))
    return next(differences, min(len(one), len(other)))


@dataclass
class Current:
    """The libllama context that holds an engine's sequences now. One assignment moves them all to a larger one."""

    native: Context


@dataclass(frozen=True)
class Slot:
    """One sequence id in a libllama context. It reports a refusal by returning False."""

    current: Current
    id: int

    @property
    def native(self) -> Context:
        return self.current.native

    def length(self) -> int:
        return self.native.length(self.id)

    def truncate(self, length: int) -> bool:
        try:
            self.native.truncate(self.id, length=length)
        except RefusedError:
            return False
        return True

    def save(self, *, partial: bool = True) -> bytes:
        return self.native.save(self.id, partial=partial)

    def restore(self, state: bytes, *, partial: bool = True) -> bool:
        try:
            self.native.restore(self.id, state, partial=partial)
        except NativeError:
            return False
        return True


@dataclass(eq=False)
class StoredSequence:
    """A whole sequence in host memory, from which any context of the same model can make a sequence again."""

    tokens: list[int]
    state: bytes
    """llama.cpp's state, attention cells included, of a prefix of the tokens."""
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    head: bytes = b""
    """What the model's MTP head remembers of the tokens, if the context has one."""
    conversation: dict[str, Any] | None = None
    """The messages, tools and variables, if the sequence is a conversation's."""
    long_rope: bool | None = None
    """Whether the state has the RoPE factors of a long context, as Phi-3's can. Earlier files do not say."""


def stored_bytes(stored: Sequence[StoredSequence]) -> int:
    return sum(len(each.state) + len(each.head) for each in stored) + size(each.checkpoints for each in stored)


@dataclass(eq=False)
class SequenceState:
    slot: Slot
    tokens: list[int] = field(default_factory=list)
    version: int = field(default_factory=_versions.__next__)
    """This changes whenever the tokens do. No two sequences share a version."""
    agreed: int = 0
    """Before this position, whatever the memory holds agrees with `tokens`."""
    logits: Logits | None = None
    """The logits after the last token, if they are known."""
    draft: list[int] = field(default_factory=list)
    """The draft that the memory holds after the last token, from `Engine.verify` until the next decode."""
    checkpoints: Checkpoints = field(default_factory=Checkpoints)
    rewinds: Counter[How] = field(default_factory=Counter)
    decoded: int = 0
    decoded_again: int = 0
    follower: object = None
    """A mark of whoever keeps a copy of the tokens. The first `followed` of them have not changed since it looked."""
    followed: int = 0

    def cut(self, length: int) -> None:
        if length < len(self.tokens):
            self.agreed, self.logits, self.version = min(self.agreed, length), None, next(_versions)
            del self.tokens[length:]
            self.draft, self.followed = [], min(self.followed, length)
            self.checkpoints.note_cut(length)
            if length == self.agreed and (found := self.checkpoints.at(length)):
                self.logits = found.logits

    def append(self, tokens: list[int], *, verified: bool = False) -> None:
        """Append tokens. If they were `verified`, the memory keeps the part of the draft that they begin with."""
        if tokens:
            length, self.logits, self.version = len(self.tokens), None, next(_versions)
            draft, self.draft = self.draft, []
            self.tokens += tokens
            if verified and draft:
                self.agreed = length + common_prefix(draft, tokens)
