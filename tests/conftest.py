import compileall
import os
from pathlib import Path

import fake_nvidia
import pytest
import shards
import toy

import llamaroll
from llamaroll._cpus import cores
from llamaroll.build.choice import Choice
from llamaroll.build.options import CHECKED_TOOLS
from llamaroll.build.result import Build
from llamaroll.models import smollm, tiny
from llamaroll.native.library import Library
from llamaroll.native.model import Model

MOST_WORKERS = 8
"""Each worker collects all the tests, and many tests start two processes of their own."""


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow tests")
    parser.addoption("--shard", choices=list(shards.STARTS), help="run only this share of the slow tests")
    parser.addoption("--build", type=Path, help="a build's folder, to take the place of the default library")


def pytest_xdist_auto_num_workers(config):
    """Only the whole quick tier runs in parallel. Slow tests fill the cores themselves, and some print times."""
    option = config.option
    alone = option.all or option.shard or option.file_or_dir or option.keyword or option.usepdb or cores() == 1
    return 0 if alone else min(cores(), MOST_WORKERS)


def pytest_configure(config):
    os.environ.setdefault("CUDA_VISIBLE_DEVICES", "")  # Otherwise `serve` and others would build for this GPU.
    if hasattr(config, "workerinput"):
        # An idle thread that spins would take its core from another worker.
        os.environ.setdefault("OMP_WAIT_POLICY", "passive")
        os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    else:
        # The tests start llamaroll hundreds of times, and under PYTHONDONTWRITEBYTECODE each start would compile it.
        compileall.compile_dir(Path(llamaroll.__file__).parent, quiet=2)


def is_slow(item):
    """The mark `quick` exempts a slow test, or with keywords those of its cases that have these parameters."""
    exempt = (
        all(item.callspec.params[name] == value for name, value in mark.kwargs.items())
        for mark in item.iter_markers("quick")
    )
    return bool(item.get_closest_marker("slow")) and not any(exempt)


def pytest_collection_modifyitems(config, items):
    def wanted(item):
        if shard := config.option.shard:
            return is_slow(item) and shards.of(item.nodeid) == shard
        return config.option.all or not is_slow(item)

    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


@pytest.fixture
def project(tmp_path):
    return toy.Project(tmp_path / "ça va")


@pytest.fixture
def machine(tmp_path, monkeypatch):
    yield fake_nvidia.Machine(tmp_path / "machine", monkeypatch)
    fake_nvidia.forget()


@pytest.fixture(scope="session")
def patched(request):
    return Build.at(folder) if (folder := request.config.getoption("--build")) else Choice().build()


@pytest.fixture(scope="session")
def stock():
    return Choice(stock=True).build()


@pytest.fixture(scope="session")
def server_build():
    """The patched tools, lightly optimised. Building them also shows that every patch of the tools compiles."""
    return Choice(quick_build=True).build(CHECKED_TOOLS)


@pytest.fixture(scope="session")
def stock_server_build():
    return Choice(stock=True, quick_build=True).build(CHECKED_TOOLS)


@pytest.fixture(scope="session")
def library(patched):
    return Library.load(patched)


@pytest.fixture(scope="session")
def talking():
    """Gives the path of SmolLM2, or of a hybrid made from it."""
    return smollm.cached


@pytest.fixture
def open_model(library):
    """Opens test models in this process, and closes them afterwards."""
    opened = []

    def open_model(architecture):
        opened.append(Model(library, tiny.candidates(architecture, library.build.base)[0]))
        return opened[-1]

    yield open_model
    for model in opened:
        model.close()
