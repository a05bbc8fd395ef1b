"""The build that a wheel carries, and the settings that make a build run on any CPU of its kind."""

import platform
import sys

from llamaroll import _places
from llamaroll.build.result import MANIFEST, Build

FOLDER = _places.PACKAGE / "bundled"


def build() -> Build | None:
    """Returns the wheel's build, unless there is none, or the user has a series of their own."""
    return Build.at(FOLDER) if (FOLDER / MANIFEST).exists() and not _places.checkout() else None


def portable_defines() -> dict[str, str]:
    """ggml then chooses among its CPU kernels when it starts. The names need no links, since a wheel holds none."""
    defines = {"GGML_NATIVE": "OFF", "CMAKE_PLATFORM_NO_VERSIONED_SONAME": "ON"}
    if sys.platform == "darwin" and platform.machine() == "arm64":
        return defines | {"GGML_OPENMP": "OFF", "GGML_METAL_EMBED_LIBRARY": "ON", "CMAKE_OSX_DEPLOYMENT_TARGET": "14.0"}
    return defines | {"GGML_BACKEND_DL": "ON", "GGML_CPU_ALL_VARIANTS": "ON"}
