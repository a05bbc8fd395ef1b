"""A finished build serves where nothing can be compiled or written, as in a container image."""

import json
import os
import shutil
from pathlib import Path

import pytest
import support
import toy

from llamaroll.harness import server_models

EXAMPLE = """
import sys, llamaroll
with llamaroll.load(sys.argv[1], build=sys.argv[2] or None) as model:
    sequence = model.context().sequence()
    sequence.extend(range(9))
    print(sequence.rewind(3).how, bool(model.chat(["Hi"], max_tokens=9).read()))
"""
NO_COMPILER = {"CC": "absent-cc", "CXX": "absent-c++"}


def test_a_cache_serves_without_a_compiler_or_the_right_to_write(project):
    built = project.build()
    command = ("-m", "llamaroll", "build", "--json")
    assert support.report("build", env=project.env | NO_COMPILER) == built
    assert "Install one" in project.error("build", "--stock", env=NO_COMPILER)
    assert json.loads(support.as_visitor(project.cache, *command, env=project.env).stdout) == built
    assert (
        "cannot be written" in support.as_visitor(project.cache, *command, "--stock", env=project.env, status=2).stderr
    )


def test_without_a_compiler_the_build_that_python_can_load_is_taken(project):
    """`llamaroll build` leaves a second build in the cache, which only lends libllama-common to the first."""
    built = project.build()
    folder = Path(built["lib_dir"]).parent
    for name in ("0-sorts-first", "z-sorts-last"):
        shutil.copytree(folder, folder.with_name(name), symlinks=True)
    (folder / "python").mkdir()
    assert support.report("build", env=project.env | NO_COMPILER) == built


@pytest.mark.slow
def test_a_build_from_another_machine_serves_only_if_it_can_run(project):
    folder = Path(project.build()["lib_dir"]).parent
    folder = folder.rename(folder.with_name("1.0-elsewhere"))
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["options"]["targets"].append("llama-server")
    manifest["options"]["cmake"] |= {"LLAMA_BUILD_SERVER": "ON", "LLAMA_BUILD_UI": "ON"}
    for features, status in ((manifest["cpu_features"][1:], 0), ([*manifest["cpu_features"], "avx9000"], 2)):
        (folder / "manifest.json").write_text(json.dumps(manifest | {"cpu_features": features}))
        assert (str(folder) in project.run("build", env=NO_COMPILER, status=status).stdout) == (status == 0)
    project.error("build", "-D", "OTHER=1", env=NO_COMPILER)


@pytest.mark.slow
@pytest.mark.parametrize("named", [False, True], ids=["in a cache", "copied"])
def test_python_loads_the_real_build_without_a_compiler(tmp_path, named, server_build):
    folder = Path(support.report("build")["lib_dir"]).parent
    copy = shutil.copytree(folder, tmp_path / "cache" / ("copy" if named else f"builds/{folder.name}"), symlinks=True)
    model = server_models.model(server_build, "qwen35", "test", {"tokenizer.chat_template": "chatml"})
    arguments = model, copy if named else ""
    assert support.as_visitor(tmp_path / "cache", "-c", EXAMPLE, *arguments, env=NO_COMPILER).stdout == "window True\n"


@pytest.mark.slow
def test_a_cache_that_was_restored_from_an_archive_keeps_its_object_files(project):
    project.run("build")
    shutil.copytree(project.cache.rename(project.root / "archive"), project.cache, symlinks=True)
    project.edit(15, 115)
    project.run("build")
    [output] = project.cache.glob("work/*/build.log")
    assert f"{Path(toy.MAIN).name}.o" in output.read_text()
    assert "hidden.c.o" not in output.read_text()


def test_pruning_removes_old_object_files(project):
    for age, name in enumerate(["new", "old"]):
        (project.cache / "work" / name).mkdir(parents=True)
        (project.cache / "work" / name / "build.log").touch()
        os.utime(project.cache / "work" / name / "build.log", (100 - age, 100 - age))
    project.run("cache", "--prune", "--keep", "1")
    assert [path.name for path in (project.cache / "work").iterdir()] == ["new"]
