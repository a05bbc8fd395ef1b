"""The CUDA backend's wheel, with a small library in the backend's place, and scripts in nvidia-smi's."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile

import pytest
import support

from llamaroll.build.options import compiler
from llamaroll.build.result import MANIFEST, Build

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="The wheel is for Linux.")

BACKEND = """
#include <cstdio>
#include "ggml-cpu.h"
extern "C" const char * cublas();
extern "C" ggml_backend_reg_t ggml_backend_init() { puts(cublas()); fflush(stdout); return ggml_backend_cpu_reg(); }
"""
LOADED = "the stand-in has been loaded"
LOAD = """
import sys, llamaroll
try:
    llamaroll.load(sys.argv[1], {})
except llamaroll.OffloadError:  # The stand-in has no device.
    pass
"""


def shared(path, source, *flags):
    path.parent.mkdir(parents=True, exist_ok=True)
    command = [*compiler("CXX"), "-shared", "-fPIC", "-xc++", "-", "-xnone", f"-Wl,-soname,{path.name}", *flags]
    subprocess.run([*command, "-o", path], input=source, text=True, check=True)
    return path


@pytest.fixture(scope="module")
def packages(patched, tmp_path_factory):
    """A folder of packages with the main wheel's files and cuBLAS's stand-in."""
    folder = tmp_path_factory.mktemp("packages")
    shutil.copytree(support.ROOT / "llamaroll", folder / "llamaroll")
    shutil.copytree(support.ROOT / "patches", folder / "llamaroll/patches")
    shutil.copytree(patched.folder, folder / "llamaroll/bundled", symlinks=True)
    shared(folder / "llamaroll/bundled/lib/libstdc++-llamaroll.so", "")
    shared(folder / "nvidia/cu13/lib/libcublas.so.13", f'extern "C" const char * cublas() {{ return "{LOADED}"; }}')
    return folder


@pytest.fixture(scope="module")
def wheel(patched, packages, tmp_path_factory):
    work = tmp_path_factory.mktemp("work")
    needs = [packages / "nvidia/cu13/lib/libcublas.so.13", f"-L{patched.lib_dir}", "-lggml-cpu"]
    shared(work / "made/lib/libggml-cuda.so", BACKEND, f"-I{patched.include_dirs[0]}", "-Wl,--no-as-needed", *needs)
    for name in (MANIFEST, "LICENSE"):
        shutil.copy(patched.folder / name, work / "made")
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(support.ROOT / "scripts")
        patch.setenv("PATH", sysconfig.get_path("scripts"), prepend=os.pathsep)
        versions = {"llamaroll": "0.7", "nvidia-cuda-runtime": "13.0.96", "nvidia-cublas": "13.1.1.3"}
        release = __import__("release")
        patch.setattr(importlib.metadata, "version", versions.get)
        return release.make_cuda_wheel(Build.at(work / "made"), work, work)


@pytest.fixture
def user(wheel, packages, machine):
    """Installs the wheel, and runs Python as someone with a card and no compiler."""
    support.python("-m", "pip", "install", "--no-deps", "--no-index", "--upgrade", "--target", packages, wheel)
    machine.cards("8.6")

    def user(*arguments, **options):
        env = {"PYTHONPATH": str(packages), "CUDACXX": "absent-nvcc", "LLAMA_CPP_LIB_PATH": ""}
        return support.python(*arguments, env=env, cwd=packages, **options)

    return user


def test_it_holds_only_the_backend_and_depends_on_the_rest(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        [library] = [archive.extract(name, tmp_path) for name in archive.namelist() if ".so" in name]
        about = importlib.metadata.PathDistribution(zipfile.Path(archive, "llamaroll_cuda-0.7.dist-info/"))
        assert about.requires == ["llamaroll==0.7", "nvidia-cuda-runtime~=13.0", "nvidia-cublas~=13.1"]
    needs = subprocess.check_output(["readelf", "-d", library], text=True)
    assert ("libstdc++-llamaroll.so" in needs, "libstdc++.so" in needs) == (True, False)


@pytest.mark.parametrize(
    ("arguments", "loaded"),
    [("gpu_layers=-1", True), ("gpu_layers=-1, build='llamaroll/bundled'", True), ("gpu_layers=0", False)],
)
def test_load_takes_it_for_layers(user, arguments, loaded):
    assert (LOADED in user("-c", LOAD.format(arguments), support.tiny_model("qwen35")).stdout) == loaded


def test_run_gives_it_to_a_program_unless_the_cpu_is_chosen(user):
    run, program = ("-m", "llamaroll", "run"), ("--", sys.executable, "-c")
    tool = "import ctypes; ctypes.CDLL('libggml.so').ggml_backend_load_all()"
    assert LOADED in user(*run, *program, tool).stdout
    assert LOADED in user(*run, *program, LOAD.format(""), support.tiny_model("qwen35")).stdout
    assert LOADED not in user(*run, "--", sys.executable, *run, "--backend", "cpu", *program, tool).stdout
    exports = user(*run, "--", sys.executable, "-m", "llamaroll", "env", "--backend", "cpu").stdout
    assert [line for line in exports.splitlines() if "GGML_BACKEND_PATH" in line] == ["unset GGML_BACKEND_PATH"]


def test_it_is_passed_over_for_an_old_card_an_old_driver_and_another_source(user, packages, machine):
    def said():
        done = user("-m", "llamaroll", "env")
        assert ("GGML_BACKEND_PATH" in done.stdout) == ("through CUDA" in done.stderr)
        return done.stderr

    assert "through CUDA" in said()
    for card, driver in (("6.1", "13.0"), ("8.6", "12.8")):
        machine.cards(card, driver=driver)
        assert "Using the CPU" in said()
    machine.cards("8.6")
    (packages / "llamaroll_cuda" / MANIFEST).write_text(json.dumps({"tree": "another"}))
    assert "Install the wheel llamaroll_cuda" in said()
