"""The package as it is installed outside the checkout, from a wheel and from a git URL."""

import json
import os
import re
import shutil
import subprocess
import sys

import pytest
import support

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", params=["wheel", "git"])
def installed(request, tmp_path_factory):
    """Gives the bin folder of a new environment that holds llamaroll without its extras."""
    folder = tmp_path_factory.mktemp(request.param)
    requirement = f"git+{support.ROOT.as_uri()}"
    if request.param == "wheel":
        subprocess.run([sys.executable, "-m", "build", "--outdir", folder, support.ROOT], check=True)
        [requirement] = folder.glob("*.whl")
    subprocess.run([sys.executable, "-m", "venv", folder / "venv"], check=True)
    subprocess.run([folder / "venv/bin/pip", "install", "-q", "--no-compile", requirement], check=True)
    yield folder / "venv/bin"
    assert not list(folder.glob("**/vendor/llama.cpp"))
    shutil.rmtree(folder / "venv")


def test_an_installed_package_checks(installed, tmp_path):
    command = [installed / "llamaroll", "check", "--arch", "qwen35", "--html", "page.html", "--json"]
    found = json.loads(subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, check=True).stdout)
    assert found["holds"]
    assert "recurrent-fork-pending" in found["build"]["patches"]
    assert not (tmp_path / "vendor").exists()


def test_an_installed_package_writes_a_folder_for_upstream(installed, tmp_path, stock, patched):
    subprocess.run([installed / "llamaroll", "send", "recurrent-shift-out"], cwd=tmp_path, check=True)
    assert "llama_memory_seq_add(" in (tmp_path / "upstream/recurrent-shift-out/test.patch").read_text()


def test_the_readmes_example_runs_from_a_read_only_cache_with_no_compiler(installed, tmp_path, patched, talking):
    """As in a container image: one stage runs `llamaroll build`, and the next has only Python and that build."""
    [example] = re.findall(r"```python\n(.*?)```", (support.ROOT / "README.md").read_text(), re.DOTALL)
    (tmp_path / "model.gguf").symlink_to(talking("talking-hybrid"))
    cache = tmp_path / "cache"
    # The copy stands in for minutes of compiling. It lacks what `llamaroll build` adds for Python.
    copy = cache / "builds" / patched.folder.name
    shutil.copytree(patched.folder, copy, symlinks=True, ignore=shutil.ignore_patterns("python"))
    env = {"PATH": str(tmp_path / "nothing"), "HOME": str(tmp_path / "nothing"), "CC": "", "CXX": ""}

    def visit(status):
        return support.as_visitor(
            cache, "-c", example, env=env, status=status, python=installed / "python", cwd=tmp_path
        )

    assert "no C compiler was found" in visit(1).stderr
    subprocess.run([installed / "llamaroll", "build"], env=os.environ | {"LLAMAROLL_CACHE": str(cache)}, check=True)
    shutil.rmtree(cache / "declarations")
    before = support.contents(cache)
    done = visit(0)
    assert done.stdout.startswith(" young woman named")
    assert done.stderr == ""
    assert support.contents(cache) == before
