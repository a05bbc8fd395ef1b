"""Finds the CUDA compiler, and the settings with which it builds for this machine."""

import functools
import os
import re
import shlex
import shutil
import sys
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll._process import CommandError, run
from llamaroll.build import nvidia

INSTALL = 'pip install ".[cuda]"'
WHEELS_RELEASE = 13
WHEELS = f"nvidia/cu{WHEELS_RELEASE}"
"""Where NVIDIA's wheels put their files, in a folder of packages."""
WHEELS_ARCHITECTURES = range(75, 1000)
"""That release serves Turing and all later cards."""


@dataclass(frozen=True)
class Compiler:
    command: tuple[str, ...]

    @property
    def version(self) -> str:
        """The line of `--version` that has the number. The first line is the same in every release of nvcc."""
        lines = _ask(*self.command, "--version").splitlines()
        return next((line for line in lines if "release" in line), lines[0] if lines else "")

    @property
    def architectures(self) -> list[int]:
        """Those that it can compile for. The list is empty if it does not say."""
        return [int(number) for number in re.findall(r"compute_(\d+)", _ask(*self.command, "--list-gpu-arch"))]

    @property
    def wheels(self) -> Path | None:
        """The folder of NVIDIA's wheels, if it is theirs."""
        home = Path(shutil.which(self.command[0]) or "").resolve().parent.parent
        return home if home.match(WHEELS) else None

    def obstacle(self) -> str:
        """Returns why it cannot build for the visible cards, or nothing if it can."""
        if not (release := re.search(r"release ((\d+)[\d.]*)", self.version)):
            return f"{self.command[0]} does not say which release of nvcc it is"
        name = f"nvcc {release[1]}"
        flags = shlex.split(os.environ.get("CUDAFLAGS", ""))
        if not _ask(*self.command, *flags, "-E", "-x", "c++", "-include", "cublas_v2.h,nvml.h", os.devnull):
            return f"{name} does not find the headers of cuBLAS and NVML"
        return obstacle(name, int(release[2]), self.architectures)


@functools.cache
def _ask(*command: str) -> str:
    try:
        return run(*command)
    except CommandError:
        return ""


def obstacle(name: str, release: int, architectures: Collection[int]) -> str:
    """Returns why code of a major release of CUDA for some architectures cannot run on the visible cards, if so."""
    if not (cards := nvidia.visible_cards()):
        return ""
    if unknown := [card for card in cards if architectures and card.architecture not in architectures]:
        return f"{name} does not serve the {unknown[0].name}"
    if (newest := nvidia.newest_cuda()) and newest < release:
        return f"{name} needs a newer driver than this one, which is for CUDA {newest}"
    return ""


def compiler(defines: Mapping[str, str]) -> Compiler | None:
    """Returns the nvcc that is named, or else the first that serves the cards: a toolkit's, and then the wheels'."""
    named = [defines["CMAKE_CUDA_COMPILER"]] if "CMAKE_CUDA_COMPILER" in defines else []
    named = named or shlex.split(os.environ.get("CUDACXX", ""))
    homes = [Path(home)] if (home := os.environ.get("CUDA_PATH")) else []
    homes += [Path(folder, WHEELS).absolute() for folder in sys.path]
    usual = [["nvcc"], *([str(home / "bin/nvcc")] for home in homes)]
    found = [Compiler(tuple(words)) for words in ([named] if named else usual) if shutil.which(words[0])]
    if len(found) > 1:
        found = [each for each in found if not each.obstacle()] or found
    return found[0] if found else None


def settings(defines: Mapping[str, str]) -> dict[str, str]:
    """Returns the CMake settings that name this machine's GPUs, and the compiler where CMake would not find it."""
    nvcc = compiler(defines)
    made = _architectures(defines, nvcc.architectures if nvcc else [])
    passed_over = nvcc and nvcc.command != ("nvcc",) and (nvcc.wheels or shutil.which("nvcc"))
    if nvcc and passed_over and not os.environ.get("CUDACXX"):
        made["CMAKE_CUDA_COMPILER"] = nvcc.command[0]
    return made


def _architectures(defines: Mapping[str, str], known: list[int]) -> dict[str, str]:
    """llama.cpp would say `native`, which is the same word on every machine, and so cannot serve in a build's key."""
    default = "native" if defines["GGML_NATIVE"] == "ON" else None
    if defines.get("CMAKE_CUDA_ARCHITECTURES", default) != "native":
        return {}
    if not (found := {card.architecture for card in nvidia.cards()}):
        raise LlamarollError(
            "nvidia-smi shows no GPU to build for. Name its architecture, as in -D CMAKE_CUDA_ARCHITECTURES=89."
        )
    # An old card that only drives a screen must not stop the build.
    numbers = sorted(found.intersection(known) or found)
    return {"CMAKE_CUDA_ARCHITECTURES": ";".join(f"{number}-real" for number in numbers)}
