"""What can befall a folder that two servers keep their disk cache in."""

import random
import shutil
from contextlib import suppress
from pathlib import Path

from llamaroll.checks.server.fuzz import damage

EVENTS = {"switch": 8, "kill": 3, "stop": 1, "damage": 3, "fill": 1, "free": 2, "wipe": 0.3}
"""What may happen before a wave, and how often. After `switch`, the other server gets the requests."""


def files(folder: Path) -> list[Path]:
    return sorted(path for kind in ("cells", "state") for path in folder.glob(f"prompt-cache/*/*.{kind}"))


def size(folder: Path) -> int:
    total = 0
    for path in files(folder):
        with suppress(FileNotFoundError):
            total += path.stat().st_size
    return total


def befall(folder: Path, event: str, generator: random.Random) -> None:
    """The servers go on meanwhile, so any file may be gone."""
    if event == "fill":
        (folder / "full").touch()
    elif event == "free":
        (folder / "full").unlink(missing_ok=True)
    elif event == "wipe":
        shutil.rmtree(folder / "prompt-cache", ignore_errors=True)
    elif event == "damage":
        for path in (found := files(folder)):
            with suppress(FileNotFoundError):
                if (chance := generator.random()) < 0.25:
                    path.write_bytes(damage.draw(generator).applied(path.read_bytes() or b"0"))
                elif chance < 0.3:  # A larger one could take the folder over its limit.
                    path.write_bytes(generator.choice(found).read_bytes()[: path.stat().st_size])
                elif chance < 0.35:
                    path.unlink()
