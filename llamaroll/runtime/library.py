"""The build that a Python program gets."""

from pathlib import Path

from llamaroll._errors import LlamarollError, unknown
from llamaroll._progress import progress
from llamaroll.build import builder
from llamaroll.build.options import BACKENDS, Options
from llamaroll.build.result import Build
from llamaroll.source import recipe


def built(*, base: str | None = None, backend: str = "cpu", programs: tuple[str, ...] = ()) -> Build:
    if backend not in BACKENDS:
        raise unknown("backend", str(backend), BACKENDS)
    with progress("Compiling llama.cpp") as report:
        return builder.build(recipe.choose(base=base), Options(backend, programs=programs), report, quiet=True)


def at(folder: Path) -> Build:
    try:
        return Build.at(folder.resolve())
    except (OSError, ValueError):
        raise LlamarollError(f"{folder} is not a build. Name the folder that `llamaroll build` prints.") from None
