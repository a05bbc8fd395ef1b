"""Lists what the cache holds, and makes room in it."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from llamaroll import _files, _places
from llamaroll.build.builder import cached
from llamaroll.build.result import MANIFEST

_PARTS = ("builds", "work", "sources", "models", "proofs", "declarations", "identities", "tools")
_LEFTOVER = re.compile(r"\.(\d+)\.(partial|removed)")
"""How the temporary names of `_files` start, in this release and in earlier ones. The number is a process id."""


@dataclass(frozen=True)
class Item:
    path: Path
    title: str
    used: float
    size: int


def _size(path: Path) -> int:
    total = 0
    for file in path.rglob("*") if path.is_dir() else [path]:
        with suppress(OSError):
            total += file.lstat().st_size
    return total


def builds() -> list[Item]:
    """Returns the cached builds, with the most recently used first."""
    found = []
    for build in cached():
        options = build.manifest["options"]
        notes = [options["backend"], *options["targets"][1:2], *["sanitized"] * options["sanitize"]]
        used = (build.folder / MANIFEST).stat().st_mtime
        found.append(Item(build.folder, f"{build.title} ({', '.join(notes)})", used, _size(build.folder)))
    return sorted(found, key=lambda item: -item.used)


def totals() -> dict[str, int]:
    return {part: _size(_places.cache() / part) for part in _PARTS if (_places.cache() / part).exists()}


def _alive(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return isinstance(error, PermissionError)
    return True


def prune(*, keep: int, everything: bool) -> Iterator[tuple[Path, int]]:
    """Removes old builds, old workshops and leftovers, or with `everything` all that no run is using.

    Yields the path and the size of each.
    """
    doomed = [item.path for item in builds()[keep:]]
    outputs = sorted((_places.cache() / "work").glob("[!.]*/build.log"), key=lambda path: -path.stat().st_mtime)
    doomed += [output.parent for output in outputs[keep:]]
    for path in sorted(path for part in _PARTS for path in (_places.cache() / part).glob("*")):
        leftover = _LEFTOVER.match(path.name)
        if not _alive(int(leftover[1])) if leftover else everything:
            doomed.append(path)
    for path in dict.fromkeys(doomed):
        with suppress(BlockingIOError), _files.locked(path, wait=False):
            size = _size(path)
            _files.remove(path)
            yield path, size
