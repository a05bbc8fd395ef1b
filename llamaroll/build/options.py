"""Describes how to build: the user's choices, and the machine's compiler and CPU."""

import os
import platform
import re
import shlex
import shutil
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from llamaroll import _files, _places
from llamaroll._errors import LlamarollError
from llamaroll._process import CommandError, run
from llamaroll.build import cuda

BACKENDS = ("cpu", "cuda", "vulkan", "metal", "rpc")
RPC_SERVER = "ggml-rpc-server"
TOOLS = ("llama-server", "llama-speculative-simple", "llama-quantize", "llama-bench")
"""The tools that `serve`, `bench` and most checks run."""
CHECKED_TOOLS = (*TOOLS, "llama-completion", "llama-perplexity")
USUAL_TOOLS = (*CHECKED_TOOLS, *(f"llama-{name}" for name in ("cli", "gguf-split", "imatrix", "mtmd-cli", "tokenize")))
ORIGIN = "@loader_path" if sys.platform == "darwin" else "$ORIGIN"
"""In a library's search path, this stands for its own folder."""
_QUICK = Path(__file__).with_name("quick.cmake")
_CUDA_WHEELS = Path(__file__).with_name("cuda-wheels.cmake")
_OLDEST = {"node": (22, 17), "npm": (11,)}
"""The web UI's lock file names a SvelteKit that refuses an older Node.js, and an older npm refuses that file."""
_FLAG_VARIABLES = ("CFLAGS", "CXXFLAGS", "LDFLAGS", "CUDACXX", "CUDAFLAGS")
_PARTS = ("COMMON", "TESTS", "TOOLS", "EXAMPLES", "SERVER", "UI")


class NoCompilerError(LlamarollError):
    """The C, the C++ or the CUDA compiler was not found."""


@dataclass(frozen=True)
class Options:
    backend: str = "cpu"
    defines: dict[str, str] = field(default_factory=dict)
    sanitize: bool = False
    programs: tuple[str, ...] = ()
    """The CMake targets to build besides libllama."""
    quick: bool = False
    """Whether all but ggml is compiled with -O1, and the web UI is left out, for a build that is only tested.

    This is not the default, because its precompiled headers would hide a missing #include.
    """

    def library_defines(self) -> dict[str, str]:
        """Returns the settings that shape libllama. Builds that agree on these share their object files."""
        if self.backend == "metal" and sys.platform != "darwin":
            raise LlamarollError("the metal backend needs macOS. Choose another --backend.")
        defines = {
            "CMAKE_BUILD_TYPE": "Release",
            "BUILD_SHARED_LIBS": "ON",
            "GGML_NATIVE": "ON",
            # Otherwise a copied libllama goes on loading ggml from the folder that it was built in.
            "CMAKE_BUILD_WITH_INSTALL_RPATH": "ON",
            "CMAKE_INSTALL_RPATH": f"{ORIGIN};{ORIGIN}/../lib",
            # Otherwise the server's build downloads a web UI that nothing pins.
            "LLAMA_USE_PREBUILT_UI": "OFF",
            "LLAMA_BUILD_APP": "OFF",
            "LLAMA_OPENSSL": _on(not self.quick),
        }
        if sys.platform == "darwin" and self.backend == "cpu":  # Accelerate would count as a second backend.
            defines["GGML_BLAS"] = "OFF"
        defines |= {f"GGML_{name.upper()}": _on(name == self.backend) for name in BACKENDS[1:]}
        if self.quick:  # RPC is small, and with it the CPU's build and RPC's share all their object files.
            defines |= {"CMAKE_PROJECT_INCLUDE": str(_in_cache(_QUICK)), "GGML_RPC": "ON"}
        if self.sanitize:
            flags = "-O1 -g1 -DNDEBUG -fsanitize=address,undefined -fno-sanitize-recover=all"
            # ggml sizes its graphs by adding offsets to a null pointer, on purpose.
            flags += " -fno-sanitize=pointer-overflow"
            defines |= {"CMAKE_C_FLAGS_RELEASE": flags, "CMAKE_CXX_FLAGS_RELEASE": flags}
        defines |= self.defines
        return defines | self._cuda_defines(defines) if self._has_cuda else defines

    def _cuda_defines(self, defines: dict[str, str]) -> dict[str, str]:
        made, nvcc = cuda.settings(defines), cuda.compiler(defines)
        if not (nvcc and (wheels := nvcc.wheels)):
            return made
        own = {
            "CMAKE_PROJECT_ggml_INCLUDE_BEFORE": str(_in_cache(_CUDA_WHEELS)),
            "LLAMAROLL_CUDA_WHEELS": str(wheels),
            "CMAKE_INSTALL_RPATH": f"{defines['CMAKE_INSTALL_RPATH']};{wheels / 'lib'}",
        }
        return own | self.defines | made

    @property
    def _has_cuda(self) -> bool:
        return self.defines.get("GGML_CUDA", _on(self.backend == "cuda")).upper() in ("ON", "1", "TRUE", "YES", "Y")

    def all_defines(self) -> dict[str, str]:
        tests = any(name.startswith("test-") for name in self.programs)
        tools = any(not name.startswith("test-") for name in self.programs)
        parts = {"COMMON": tests or tools, "TESTS": tests, "TOOLS": tools, "EXAMPLES": tools, "SERVER": tools}
        if {"llama-server", "llama-cli"} & set(self.programs) and not self.quick:
            parts["UI"] = can_build_ui()
        return {f"LLAMA_BUILD_{part}": _on(wanted) for part, wanted in parts.items()} | self.library_defines()

    def machine(self) -> dict[str, object]:
        """Returns the facts about this machine that a build depends on."""
        c, cxx = self.defines.get("CMAKE_C_COMPILER"), self.defines.get("CMAKE_CXX_COMPILER")
        commands = {"c": [c] if c else compiler("CC"), "c++": [cxx] if cxx else compiler("CXX")}
        try:
            versions = {name: run(*words, "--version").partition("\n")[0] for name, words in commands.items()}
        except CommandError as error:  # On macOS, `cc` is only a stub until the Command Line Tools are installed.
            advice = "Run `xcode-select --install`" if sys.platform == "darwin" else "Install one that does"
            raise NoCompilerError(f"the compiler does not run ({error.output.strip()[:200]}). {advice}.") from None
        if self._has_cuda:
            if not (nvcc := cuda.compiler(self.defines)):
                raise NoCompilerError(f"nvcc was not found. Run `{cuda.INSTALL}`, or name a toolkit's nvcc in CUDACXX.")
            versions["cuda"] = nvcc.version
        hashes = self._script_hashes()
        return ({"cmake_scripts": hashes} if hashes else {}) | {
            "compiler": versions,
            "flags": _flags(),
            "platform": _platform(),
            "cpu_features": _cpu_features(),
        }

    def met_by(self, manifest: dict[str, Any]) -> bool:
        """Returns whether a build has these programs or more, and all that compiling them here would give."""
        has_ui = manifest["options"]["cmake"].get("LLAMA_BUILD_UI") != "OFF"
        return self.served_by(manifest) and (has_ui or self.all_defines().get("LLAMA_BUILD_UI") != "ON")

    def served_by(self, manifest: dict[str, Any]) -> bool:
        """Returns whether a build has these options and can run on this machine, whichever compiler made it."""
        made = manifest["options"]
        # These settings only follow from the CMake targets.
        parts = {f"LLAMA_BUILD_{part}": None for part in _PARTS if f"LLAMA_BUILD_{part}" not in self.defines}
        return (
            made["cmake"] | parts == self.library_defines() | parts
            and (made["backend"], made["sanitize"]) == (self.backend, self.sanitize)
            and set(self.programs) <= set(made["targets"])
            and manifest.get("cmake_scripts", {}) == self._script_hashes()
            and _flags() in ({}, manifest["flags"])
            and manifest["platform"] == _platform()
            and (made["cmake"]["GGML_NATIVE"] == "OFF" or set(manifest["cpu_features"]) <= set(_cpu_features()))
        )

    def _script_hashes(self) -> dict[str, str]:
        scripts = [Path(value) for value in self.library_defines().values() if value.endswith(".cmake")]
        return {str(path): _files.sha256(path) for path in scripts if path.is_file()}


