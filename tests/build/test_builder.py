import hashlib
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path

import pytest
import support
import toy

from llamaroll import _files
from llamaroll.build import builder
from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS, Options
from llamaroll.native.library import Library
from llamaroll.runtime import build_choice


def test_json_and_manifest(project):
    built = project.build("-D", "ANSWER=42")
    assert list(built) == ["lib_dir", "include_dir", "bin_dir", "patches"]
    assert built["patches"] == ["first", "second"]
    assert (Path(built["include_dir"]) / "llama.h").exists()
    manifest = json.loads((Path(built["lib_dir"]).parent / "manifest.json").read_text())
    assert (manifest["format"], manifest["base"], manifest["commit"]) == (1, "1.0", "c0ffee")
    assert (
        manifest["patches"][0]["sha256"] == hashlib.sha256((project.patches / "first.patch").read_bytes()).hexdigest()
    )
    assert manifest["options"]["cmake"]["ANSWER"] == "42"
    assert manifest["compiler"]["c++"]
    assert manifest["cpu_features"]


def test_the_key_follows_patches_options_and_flags(project):
    first = project.build()
    assert project.run("build").stderr == ""
    others = [project.build("--stock"), project.build("-D", "A=1")]
    project.env["CFLAGS"] = "-O1"
    others.append(project.build())
    assert len({built["lib_dir"] for built in [first, *others]}) == 4


def test_the_key_follows_a_cmake_script_that_an_option_names(project, tmp_path):
    script, folders = tmp_path / "mine.cmake", set()
    for level in (1, 2):
        script.write_text(f"add_compile_options(-O{level})")
        folders.add(project.build("-D", f"CMAKE_PROJECT_INCLUDE={script}")["lib_dir"])
    assert len(folders) == 2


def test_only_the_changed_file_is_compiled_again(project):
    project.run("build")
    project.edit(15, 115)
    project.run("build")
    [log] = project.cache.glob("work/*/build.log")
    assert "llama.c.o" in log.read_text()
    assert "hidden.c.o" not in log.read_text()


def test_a_damaged_build_is_made_again(project):
    for library in Path(project.build()["lib_dir"]).iterdir():
        library.write_bytes(b"half")
    assert project.values() == {5: 105, 30: 130}


def test_a_compile_error_gives_the_first_error_and_the_log(project):
    project.run("source")
    project.edit(15, "oops")
    line = project.error("build")
    assert "src/llama.c:16" in line
    assert "oops" in Path(line.partition(" See ")[2]).read_text()


def test_no_compiler(project):
    assert "Install one" in project.error("build", env={"CXX": "no-such-compiler"})


def start(project):
    return support.start("build", "--json", env=project.env, stdout=subprocess.PIPE)


def test_two_runs_share_the_cache(project):
    runs = [start(project) for _ in range(3)]
    assert len({json.loads(run.communicate()[0])["lib_dir"] for run in runs}) == 1
    assert project.values() == {5: 105, 30: 130}


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
@pytest.mark.parametrize(
    "stage", ["cache/sources/.*", "home/vendor/.*", "cache/work/*/source", "cache/work/*/configured"]
)
def test_a_run_that_is_stopped_leaves_nothing_trusted(project, stage, stop):
    with start(project) as run:
        while run.poll() is None and not any(project.root.glob(stage)):
            time.sleep(0.001)
        if run.poll() is None:
            os.killpg(run.pid, stop)
    assert project.values() == {5: 105, 30: 130}
    assert (project.vendor / toy.MAIN).read_text() == toy.changed(line_5=105, line_30=130)


def test_cache_lists_and_prunes(project):
    old, new = Path(project.build("--stock")["lib_dir"]), Path(project.build()["lib_dir"])
    assert "1.0, stock" in project.run("cache").stdout
    assert "1.0, stock" not in project.run("cache", "--prune", "--keep", "1").stdout
    assert (old.exists(), new.exists()) == (False, True)
    assert "empty" in project.run("cache", "--clear").stdout
    project.edit(15, 115)  # the vendor tree outlives the cache
    assert project.values() == {5: 105, 15: 115, 30: 130}


def test_a_format_1_manifest_is_still_listed(project):
    (project.cache / "builds/old").mkdir(parents=True)
    shutil.copy(support.ROOT / "tests/data/manifest-format-1.json", project.cache / "builds/old/manifest.json")
    assert "0.3.38, 1 patch (cpu)" in project.run("cache").stdout


def test_the_real_build_is_relocatable(patched, tmp_path):
    moved = shutil.copytree(patched.folder, tmp_path / "déjà vu", symlinks=True)
    linked = subprocess.run(["ldd", moved / "lib/libllama.so"], capture_output=True, text=True, check=True).stdout
    ggml = [line for line in linked.splitlines() if "libggml" in line]
    assert ggml
    assert all(str(moved) in line for line in ggml)
    found = support.verdicts("--lib", moved / "lib", "--include", moved / "include", "--arch", "qwen35")
    assert set(found.values()) == {"exact"}


@pytest.mark.slow
def test_the_tools_run_from_a_copy(tmp_path):
    moved = shutil.copytree(Choice().build(TOOLS).folder, tmp_path / "copy", symlinks=True)
    for tool in TOOLS:
        done = subprocess.run([moved / "bin" / tool, "--help"], capture_output=True, text=True)
        assert "usage" in done.stdout + done.stderr


@pytest.fixture
def with_programs(project, monkeypatch):
    """The choice of a stand-in that has the further targets `one` and `two`."""
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    cmake = toy.FILES["CMakeLists.txt"] + "add_library(one src/hidden.c)\nadd_library(two src/hidden.c)\n"
    project.pin({"1.0": (sdist := project.release("1.0", {"CMakeLists.txt": cmake})), "0.9": project.sdist})
    return Choice(sdist=sdist)


