"""Damages a slot file as a bad disk or an interrupted copy would."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

KINDS = ("flip", "zero", "truncate")


@dataclass(frozen=True)
class Damage:
    kind: str
    at: float
    """Where it begins, as a share of the file's length."""
    size: int = 1
    """How many bytes are zeroed."""

    def __post_init__(self) -> None:
        if self.kind not in KINDS or not 0 <= self.at < 1 or self.size < 1:
            raise ValueError(f"impossible damage, {self!r}")

    def __str__(self) -> str:
        done = {"flip": "a bit flipped", "zero": f"{self.size} bytes zeroed", "truncate": "its end cut off"}[self.kind]
        return f"{done} at {self.at:.3%}"

    def applied(self, data: bytes) -> bytes:
        start, bit = divmod(int(self.at * len(data) * 8), 8)
        if self.kind == "truncate":
            return data[:start]
        new = bytes([data[start] ^ 1 << bit]) if self.kind == "flip" else bytes(min(self.size, len(data) - start))
        return data[:start] + new + data[start + len(new) :]


def draw(generator: random.Random) -> Damage:
    """Most damage is near an end of the file, where the header, the tokens and the appendices are."""
    anywhere, near = generator.random(), 10 ** -generator.uniform(0.1, 4)
    at = generator.choice([anywhere, near, near, 1 - near])
    return Damage(generator.choice(KINDS), at, generator.choice([4, 64, 512, 4096]))


@contextmanager
def damaged(path: Path, damage: Damage) -> Iterator[bool]:
    """Damages the file until the block ends, and yields whether that has changed it."""
    if not path.is_file():  # shrinking has left out its save
        yield False
        return
    whole = path.read_bytes()
    path.write_bytes(broken := damage.applied(whole))
    try:
        yield broken != whole
    finally:
        path.write_bytes(whole)