def _in_cache(source: Path) -> Path:
    """The script is copied into the cache, so that every checkout names the same file and shares the same builds."""
    script = _places.cache() / "declarations" / f"{source.stem}-{_files.sha256(source)[:16]}.cmake"
    if not script.exists() and _places.cache_is_writable():
        _files.write(script, source.read_bytes())
    return script


def can_build_ui() -> bool:
    """Returns whether this machine has a Node.js that can build the server's web UI from its pinned source."""
    return all(
        shutil.which(name) and tuple(map(int, re.findall(r"\d+", run(name, "--version")))) >= oldest
        for name, oldest in _OLDEST.items()
    )


def _on(wanted: bool) -> str:
    return "ON" if wanted else "OFF"


def compiler(variable: str) -> list[str]:
    """Returns the command of the compiler that CMake picks for CC or CXX."""
    language, usual = {"CC": ("C", ("cc", "gcc", "clang")), "CXX": ("C++", ("c++", "g++", "clang++"))}[variable]
    named = shlex.split(os.environ.get(variable, ""))
    for words in [named] if named else [[name] for name in usual]:
        if shutil.which(words[0]):
            return words
    what = f"the {language} compiler {named[0]} was not found" if named else f"no {language} compiler was found"
    raise NoCompilerError(f"{what}. Install one (Debian: apt install g++), or name it in {variable}.")


def _flags() -> dict[str, str]:
    return {name: os.environ[name] for name in _FLAG_VARIABLES if os.environ.get(name)}


def _platform() -> str:
    return f"{sys.platform} {platform.machine()}"


def _cpu_features() -> list[str]:
    if sys.platform == "darwin":
        return [run("/usr/sbin/sysctl", "-n", "machdep.cpu.brand_string").strip()]
    info = Path("/proc/cpuinfo")
    for line in info.read_text().splitlines() if info.exists() else []:
        name, _, value = line.partition(":")
        if name.strip() in ("flags", "Features", "isa"):
            return sorted(value.split())
    return [platform.processor()]
