"""The pieces of work that the benchmark times, the ways of doing them, and the names that select them."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from llamaroll._errors import LlamarollError, unknown
from llamaroll.native.context import Settings

WAYS = ("floor", "checkpoints", "snapshots", "replay", "portable", "off")
"""The floor decodes the same batch on stock with rollback off, and takes nothing back. `off` does so with patches."""
PATCHED_WAYS = ("replay", "portable", "off")

_MOST = {"round": 64, "token": 64, "verify": 512, "rewind": 256, "prefill": 32768, "after": 32768}
"""The kinds of work, and the largest number that may follow each one's name."""
_STRIDE = 16
"""A window wider than this many tokens does some of its work only once in as many tokens."""
_SPAN = 2 * _STRIDE
_PADDING = 256
"""llama.cpp pads the attention cells in use to a multiple of this, so in between attention costs much the same."""


@dataclass(frozen=True)
class Work:
    kind: str
    """A `round` verifies a draft and keeps half of it, and `verify` keeps all. A `token` decodes one token, a `prefill`
    a prompt, and a `rewind` takes tokens back and decodes the next."""
    window: int
    sequences: int = 1
    tokens: int = 0
    """The size of the batch, or the depth of a rewind. If a round has 0 here, its draft fills the window."""
    past: int = 0
    """How many tokens come before a plain token, if that is to be a long text."""

    @property
    def batch(self) -> int:
        return 1 if self.kind in ("token", "rewind") else self.tokens or self.window + 1

    @property
    def prompt(self) -> int:
        """The number of tokens that come before the work. They fill the replay log."""
        return max(self.past, self.window + _STRIDE)

    @property
    def repeats(self) -> int:
        """How many times one part of a turn does the work."""
        return 8 if self.kind == "token" else 1

    @property
    def parts(self) -> int:
        """How many parts a turn has. A turn must span enough tokens to include the work that few of them do."""
        if self.kind == "token" or (self.kind in ("round", "verify") and self.window > _STRIDE):
            kept = (self.batch + 1) // 2 if self.kind == "round" else self.batch * self.repeats
            return -(-_SPAN // kept)
        return 1

    @property
    def room(self) -> int:
        """The attention cells of a sequence. They hold the prompt and at least three turns."""
        turns = 64 if self.past else 4  # A long text takes minutes to decode again.
        needed = self.prompt + turns * self.batch * self.repeats * self.parts
        return -(-needed // _PADDING) * _PADDING

    def __str__(self) -> str:
        what = {
            "round": f"round of {self.tokens}" if self.tokens else "round",
            "token": "plain token" + f" after {self.past}" * bool(self.past),
            "verify": f"verifying {self.batch}",
        }.get(self.kind, f"{self.kind} of {self.tokens}")
        return f"{what}, K={self.window}" + f", {self.sequences} sequences" * (self.sequences > 1)

    def allows(self, way: str) -> bool:
        if way == "checkpoints":
            return self.kind == "round"
        return way != "snapshots" or self.kind != "rewind"  # Snapshots go back only inside the last batch.

    def settings(self, way: str, threads: int) -> Settings:
        return Settings(
            window=0 if way in ("floor", "checkpoints", "off") else self.window,
            replay=way in ("replay", "portable"),
            portable=way == "portable",
            sequences=self.sequences,
            length=self.room,
            batch=max(2048, max(self.batch, self.prompt) * self.sequences),
            ubatch=512,
            flash=True,
            threads=threads,
        )


def standard(window: int, windows: Sequence[int]) -> list[Work]:
    rounds = [Work("round", each) for each in sorted({window, *windows})]
    return [*rounds, Work("round", window, 4), Work("token", window), Work("prefill", window, tokens=512)]


def named(names: Iterable[str], windows: Iterable[int], draft: int | None = None) -> list[Work]:
    """Return the work that names such as `token` or `round:4` select, in each of the windows."""
    ordered = sorted(set(windows))
    if draft and draft > ordered[0]:
        raise LlamarollError(f"a draft of {draft} does not fit a window of {ordered[0]}. Pass a wider --window.")
    return list(dict.fromkeys(work for name in names for window in ordered for work in _named(name, window, draft)))


def _named(name: str, window: int, draft: int | None) -> list[Work]:
    kind, colon, digits = name.lower().partition(":")
    if kind not in _MOST:
        raise unknown("work", kind, _MOST)
    most = window if kind == "rewind" else _MOST[kind]
    if colon and not (re.fullmatch("[0-9]{1,9}", digits) and 1 <= int(digits) <= most):
        raise LlamarollError(f"{name!r} needs a number from 1 to {most} after its colon, with a window of {window}.")
    number, batch = int(digits or 0), draft + 1 if draft else 0
    if kind == "after":
        return [Work("token", window, past=number or 16000)]
    if kind in ("round", "token"):
        return [Work(kind, window, number or 1, batch if kind == "round" else 0)]
    usual = {"verify": {batch or 8}, "prefill": {512}, "rewind": {1, min(_STRIDE, window), window // 2 or 1, window}}
    return [Work(kind, window, tokens=tokens) for tokens in ([number] if number else sorted(usual[kind]))]
