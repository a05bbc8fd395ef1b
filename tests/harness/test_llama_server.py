"""What the checks learn from a running llama-server must not depend on how soon it writes its log."""

import sys

import pytest

from llamaroll.build import shim
from llamaroll.checks.server import speculation
from llamaroll.harness import llama_server, loopback, server_models

SLOW_LOG = """
#include <stdio.h>
#include <unistd.h>

int fflush(FILE * file) {
    usleep(50000);
    return fflush_unlocked(file);
}
"""
TOO_LONG = {"prompt": [10] * 3000}


@pytest.fixture(scope="module")
def lagging(server_build, tmp_path_factory):
    """Starts a server whose logging thread rests after each line, as it can on a busy machine."""
    folder = tmp_path_factory.mktemp("slow-log")
    (folder / "slow.c").write_text(SLOW_LOG)
    shim.compile_once(folder / "slow.c", server_build, folder / "slow.so")
    model, env = (
        server_models.model(server_build, "qwen35", "target"),
        {"LD_PRELOAD": "slow.so", "LD_LIBRARY_PATH": str(folder)},
    )
    return lambda *arguments: llama_server.serving(server_build, "-m", model, "-t", 1, *arguments, env=env)


def test_the_log_holds_every_request_that_has_been_answered(lagging):
    with lagging(*speculation.LOOKUP, "--gdn-replay") as server:
        offered = 0
        for _ in range(2):
            offered += server.complete(speculation.EVERY_TOKEN, 5, cache_prompt=False)["timings"]["draft_n"]
            assert sum(count for _, count in server.rounds) == offered > 0


def test_a_refusal_gives_the_servers_reason(lagging):
    with lagging() as server:
        with pytest.raises(llama_server.ServerError, match="exceed_context_size_error"):
            server.post("/completion", **TOO_LONG)
        with (
            pytest.raises(llama_server.ServerError, match="exceed_context_size_error"),
            server.stream("/completion", stream=True, **TOO_LONG),
        ):
            pass


def test_no_other_job_can_take_the_port_of_a_server_that_is_starting():
    """The stand-in plays both parts: first another program that wants the port, and then the server."""
    program = """
import socket, sys, time
address = "127.0.0.1", int(sys.argv[-1])
try:
    socket.socket().bind(address)
except OSError as error:
    print(error.strerror, flush=True)
with socket.create_server(address):
    time.sleep(60)
"""
    with loopback.Listener("a stand-in", [sys.executable, "-c", program], {}) as listener:
        assert listener.last_words == "Address already in use"
