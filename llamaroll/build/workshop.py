"""A workshop is a CMake build folder with its own copy of the source.

All builds of one base with the same settings go through one workshop, so a change of patches recompiles only
the files that it touches.
"""

import os
import re
import shutil
import subprocess
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from llamaroll._cpus import cores
from llamaroll._errors import LlamarollError
from llamaroll._process import run
from llamaroll.source.git import Tree

Progress = Callable[[int, int], None]
"""A function that is told how many steps are done, and how many there are in all."""

_AMX = Path(__file__).with_name("amx.cmake")
_STEP = re.compile(r"\[(\d+)/(\d+)\] ")
_ERROR = re.compile(
    r"No space left.*|^CMake Error.*(\n+  .*)?|^.*(\berror:|undefined reference|Killed).*", re.MULTILINE
)


def _tool(name: str) -> Path:
    """Returns cmake or ninja. Their packages are imported only when something is compiled."""
    import cmake
    import ninja

    return Path(cmake.CMAKE_BIN_DIR if name == "cmake" else ninja.BIN_DIR or "") / name


class BuildError(LlamarollError):
    def __init__(self, cause: str, log: Path) -> None:
        super().__init__(f"the build failed: {cause}. See {log}")
        self.cause = cause


@dataclass(frozen=True)
class Workshop:
    folder: Path
    lock: int
    """The descriptor of the folder's lock. The compilers inherit it."""
    cpu_features: list[str]

    @property
    def source(self) -> Path:
        return self.folder / "source"

    @property
    def objects(self) -> Path:
        return self.folder / "objects"

    @property
    def output(self) -> Path:
        return self.folder / "build.log"

    def compile(self, tree: Tree, defines: dict[str, str], targets: list[str], progress: Progress) -> None:
        tree.mirror(self.source, self.folder / "index")
        self.output.write_text("")
        (self.folder / "cpu").write_text(" ".join(self.cpu_features))
        configured = self.folder / "configured"
        # A first configuration that failed or was killed leaves wrong answers in CMake's cache.
        fresh = [] if configured.exists() else ["--fresh"]
        configured.unlink(missing_ok=True)
        own = {"CMAKE_MAKE_PROGRAM": _tool("ninja"), "CMAKE_PROJECT_ggml_INCLUDE": _AMX}
        settings = [f"-D{name}={value}" for name, value in (own | defines).items()]
        self._run([_tool("cmake"), *fresh, "-S", self.source, "-B", self.objects, "-G", "Ninja", *settings], progress)
        configured.touch()
        jobs = os.environ.get("CMAKE_BUILD_PARALLEL_LEVEL") or str(cores())
        self._run([_tool("ninja"), "-C", self.objects, "-j", jobs, *targets], progress)

    def _run(self, command: list[str | Path], progress: Progress) -> None:
        # CCACHE_BASEDIR lets workshops share objects, and CCACHE_SLOPPINESS lets ccache serve precompiled headers.
        # ccache does not see what -march=native means. Without CCACHE_EXTRAFILES, it serves code for another CPU.
        # GIT_CEILING_DIRECTORIES keeps llama.cpp's version stamp from finding a repository above the cache.
        env = {
            "CCACHE_BASEDIR": str(self.folder),
            "CCACHE_NOHASHDIR": "1",
            "CCACHE_EXTRAFILES": str(self.folder / "cpu"),
        }
        env |= {"CCACHE_SLOPPINESS": "pch_defines,time_macros"} | dict(os.environ)
        env |= {"NINJA_STATUS": "[%f/%t] ", "GIT_CEILING_DIRECTORIES": str(self.folder)}
        with (
            self.output.open("a") as output,
            subprocess.Popen(
                command,
                env=env,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                pass_fds=[self.lock],
            ) as child,
        ):
            assert child.stdout
            try:
                for line in child.stdout:
                    output.write(line)
                    if step := _STEP.match(line):
                        progress(int(step[1]), int(step[2]))
            except BaseException:
                child.terminate()
                child.wait()
                raise
        if child.returncode:
            found = _ERROR.search(self.output.read_text(errors="replace"))
            cause = " ".join(found[0].split()) if found else f"exit status {child.returncode}"
            cause = cause.replace(f"{self.source}/", "").replace("../source/", "")
            raise BuildError(cause.rstrip("."), self.output)

    def collect(self, targets: list[str], into: Path) -> None:
        """Copies the files of these CMake targets. The workshop may also hold others, built from other patches."""
        lib, bin_, include = into / "lib", into / "bin", into / "include"
        for folder in (lib, bin_, include):
            folder.mkdir(parents=True)
        inputs = run(_tool("ninja"), "-C", self.objects, "-t", "inputs", *targets).split()
        for name in sorted({Path(path).name.partition(".")[0] for path in inputs if path.startswith("bin/")}):
            for file in [*(self.objects / "bin").glob(name), *(self.objects / "bin").glob(f"{name}.*")]:
                shutil.copy2(file, lib if name.startswith("lib") else bin_, follow_symlinks=False)
        if not any(lib.glob("libllama.*")):
            raise LlamarollError("the build made no shared libllama. Leave BUILD_SHARED_LIBS on.")
        for header in [*self.source.glob("include/*.h"), *self.source.glob("ggml/include/*.h")]:
            shutil.copy2(header, include)
        if "llama-server" in targets and (self.objects / "ui/apps/chat/dist/index.html").exists():
            (into / "UI-LICENSES").write_text(self._licences_of_ui())
        if (self.source / "LICENSE").exists():
            shutil.copy2(self.source / "LICENSE", into)

    def _licences_of_ui(self) -> str:
        """Returns the licence of each package that npm installed, since any of them may have gone into the web UI."""
        packages: dict[str, set[str]] = {}
        for path in (self.objects / "ui").rglob("[Ll][Ii][Cc][Ee][Nn][CcSs][Ee]*"):
            if path.is_file() and path.suffix.lower() in ("", ".md", ".txt"):
                name = str(path.parent.relative_to(self.objects)).rpartition("node_modules/")[2]
                packages.setdefault(path.read_text(errors="replace"), set()).add(name)
        return "\n\n".join(sorted(f"==== {', '.join(sorted(names))}\n\n{text}" for text, names in packages.items()))
