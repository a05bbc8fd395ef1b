"""Make cffi's declarations from the headers of the build that is loaded, and compile gates.c against them."""

import platform
import re
import runpy
import tempfile
from pathlib import Path
from typing import Any

import cffi
import cffi.recompiler

from llamaroll import _files, _places
from llamaroll._errors import LlamarollError
from llamaroll._process import run
from llamaroll.build import shim
from llamaroll.build.options import compiler
from llamaroll.build.result import Build

# cffi knows the standard types itself, and cannot parse the system's headers.
_STANDARD_HEADERS = ("stdbool.h", "stddef.h", "stdint.h", "stdio.h")
_INTEGER_MACRO = re.compile(r"#define ((?:LLAMA|GGML)_\w+) (\d+)\s*")
_GATES_H, _GATES_C = Path(__file__).with_name("gates.h"), Path(__file__).with_name("gates.c")


def _declarations(build: Build) -> str:
    with tempfile.TemporaryDirectory() as stubs:
        for name in _STANDARD_HEADERS:
            (Path(stubs) / name).touch()
        includes = [f"-I{folder}" for folder in (*build.include_dirs, stubs)]
        flags = ("-E", "-P", "-dD", "-undef", "-nostdinc", "-std=c99", "-x", "c")
        text = run(*compiler("CC"), *flags, *includes, _GATES_H)
    lines = [line for line in text.splitlines() if not line.startswith("#") or _INTEGER_MACRO.fullmatch(line)]
    text = re.sub(r"\b_Noreturn\b", "", "\n".join(lines))
    # cffi does arithmetic in an array's length, but not sizeof.
    return re.sub(r"sizeof\((\w+)\)", lambda found: str(cffi.FFI().sizeof(found[1])), text)


def _bundled_and_key(build: Build, suffix: str) -> tuple[Path, str]:
    headers = [header for folder in build.include_dirs for header in sorted(folder.glob("*.h"))]
    inputs = [platform.machine(), *map(_files.sha256, [*headers, _GATES_H, _GATES_C])]
    # A copied build may meet another release of cffi, which checks for itself that it can read the module.
    return build.binding_dir / f"{_files.digest(inputs)}{suffix}", _files.digest([cffi.__version__, *inputs])


def _cached(build: Build, suffix: str) -> Path:
    bundled, key = _bundled_and_key(build, suffix)
    return bundled if bundled.exists() else _places.cache() / "declarations" / f"{key}{suffix}"


def bundle(build: Build) -> None:
    """Put what needs a compiler into the build's own folder, so that a copy of the folder needs none."""
    for suffix, make in ((".py", prepare), (".so", gates)):
        if not (bundled := _bundled_and_key(build, suffix)[0]).exists():
            _files.write(bundled, make(build).read_bytes())


def gates(build: Build) -> Path:
    """The shared library of gates.h. Only the checks use it."""
    return shim.compile_once(_GATES_C, build, _cached(build, ".so"), "-O1")


def prepare(build: Build) -> Path:
    """Parse the headers once. That takes seconds; loading the result takes milliseconds."""
    module = _cached(build, ".py")
    if not module.exists():
        ffi = cffi.FFI()
        try:
            ffi.cdef(_declarations(build), override=True)  # ggml repeats some typedefs
        except (cffi.CDefError, cffi.FFIError) as error:
            cause = " ".join(str(error).split())
            raise LlamarollError(f"cannot read llama.h ({cause}). Check that these are llama.cpp's headers.") from None
        with _files.staged(module) as partial:
            cffi.recompiler.make_py_source(ffi, "declarations", str(partial))
    return module


def load(build: Build) -> Any:
    return runpy.run_path(str(prepare(build)))["ffi"]
