"""llama.cpp's own tests of its server. Whatever passes on stock's server must pass on ours.

The models that these tests were written for are replaced by a random one, so a test that expects certain words or
token counts fails on both servers, and shows nothing.
"""

import os
import socket
import subprocess
import sys

import junitparser
import pytest
import support

from llamaroll.harness import server_models
from llamaroll.harness.chat_models import family
from llamaroll.source import bases, store

pytestmark = pytest.mark.slow

TESTS = "tools/server/tests"
TOPICS = ["basic", "chat_completion", "completion", "ctx_shift", "ignore_eos", "infill", "kv_keep_only_active"]
TOPICS += ["lora", "metrics", "sleep", "slot_save", "speculative"]
"""The files about generating text. The others test media, tools, the router and access control."""


@pytest.fixture
def upstream(tmp_path):
    """The folder of the pristine tests. The packages that they need beyond ours are installed into it."""
    archive, folder = tmp_path / "tests.tar", tmp_path / TESTS
    store.of_base(bases.get())("archive", "-o", archive, store.PRISTINE, TESTS, "models/templates")
    subprocess.run(["tar", "-xf", archive, "-C", tmp_path], check=True)
    packages = ["-c", folder / "requirements.txt", "filelock", "openai", "prometheus-client", "requests", "wget"]
    support.python("-m", "pip", "install", "-q", "--no-compile", "--target", folder / "packages", *packages)
    return folder


def passing(build, folder, model):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")} | {
        "PYTHONPATH": os.pathsep.join(map(str, [folder, folder / "packages", support.ROOT / "tests"])),
        "LLAMA_SERVER_BIN_PATH": str(build.bin_dir / "llama-server"),
        "LLAMA_SERVER_TEST_PORT_BASE": str(port),
        "LLAMA_ARG_THREADS": "1",
        "STAND_IN_MODEL": str(model),
        "STAND_IN_ADAPTER": str(server_models.adapter(model)),
    }
    report = folder / f"{build.folder.name}.xml"
    options = ["-p", "stand_ins", "-q", "--tb=line", "--show-capture=no", "-m", "not slow and not heavy"]
    options += ["-k", "not multiple_addresses"]  # it names an address outside this machine
    files = [f"unit/test_{topic}.py" for topic in TOPICS]
    subprocess.run([sys.executable, "-m", "pytest", *options, "--junitxml", report, *files], cwd=folder, env=env)
    [suite] = junitparser.JUnitXml.fromfile(str(report))
    return {(case.classname, case.name) for case in suite if case.is_passed}


def test_what_passes_on_stock_passes_on_ours(upstream, stock_server_build, server_build):
    model = family(server_build, "qwen35").control
    expected = passing(stock_server_build, upstream, model)
    assert len(expected) >= 100
    assert expected - passing(server_build, upstream, model) == set()
