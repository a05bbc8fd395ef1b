"""Checks of how llama-server takes back rejected drafts. Each returns whether the server behaved correctly."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from llamaroll.build.result import Build
from llamaroll.checks.server import process
from llamaroll.checks.server.answers import EVERY_TOKEN, LOOKUP, REPEAT
from llamaroll.checks.server.client import FIRST_WORD
from llamaroll.checks.server.models import MTP, model
from llamaroll.checks.server.process import Server

_PROMPT = [*range(10, 40)]


@contextmanager
def _serving(
    build: Build, target: Path, *arguments: object, paced: bool = False, env: Mapping[str, str] | None = None
) -> Iterator[Server]:
    with process.serving(
        build, "-m", target, "-t", 1, *process.EXACT, *arguments, env={**process.spy(build), **(env or {})}, paced=paced
    ) as running:
        yield running


def _speculates(build: Build, target: str, arguments: list[object], prompt: list[int] = _PROMPT) -> set[str] | None:
    """Returns the models that took checkpoints, or None if the text is wrong, no draft failed or a rewind did."""
    path = model(build, target, "target")
    with _serving(build, path) as plain, _serving(build, path, *arguments) as fast:
        same = plain.complete(prompt, 40)["tokens"] == fast.complete(prompt, 40)["tokens"]
        return fast.checkpoints if same and fast.rejections and "cannot be rolled back" not in fast.log else None


def _drafter(build: Build, architecture: str) -> list[object]:
    return ["--spec-type", "draft-simple", "-md", model(build, architecture, "drafter"), "-td", 1]


def _target_window(build: Build) -> bool:
    usual, off = (_speculates(build, "qwen35", _drafter(build, "llama") + more) for more in ([], ["--rs-window", 0]))
    return (usual, off) == (set(), {"target"})


def _drafter_window(build: Build) -> bool:
    return all(
        _speculates(build, "qwen35", _drafter(build, "mamba2") + more) == set() for more in ([], ["--gdn-replay"])
    )


def _drafter_checkpoint(build: Build) -> bool:
    return _speculates(build, "llama", [*_drafter(build, "rwkv7"), "--rs-window", 0]) == {"drafter"}


def _ngram_window(build: Build) -> bool:
    return _speculates(build, "qwen35", [*LOOKUP, "--gdn-replay"], EVERY_TOKEN) == set()


def _draft_pace(build: Build) -> bool:
    """The first reply repeats one token, so its drafts are right. The second is random, so its drafts are wrong.

    The server's times decide only how long a promising draft is. The limits here hold whatever those times are.
    """
    path, replies = model(build, "qwen35", "target"), []
    for paced in (False, True):
        with _serving(build, path, *LOOKUP, "--gdn-replay", paced=paced) as running:
            right = running.complete([FIRST_WORD] * 60, 100, **REPEAT)
            wrong = running.complete(EVERY_TOKEN, 100, temperature=100, samplers=["temperature"], seed=1)
            replies.append((right, wrong))
    (full_right, full_wrong), (right, wrong) = replies
    return bool(
        (right["tokens"], wrong["tokens"]) == (full_right["tokens"], full_wrong["tokens"])
        and right["timings"].get("draft_n_accepted", 0) >= 10
        and 5 * wrong["timings"].get("draft_n", 0) < full_wrong["timings"].get("draft_n", 0)
    )


def _refused_rewind(build: Build) -> bool:
    """The second prompt leaves the first further back than the drafter can go."""
    target, second = model(build, "llama", "target"), [*_PROMPT[:10], 99]
    with _serving(build, target) as plain, _serving(build, target, *_drafter(build, "mamba2")) as fast:
        fast.complete(_PROMPT, 10)
        return bool(fast.complete(second, 10)["tokens"] == plain.complete(second, 10)["tokens"])


def _start_up_line(build: Build) -> bool:
    with _serving(build, model(build, "qwen35", "target"), *_drafter(build, "mamba2")) as running:
        running.complete(_PROMPT, 1)
        line = r"rollback: target = snapshots \(window 3, [\d.]+ MiB\), draft = replay \(window 4, [\d.]+ MiB\)"
        with_model = len(re.findall(f"{line} for draft-simple", running.log)) == 1
    with _serving(build, model(build, "qwen35", "target"), "--spec-type", "ngram-mod") as running:
        running.complete(_PROMPT, 1)
        return with_model and "draft = ngram-mod" in running.log


def mtp_depth(build: Build, *arguments: object, **env: str) -> int:
    """The depth that the server drafts at. With SPY_BACKEND, its arguments take the CPU for that backend."""
    with _serving(
        build, model(build, "qwen35", "target", MTP), "--spec-type", "draft-mtp", *arguments, env=env
    ) as running:
        running.complete(_PROMPT, 20)
        return max((offered for _, offered in running.rounds), default=0)


CHECKS: dict[str, Callable[[Build], bool]] = {
    "target-window": _target_window,
    "drafter-window": _drafter_window,
    "drafter-checkpoint": _drafter_checkpoint,
    "ngram-window": _ngram_window,
    "draft-pace": _draft_pace,
    "refused-rewind": _refused_rewind,
    "start-up-line": _start_up_line,
    "mtp-depth": lambda build: (mtp_depth(build, SPY_BACKEND="CUDA"), mtp_depth(build)) == (2, 3),
}
