"""Scripts that stand in for nvidia-smi and nvcc."""

import os
import shlex
import shutil
import sys
from pathlib import Path

from llamaroll.build import cuda, nvidia

_ARCHITECTURES = {"11": (50, 61, 75, 80, 86), "12": (50, 61, 75, 80, 86, 89, 90), "13": (75, 80, 86, 89, 90, 120)}


def forget():
    nvidia._ask.cache_clear()
    cuda._ask.cache_clear()


def _script(path, answers, otherwise):
    cases = "".join(f"*{word}*) echo {shlex.quote(text)};;\n" for word, text in answers.items())
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\ncase "$*" in\n{cases}*) {otherwise};;\nesac\n')
    path.chmod(0o755)
    forget()
    return path


class Machine:
    """This process sees nothing of NVIDIA's but what the methods add. Its children also see the real wheels."""

    def __init__(self, folder, monkeypatch):
        self.bin, self.packages = folder / "bin", folder / "packages"
        self.bin.mkdir(parents=True)
        for name in ("CUDACXX", "CUDA_PATH", "CUDAFLAGS", "CUDA_VISIBLE_DEVICES", "CUDA_DEVICE_ORDER"):
            monkeypatch.delenv(name, raising=False)
        monkeypatch.setenv("PATH", f"{self.bin}{os.pathsep}{os.environ['PATH']}")
        monkeypatch.setattr(sys, "path", [str(self.packages), *sys.path])
        which = shutil.which

        def only_ours(name):
            found = which(name)
            is_real = found and Path(name).name in ("nvcc", "nvidia-smi") and not Path(found).is_relative_to(folder)
            return None if is_real else found

        monkeypatch.setattr(shutil, "which", only_ours)
        self.cards()

    def cards(self, *capabilities, driver="13.0", mib=24576):
        rows = "\n".join(f"Card {each}, GPU-{i}abc, {each}, {mib}" for i, each in enumerate(capabilities))
        banner = f"echo '| NVIDIA-SMI 580.65   Driver Version: 580.65   CUDA Version: {driver} |'"
        answers, otherwise = ({"--query-gpu": rows}, banner) if rows else ({}, "echo NVIDIA-SMI has failed; exit 9")
        _script(self.bin / "nvidia-smi", answers, otherwise)

    def toolkit(self, release="13.0", *, headers=True, path=None):
        answers = {
            "--version": f"nvcc: NVIDIA (R) Cuda compiler driver\nCuda compilation tools, release {release}",
            "--list-gpu-arch": "\n".join(f"compute_{number}" for number in _ARCHITECTURES[release[:2]]),
        }
        return _script(path or self.bin / "nvcc", answers, "echo int cublas" if headers else "exit 1")

    def wheels(self):
        return self.toolkit(path=self.packages / "nvidia/cu13/bin/nvcc")
