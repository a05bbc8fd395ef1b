"""A worker's child and its RPC server. A script stands in for the server, so these tests need no RPC build."""

import os
import signal
import socket
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import pytest

from llamaroll._errors import LlamarollError
from llamaroll.build.placement import Placement
from llamaroll.harness import pool, relay
from llamaroll.harness.lab import Subject
from llamaroll.harness.pool import CrashError, Worker

SERVER = """#!{python} -S
import os, socket, sys
options = dict(zip(sys.argv[1::2], sys.argv[2::2]))
with socket.create_server((options["--host"], int(options["--port"]))) as listener:
    while True:
        with listener.accept()[0] as client:
            if order := client.recv(1000):
                client.sendall(str(eval(order)).encode())
"""


def connect(endpoint):
    host, port = endpoint.split(":")
    return socket.create_connection((host, int(port)))


def ask(endpoint, expression):
    with connect(endpoint) as connection:
        connection.sendall(expression.encode())
        return connection.recv(1000).decode()


def endpoint_of(lab, threads=1):
    return lab.rpc_server(Subject(Path(), Placement(1), threads))


def uses_server(lab, expression):
    """Acts as llama.cpp's client does, which aborts when its server hangs up."""
    lab.beat(4)
    if not ask(endpoint_of(lab), expression):
        os.write(2, b"/src/ggml-rpc.cpp:1: Remote RPC server crashed or returned malformed response\n")
        os.abort()


def arguments_and_library(lab):
    """Returns the child's number of arguments, and whether its worker has loaded libllama."""
    return len(sys.argv) - 1, "libllama" in Path(f"/proc/{os.getppid()}/maps").read_text()


def aborts(lab):
    lab.beat(2)
    os.abort()


def kills_its_worker(lab):
    os.kill(os.getppid(), signal.SIGKILL)


@pytest.fixture
def jobs(monkeypatch):
    """This module, under a name that a worker can import."""
    monkeypatch.setenv("PYTHONPATH", str(Path(__file__).parent))
    monkeypatch.syspath_prepend(Path(__file__).parent)
    return __import__("test_workers")


@pytest.fixture
def build(patched, tmp_path):
    (tmp_path / "lib").symlink_to(patched.lib_dir)
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/ggml-rpc-server").write_text(SERVER.format(python=sys.executable))
    (tmp_path / "bin/ggml-rpc-server").chmod(0o755)
    return replace(patched, lib_dir=tmp_path / "lib", backend="rpc")


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().split()[2] != "Z"
    except OSError:
        return False


def test_each_worker_has_its_own_server_until_it_closes(build, jobs):
    with closing(Worker(build)) as one, closing(Worker(build)) as other:
        endpoints = [one.call(jobs.endpoint_of), one.call(jobs.endpoint_of), other.call(jobs.endpoint_of)]
        assert endpoints[0] == endpoints[1] != endpoints[2]
        assert all(endpoint.startswith("127.0.0.1:") for endpoint in endpoints)
        pids = [ask(endpoint, "os.getpid()") for endpoint in endpoints]
        wider = one.call(jobs.endpoint_of, 3)
        assert ask(wider, "options['--threads']") == "3"
        pids.append(ask(wider, "os.getpid()"))
        assert list(map(is_running, pids)) == [False, False, True, True]
    assert not any(map(is_running, pids))


def test_the_death_of_a_server_is_a_crash_unless_it_was_killed(build, jobs):
    with closing(Worker(build)) as worker:
        with pytest.raises(CrashError, match=r"the RPC server died of SIGABRT: ops\.cpp:9: planted") as crash:
            worker.call(jobs.uses_server, "os.write(2, b'/src/ops.cpp:9: planted'), os.abort()")
        assert crash.value.step == 4
        with pytest.raises(LlamarollError, match=r"the RPC server was killed from outside \(SIGKILL"):
            worker.call(jobs.uses_server, "os.kill(os.getpid(), 9)")
        pid = ask(worker.call(jobs.endpoint_of), "os.getpid()")
        with pytest.raises(CrashError, match=r"^\('SIGABRT'"):
            worker.call(jobs.aborts)
        assert not is_running(pid)


@pytest.mark.slow
def test_a_killed_worker_leaves_no_server(build, jobs):
    with closing(Worker(build)) as worker:
        pid = ask(worker.call(jobs.endpoint_of), "os.getpid()")
        with pytest.raises(LlamarollError, match="killed from outside"):
            worker.call(jobs.kills_its_worker)
            worker.call(jobs.endpoint_of)  # The first job's answer may have come before the signal.
    deadline = time.monotonic() + 60
    while is_running(pid) and time.monotonic() < deadline:
        time.sleep(0.01)
    assert not is_running(pid)


def test_a_server_that_cannot_start_is_an_error_and_no_verdict(build, jobs):
    program = build.bin_dir / "ggml-rpc-server"
    program.write_text("#!/bin/sh\necho No devices found >&2\nexit 1\n")
    with closing(Worker(build)) as worker:
        with pytest.raises(LlamarollError, match=r"did not start \(No devices found\)"):
            worker.call(jobs.endpoint_of)
        program.unlink()
        with pytest.raises(LlamarollError, match="Build that CMake target too"):
            worker.call(jobs.endpoint_of)


def test_the_relay_counts_both_directions(build, jobs):
    with closing(Worker(build)) as worker, relay.relaying(worker.call(jobs.endpoint_of)) as counting:
        assert ask(counting.endpoint, "'x' * 700") == "x" * 700
        assert counting.bytes == 709


def test_as_on_macos_a_child_can_be_a_new_process(build, jobs, monkeypatch):
    monkeypatch.setattr(pool, "FORKS", False)
    with closing(Worker(build)) as worker:
        assert worker.call(jobs.arguments_and_library) == (4, False)  # A forked child has its worker's one argument.
        assert ask(worker.call(jobs.endpoint_of), "1 + 1") == "2"
        with pytest.raises(CrashError, match="SIGABRT") as crash:
            worker.call(jobs.aborts)
        assert crash.value.step == 2
