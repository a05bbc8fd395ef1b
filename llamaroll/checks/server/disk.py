"""Checks that the disk cache carries a conversation over to another server, and only to one that it is right for."""

import re
import tempfile
from collections.abc import Callable

from llamaroll.build.result import Build
from llamaroll.checks.server.client import connected, text
from llamaroll.harness import llama_server, server_models

PROMPT = text(600, 1)


def _disk_in(folder: str) -> dict[str, str]:
    """The environment that stands for --cache-disk. A server that lacks the flag ignores it."""
    return {"LLAMA_ARG_CACHE_DISK": folder}


def _restart(build: Build) -> bool:
    """The second server has another mode and another number of caches."""
    for architecture in ("qwen35", "llama", "gemma3", "deepseek4"):
        with tempfile.TemporaryDirectory() as folder:
            env = _disk_in(folder)
            with connected(build, architecture=architecture, env=env) as client:
                said = PROMPT + client.ask(PROMPT, 30)["tokens"]
                client.server.stop()
            with connected(build, "-np", 3, "--no-gdn-replay", architecture=architecture, env=env) as client:
                if client.again(said, text(9, 2)) != 1:  # The last token of a reply is not decoded.
                    return False
    return True


def _foreign(build: Build) -> bool:
    """Other weights, RoPE settings, cache types and arithmetic each make a miss."""
    model, other = (server_models.model(build, "llama", "target", keys) for keys in ({}, {"feed_forward_length": 96}))
    changes = [(), ("-m", other), ("--rope-freq-base", 777), ("-ctk", "f32"), ("--same-bits",), ()]
    found = []
    with tempfile.TemporaryDirectory() as folder:
        for change in changes:
            with llama_server.serving(build, "-m", model, *change, env=_disk_in(folder)) as server:
                found.append(server.complete(PROMPT, 1)["timings"]["cache_n"])
                server.stop()
    return found == [0] * (len(changes) - 1) + [len(PROMPT) - 1]


def _settings(build: Build) -> bool:
    """Only the first server writes. A later one with the same weights names the setting that differs."""
    model, other = (server_models.model(build, "llama", "target", keys) for keys in ({}, {"feed_forward_length": 96}))
    changes = [(), ("-ctk", "f32"), ("--rope-freq-base", 777), (), ("-m", other, "-ctk", "f32")]
    said: list[list[str]] = []
    with tempfile.TemporaryDirectory() as folder:
        for change in changes:
            with llama_server.serving(build, "-m", model, *change, env=_disk_in(folder)) as server:
                server.complete(PROMPT, 1, cache_prompt=not change)
                server.stop()
                said.append(re.findall("since they were stored with (.*)", server.log))
    return said == [[], ["-ctk f16 (now f32)"], ["other RoPE settings or control vectors"], [], []]


CHECKS: dict[str, Callable[[Build], bool]] = {
    "disk-restart": _restart,
    "disk-foreign": _foreign,
    "disk-settings": _settings,
}
