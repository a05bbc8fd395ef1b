"""Which build a program gets, and which build lends it libllama-common. Nothing is compiled here."""

import json
import os
from unittest.mock import Mock

import pytest

from llamaroll import LlamarollError
from llamaroll.build.options import Options
from llamaroll.build.result import MANIFEST, Build
from llamaroll.native import common, common_build
from llamaroll.native.library import Library
from llamaroll.runtime import build_choice

COMMON = "lib/libllama-common.so"


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """Puts the files of a build into an empty cache."""
    monkeypatch.setenv("LLAMAROLL_CACHE", str(tmp_path))

    def cached(name, *, files=(), defines=None, **fields):
        folder = tmp_path / "builds" / name
        (folder / "lib").mkdir(parents=True)
        for file in files:
            (folder / file).write_text("code")
        options = {"backend": "cpu", "sanitize": False, "cmake": Options(defines=defines or {}).all_defines()}
        manifest = {"options": options, "files": dict.fromkeys(files, 4), "edits": None} | fields
        (folder / MANIFEST).write_text(json.dumps(manifest))
        return Build.at(folder.resolve())

    return cached


@pytest.fixture
def compilers(monkeypatch):
    """Stands in for compiling a lender and the shim."""
    source, mocks = Mock(), Mock()
    mocks.shim.side_effect = lambda tree, lender, shim: (shim.parent.mkdir(exist_ok=True), shim.touch())
    monkeypatch.setattr(common_build, "_recipe_of", lambda _: source)
    monkeypatch.setattr(common_build, "compile_", mocks.lender)
    monkeypatch.setattr(common_build, "_compile_shim", mocks.shim)
    return mocks


def test_an_inherited_build_is_followed_only_if_it_has_patches(cached, monkeypatch, caplog):
    monkeypatch.setattr(Library, "current", None)
    monkeypatch.setattr("llamaroll.build.choice.Choice.build", lambda *_, **__: "the default")
    stock, patched = cached("stock", patches=[]), cached("patched", patches=[{"name": "first"}])
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(patched.lib_dir))
    assert (build_choice.choose(), caplog.records) == (patched, [])
    monkeypatch.setenv("LLAMA_CPP_LIB_PATH", str(stock.lib_dir))
    assert build_choice.choose() == "the default"
    assert [(each.levelname, "no patches" in each.message) for each in caplog.records] == [("WARNING", True)]
    assert build_choice.choose(folder=stock.folder) == build_choice.given() == stock


def test_a_base_whose_libllama_common_is_too_old_compiles_nothing(cached, compilers):
    with pytest.raises(LlamarollError, match="too old"):
        common.load(Mock(build=cached("loaded", base="0.3.35")))
    assert not compilers.mock_calls


def test_a_lender_is_built_with_the_settings_of_the_loaded_build(cached, compilers):
    defines = {"GGML_NATIVE": "OFF", "CMAKE_CXX_COMPILER": "clang++"}
    compilers.lender.return_value = cached("lender", files=[COMMON], compiler="another")
    common_build.prepare(cached("loaded", defines=defines))
    wanted = Options(defines=defines, programs=("llama-common",))
    assert compilers.lender.call_args.args[1].all_defines() == wanted.all_defines()


def test_the_shim_is_compiled_once_even_if_its_lender_has_another_compiler(cached, compilers):
    compilers.lender.return_value, loaded = cached("lender", files=[COMMON], compiler="another"), cached("loaded")
    assert common_build.prepare(loaded) == common_build.prepare(loaded)
    assert compilers.shim.call_count == 1


def test_a_damaged_lender_is_passed_over(cached, compilers):
    damaged, sound = cached("a", files=[COMMON]), cached("b", files=[COMMON])
    (damaged.folder / COMMON).write_text("")
    assert common_build.prepare(cached("loaded"))[0] == sound.folder / COMMON


def test_lending_counts_as_a_use_when_the_cache_is_pruned(cached, compilers):
    manifest = cached("lender", files=[COMMON]).folder / MANIFEST
    os.utime(manifest, (0, 0))
    common_build.prepare(cached("loaded"))
    assert manifest.stat().st_mtime > 0
