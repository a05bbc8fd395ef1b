"""The kernels of the same bits on ARM under qemu, and on more threads than this machine has cores."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from llamaroll.build.options import compiler
from llamaroll.build.workshop import Workshop
from llamaroll.source import recipe

pytestmark = pytest.mark.slow

FOLDER = Path(__file__).with_name("kernels")
ARM = {"dotprod": "armv8.2-a+dotprod+fp16", "i8mm": "armv8.6-a+dotprod+fp16+i8mm"}
QEMU = ["qemu-aarch64", "-cpu", "max", "-L", "/usr/aarch64-linux-gnu"]


def link(command, source, include, lib, program):
    flags = [f"-I{include}", f"-L{lib}", f"-Wl,-rpath,{lib}", "-lggml-cpu", "-lggml-base", "-o", program]
    subprocess.run([*command, "-std=c++17", "-O2", *source, *flags], check=True)
    return program


@pytest.fixture(scope="module", params=ARM)
def on_arm(request, tmp_path_factory):
    if not all(map(shutil.which, (QEMU[0], "aarch64-linux-gnu-g++"))):
        pytest.skip("this needs qemu-user and g++-aarch64-linux-gnu")
    defines = {"CMAKE_SYSTEM_NAME": "Linux", "CMAKE_SYSTEM_PROCESSOR": "aarch64", "CMAKE_BUILD_TYPE": "Release"}
    defines |= {"CMAKE_C_COMPILER": "aarch64-linux-gnu-gcc", "CMAKE_CXX_COMPILER": "aarch64-linux-gnu-g++"}
    defines |= {"GGML_NATIVE": "OFF", "GGML_CPU_ARM_ARCH": ARM[request.param], "LLAMA_BUILD_COMMON": "OFF"}
    defines |= {"LLAMA_BUILD_APP": "OFF"}
    folder = tmp_path_factory.mktemp(request.param)
    with (folder / "lock").open("w") as lock:
        workshop = Workshop(folder, lock.fileno(), [])
        workshop.compile(recipe.of_series().tree(), defines, ["ggml-cpu"], lambda *_: None)
    places = workshop.source / "ggml/include", workshop.objects / "bin", folder / "main"
    return link([defines["CMAKE_CXX_COMPILER"]], [FOLDER / "main.cpp"], *places)


def test_every_format_is_right_and_has_the_same_bits_on_arm(on_arm):
    found = [line.split() for line in subprocess.check_output([*QEMU, on_arm], text=True).splitlines()]
    assert [row for row in found if row[1:] != ["1", "1", "1"]] == []
    names = {row[0] for row in found}
    assert {"iq1_m", "bf16", "attention-q4_0", "q1_0-repacked", "q6_K-repacked", "q8_0-repacked"} <= names


def instructions(*command):
    """qemu logs each block of instructions when it translates it, and again each time that it runs it."""
    log = subprocess.Popen([*QEMU, "-d", "in_asm,exec,nochain", *map(str, command)], stderr=subprocess.PIPE, text=True)
    sizes, count, size = {}, 0, 0
    with log:
        for line in log.stderr:
            if line.startswith("Trace"):
                block = line.split(maxsplit=3)[2]
                sizes[block] = size or sizes[block]
                count, size = count + sizes[block], 0
            elif re.match(r"0x\w+: ", line):
                size += 1
            elif line.startswith("OBJD-T: "):  # A qemu without a disassembler prints the bytes.
                size += len(line.split()[1]) // 8
    return count


@pytest.mark.parametrize("kind", ["q4_0", "q8_0", "q4_K", "q6_K", "iq4_xs", "mxfp4"])
def test_a_product_on_arm_takes_few_instructions(on_arm, kind):
    """Prints our count over stock's, for 1, 8 and 64 columns."""
    ratios = []
    for columns in (1, 8, 64):
        none, stocks, ours = (instructions(on_arm, kind, columns, *how) for how in ((0, 0), (0, 1), (1, 1)))
        ratios.append((ours - none) / (stocks - none))
    print(kind, *(f"{ratio:.2f}" for ratio in ratios))
    assert all(0 < ratio < 1.3 for ratio in ratios)


def test_the_busiest_thread_of_each_op(patched, tmp_path):
    """Prints its microseconds with 2, 4, 8, 16, 32 and 64 threads."""
    shim = tmp_path / "shares.so"
    subprocess.run(
        [*compiler("CC"), "-O2", "-fopenmp", "-shared", "-fPIC", FOLDER / "shares.c", "-o", shim], check=True
    )
    sources = [FOLDER / "shares.cpp", shim]
    program = link(compiler("CXX"), sources, patched.folder / "include", patched.lib_dir, tmp_path / "shares")
    print(table := subprocess.check_output([program], env=os.environ | {"OMP_WAIT_POLICY": "passive"}, text=True))
    assert [len(line.split(",")) for line in table.splitlines()] == [7] * 7
