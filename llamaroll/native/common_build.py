"""Gets libllama-common for a build that lacks it, and compiles common.cpp against it.

A check leaves libllama-common out, because it takes minutes to compile. Any build of the same source tree can lend its
copy: that binds to the libllama which the process has already loaded.
"""

import os
import shlex
import shutil
import tempfile
from pathlib import Path

from llamaroll import _files, _places
from llamaroll._errors import LlamarollError
from llamaroll._process import run
from llamaroll._progress import announce
from llamaroll.build import builder
from llamaroll.build.choice import compile_
from llamaroll.build.options import ORIGIN, Options, compiler
from llamaroll.build.result import Build
from llamaroll.source import recipe
from llamaroll.source.git import Tree

HEADER = Path(__file__).with_name("common.h")
_MORE_HEADERS = ("src/llama-grammar.h", "vendor/nlohmann")
_BASES_WITHOUT_SESSIONS = ("0.3.35",)
"""These pinned bases lack the class common_chat_session, so their adapter only renders prompts."""


def has_sessions(build: Build) -> bool:
    return build.base not in _BASES_WITHOUT_SESSIONS


def _source(build: Build) -> Path:
    return HEADER.with_name("common.cpp" if has_sessions(build) else "common_prompts.cpp")


def _key(build: Build) -> str:
    sources = HEADER, HEADER.with_name("common_templates.h"), _source(build)
    return _files.digest([_identity(build), *map(_files.sha256, sources)])


def _bundled(build: Build) -> tuple[Path, Path]:
    library = _library_in(build) or build.binding_dir / "libllama-common.so"
    return library, build.binding_dir / f"common-{_key(build)}.so"


def bundle(build: Build) -> None:
    """Put both libraries into the build's own folder, so that a copy of the folder chats without a compiler."""
    for made, bundled in zip(prepare(build), _bundled(build), strict=True):
        if not bundled.exists():
            _files.write(bundled, made.read_bytes())


def _library_in(build: Build) -> Path | None:
    return next(
        (path for name in ("so", "dylib") if (path := build.lib_dir / f"libllama-common.{name}").exists()), None
    )


def _identity(build: Build) -> list[object]:
    """Return what two builds must share for one's libllama-common to work with the other's libllama."""
    options = build.manifest.get("options", {})
    shared = [build.manifest.get(key) for key in ("tree", "compiler", "flags", "platform", "cpu_features")]
    return [*shared, options.get("backend"), options.get("sanitize")]


def _recipe_of(build: Build) -> recipe.Recipe:
    if build.base:
        usual = recipe.choose(base=build.base)
        tree, wanted = usual.tree(), build.manifest["tree"]
        if tree.id == wanted:
            return usual
        if tree.repo.ask("cat-file", "-t", wanted):
            return recipe.Recipe(usual.base, edits=Tree(tree.repo, wanted))
    raise LlamarollError(
        f"this needs libllama-common, and the source of {build.title} is not at hand. Use a default build."
    )


def prepare(build: Build) -> tuple[Path, Path]:
    """Return libllama-common and the library of common.h, in the order in which they must be loaded."""
    if all(path.exists() for path in _bundled(build)):
        return _bundled(build)
    shim = _places.cache() / "declarations" / f"common-{_key(build)}.so"
    lenders = (each for each in (build, *builder.cached()) if _identity(each) == _identity(build) and _library_in(each))
    lender = next((each for each in lenders if builder.usable(each.folder)), None)
    if not (lender and shim.exists()):
        source = _recipe_of(build)
        tree = source.tree()
        options = build.manifest["options"]
        # The LLAMA_BUILD_ settings follow from the CMake targets, which differ.
        defines = {name: value for name, value in options["cmake"].items() if not name.startswith("LLAMA_BUILD_")}
        wanted = Options(options["backend"], defines, options["sanitize"], ("llama-common",))
        lender = lender or compile_(source, wanted, notice="Compiling the chat templates' library, once.")
        if not shim.exists():
            announce("Compiling the chat templates' interface, once.")
            _compile_shim(tree, lender, shim)
    library = _library_in(lender)
    assert library
    return library, shim


def _compile_shim(tree: Tree, lender: Build, shim: Path) -> None:
    with tempfile.TemporaryDirectory() as folder, _files.staged(shim) as partial:
        tree.repo("archive", f"--output={folder}/headers.zip", tree.id, "common/*.h", *_MORE_HEADERS)
        shutil.unpack_archive(f"{folder}/headers.zip", folder)
        includes = [f"-I{each}" for each in (folder, f"{folder}/common", f"{folder}/vendor", *lender.include_dirs)]
        libraries = [f"-L{lender.lib_dir}", "-lllama-common", "-lllama", f"-Wl,-rpath,{ORIGIN}/../lib"]
        libraries += shlex.split(os.environ.get("LDFLAGS", ""))
        run(*compiler("CXX"), "-std=c++17", "-shared", "-fPIC", *includes, _source(lender), *libraries, "-o", partial)
