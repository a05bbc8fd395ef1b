"""Damage a saved state, in a way that a number decides."""

import random

import numpy as np

_SMALL = 1 << 17
"""Counts, positions, ids and row sizes are below this. A float with so few bits set is zero or denormal."""
_EDGES = (
    0,
    1,
    2,
    3,
    255,
    256,
    257,
    1 << 16,
    1 << 24,
    (1 << 31) - 2,
    (1 << 31) - 1,
    1 << 31,
    (1 << 32) - 2,
    (1 << 32) - 1,
)


def damaged(data: bytes, seed: int) -> bytes:
    """`data` with one to three changes. Most of them hit its integers, since a reader does not look at the floats."""
    rng, result = random.Random(seed), bytearray(data)
    integers = _runs_of_integers(data)
    for _ in range(rng.choice([1, 1, 1, 2, 3])):
        at = int(rng.choice(rng.choice(integers))) if integers and rng.random() < 0.9 else rng.randrange(len(data))
        old = int.from_bytes(result[at : at + 4], "little")
        match rng.choice(["edge", "edge", "edge", "near", "near", "bit", "bit", "noise", "length"]):
            case "edge":
                result[at : at + 4] = rng.choice(_EDGES).to_bytes(4, "little")
            case "near":
                result[at : at + 4] = ((old + rng.choice([-9, -2, -1, 1, 2, 9])) % (1 << 32)).to_bytes(4, "little")
            case "bit":
                result[at : at + 4] = (old ^ (1 << rng.randrange(32))).to_bytes(4, "little")
            case "noise":
                size = rng.choice([1, 4, 16, 64])
                result[at : at + size] = rng.choice([rng.randbytes(size), bytes(size), b"\xff" * size])
            case _:
                size = rng.choice([1, 4, 8, 12, len(data)])
                result[at : at + size] = result[at : at + size] * rng.choice([0, 2])
    return bytes(result) if result != data else data[:-1]


def _runs_of_integers(data: bytes) -> list[list[int]]:
    """The offsets of the words that look like integers, grouped into headers and tables.

    A whole context's state starts with a name of any length, so the words are counted from the end.
    """
    start = len(data) % 4
    words = np.frombuffer(data, "<u4", offset=start)
    small = words < _SMALL
    # A zero counts only beside another integer. Long runs of zeros are floats.
    beside = np.convolve(small & (words > 0), np.ones(5), "same")[: len(words)] > 0 if len(words) else small
    found = np.flatnonzero(small & beside)
    runs = np.split(found, np.flatnonzero(np.diff(found) > 2) + 1)
    return [(start + 4 * run).tolist() for run in runs if len(run)] + [[0, 4, 8]] * (len(data) >= 12)
