"""The tiny test models, written from a seed into the cache."""

import functools
import json
from collections.abc import Sequence
from pathlib import Path

from llamaroll import _files, _places
from llamaroll._errors import unknown
from llamaroll.models.architectures import KEYS

SHAPES = Path(__file__).with_name("shapes.json")
"""For each architecture, the sets of tensors that the bases want. scripts/record-shapes writes it."""
SEED = 1


@functools.cache
def _recorded() -> dict[str, list[dict[str, list[str]]]]:
    recorded: dict[str, list[dict[str, list[str]]]] = json.loads(SHAPES.read_text())
    return recorded


@functools.cache
def fingerprint() -> str:
    """Changes whenever the models might."""
    return _files.digest([_files.sha256(path) for path in sorted(SHAPES.parent.glob("*.*"))])


def named(names: Sequence[str], *, also: Sequence[str] = ()) -> list[str]:
    """Architectures as a user typed them, in llama.cpp's spelling."""
    spellings = {_loose(name): name for name in (*KEYS, *also)}
    for name in names:
        if _loose(name) not in spellings:
            raise unknown("architecture", name, spellings.values())
    return list(dict.fromkeys(spellings[_loose(name)] for name in names))


def _loose(name: str) -> str:
    return name.lower().translate(str.maketrans("", "", "-_. "))


def known_to(base: str | None) -> list[str] | None:
    """The architectures that a base must load; None if it has not been recorded."""
    return [name for name in KEYS if any(base in variant["bases"] for variant in _recorded()[name])] or None


def keys_of(architecture: str) -> dict[str, object]:
    return {
        "general.name": f"llamaroll test model {architecture}",
        "tokenizer.ggml.model": "none",
        **KEYS[architecture],
    }


def _variants(architecture: str, base: str | None) -> list[list[str]]:
    variants = _recorded()[architecture]
    return [variant["tensors"] for variant in [v for v in variants if base in v["bases"]] or variants]


def _write(path: Path, architecture: str, tensors: list[str], seed: int, quantized: bool) -> None:
    from llamaroll.models import weights, writer  # a warm check does without gguf

    shapes: dict[str, tuple[int, ...]] = {}
    for line in tensors:
        shape, *names = line.split()
        shapes |= dict.fromkeys(names, tuple(map(int, shape.split("x"))))
    drawn = ((name, weights.draw(name, shapes[name], seed)) for name in sorted(shapes))
    writer.write(path, architecture, keys_of(architecture), drawn, quantized=quantized)


def write(path: Path, architecture: str, base: str | None, *, seed: int = SEED, quantized: bool = False) -> None:
    _write(path, architecture, _variants(architecture, base)[0], seed, quantized)


def candidates(architecture: str, base: str | None) -> tuple[Path, ...]:
    """The model for a recorded base. For any other tree, every variant: one of them may load."""
    paths = []
    for tensors in _variants(architecture, base):
        path = (
            _places.cache() / "models" / f"tiny-{fingerprint()}" / f"{architecture}-{_files.digest(tensors)[:6]}.gguf"
        )
        if not path.exists():
            _write(path, architecture, tensors, SEED, quantized=False)
        paths.append(path)
    return tuple(paths)