def test_a_build_with_more_programs_serves_for_one_with_fewer(project, with_programs, capsys):
    def compiles(*programs):
        for log in project.cache.glob("work/*/build.log"):
            log.unlink()
        built = with_programs.build(programs)
        assert all(any(built.lib_dir.glob(f"lib{name}.*")) for name in programs)
        compiled = any(project.cache.glob("work/*/build.log"))
        assert ("Building llama.cpp 1.0" in capsys.readouterr().err) == compiled
        return compiled

    assert [compiles("one"), compiles("one", "two"), compiles("two"), compiles()] == [True, True, False, False]
    assert len(list(builder.cached())) == 2


@pytest.mark.slow
def test_only_a_build_that_is_as_good_serves(project, with_programs, monkeypatch):
    quick = replace(with_programs, quick_build=True)
    quickly = quick.build(("one", "two"))
    assert quick.or_better(("one",)) == quick
    full = with_programs.build(("one",))
    assert full.folder != quickly.folder
    assert (quick.or_better(("one",)).build(("one",)), quick.or_better(("two",)).build(("two",))) == (full, quickly)
    monkeypatch.setattr(Library, "current", None)
    monkeypatch.delenv("LLAMA_CPP_LIB_PATH", raising=False)
    assert build_choice.choose() == full
    for other in ({"stock": True}, {"define": ("A=1",)}, {"define": ("LLAMA_BUILD_TOOLS=OFF",)}, {"sanitize": True}):
        choice = replace(with_programs, **other)
        assert not builder.find(choice.recipe(), choice.options())
    for folder in project.cache.glob("work/*"):
        shutil.rmtree(folder)
    (project.patches / "first.patch").write_text(
        (project.patches / "first.patch").read_text().replace("A reason", "Why")
    )
    assert (
        replace(with_programs, no_edits=True).build() == replace(with_programs, no_edits=True).build(("one",)) != full
    )
    assert not any(project.cache.glob("work/*"))


def test_a_server_without_the_web_ui_does_not_serve_where_that_can_be_built(monkeypatch):
    options = Options(programs=TOOLS)
    monkeypatch.setattr("llamaroll.build.options.can_build_ui", lambda: False)
    made = {"backend": "cpu", "sanitize": False, "targets": TOOLS, "cmake": options.all_defines()}
    manifest = options.machine() | {"options": made}
    assert options.met_by(manifest)
    monkeypatch.setattr("llamaroll.build.options.can_build_ui", lambda: True)
    assert (options.met_by(manifest), Options().met_by(manifest)) == (False, True)


@pytest.mark.slow
def test_load_says_what_it_waits_for(project, monkeypatch):
    load = [sys.executable, "-c", "import llamaroll, sys; llamaroll.load(sys.argv[1])", support.tiny_model("qwen35")]
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    monkeypatch.delenv("LLAMA_CPP_LIB_PATH", raising=False)
    said = subprocess.run(load, capture_output=True, text=True).stderr  # The stand-in then fails to load a model.
    assert all(words in said for words in ("Downloading", "Unpacking", "Building llama.cpp 1.0, 2 patches, since"))
    [workshop] = project.cache.glob("work/*")
    shutil.rmtree(project.cache / "builds")
    with _files.locked(workshop):
        run = subprocess.Popen(load, stderr=subprocess.PIPE, text=True)
        has_spoken = select.select([run.stderr], [], [], 30)[0]
    said = run.communicate()[1]
    assert has_spoken
    assert said.startswith(f"Waiting for another llamaroll that is working on {workshop}\nBuilding")


@pytest.mark.parametrize(
    ("node", "npm", "wanted"),
    [(None, None, "OFF"), ("v22.9.0", "11.0.0", "OFF"), ("v22.17.0", "10.9.2", "OFF"), ("v22.17.0", "11.0.0", "ON")],
)
def test_the_web_ui_is_built_where_node_can_build_it(tmp_path, monkeypatch, node, npm, wanted):
    for name, version in (("node", node), ("npm", npm)) if node else ():
        (tmp_path / name).write_text(f"#!/bin/sh\necho {version}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    assert Options(programs=TOOLS).all_defines()["LLAMA_BUILD_UI"] == wanted
    assert Options(defines={"LLAMA_BUILD_UI": "OFF"}, programs=TOOLS).all_defines()["LLAMA_BUILD_UI"] == "OFF"
    assert "LLAMA_BUILD_UI" not in Options(programs=TOOLS, quick=True).all_defines()


@pytest.mark.skipif(not shutil.which("ccache"), reason="ccache is not installed")
def test_ccache_serves_no_code_that_was_made_for_another_cpu(project, monkeypatch, tmp_path):
    for name, value in (project.env | {"CCACHE_DIR": str(tmp_path / "ccache")}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.setenv("CMAKE_C_COMPILER_LAUNCHER", "ccache")

    def served(machine, features):
        monkeypatch.setenv("LLAMAROLL_CACHE", str(tmp_path / machine))
        monkeypatch.setenv("CCACHE_STATSLOG", str(log := tmp_path / f"{machine}.log"))
        monkeypatch.setattr("llamaroll.build.options._cpu_features", lambda: features)
        Choice().build()
        return "direct_cache_hit" in log.read_text() or "preprocessed_cache_hit" in log.read_text()

    assert [served("new", ["avx512f"]), served("twin", ["avx512f"]), served("old", ["avx2"])] == [False, True, False]
