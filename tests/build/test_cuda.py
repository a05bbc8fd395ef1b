"""The key of a CUDA build. Scripts stand in for nvcc and nvidia-smi, and the toy llama.cpp uses neither."""

import json
import os
from pathlib import Path

import pytest
import support

from llamaroll._errors import LlamarollError
from llamaroll.build.options import Options


@pytest.fixture
def machine(tmp_path, monkeypatch):
    """Gives this machine an nvcc of a release, and GPUs of some compute capabilities."""
    monkeypatch.setenv("PATH", f"{tmp_path}{os.pathsep}{os.environ['PATH']}")
    monkeypatch.delenv("CUDACXX", raising=False)

    def machine(release, *gpus):
        banner = f"nvcc: NVIDIA (R) Cuda compiler driver\nCuda compilation tools, release {release}"
        listing = f"printf '%s\\n' {' '.join(gpus)}" if gpus else "echo NVIDIA-SMI has failed; exit 9"
        for name, text in {"nvcc": f"echo '{banner}'", "nvidia-smi": listing}.items():
            (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
            (tmp_path / name).chmod(0o755)

    return machine


@pytest.mark.parametrize("options", [Options("cuda"), Options(defines={"GGML_CUDA": "on"})])
def test_the_key_holds_the_release_of_nvcc_and_the_gpus(machine, options):
    def key(*facts):
        machine(*facts)
        return options.machine()["compiler"].get("cuda"), options.all_defines().get("CMAKE_CUDA_ARCHITECTURES")

    assert key("12.4", "8.9") == ("Cuda compilation tools, release 12.4", "89-real")
    assert key("13.0", "12.0", "8.6", "12.0") == ("Cuda compilation tools, release 13.0", "86-real;120-real")


def test_without_a_gpu_the_architectures_must_not_be_native(machine, monkeypatch):
    machine("13.0")
    with pytest.raises(LlamarollError, match="-D CMAKE_CUDA_ARCHITECTURES="):
        Options("cuda").all_defines()
    assert Options("cuda", {"CMAKE_CUDA_ARCHITECTURES": "90"}).all_defines()["CMAKE_CUDA_ARCHITECTURES"] == "90"
    assert "CMAKE_CUDA_ARCHITECTURES" not in Options("cuda", {"GGML_NATIVE": "OFF"}).all_defines()
    monkeypatch.setenv("CUDACXX", "absent-nvcc")
    with pytest.raises(LlamarollError, match="nvcc was not found"):
        Options("cuda").machine()


def test_a_build_for_the_cpu_asks_nothing_of_cuda(machine):
    machine("13.0", "8.9")
    assert set(Options().machine()["compiler"]) == {"c", "c++"}
    assert "CMAKE_CUDA_ARCHITECTURES" not in Options().all_defines()


@pytest.mark.slow
def test_the_drop_in_announces_each_cuda_build_and_no_other(machine, project):
    program = """
import importlib.metadata, os, runpy, sys
importlib.metadata.version = lambda name: "1.0"  # the toy's release
runpy.run_path(sys.argv[1])["prepare"]()
print(os.environ["LLAMA_CPP_LIB_PATH"])
"""

    def imported(*facts):
        machine(*facts)
        env = project.env | {"LLAMA_CPP_LIB_PATH": ""}
        done = support.python("-c", program, support.ROOT / "llamaroll/compat/_setup.py", env=env)
        manifest = json.loads((Path(done.stdout.strip()).parent / "manifest.json").read_text())
        return manifest["options"]["backend"], "for CUDA" in done.stderr and "llamaroll run --" in done.stderr

    assert imported("13.0") == ("cpu", False)
    assert imported("13.0", "8.9") == ("cuda", True)
    assert imported("13.0", "8.9") == ("cuda", False)
    assert imported("13.0", "9.0") == imported("13.1", "9.0") == ("cuda", True)
