"""Every check of llama-server, by the name that a patch's Proved-By trailer gives it."""

from collections.abc import Callable

from llamaroll.build.result import Build
from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.checks.server import (
    adapters,
    agents,
    answers,
    disk,
    exits,
    gpus,
    origin,
    reuse,
    sampling,
    schemas,
    shifts,
    slots,
    speculation,
    status,
    together,
    tools,
)
from llamaroll.checks.server.client import WrongAnswerError
from llamaroll.harness.loopback import ServerError

CHECKS: dict[str, Callable[[Build], bool]] = {
    name: check
    for part in (
        speculation,
        answers,
        shifts,
        slots,
        reuse,
        status,
        adapters,
        disk,
        sampling,
        schemas,
        gpus,
        origin,
        exits,
        together,
        agents,
        tools,
    )
    for name, check in part.CHECKS.items()
}
"""Each check returns whether the server behaved correctly."""


def verdict(build: Build, name: str) -> Verdict:
    try:
        return Verdict.EXACT if CHECKS[name](build) else Verdict.WRONG
    except WrongAnswerError:
        return Verdict.WRONG
    except ServerError:
        return Verdict.CRASHED
    except KeyError:  # The server does not report what the check looks at.
        return Verdict.NOT_CHECKED
