"""One C file of ours, compiled against a build's headers."""

from pathlib import Path

from llamaroll import _files
from llamaroll._process import run
from llamaroll.build.options import compiler
from llamaroll.build.result import Build


def compile_once(source: Path, build: Build, library: Path, *flags: str) -> Path:
    """Make the shared library, unless it exists. Its name must change with whatever it is made from."""
    if not library.exists():
        includes = [f"-I{folder}" for folder in build.include_dirs]
        with _files.staged(library) as partial:
            run(*compiler("CC"), "-shared", "-fPIC", *includes, source, *flags, "-o", partial)
    return library
