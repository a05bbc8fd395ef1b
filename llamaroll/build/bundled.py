"""The build that a wheel carries, its CUDA backend, and the settings that make a build run on any CPU of its kind."""

import json
import os
import platform
import sys
from dataclasses import replace

from llamaroll import _places
from llamaroll.build import cuda
from llamaroll.build.result import BACKEND_VARIABLE, MANIFEST, Build

FOLDER = _places.PACKAGE / "bundled"
CUDA = _places.PACKAGE.with_name("llamaroll_cuda")
"""The folder of the CUDA backend's wheel. In the build's own, ggml would load the backend even where it is unwanted."""
CUDA_LIBRARY = "libggml-cuda.so"


def build() -> Build | None:
    """Returns the wheel's build, unless there is none, or the user has a series of their own."""
    return Build.at(FOLDER) if (FOLDER / MANIFEST).exists() and not _places.checkout() else None


def with_cuda(ready: Build) -> Build | None:
    """Returns the wheel's build with the CUDA backend, if that is installed, was made for it and serves the cards."""
    if ready.folder != FOLDER or not (CUDA / MANIFEST).exists():
        return None
    same_source = json.loads((CUDA / MANIFEST).read_text())["tree"] == ready.manifest["tree"]
    if not same_source or cuda.obstacle(CUDA.name, cuda.WHEELS_RELEASE, cuda.WHEELS_ARCHITECTURES):
        return None
    return replace(ready, backend="cuda", backend_library=CUDA / CUDA_LIBRARY)


def cuda_is_given() -> bool:
    """Returns whether `llamaroll run` or `llamaroll env` has told ggml to load the CUDA backend."""
    return os.environ.get(BACKEND_VARIABLE) == str(CUDA / CUDA_LIBRARY)


def inherited_environment() -> dict[str, str]:
    """Returns the environment without that setting, which would give the CUDA backend to any build."""
    return {name: value for name, value in os.environ.items() if name != BACKEND_VARIABLE or not cuda_is_given()}


def portable_defines() -> dict[str, str]:
    """ggml then chooses among its CPU kernels when it starts. The names need no links, since a wheel holds none."""
    defines = {"GGML_NATIVE": "OFF", "CMAKE_PLATFORM_NO_VERSIONED_SONAME": "ON"}
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return defines | {"GGML_OPENMP": "OFF", "GGML_METAL_EMBED_LIBRARY": "ON", "CMAKE_OSX_DEPLOYMENT_TARGET": "14.0"}
    return defines | {"GGML_BACKEND_DL": "ON", "GGML_CPU_ALL_VARIANTS": "ON"}
