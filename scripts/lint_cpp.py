"""Checks our own C++ files with clang-format and with the compiler's warnings. `--fix` formats them."""

import os
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from llamaroll import _cpus, _files, _places
from llamaroll.build.options import compiler
from llamaroll.source import feature, recipe, series

FORMATTER = "clang-format=19.1.7"
"""Another version would format some lines otherwise."""
WARNINGS = "-Wall -Wextra -Wpedantic -Wcast-qual -Wmissing-declarations -Wno-unused-function -Werror".split()  # noqa: SIM905
FOLDERS = "include ggml/include ggml/src ggml/src/ggml-cpu common vendor tools/mtmd".split()  # noqa: SIM905


def formatter() -> Path:
    folder = _places.cache() / "tools" / FORMATTER.replace("=", "-")
    if not (program := folder / "bin" / "clang-format").exists():
        try:
            subprocess.run(["micromamba", "create", "-qy", "-p", folder, "-c", "conda-forge", FORMATTER], check=True)
        except FileNotFoundError:
            sys.exit(f"error: micromamba, which installs {FORMATTER}, was not found. Install it.")
    return program


def compiles_cleanly(names: list[str]) -> bool:
    """The GPUs' kernels need their own compilers. The server's hooks are a part of server-context.cpp."""
    sources = [name for name in names if name.endswith(".cpp") and "vulkan" not in name]
    command = [
        *compiler("CXX"),
        "-std=c++17",
        "-march=native",
        "-fsyntax-only",
        *WARNINGS,
        *(f"-I{f}" for f in FOLDERS),
    ]
    tree = recipe.of_series().tree()
    if (passed := _places.cache() / "proofs" / f"warnings-{_files.digest([tree.id, command])}").exists():
        return True
    with tempfile.TemporaryDirectory() as folder, ThreadPoolExecutor(_cpus.threads()) as pool:
        tree.mirror(source := Path(folder, "source"), Path(folder, "index"))
        files = ["tools/server/server-context.cpp", *sources]
        if any(list(pool.map(lambda name: subprocess.call([*command, name], cwd=source), files))):
            return False
    _files.write(passed, "")
    return True


def main() -> int:
    features = filter(series.is_feature, series.load().paths.values())
    own = {name: path for hooks in features for name, path in feature.files_in(hooks.parent).items()}
    sources = [os.fspath(path) for path in own.values() if path.suffix in (".h", ".cpp", ".cu", ".cuh")]
    if "--fix" in sys.argv:
        return subprocess.call([formatter(), "-i", *sources])
    return subprocess.call([formatter(), "--dry-run", "--Werror", *sources]) or not compiles_cleanly(list(own))


if __name__ == "__main__":
    sys.exit(main())
