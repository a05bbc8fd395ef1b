"""What the checks learn from a running llama-server must not depend on how soon it writes its log."""

import pytest

from llamaroll.build import shim
from llamaroll.checks.server import models, process, speculation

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
        models.model(server_build, "qwen35", "target"),
        {"LD_PRELOAD": "slow.so", "LD_LIBRARY_PATH": str(folder)},
    )
    return lambda *arguments: process.serving(server_build, "-m", model, "-t", 1, *arguments, env=env)


def test_the_log_holds_every_request_that_has_been_answered(lagging):
    with lagging(*speculation.LOOKUP, "--gdn-replay") as server:
        offered = 0
        for _ in range(2):
            offered += server.complete(speculation.EVERY_TOKEN, 5, cache_prompt=False)["timings"]["draft_n"]
            assert sum(count for _, count in server.rounds) == offered > 0


def test_a_refusal_gives_the_servers_reason(lagging):
    with lagging() as server:
        with pytest.raises(process.ServerError, match="exceed_context_size_error"):
            server.post("/completion", **TOO_LONG)
        with (
            pytest.raises(process.ServerError, match="exceed_context_size_error"),
            server.stream("/completion", stream=True, **TOO_LONG),
        ):
            pass
