"""Checks of llama-server, for the patches that no scenario reaches. Each returns whether the server did right."""

import re
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from pathlib import Path

from llamaroll.build.result import Build
from llamaroll.checks import lab, server
from llamaroll.checks.pool import Worker
from llamaroll.checks.server import Server, ServerError
from llamaroll.checks.verdict import Verdict
from llamaroll.models import sized
from llamaroll.models.architectures import VOCABULARY, Keys

_WORDS = ["<unk>", "<s>", "</s>", "<0x0A>", "\u2581", *map(chr, range(33, 127))]
_TOKENIZER: Keys = {
    "tokenizer.ggml.model": "llama",
    "tokenizer.ggml.tokens": _WORDS + [f"w{i}" for i in range(len(_WORDS), VOCABULARY)],
    "tokenizer.ggml.token_type": [2, 3, 3, 6] + [1] * (VOCABULARY - 4),
}
MTP: Keys = {"block_count": 4, "nextn_predict_layers": 1}

_PROMPT = [*range(10, 40)]
_EVERY_TOKEN = [*range(5, VOCABULARY)] * 2
"""After this, a lookup of one token always finds a draft."""
_LOOKUP = ("--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", "1")


def model(build: Build, architecture: str, name: str, keys: Keys | None = None) -> Path:
    """A tiny model with a tokenizer, which the tools need."""

    def wanted(path: Path) -> sized.Shapes:
        with closing(Worker(build)) as worker:
            return worker.call(lab.shapes, path)

    return sized.model(architecture, _TOKENIZER | {"general.name": name} | (keys or {}), wanted, base=build.base)


@contextmanager
def _serving(build: Build, target: Path, *arguments: object, **env: str) -> Iterator[Server]:
    with server.serving(
        build, "-m", target, "-t", 1, *server.EXACT, *arguments, env=server.spy(build) | env
    ) as running:
        yield running


def _speculates(build: Build, target: str, arguments: list[object], prompt: list[int] = _PROMPT) -> set[str] | None:
    """The models that took checkpoints; None if the text is wrong, nothing was rejected, or a rewind was refused."""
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
    return _speculates(build, "llama", _drafter(build, "rwkv7")) == {"drafter"}


def _ngram_window(build: Build) -> bool:
    return _speculates(build, "qwen35", [*_LOOKUP, "--gdn-replay"], _EVERY_TOKEN) == set()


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
        return len(re.findall(line, running.log)) == 1


def mtp_depth(build: Build, *arguments: object, **env: str) -> int:
    """The depth that the server drafts at. With SPY_BACKEND, its arguments take the CPU for that backend."""
    with _serving(
        build, model(build, "qwen35", "target", MTP), "--spec-type", "draft-mtp", *arguments, **env
    ) as running:
        running.complete(_PROMPT, 20)
        return max((offered for _, offered in running.rounds), default=0)


CHECKS: dict[str, Callable[[Build], bool]] = {
    "target-window": _target_window,
    "drafter-window": _drafter_window,
    "drafter-checkpoint": _drafter_checkpoint,
    "ngram-window": _ngram_window,
    "refused-rewind": _refused_rewind,
    "start-up-line": _start_up_line,
    "mtp-depth": lambda build: (mtp_depth(build, SPY_BACKEND="CUDA"), mtp_depth(build)) == (2, 3),
}


def verdict(build: Build, name: str) -> Verdict:
    try:
        return Verdict.EXACT if CHECKS[name](build) else Verdict.WRONG
    except ServerError:
        return Verdict.CRASHED
