"""Finds the CUDA compiler, and the GPUs that it must compile for."""

import os
import shlex
import shutil
from collections.abc import Mapping
from pathlib import Path

from llamaroll._errors import LlamarollError
from llamaroll._process import CommandError, run


def compiler(defines: Mapping[str, str]) -> list[str] | None:
    """Returns the command of the nvcc that CMake picks under these settings, or None if there is none."""
    named = [defines["CMAKE_CUDA_COMPILER"]] if "CMAKE_CUDA_COMPILER" in defines else []
    named = named or shlex.split(os.environ.get("CUDACXX", ""))
    usual = [["nvcc"]] + ([[str(Path(home, "bin/nvcc"))]] if (home := os.environ.get("CUDA_PATH")) else [])
    return next((words for words in ([named] if named else usual) if shutil.which(words[0])), None)


def version(command: list[str]) -> str:
    """Returns the line of `--version` that has the number. The first line is the same in every release of nvcc."""
    lines = run(*command, "--version").splitlines()
    return next((line for line in lines if "release" in line), lines[0] if lines else "")


def gpus() -> list[str]:
    """Returns the architectures of this machine's NVIDIA GPUs, such as `89`. Without a driver there are none."""
    if not shutil.which("nvidia-smi"):
        return []
    try:
        lines = run("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader").split()
    except CommandError:
        return []
    return sorted({number for line in lines if (number := line.replace(".", "")).isdigit()}, key=int)


def architectures(defines: Mapping[str, str]) -> dict[str, str]:
    """Returns the setting that names this machine's GPUs, if the build is for those.

    llama.cpp would say `native`, which is the same word on every machine, and so cannot serve in a build's key.
    """
    default = "native" if defines["GGML_NATIVE"] == "ON" else None
    if defines.get("CMAKE_CUDA_ARCHITECTURES", default) != "native":
        return {}
    if not (found := gpus()):
        raise LlamarollError(
            "nvidia-smi shows no GPU to build for. Name its architecture, as in -D CMAKE_CUDA_ARCHITECTURES=89."
        )
    return {"CMAKE_CUDA_ARCHITECTURES": ";".join(f"{number}-real" for number in found)}
