"""Write the tiny test models into the cache. Their weights are drawn from a seed."""

import functools
import json
import re
from collections.abc import Sequence
from pathlib import Path

from llamaroll import _code, _files, _places
from llamaroll._errors import unknown
from llamaroll.models.architectures import KEYS

SHAPES = Path(__file__).with_name("shapes.json")
"""This file lists the sets of tensors that the bases want for each architecture. scripts/record-shapes writes it."""
SEED = 1
_NEWER_OPTIONS = r" blk\.\d+\.attn_[qkv]\.bias| dense_2\.\w+"
"""An older llama.cpp refuses a model that has these optional tensors."""


@functools.cache
def _recorded_variants() -> dict[str, list[dict[str, list[str]]]]:
    recorded: dict[str, list[dict[str, list[str]]]] = json.loads(SHAPES.read_text())
    return recorded


@functools.cache
def fingerprint() -> str:
    """Return a digest of this package's code, which changes whenever the models that it writes might change."""
    return _code.digest(_code.files_in(SHAPES.parent))


def named(names: Sequence[str], *, also: Sequence[str] = ()) -> list[str]:
    """Convert architecture names that a user typed to llama.cpp's spelling. `also` lists further valid names."""
    spellings = {_normalized(name): name for name in (*KEYS, *also)}
    for name in names:
        if _normalized(name) not in spellings:
            raise unknown("architecture", name, spellings.values())
    return list(dict.fromkeys(spellings[_normalized(name)] for name in names))


def _normalized(name: str) -> str:
    return name.lower().translate(str.maketrans("", "", "-_. "))


def known_to(base: str | None) -> list[str] | None:
    """Return the architectures that a base must be able to load, or None if its shapes have not been recorded."""
    return [name for name in KEYS if any(base in variant["bases"] for variant in _recorded_variants()[name])] or None


def keys_of(architecture: str) -> dict[str, object]:
    return {
        "general.name": f"llamaroll test model {architecture}",
        "tokenizer.ggml.model": "none",
        **KEYS[architecture],
    }


def _variants(architecture: str, base: str | None) -> list[list[str]]:
    variants = _recorded_variants()[architecture]
    if own := [variant["tensors"] for variant in variants if base in variant["bases"]]:
        return own
    every = [variant["tensors"] for variant in variants]
    for optional in (_NEWER_OPTIONS, f"{_NEWER_OPTIONS}| output\\.weight"):
        every.append([re.sub(optional, "", line) for line in every[-1]])
    return [tensors for i, tensors in enumerate(every) if tensors not in every[:i]]


def _write(path: Path, architecture: str, tensors: list[str], seed: int, quantized: bool) -> None:
    from llamaroll.models import weights, writer  # A warm check writes no model, and so never imports gguf.

    shapes: dict[str, tuple[int, ...]] = {}
    for line in tensors:
        shape, *names = line.split()
        shapes |= dict.fromkeys(names, tuple(map(int, shape.split("x"))))
    drawn = ((name, weights.draw(name, shapes[name], seed)) for name in sorted(shapes))
    writer.write(path, architecture, keys_of(architecture), drawn, quantized=quantized)


def write(path: Path, architecture: str, base: str | None, *, seed: int = SEED, quantized: bool = False) -> None:
    _write(path, architecture, _variants(architecture, base)[0], seed, quantized)


def candidates(architecture: str, base: str | None) -> tuple[Path, ...]:
    """Return the model files to try for an architecture, and write those that are not cached yet.

    A recorded base gets its own variant. Any other tree gets every variant, and some with fewer optional tensors,
    since one of them may load.
    """
    paths = []
    for tensors in _variants(architecture, base):
        path = _places.model(f"tiny-{fingerprint()}/{architecture}-{_files.digest(tensors)[:6]}.gguf")
        if not path.exists():
            _write(path, architecture, tensors, SEED, quantized=False)
        paths.append(path)
    return tuple(paths)
