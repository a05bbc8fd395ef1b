"""Runs other programs. Their output is shown only when they fail."""

import errno
import logging
import os
import shlex
import signal
import subprocess
from collections.abc import Mapping
from pathlib import Path

from llamaroll._errors import LlamarollError

log = logging.getLogger(__name__)

_CRASHES = {signal.SIGABRT, signal.SIGBUS, signal.SIGFPE, signal.SIGILL, signal.SIGSEGV, signal.SIGSYS, signal.SIGTRAP}
"""The signals that a process brings upon itself. Any other comes from a user, a limit or the kernel."""


class KilledError(LlamarollError):
    """A process was ended from outside. That says nothing about its code, so it never becomes a verdict."""

    def __init__(self, what: str, cause: str) -> None:
        super().__init__(what, cause)

    def __str__(self) -> str:
        return "{} was killed from outside ({}). Check for free memory, and run again.".format(*self.args)


def raise_if_killed(what: str, status: int) -> None:
    """Raises KilledError if an exit status, as `subprocess` gives it, shows a signal from outside."""
    if status < 0 and -status not in _CRASHES:
        names = {number.value: number.name for number in signal.Signals}
        raise KilledError(what, names.get(-status, f"signal {-status}"))


class CommandError(LlamarollError):
    def __init__(self, command: str, output: str) -> None:
        cause = "; ".join(output.strip().splitlines()[:3])
        super().__init__(f"`{command}` failed: {cause}. Mend that and run again.")
        self.output = output


def failure(command: str, output: str) -> Exception:
    """Returns the error for a failed command. A full disk gets its own, since callers expect some commands to fail."""
    if "No space left" in output or "Out of diskspace" in output:
        return OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
    return CommandError(command, output)


def run(
    *command: str | Path, stdin: str | None = None, cwd: Path | None = None, env: Mapping[str, str] | None = None
) -> str:
    """Returns the program's output. Any bytes survive the round trip through `str`, including line ends."""
    words = [os.fspath(word) for word in command]
    log.debug("Running %s", shlex.join(words))
    data = (stdin or "").encode(errors="surrogateescape")
    try:
        done = subprocess.run(words, input=data, cwd=cwd, env=env, capture_output=True, check=False)
    except FileNotFoundError:
        raise LlamarollError(f"{words[0]} was not found. Install it and run again.") from None
    raise_if_killed(words[0], done.returncode)
    if done.returncode:
        raise failure(shlex.join(words), (done.stderr + done.stdout).decode(errors="replace"))
    return done.stdout.decode(errors="surrogateescape")
