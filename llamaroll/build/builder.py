"""Finds a build in the cache, or makes it."""

import json
import math
import shutil
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from llamaroll import _files, _places
from llamaroll._cpus import cores
from llamaroll._progress import announce
from llamaroll.build.options import NoCompilerError, Options
from llamaroll.build.result import FORMAT, MANIFEST, Build, count_of
from llamaroll.build.workshop import Progress, Workshop
from llamaroll.source.recipe import Recipe


def cached() -> Iterator[Build]:
    for path in sorted((_places.cache() / "builds").glob(f"[!.]*/{MANIFEST}")):
        with suppress(OSError, ValueError):
            yield Build.at(path.parent)


def usable(folder: Path) -> Build | None:
    """Returns the build in a folder if its files are whole, and notes that it has been used."""
    with suppress(OSError, ValueError):
        build = Build.at(folder)
        if all((folder / name).stat().st_size == size for name, size in build.manifest["files"].items()):
            with suppress(OSError):  # The cache may be read-only, or another user's.
                (folder / MANIFEST).touch()  # Pruning reads this as the time of last use.
            return build
    return None


def _covering(wanted: dict[str, Any], options: Options) -> Build | None:
    """Finds a build whose manifest has these entries, and which has all that the options ask for, or more."""
    fitting = (each for each in cached() if wanted.items() <= each.manifest.items() and options.met_by(each.manifest))
    return next((each for each in fitting if usable(each.folder)), None)


def find(recipe: Recipe, options: Options) -> Build | None:
    """Finds a build that makes compiling needless. Where something can be compiled, it must be this machine's own."""
    with suppress(NoCompilerError):
        machine = options.machine()
        found = usable(_folder(recipe, _manifest(recipe, options, machine)))
        if (found := found or _covering(recipe.describe() | machine, options)) or _places.cache_is_writable():
            return found
    return ready_made(recipe, options)


def _manifest(recipe: Recipe, options: Options, machine: dict[str, object]) -> dict[str, Any]:
    settings = {"backend": options.backend, "sanitize": options.sanitize, "targets": ["llama", *options.programs]}
    return {"format": FORMAT} | recipe.describe() | machine | {"options": settings | {"cmake": options.all_defines()}}


def _folder(recipe: Recipe, manifest: dict[str, Any]) -> Path:
    return _places.cache() / "builds" / f"{recipe.name}-{_files.digest(manifest)}"


def ready_made(recipe: Recipe, options: Options) -> Build | None:
    """Finds a build of a recipe that can run here, although another compiler or another machine may have made it.

    A build that holds Python's binding comes first, since there may be no compiler to make one.
    """
    wanted = recipe.describe().items()
    fitting = (build for build in cached() if wanted <= build.manifest.items() and options.served_by(build.manifest))
    ranked = sorted(fitting, key=lambda build: not build.binding_dir.exists())
    return next((build for build in ranked if usable(build.folder)), None)


def _minutes(workshop: Workshop, options: Options) -> int:
    """Returns how long a fast machine with these cores takes for the parts that a workshop has never compiled."""
    parts = {"libllama": 4 + 30 * (options.backend == "cuda")}
    parts |= {"libllama-common": 4 * bool(options.programs), "llama-server": 5 * ("llama-server" in options.programs)}
    work = sum(minutes for name, minutes in parts.items() if not any(workshop.objects.glob(f"bin/{name}*")))
    return math.ceil(work / cores())


def build(
    recipe: Recipe,
    options: Options,
    progress: Progress = lambda done, total: None,
    *,
    notice: str = "",
) -> Build:
    """Returns the build of a recipe, and makes it if it is not cached.

    A `notice` is printed on standard error before anything is compiled.
    """
    if found := find(recipe, options):
        return found
    machine = options.machine()
    manifest = _manifest(recipe, options, machine)
    folder, targets = _folder(recipe, manifest), manifest["options"]["targets"]
    place = _places.cache() / "work" / f"{recipe.name}-{_files.digest([machine, options.library_defines()])}"
    with _files.locked(place) as lock:
        if found := find(recipe, options):
            return found
        _files.remove(folder)
        what = f"{recipe.folder or recipe.base.version}, {count_of(recipe.patches)}"
        lack = "no such build" + " with these tools" * bool(options.programs)
        announce(f"Building llama.cpp {what}, since the cache has {lack}")
        tree = recipe.tree()
        # Rewording a patch, reordering the series or exporting edits gives a new key for the same code.
        twin = _covering(machine | {"commit": manifest["commit"], "tree": tree.id}, options)
        with _files.staged(folder) as partial:
            if twin:
                shutil.copytree(twin.folder, partial, symlinks=True, ignore=shutil.ignore_patterns(MANIFEST))
                manifest["options"] = twin.manifest["options"]
            else:
                if notice:
                    announce(notice)
                workshop = Workshop(place, lock, manifest["cpu_features"])
                if minutes := _minutes(workshop, options):
                    announce(f"This compiles llama.cpp once, which takes {minutes} to {3 * minutes} minutes.")
                stamp = {"LLAMA_BUILD_COMMIT": str(manifest["commit"])[:9], "LLAMA_BUILD_NUMBER": "0"}
                stamp["LLAMA_BUILD_SERIES"] = f"llamaroll's series for {recipe.name} (source tree {tree.id[:12]})"
                workshop.compile(tree, stamp | options.all_defines(), targets, progress)
                workshop.collect(targets, partial)
            paths = sorted(path for path in partial.rglob("*") if path.is_file())
            files = {path.relative_to(partial).as_posix(): path.stat().st_size for path in paths}
            text = json.dumps(manifest | {"tree": tree.id, "files": files}, indent=2)
            (partial / MANIFEST).write_text(text + "\n")
    return Build.at(folder)
