"""Points llama-cpp-python at a patched build, before it loads a library of its own."""

import importlib.metadata
import os
import sys
from importlib.abc import MetaPathFinder
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll.build.choice import Choice
from llamaroll.build.gpu import with_gpu
from llamaroll.build.placement import ALL_LAYERS
from llamaroll.build.result import Build
from llamaroll.runtime import build_choice
from llamaroll.source import bases

_CUDA_NOTICE = (
    "llamaroll.compat is compiling llama.cpp for CUDA. That happens once, and can take half an hour or more.\n"
    "To use the CPU instead, stop this program and start it as `llamaroll run --backend cpu -- python ...`. "
    "To compile beforehand, run `llamaroll build --backend cuda`."
)


class _Vision(MetaPathFinder):
    """Builds libmtmd when a vision handler first asks for it. Most programs never do."""

    def __init__(self, build: Build) -> None:
        self._build = build

    def find_spec(self, name: str, *_: object, **__: object) -> None:
        if name == "llama_cpp.mtmd_cpp":
            build = self._build
            if not any(build.lib_dir.glob("libmtmd.*")):
                build = Choice(build.base, backend=build.backend).build(("mtmd",))
            os.environ["MTMD_CPP_LIB"] = str(build.lib_dir)


def prepare() -> None:
    """Makes llama-cpp-python load our build. Raises if the binding's version or an earlier import rules that out."""
    build = build_choice.given()
    wanted = build.base if build else bases.get().version
    if wanted is None:
        raise LlamarollError(
            "this build was made with --source, so no release of llama-cpp-python is known to match it. "
            "Use a build of a pinned base."
        )
    install = f"CMAKE_ARGS=-DLLAMA_BUILD=OFF pip install --no-cache-dir llama-cpp-python=={wanted}"
    try:
        found = importlib.metadata.version("llama-cpp-python")
    except importlib.metadata.PackageNotFoundError:
        raise LlamarollError(f"llama-cpp-python is not installed. Run: {install}") from None
    if found != wanted:
        raise LlamarollError(f"llama-cpp-python is {found}, and would misread a library of {wanted}. Run: {install}")
    loaded = sys.modules.get("llama_cpp.llama_cpp")
    if loaded and not (build and Path(loaded._lib._name).resolve().parent == build.lib_dir):
        raise LlamarollError(
            "llama_cpp has been imported over another library. "
            "Import llamaroll.compat first, or start the program with `llamaroll run --`."
        )
    if not build:
        choice = with_gpu(Choice(gpu_layers=ALL_LAYERS)).without_offload()  # A model may ask for layers later.
        build = choice.build(notice=_CUDA_NOTICE if choice.backend == "cuda" else "")
    os.environ.update(build.backend_path())
    os.environ["LLAMA_CPP_LIB_PATH"] = str(build.lib_dir)
    sys.meta_path.insert(0, _Vision(build))
