"""Describes a finished build, which llamaroll or somebody else has made."""

import json
import os
import sys
from collections.abc import Sized
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llamaroll import _files
from llamaroll._errors import LlamarollError

MANIFEST = "manifest.json"
FORMAT = 1
BACKEND_VARIABLE = "GGML_BACKEND_PATH"
"""ggml loads the backend's library that this names."""


def count_of(patches: Sized) -> str:
    return f"{len(patches)} patch{'es' * (len(patches) != 1)}" if len(patches) else "stock"


@dataclass(frozen=True)
class Build:
    lib_dir: Path
    include_dirs: tuple[Path, ...]
    manifest: dict[str, Any] = field(default_factory=dict, compare=False)
    """The manifest is empty for a library that was built elsewhere."""
    backend: str = field(default="cpu", compare=False)
    """The backend that layers are offloaded to. For a library that was built elsewhere, the user names it."""
    backend_library: Path | None = None
    """That backend's library, if it lies outside `lib_dir`."""

    @classmethod
    def at(cls, folder: Path) -> "Build":
        manifest = json.loads((folder / MANIFEST).read_text())
        return cls(folder / "lib", (folder / "include",), manifest, manifest.get("options", {}).get("backend", "cpu"))

    @classmethod
    def foreign(cls, lib_dir: Path, include_dirs: list[Path], backend: str = "cpu") -> "Build":
        # In a llama.cpp tree, ggml's headers are not beside llama.h.
        beside = [folder.resolve().parent / "ggml" / "include" for folder in include_dirs]
        folders = tuple(folder.resolve() for folder in include_dirs + beside if folder.is_dir())
        for header in ("llama.h", "ggml.h"):
            if not any((folder / header).is_file() for folder in folders):
                raise LlamarollError(
                    f"--include has no {header}. Name the folder that holds it, with one more --include."
                )
        build = cls(lib_dir.resolve(), folders, backend=backend)
        build.library()
        return build

    @property
    def folder(self) -> Path:
        return self.lib_dir.parent

    @property
    def bin_dir(self) -> Path:
        return self.folder / "bin"

    @property
    def binding_dir(self) -> Path:
        """The folder where `llamaroll build` puts what Python needs to load the build without a compiler."""
        return self.folder / "python"

    @property
    def patches(self) -> list[str]:
        return [entry["name"] for entry in self.manifest.get("patches", [])]

    @property
    def provides(self) -> list[str]:
        """The features that the patches state in their `Provides:` trailers."""
        return list(self.manifest.get("provides", []))

    @property
    def base(self) -> str | None:
        return self.manifest.get("base")

    @property
    def lacks_ui(self) -> bool:
        """Whether its server is known to have no web UI. A tree that is no pinned base may always embed one."""
        names = ("LLAMA_BUILD_UI", "LLAMA_USE_PREBUILT_UI")
        return bool(self.base) and all(self.manifest["options"]["cmake"].get(name, "OFF") == "OFF" for name in names)

    @property
    def title(self) -> str:
        if not self.manifest:
            return f"the library in {self.lib_dir}"
        patches = count_of(self.patches)
        return f"{self.base or 'llama.cpp from a folder'}, {patches}{' and edits' * bool(self.manifest['edits'])}"

    def library(self) -> Path:
        for pattern in ("libllama.so", "libllama.dylib", "libllama.so.*"):
            for path in sorted(self.lib_dir.glob(pattern)):
                return path
        raise LlamarollError(f"{self.lib_dir} has no libllama. Name the folder that holds the shared library.")

    def search_path(self) -> dict[str, str]:
        """Returns the environment variables that make a program load this build's libraries before any others."""
        name = "DYLD_LIBRARY_PATH" if sys.platform == "darwin" else "LD_LIBRARY_PATH"
        return {name: os.pathsep.join(filter(None, [str(self.lib_dir), os.environ.get(name)]))} | self.backend_path()

    def backend_path(self) -> dict[str, str]:
        """Returns the environment that even this build's own programs need to find its backend."""
        return {BACKEND_VARIABLE: str(self.backend_library)} if self.backend_library else {}

    def fingerprint(self) -> str:
        """Returns a digest of the libraries' machine code."""
        return _files.digest(
            [_files.sha256(path) for path in sorted(self.lib_dir.glob("lib*")) if not path.is_symlink()]
        )
