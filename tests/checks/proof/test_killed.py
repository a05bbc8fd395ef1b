"""A process that is killed from outside says nothing about the library, so it must never become a verdict."""

import json
import os
import signal
import sys
from contextlib import closing
from pathlib import Path

import pytest

from llamaroll._errors import LlamarollError
from llamaroll.build.options import Options
from llamaroll.build.result import Build
from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.checks.proof.prover import Prover
from llamaroll.checks.server import catalogue
from llamaroll.harness import llama_server
from llamaroll.harness.pool import Worker
from llamaroll.source import recipe


def killed(lab, *arguments):
    os.kill(os.getpid(), int(os.environ["SIGNAL"]))


def out_of_memory(lab):
    raise MemoryError


@pytest.fixture
def jobs(monkeypatch):
    """This module, under a name that a worker can import."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return __import__("test_killed")


@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGTERM])
def test_a_killed_worker_proves_nothing_and_is_not_cached(patched, stock, jobs, monkeypatch, tmp_path, number):
    def build(source, options):
        if len(source.patches) == len(full.patches):
            return patched
        monkeypatch.setattr("llamaroll.checks.driver.jobs.run", jobs.killed)
        return stock

    full = recipe.of_series()
    monkeypatch.setenv("SIGNAL", str(number))
    monkeypatch.setattr("llamaroll.checks.proof.cache.folder", lambda: tmp_path)
    with pytest.raises(LlamarollError, match=f"killed from outside .{number.name}"):
        Prover(full, build, Options()).patch("zaya1-rollback")
    [cached] = tmp_path.iterdir()
    assert json.loads(cached.read_text()) == {"zaya1": {"rewind-depths": "exact", "split-replay": "exact"}}


def test_a_worker_that_is_killed_or_out_of_memory_has_not_crashed(patched, jobs, monkeypatch):
    monkeypatch.setenv("SIGNAL", str(signal.SIGKILL))
    with closing(Worker(patched)) as worker:
        for job, cause in ((jobs.killed, "SIGKILL"), (jobs.out_of_memory, "out of memory")):
            with pytest.raises(LlamarollError, match=cause):
                worker.call(job)


SERVER = """#!{python}
import http.server, os, signal, sys

class Handler(http.server.BaseHTTPRequestHandler):
    def do_GET(self):
        self.send_response(200), self.end_headers()

    def do_POST(self):
        {ending}

{start}
http.server.HTTPServer(("127.0.0.1", int(sys.argv[-1])), Handler).serve_forever()
"""


@pytest.mark.parametrize("at_start", [True, False])
@pytest.mark.parametrize(
    ("ending", "crashed"),
    [
        ("os.kill(os.getpid(), signal.SIGKILL)", False),
        ("os.kill(os.getpid(), signal.SIGTERM)", False),
        ("os._exit(0)", False),  # llama-server answers SIGTERM and SIGINT in this way
        ("os.kill(os.getpid(), signal.SIGABRT)", True),
        ("os._exit(1)", True),
    ],
)
def test_a_server_has_crashed_only_if_it_ended_itself(tmp_path, monkeypatch, ending, crashed, at_start):
    def check(build):
        with llama_server.serving(build) as server:
            return server.post("/completion")

    build = Build(tmp_path / "lib", ())
    build.bin_dir.mkdir()
    program = build.bin_dir / "llama-server"
    program.write_text(SERVER.format(python=sys.executable, ending=ending, start=ending * at_start))
    program.chmod(0o755)
    monkeypatch.chdir(tmp_path)  # for a core file
    monkeypatch.setitem(catalogue.CHECKS, "request", check)
    if crashed:
        assert catalogue.verdict(build, "request") is Verdict.CRASHED
    else:
        with pytest.raises(LlamarollError, match="killed from outside"):
            catalogue.verdict(build, "request")
