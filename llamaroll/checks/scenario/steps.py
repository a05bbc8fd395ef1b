"""The steps of a scenario. Each prints as the line that it is read from."""

from dataclasses import dataclass

ALL = -1
"""The sequence id that stands for the whole context."""
UNNAMED = "last"


def token(text: int, position: int, vocabulary: int) -> int:
    """The token at a position of a numbered, endless, random text. repro.c.in has the same function."""
    mixed = (text * 0x9E3779B1 + position * 0x85EBCA6B) & 0xFFFFFFFF
    mixed = ((mixed ^ (mixed >> 15)) * 0x2C1B3C6D) & 0xFFFFFFFF
    return (mixed ^ (mixed >> 13)) % vocabulary


def _sequence(seq: int) -> str:
    return "all" if seq == ALL else str(seq)


@dataclass(frozen=True)
class Gap:
    """Positions that a chunk leaves out."""

    size: int
    after: int = 0
    """The number of the chunk's tokens that come before the gap."""


@dataclass(frozen=True)
class Chunk:
    """The share of a batch that goes to one sequence, or to several at once."""

    seq: int
    count: int
    text: int | None = None
    others: tuple[int, ...] = ()
    """The further sequences that its tokens belong to."""
    vectors: bool = False
    """Whether it holds input vectors instead of tokens."""
    width: int | None = None
    """The vectors in one line, if they are an image."""
    gap: Gap | None = None
    more: bool = False
    """Whether its lines continue the image that the sequence ends in, as when an image is larger than a batch."""

    @property
    def seqs(self) -> tuple[int, ...]:
        return (self.seq, *self.others)

    def text_at(self, step: int) -> int:
        """The number of the text to read. By default each step has its own, so other tokens follow a rewind."""
        return 1000 + 16 * step + self.seq if self.text is None else self.text

    def __str__(self) -> str:
        size = f"{self.width}x{self.count // self.width}" if self.width else f"{self.count}{'v' * self.vectors}"
        gap = f" gap {self.gap.size}" + f" at {self.gap.after}" * bool(self.gap.after) if self.gap else ""
        return (
            f"{'+'.join(map(str, self.seqs))}:{size}"
            + ("" if self.text is None else f"@{self.text}")
            + gap
            + " more" * self.more
        )


@dataclass(frozen=True)
class Decode:
    chunks: tuple[Chunk, ...]
    abort_after: int | None = None
    embeddings: bool = False
    """Whether it puts out embeddings, which are then compared instead of the logits."""

    def __str__(self) -> str:
        batch = " ".join(map(str, self.chunks)) + " embeddings" * self.embeddings
        return f"decode {batch}" if self.abort_after is None else f"abort {batch} after {self.abort_after}"


@dataclass(frozen=True)
class Rewind:
    seq: int
    count: int

    def __str__(self) -> str:
        return f"rewind {self.seq} {self.count}"


@dataclass(frozen=True)
class Fork:
    source: int
    destination: int
    first: int | None = None

    def __str__(self) -> str:
        return f"fork {self.source} {self.destination}" + ("" if self.first is None else f" first {self.first}")


@dataclass(frozen=True)
class Keep:
    seq: int

    def __str__(self) -> str:
        return f"keep {self.seq}"


@dataclass(frozen=True)
class Drop:
    seq: int

    def __str__(self) -> str:
        return f"drop {_sequence(self.seq)}"


@dataclass(frozen=True)
class Clear:
    data: bool = False

    def __str__(self) -> str:
        return "clear data" if self.data else "clear"


@dataclass(frozen=True)
class Save:
    seq: int
    name: str = UNNAMED
    partial: bool = False
    device: bool = False
    file: bool = False

    def __str__(self) -> str:
        name = f" as {self.name}" * (self.name != UNNAMED)
        return (
            f"save {_sequence(self.seq)}{name}{' partial' * self.partial}{' device' * self.device}{' file' * self.file}"
        )


@dataclass(frozen=True)
class Restore:
    seq: int
    name: str = UNNAMED
    cut: int | None = None
    """Offer only this percentage of the bytes."""
    damage: int | None = None
    """Damage the bytes first, in the way that this number decides."""

    def __str__(self) -> str:
        name = f" {self.name}" * (self.name != UNNAMED)
        harm = f" cut {self.cut}" * (self.cut is not None) + f" damage {self.damage}" * (self.damage is not None)
        return f"restore{name} into {_sequence(self.seq)}{harm}"


@dataclass(frozen=True)
class Reopen:
    replay: bool | None = None
    """The mode from here on, if it changes."""
    window: int | None = None
    """The window from here on, if it changes."""

    def __str__(self) -> str:
        mode = {None: "", True: " replay", False: " snapshots"}[self.replay]
        return f"reopen{mode}" + f" window {self.window}" * (self.window is not None)


@dataclass(frozen=True)
class Same:
    seq: int
    other: int | str
    """A sequence, or the name of a partial save."""

    def __str__(self) -> str:
        return f"same {self.seq} {self.other}"


@dataclass(frozen=True)
class Warned:
    def __str__(self) -> str:
        return "warned"


@dataclass(frozen=True)
class Remove:
    seq: int
    start: int
    stop: int

    def __str__(self) -> str:
        return f"remove {self.seq} from {self.start} to {self.stop}"


@dataclass(frozen=True)
class Shift:
    seq: int
    start: int
    by: int

    def __str__(self) -> str:
        return f"shift {self.seq} from {self.start} by {self.by}"


@dataclass(frozen=True)
class Divide:
    seq: int
    start: int
    by: int

    def __str__(self) -> str:
        return f"divide {self.seq} from {self.start} by {self.by}"


@dataclass(frozen=True)
class Adapter:
    percent: int
    """The strength of the model's random LoRA adapter from here on."""

    def __str__(self) -> str:
        return f"adapter {self.percent}"


MISUSES = ("ask", "decode", "rewind", "drop", "fork-from", "fork-to", "keep", "shift", "divide", "save", "restore")


@dataclass(frozen=True)
class Misuse:
    """A call on a sequence that the context does not have."""

    call: str
    seq: int

    def __str__(self) -> str:
        return f"misuse {self.call} {self.seq}"


Step = (
    Decode | Rewind | Fork | Keep | Drop | Clear | Save | Restore | Reopen | Same | Warned
    | Remove | Shift | Divide | Adapter | Misuse
)  # fmt: skip
"""mypy names each place that has to learn of a new step. Its parser is tested by reading back one of each kind."""
