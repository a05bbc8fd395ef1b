"""A CUDA build's compiler and key. Scripts stand in for nvcc and nvidia-smi, and the toy llama.cpp uses neither."""

import json
import subprocess
import sysconfig
from pathlib import Path

import pytest
import support
import toy

from llamaroll._errors import LlamarollError
from llamaroll.build import cuda, nvidia
from llamaroll.build.options import Options


@pytest.mark.parametrize("options", [Options("cuda"), Options(defines={"GGML_CUDA": "on"})])
def test_the_key_holds_the_release_of_nvcc_and_the_gpus(machine, options):
    def key(release, *cards):
        machine.toolkit(release)
        machine.cards(*cards)
        return options.machine()["compiler"].get("cuda"), options.all_defines().get("CMAKE_CUDA_ARCHITECTURES")

    assert key("12.4", "8.9") == ("Cuda compilation tools, release 12.4", "89-real")
    assert key("13.0", "12.0", "8.6", "12.0") == ("Cuda compilation tools, release 13.0", "86-real;120-real")
    assert key("13.0", "6.1", "8.6")[1] == "86-real"


def test_without_a_gpu_the_architectures_must_not_be_native(machine, monkeypatch):
    machine.toolkit()
    with pytest.raises(LlamarollError, match="-D CMAKE_CUDA_ARCHITECTURES="):
        Options("cuda").all_defines()
    assert Options("cuda", {"CMAKE_CUDA_ARCHITECTURES": "90"}).all_defines()["CMAKE_CUDA_ARCHITECTURES"] == "90"
    assert "CMAKE_CUDA_ARCHITECTURES" not in Options("cuda", {"GGML_NATIVE": "OFF"}).all_defines()
    monkeypatch.setenv("CUDACXX", "absent-nvcc")
    with pytest.raises(LlamarollError, match="nvcc was not found"):
        Options("cuda").machine()


def test_a_build_for_the_cpu_asks_nothing_of_cuda(machine):
    machine.toolkit()
    machine.cards("8.9")
    assert set(Options().machine()["compiler"]) == {"c", "c++"}
    assert "CMAKE_CUDA_ARCHITECTURES" not in Options().all_defines()


def test_nvidias_wheels_serve_where_no_toolkit_does(machine, monkeypatch):
    def wheels_in_use():
        return Options("cuda").library_defines().get("LLAMAROLL_CUDA_WHEELS")

    machine.cards("8.9")
    with pytest.raises(LlamarollError, match=r'pip install ".\[cuda\]"'):
        Options("cuda").machine()
    nvcc = machine.wheels()
    home = str(nvcc.parent.parent)
    defines = Options("cuda").library_defines()
    assert (defines["CMAKE_CUDA_COMPILER"], defines["CMAKE_INSTALL_RPATH"].split(";")[-1]) == (str(nvcc), f"{home}/lib")
    machine.toolkit("12.4")
    assert wheels_in_use() is None
    machine.toolkit("12.4", headers=False)
    assert wheels_in_use() == home
    old = machine.toolkit("11.5")
    assert wheels_in_use() == home
    monkeypatch.setenv("CUDACXX", str(old))
    assert wheels_in_use() is None
    monkeypatch.setenv("CUDACXX", str(nvcc))
    assert wheels_in_use() == home


@pytest.mark.parametrize(
    ("words", "order", "seen"),
    [
        ("", "", []),
        ("-1", "", []),
        ("0", "", [86]),
        ("0", "PCI_BUS_ID", [61]),
        ("1, 0", "", [61, 86]),
        ("0,7,1", "", [86]),
        ("GPU-0a", "", [61]),
        ("MIG-123", "", [86]),
    ],
)
def test_cards_are_hidden_as_cuda_hides_them(machine, monkeypatch, words, order, seen):
    machine.cards("6.1", "8.6")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", words)
    monkeypatch.setenv("CUDA_DEVICE_ORDER", order)
    assert [card.architecture for card in nvidia.visible_cards()] == seen


REAL_NVCC = Path(sysconfig.get_path("purelib"), cuda.WHEELS, "bin/nvcc")
TOY_WITH_CUDA = {
    "CMakeLists.txt": toy.FILES["CMakeLists.txt"].replace("toy C", "toy C CXX")
    + "add_subdirectory(ggml)\ntarget_link_libraries(llama PRIVATE ggml-cuda)\n",
    "ggml/CMakeLists.txt": "project(ggml)\nfind_package(CUDAToolkit REQUIRED)\nenable_language(CUDA)\n"
    "add_library(ggml-cuda all.cu)\n"
    "target_link_libraries(ggml-cuda PRIVATE CUDA::cudart CUDA::cublas CUDA::cublasLt CUDA::cuda_driver)\n",
    "ggml/all.cu": "#include <cublas_v2.h>\n#include <cuda.h>\n#include <nvml.h>\n#include <cub/version.cuh>\n"
    "__global__ void kernel() {}\n"
    "void all() { kernel<<<1, 1>>>(); cublasCreate(nullptr); cuMemAlloc(nullptr, 1); }\n",
}


@pytest.mark.slow
@pytest.mark.skipif(not REAL_NVCC.exists(), reason="It needs the extra `cuda`.")
def test_the_real_wheels_make_a_library_that_finds_them(project):
    project.pin({"1.0": project.release("1.0", TOY_WITH_CUDA), "0.9": project.sdist})
    project.env["CUDACXX"] = str(REAL_NVCC)
    lib = Path(project.build("--stock", "--backend", "cuda", "-D", "CMAKE_CUDA_ARCHITECTURES=86")["lib_dir"])
    assert sorted(path.name for path in lib.iterdir()) == ["libggml-cuda.so", "libllama.so"]
    needs = subprocess.check_output(["ldd", lib / "libggml-cuda.so"], text=True)
    assert all(f"{REAL_NVCC.parent.parent}/lib/lib{name}.so.13" in needs for name in ("cudart", "cublas"))
    assert "libcuda.so.1 =>" in needs
    assert "stub" not in needs


@pytest.mark.slow
def test_the_drop_in_announces_each_cuda_build_and_no_other(machine, project):
    program = """
import importlib.metadata, os, runpy, sys
importlib.metadata.version = lambda name: "1.0"  # the toy's release
runpy.run_path(sys.argv[1])["prepare"]()
print(os.environ["LLAMA_CPP_LIB_PATH"])
"""

    def imported(release, *cards):
        machine.toolkit(release)
        machine.cards(*cards)
        env = project.env | {"LLAMA_CPP_LIB_PATH": ""}
        done = support.python("-c", program, support.ROOT / "llamaroll/compat/_setup.py", env=env)
        manifest = json.loads((Path(done.stdout.strip()).parent / "manifest.json").read_text())
        return manifest["options"][
            "backend"
        ], "for CUDA" in done.stderr and "llamaroll run --backend cpu --" in done.stderr

    assert imported("13.0") == ("cpu", False)
    assert imported("13.0", "8.9") == ("cuda", True)
    assert imported("13.0", "8.9") == ("cuda", False)
    assert imported("13.0", "9.0") == imported("13.1", "9.0") == ("cuda", True)
