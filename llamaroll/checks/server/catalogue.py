"""Every check of llama-server, by the name that a patch's Proved-By trailer gives it."""

from collections.abc import Callable

from llamaroll.build.result import Build
from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.checks.server import speculation
from llamaroll.checks.server.process import ServerError

CHECKS: dict[str, Callable[[Build], bool]] = speculation.CHECKS
"""Each check returns whether the server behaved correctly."""


def verdict(build: Build, name: str) -> Verdict:
    try:
        return Verdict.EXACT if CHECKS[name](build) else Verdict.WRONG
    except ServerError:
        return Verdict.CRASHED
