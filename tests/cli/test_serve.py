"""`serve` and `run`, on the tools of a quick build. tests/test_wheel.py has the downloads."""

import re

import pytest
import support

from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS
from llamaroll.checks.server.gpus import NEW_CUDA
from llamaroll.harness import llama_server, server_models
from llamaroll.harness.server_models import MTP


def started(server_build, architecture, *flags, env=None):
    """Returns what `serve` says that it runs. --version ends the server at once."""
    model = server_models.model(server_build, architecture, "target")
    done = support.llamaroll("serve", "--quick-build", model, *flags, "--version", env=env)
    assert "llamaroll's series" in done.stderr + done.stdout
    return next(line for line in done.stderr.splitlines() if line.startswith("llama-server -m"))


def test_it_passes_on_doctors_advice(server_build):
    assert started(server_build, "qwen35").endswith(" --spec-type ngram-mod --gdn-replay ...")
    assert started(server_build, "llama").endswith(" --spec-type ngram-mod ...")


@pytest.mark.slow
def test_on_a_gpu_a_head_drafts_if_that_changes_no_bit(server_build):
    build = Choice(backend="rpc", quick_build=True).build(TOOLS)
    spy = llama_server.spy(build)
    spy["LD_PRELOAD"] += f" {build.library()}"  # The spy would not find a library that Python loads.

    def drafts(keys, card, *flags):
        model = server_models.model(server_build, "qwen35", "target", keys)
        done = support.llamaroll(
            "serve", "--quick-build", "--backend", "rpc", model, *flags, "--version", env=spy | card
        )
        return re.findall(r"--spec-type (\S+)", done.stderr)

    assert drafts(MTP, NEW_CUDA) == ["draft-mtp"]
    assert drafts(MTP, {}) == drafts({}, NEW_CUDA) == drafts(MTP, NEW_CUDA, "-ngl", 2) == []


def test_the_users_own_choices_win_and_are_not_printed(server_build):
    line = started(server_build, "qwen35", "--spec-type", "none", "-t", 1, "--api-key", "secret")
    assert line.endswith(".gguf ...")
    assert "--spec-type" not in started(server_build, "qwen35", env={"LLAMA_ARG_GDN_REPLAY": "0"})


@pytest.mark.parametrize("name", ["missing.gguf", "models/missing.gguf", "/no/such/model"])
def test_a_missing_file_is_not_taken_for_a_download(name):
    message = support.error("serve", name)
    assert name in message
    assert "download" not in message


@pytest.mark.slow
def test_run_builds_any_tool_by_name_and_leaves_other_programs_alone(server_build):
    assert "usage" in support.llamaroll("run", "--quick-build", "--", "llama-simple", status=1).stdout
    assert "cannot run llama-swap" in support.error("run", "--quick-build", "--", "llama-swap")
