"""Replay's CUDA code, as far as it can be tested without a GPU. Its own source runs on the host's threads."""

import re
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import backends
import pytest

from llamaroll.build.options import compiler
from llamaroll.source import recipe

HERE = Path(__file__).with_name("cuda")
OURS = ("replay.cu", "replay-fused.cu")
STOCKS = ("gated_delta_net.cu", "ssm-scan.cu")
"""The kernels that snapshots use."""


@pytest.fixture(scope="module")
def ggml(tmp_path_factory):
    folder = tmp_path_factory.mktemp("cuda")
    recipe.choose().tree().mirror(folder / "source", folder / "index")
    return folder / "source/ggml"


class Host:
    """The kernels, compiled for the host under ThreadSanitizer."""

    def __init__(self, build, ggml, folder):
        self.folder = shutil.copytree(ggml / "src/ggml-cuda", folder / "ggml-cuda")
        shutil.copytree(HERE, self.folder, dirs_exist_ok=True)
        self.compiler = [*compiler("CXX"), "-std=c++20", "-O1", "-fsanitize=thread", "-ffp-contract=off", "-pthread"]
        # HIP's ssm-scan.cu needs neither CUB nor cuBLAS.
        self.compiler += ["-DGGML_USE_HIP", f"-I{folder}", f"-I{ggml}/include", f"-I{ggml}/src"]
        self.libraries = [f"-L{build.lib_dir}", f"-Wl,-rpath,{build.lib_dir}", "-lggml-cpu", "-lggml-base"]
        self.sources = [*OURS, *STOCKS, "kernels.cpp"]
        with ThreadPoolExecutor(2) as pool:
            list(pool.map(self._compile, self.sources))

    def _compile(self, name):
        subprocess.run([*self.compiler, "-x", "c++", "-c", name, "-o", f"{name}.o"], cwd=self.folder, check=True)

    def run(self, *cases, fault=None):
        """Returns each case's launches and error, and any report. A fault is a file, a text and its stand-in."""
        sources = self.sources
        if fault:
            name, right, wrong = fault
            text = (self.folder / name).read_text()
            assert text.count(right) == 1
            (self.folder / "faulty.cu").write_text(text.replace(right, wrong))
            self._compile("faulty.cu")
            sources = ["faulty.cu" if each == name else each for each in sources]
        subprocess.run(
            [*self.compiler, *(f"{name}.o" for name in sources), *self.libraries], cwd=self.folder, check=True
        )
        # With some kernels' layout of memory, ThreadSanitizer cannot start.
        fixed = ["setarch", "-R"] if shutil.which("setarch") else []
        done = subprocess.run([*fixed, "./a.out", *cases], cwd=self.folder, capture_output=True, text=True)
        lines = map(str.split, done.stdout.splitlines())
        return {name: (int(launches), float(error)) for name, launches, error in lines}, done.stderr


@pytest.fixture(scope="module")
def host(patched, ggml, tmp_path_factory):
    return Host(patched, ggml, tmp_path_factory.mktemp("host"))


@pytest.mark.parametrize(("kind", "count"), [("round", 6), ("deep", 3), ("front", 5), ("back", 4)])
def test_one_launch_gives_the_cpus_results_without_a_race(host, kind, count):
    found, messages = host.run(kind)
    assert (len(found), messages) == (count, "")
    assert all(launches == 1 and error < 1e-5 for launches, error in found.values()), found


def test_replay_adds_in_the_order_of_the_kernels_that_snapshots_use(host):
    found, messages = host.run("bits")
    assert (len(found), {error for _, error in found.values()}, messages) == (6, {0}, "")


@pytest.mark.parametrize(
    ("case", "launches"),
    [
        ("chunked", 1 + 2 + 1),
        *(pytest.param(*row, marks=pytest.mark.slow) for row in (("mamba-2", 4), ("unchunked", 2))),
    ],
)
def test_a_prompt_goes_through_the_chunked_kernel_where_there_is_one(host, case, launches):
    found, messages = host.run(f"prompt-{case}")
    assert (found[f"prompt-{case}"], messages) == ((launches, pytest.approx(0, abs=1e-5)), "")


def test_a_missing_barrier_is_found(host):
    _, messages = host.run("deep-kda", fault=("replay.cu", "if (j0 > 0) {", "if (j0 < 0) {"))
    assert "data race" in messages


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "least", "fault"),
    [
        ("round-kda", 0.01, ("replay.cu", "steps[t].load != held", "held < 0 && false")),
        ("bits-mamba-2-96", 0, ("replay.cu", "N_SUMS = IS_DELTA ? 1 : 4", "N_SUMS = 1")),
        ("front-prompt", 0.01, ("replay-fused.cu", "t0 > 0 || !is_real", "t0 != FRONT_TOKENS || !is_real")),
    ],
    ids=["a state is not loaded", "another order", "the ring is written by another block"],
)
def test_a_planted_fault_is_found(host, case, least, fault):
    found, _ = host.run(case, fault=fault)
    assert found[case][1] > least


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("nvcc"), reason="It needs the CUDA toolkit.")
@pytest.mark.parametrize("card", [75, 80, 86, 89, 90, 100, 120])
def test_nvcc_keeps_everything_in_registers(ggml, tmp_path, card):
    command = ["nvcc", "-std=c++17", f"-arch=sm_{card}", "-O3", "-use_fast_math", "-extended-lambda", "-Xptxas=-v"]
    command += [f"-I{ggml}/include", f"-I{ggml}/src", "-cubin"]
    command += [f"-Xcompiler=-idirafter,{folder}" for folder in backends.cuda_headers()]
    found = []
    for name in OURS:
        done = subprocess.run([*command, ggml / "src/ggml-cuda" / name], cwd=tmp_path, capture_output=True, text=True)
        assert done.returncode == 0, done.stderr
        found += re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores", done.stderr)
    assert found == [("0", "0")] * (4 * 4 + 2)
