import os
from pathlib import Path

import fake_nvidia
import pytest
import toy

from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS
from llamaroll.build.result import Build
from llamaroll.models import smollm, tiny
from llamaroll.native.library import Library
from llamaroll.native.model import Model


def pytest_addoption(parser):
    parser.addoption("--all", action="store_true", help="also run the slow proofs")
    parser.addoption("--build", type=Path, help="a build's folder, to take the place of the default library")


def pytest_configure():
    os.environ.setdefault(
        "CUDA_VISIBLE_DEVICES", ""
    )  # Otherwise `serve` and others would build for this machine's GPU.


def pytest_collection_modifyitems(config, items):
    if not config.getoption("--all"):
        config.hook.pytest_deselected(items=[item for item in items if item.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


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
    return Choice(quick_build=True).build(TOOLS)


@pytest.fixture(scope="session")
def stock_server_build():
    return Choice(stock=True, quick_build=True).build(TOOLS)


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
