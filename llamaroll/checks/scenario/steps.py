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
class Chunk:
    """One sequence's share of a batch."""

    seq: int
    count: int
    text: int | None = None

    def text_at(self, step: int) -> int:
        """The number of the text to read. By default each step has its own, so other tokens follow a rewind."""
        return 1000 + 16 * step + self.seq if self.text is None else self.text

    def __str__(self) -> str:
        return f"{self.seq}:{self.count}" + ("" if self.text is None else f"@{self.text}")


@dataclass(frozen=True)
class Decode:
    chunks: tuple[Chunk, ...]
    abort_after: int | None = None

    def __str__(self) -> str:
        batch = " ".join(map(str, self.chunks))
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

    def __str__(self) -> str:
        name = f" {self.name}" * (self.name != UNNAMED)
        return f"restore{name} into {_sequence(self.seq)}" + ("" if self.cut is None else f" cut {self.cut}")


@dataclass(frozen=True)
class Reopen:
    replay: bool | None = None
    """The mode from here on, if it changes."""

    def __str__(self) -> str:
        return "reopen" + {None: "", True: " replay", False: " snapshots"}[self.replay]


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


Step = Decode | Rewind | Fork | Keep | Drop | Clear | Save | Restore | Reopen | Same | Warned
