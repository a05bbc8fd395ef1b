"""The CUDA kernel, as far as it can be tested without a GPU."""

import shutil
import subprocess
from pathlib import Path

import backends
import pytest

from llamaroll.build.options import compiler
from llamaroll.source import recipe


@pytest.fixture(scope="module")
def ggml(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    recipe.choose().tree().mirror(folder / "source", folder / "index")
    return folder / "source/ggml"


def differences(build, ggml, folder):
    flags = [f"-I{folder}", f"-I{ggml}/include", f"-I{ggml}/src/ggml-cuda", f"-L{build.lib_dir}", "-pthread"]
    flags += [f"-Wl,-rpath,{build.lib_dir}", "-lggml-cpu", "-lggml-base"]
    program = Path(__file__).with_name("cuda_rows.cpp")
    subprocess.run([*compiler("CXX"), "-std=c++20", program, *flags], cwd=folder, check=True)
    lines = subprocess.check_output(["./a.out"], cwd=folder, text=True).splitlines()
    return {name: float(share) for name, share in map(str.split, lines)}


def test_its_arithmetic_on_the_host_is_the_cpu_kernels(patched, ggml, tmp_path):
    found = differences(patched, ggml, tmp_path)
    assert {name for name, share in found.items() if share < 1e-5} == {"delta-net", "kda", "mamba-2", "mamba"}


@pytest.mark.slow
def test_a_pass_that_does_not_load_its_state_is_noticed(patched, ggml, tmp_path):
    text = (ggml / "src/ggml-cuda/replay-row.cuh").read_text()
    (tmp_path / "replay-row.cuh").write_text(text.replace("plan[ip + 1] != held", "held < 0"))
    assert min(differences(patched, ggml, tmp_path).values()) > 0.01


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="It needs the CUDA toolkit.")
def test_nvcc_compiles_it_and_keeps_a_row_in_registers(ggml, tmp_path):
    command = ["nvcc", "-std=c++17", "-arch=sm_80", "-extended-lambda", "-Xptxas=-v", f"-I{ggml}/include"]
    command += [f"-I{ggml}/src", *(f"-Xcompiler=-idirafter,{folder}" for folder in backends.cuda_headers()), "-c"]
    for name in ("ggml-cuda.cu", "replay.cu"):
        done = subprocess.run([*command, ggml / "src/ggml-cuda" / name], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
    assert " 0 bytes stack frame, 0 bytes spill stores" in done.stderr
