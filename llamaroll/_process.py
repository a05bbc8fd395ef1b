"""The one way to run another program: quiet on success, its own words on failure."""

import errno
import logging
import os
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from llamaroll._errors import LlamarollError

log = logging.getLogger(__name__)


class CommandError(LlamarollError):
    def __init__(self, command: str, output: str) -> None:
        cause = "; ".join(output.strip().splitlines()[:3])
        super().__init__(f"`{command}` failed: {cause}. Mend that and run again.")
        self.output = output


def failure(command: str, output: str) -> Exception:
    """A full disk is no answer to anything, so it must not pass for the failure that a caller expects."""
    if "No space left" in output or "Out of diskspace" in output:
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return CommandError(command, output)


def run(
    *command: str | Path, stdin: str | None = None, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> str:
    """Return the program's output. Any bytes survive the round trip through `str`, line ends included."""
    words = [os.fspath(word) for word in command]
    log.debug("Running %s", shlex.join(words))
    data = (stdin or "").encode(errors="surrogateescape")
    try:
        done = subprocess.run(words, input=data, cwd=cwd, env=env, capture_output=True, check=False)
    except FileNotFoundError:
        raise LlamarollError(f"{words[0]} was not found. Install it and run again.") from None
    if done.returncode:
        raise failure(shlex.join(words), (done.stderr + done.stdout).decode(errors="replace"))
    return done.stdout.decode(errors="surrogateescape")
