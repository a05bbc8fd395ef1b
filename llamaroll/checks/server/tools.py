"""Checks of llama-completion and llama-perplexity on a recurrent model."""

import re
import subprocess
import tempfile
from collections.abc import Callable
from pathlib import Path

from llamaroll.build.result import Build
from llamaroll.harness import llama_server, server_models


def _run(build: Build, tool: str, architecture: str, *arguments: object) -> subprocess.CompletedProcess[str]:
    command = [build.bin_dir / tool, "-m", server_models.model(build, architecture, "target"), "-t", 1, *arguments]
    return subprocess.run(
        list(map(str, command)),
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        errors="replace",
        env=llama_server.SAME_BITS,
        check=False,
    )


def _session_last_token(build: Build) -> bool:
    """The second run has the first one's prompt with another last token, and must write what it does without a file."""

    def complete(last: str, *more: object) -> subprocess.CompletedProcess[str]:
        flags = ("-p", "abcdefghij" * 20 + last, "-n", 9, "--temp", 0, "--ignore-eos", "-no-cnv", "--perf")
        return _run(build, "llama-completion", "qwen35", *flags, *more)

    with tempfile.TemporaryDirectory() as folder:
        _, again = (complete(last, "--prompt-cache", Path(folder, "session")) for last in "xy")
    decoded = re.findall(r"eval time = .* / +(\d+) (?:tokens|runs)", again.stderr)
    return again.stdout == complete("y").stdout and len(decoded) == 2 and sum(map(int, decoded)) <= 9 + 8


def _hellaswag(build: Build) -> bool:
    """The score of each task is the same whether it has a batch of its own or not."""
    tasks = "".join(f"Start{task}\n{task % 4}\nred\ngreen{task}\nblue\nblack\n" for task in range(6))
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "tasks.txt")).write_text(tasks)
        runs = [_run(build, "llama-perplexity", "rwkv7", "--hellaswag", "-f", file, "-np", count) for count in (4, 16)]
    alone, together = (re.findall(r"^\d+\t[\d.]+%", each.stdout, re.MULTILINE) for each in runs)
    return len(alone) == 6 and alone == together


CHECKS: dict[str, Callable[[Build], bool]] = {"session-last-token": _session_last_token, "hellaswag": _hellaswag}
