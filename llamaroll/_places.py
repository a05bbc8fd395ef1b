"""The folders in which llamaroll keeps its cache and finds its patches."""

import functools
import os
import tempfile
from pathlib import Path

import platformdirs

PACKAGE = Path(__file__).resolve().parent


def cache() -> Path:
    return Path(os.environ.get("LLAMAROLL_CACHE") or platformdirs.user_cache_dir("llamaroll")).expanduser().resolve()


def cache_is_writable() -> bool:
    nearest = next(folder for folder in (cache(), *cache().parents) if os.access(folder, os.F_OK))
    return nearest.is_dir() and os.access(nearest, os.W_OK)


def model(name: str) -> Path:
    """Returns the path for a model that llamaroll writes. Without a cache to write to, it lasts for this process."""
    path = cache() / "models" / name
    return path if cache_is_writable() or os.access(path, os.R_OK) else Path(_scratch().name, name)


@functools.cache
def _scratch() -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix="llamaroll-")


def checkout() -> Path | None:
    """Returns the folder that holds an editable patches/ and vendor/. An installed package has none."""
    if home := os.environ.get("LLAMAROLL_HOME"):
        return Path(home).expanduser().resolve()
    return None if (PACKAGE / "patches").is_dir() else PACKAGE.parent


def patches() -> Path:
    return (checkout() or PACKAGE) / "patches"
