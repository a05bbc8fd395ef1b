"""Compiles one of our own C files against a build's headers."""

from pathlib import Path

from llamaroll import _files
from llamaroll._process import run
from llamaroll.build.options import compiler
from llamaroll.build.result import Build


def compile_once(source: Path, build: Build, library: Path, *flags: str) -> Path:
    """Makes the shared library, unless it exists. The caller must give it a new name whenever its inputs change."""
    if not library.exists():
        includes = [f"-I{folder}" for folder in build.include_dirs]
        with _files.staged(library) as partial:
            run(*compiler("CC"), "-shared", "-fPIC", *includes, source, *flags, "-o", partial)
    return library
