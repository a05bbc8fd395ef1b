"""Checks of how llama-server takes back rejected drafts. Each returns whether the server behaved correctly."""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from llamaroll.build.result import Build
from llamaroll.checks.server.answers import EVERY_TOKEN, LOOKUP, REPEAT, UNPACED
from llamaroll.checks.server.client import FIRST_WORD, drafter, text
from llamaroll.checks.server.sampling import SAMPLERS
from llamaroll.harness import llama_server
from llamaroll.harness.llama_server import NO_REPLAY, SAME_BITS, Server
from llamaroll.harness.server_models import MTP, model

_PROMPT = [*range(10, 40)]


@contextmanager
def _serving(build: Build, target: Path, *arguments: object, env: Mapping[str, str] | None = None) -> Iterator[Server]:
    variables = {**llama_server.spy(build), **(env or {})}
    with llama_server.serving(build, "-m", target, "-t", 1, *llama_server.EXACT, *arguments, env=variables) as running:
        yield running


def _speculates(
    build: Build, target: str, arguments: list[object], prompt: list[int] = _PROMPT, **env: str
) -> set[str] | None:
    """Returns the models that took checkpoints, or None if the text is wrong, no draft failed or a rewind did."""
    path = model(build, target, "target")
    with _serving(build, path, env=NO_REPLAY) as plain, _serving(build, path, *arguments, env=env) as fast:
        same = plain.complete(prompt, 40)["tokens"] == fast.complete(prompt, 40)["tokens"]
        return fast.checkpoints if same and fast.rejections and "cannot be rolled back" not in fast.log else None


def _target_window(build: Build) -> bool:
    """The target gets snapshots, unless they are turned off, or would take the memory of what passes for a GPU."""
    flags = drafter(build)
    usual, off = (_speculates(build, "qwen35", flags + more, _PROMPT, **NO_REPLAY) for more in ([], ["--rs-window", 0]))
    on_gpu = _speculates(build, "qwen35", flags, _PROMPT, SPY_BACKEND="CUDA", **NO_REPLAY)
    return (usual, off, on_gpu) == (set(), {"target"}, {"target"})


def _drafter_window(build: Build) -> bool:
    return _speculates(build, "qwen35", [*drafter(build, "mamba2"), "--gdn-replay"]) == set()


def _replay_default(build: Build) -> bool:
    """Replay needs no flag on a CPU, for a draft model either. It stays off where it is slow."""

    def mode(architecture: str, *arguments: object) -> str:
        with _serving(build, model(build, architecture, "target"), *arguments) as running:
            return str(running.http.get("/props").json()["rollback"]["mode"])

    return (
        mode("qwen35") == "replay"
        and _speculates(build, "qwen35", drafter(build, "mamba2")) == set()
        and mode("qwen35", "--no-gdn-replay") == mode("rwkv7") == "checkpoints"
    )


def _drafter_checkpoint(build: Build) -> bool:
    return _speculates(build, "llama", [*drafter(build, "rwkv7"), "--rs-window", 0]) == {"drafter"}


def _ngram_window(build: Build) -> bool:
    return _speculates(build, "qwen35", [*LOOKUP, "--gdn-replay"], EVERY_TOKEN, **UNPACED) == set()


def _draft_pace(build: Build) -> bool:
    """The first reply repeats one token, so its drafts are right. The second is random, so its drafts are wrong.

    Two servers pace their drafts, and must cut them alike.
    """
    path, replies, rounds = model(build, "qwen35", "target"), [], []
    for env in (UNPACED, {}, {}):
        with _serving(build, path, *LOOKUP, "--gdn-replay", env=env) as running:
            right = running.complete([FIRST_WORD] * 60, 100, **REPEAT)
            wrong = running.complete(EVERY_TOKEN, 100, temperature=100, samplers=["temperature"], seed=1)
            replies.append((right, wrong))
            rounds.append(running.rounds)
    (full_right, full_wrong), (right, wrong), _ = replies
    return bool(
        (right["tokens"], wrong["tokens"]) == (full_right["tokens"], full_wrong["tokens"])
        and right["timings"].get("draft_n_accepted", 0) == full_right["timings"]["draft_n_accepted"]
        and 5 * wrong["timings"].get("draft_n", 0) < full_wrong["timings"].get("draft_n", 0)
        and rounds[1] == rounds[2]
    )


def _ngram_map(build: Build) -> bool:
    """A request has to copy a part of its prompt. It gets the same drafts after another request as on a new server."""
    passage, found = text(200, 1), []
    copy = "root ::= " + " ".join(f"<[{token}]>" for token in passage[20:140])
    flags = ("-c", 1024, "--context-shift", "--spec-type", "ngram-map-k")
    for earlier in ([], [text(700, 2)], [text(100, 3)]):
        with _serving(build, model(build, "llama", "target"), *flags) as running:
            for prompt in earlier:
                running.complete(prompt, 60)
            reply = running.complete([*passage, *passage[:20]], 120, grammar=copy, ignore_eos=False)
            found.append(reply["timings"].get("draft_n_accepted", 0))
            running.complete(text(1000, 4), 60)  # The map also has to follow a context shift.
    return bool(found[0] == found[1] == found[2] > 100)


def _refused_rewind(build: Build) -> bool:
    """The second prompt leaves the first further back than the drafter can go."""
    target, second = model(build, "llama", "target"), [*_PROMPT[:10], 99]
    with _serving(build, target) as plain, _serving(build, target, *drafter(build, "mamba2")) as fast:
        fast.complete(_PROMPT, 10)
        return bool(fast.complete(second, 10)["tokens"] == plain.complete(second, 10)["tokens"])


def _start_up_line(build: Build) -> bool:
    with _serving(build, model(build, "qwen35", "target"), *drafter(build, "mamba2"), "--gdn-replay") as running:
        running.complete(_PROMPT, 1)
        line = r"rollback: target = replay \(window 3, [\d.]+ MiB\), draft = replay \(window 4, [\d.]+ MiB\)"
        with_model = len(re.findall(f"{line} for draft-simple", running.log)) == 1
    with _serving(build, model(build, "qwen35", "target"), "--spec-type", "ngram-mod") as running:
        running.complete(_PROMPT, 1)
        return with_model and "draft = ngram-mod" in running.log


def _context_end(build: Build) -> bool:
    """Every draft is accepted, so the last round ends where the context does. A random model's have to be forced."""
    path, forced = model(build, "qwen35", "target", MTP), ("--spec-draft-n-max", 3, "--spec-synth-rates", "1,1,1")

    def ends(*arguments: object) -> tuple[list[object], bool]:
        with _serving(build, path, "-c", 256, *arguments, env=UNPACED) as running:
            replies = [running.complete([FIRST_WORD] * length, -1, **REPEAT) for length in (180, *range(250, 256))]
            accepted = any(kept for kept, _ in running.rounds)
            return [(len(each["tokens"]), each["stop_type"], each["truncated"]) for each in replies], accepted

    right, _ = ends()
    return all(
        ends(*flags) == (right, True)
        for flags in (
            ["--gdn-replay", "--spec-type", "ngram-mod"],
            [*drafter(build), *forced],
            ["--spec-type", "draft-mtp", *forced],
        )
    )


def _sampled(running: Server, prompts: list[list[int]], **fields: object) -> list[Any]:
    """The tokens of seeded replies that are generated side by side, and the probabilities that they were drawn with."""
    seeded = {"temperature": 1, "seed": 1, "n_probs": 2, "post_sampling_probs": True, "cache_prompt": False}
    found = running.post("/completion", prompt=prompts, n_predict=24, **seeded | {"ignore_eos": True} | fields)
    return [each["completion_probabilities"] for each in (found if len(prompts) > 1 else [found])]


def _drafts_change_nothing(
    build: Build, servers: list[list[object]], prompts: list[list[int]], requests: list[dict[str, object]]
) -> bool:
    """Each server rejects some n-gram drafts, and answers each request as one without drafts does."""
    path = model(build, "qwen35", "target")
    with _serving(build, path, env=SAME_BITS) as plain:
        right = [_sampled(plain, prompts, **fields) for fields in requests]
    for flags in servers:
        with _serving(build, path, *LOOKUP, *flags, env=SAME_BITS | UNPACED) as fast:
            if [_sampled(fast, prompts, **fields) for fields in requests] != right or not fast.rejections:
                return False
    return True


def _sampler_state(build: Build) -> bool:
    """Each failed draft takes the target back to its checkpoint, and the sampler to its copy."""
    return _drafts_change_nothing(build, [["--rs-window", 0]], [EVERY_TOKEN], [*SAMPLERS.values()])


def _backend_seed(build: Build) -> bool:
    """A draft is spread over micro-batches if another slot's has another length, or if it is longer than one.

    The bias makes many drafts for the last prompt right.
    """
    return _drafts_change_nothing(
        build,
        [["-np", 3, "--gdn-replay"], ["-np", 3, "--rs-window", 0], ["-ub", 2, "--rs-window", 0]],
        [EVERY_TOKEN, EVERY_TOKEN[:200], [FIRST_WORD] * 60],
        [{"backend_sampling": True, "samplers": ["temperature"], "logit_bias": [[FIRST_WORD, 5]]}],
    )


def _backend_probs(build: Build) -> bool:
    """The backend runs the first samplers and the host the others. No sampler may be applied twice."""
    requests = [SAMPLERS["xtc"], SAMPLERS["bias"] | SAMPLERS["dry"]]
    return _drafts_change_nothing(
        build, [["--gdn-replay"]], [EVERY_TOKEN], [each | {"backend_sampling": True} for each in requests]
    )


def _head_fresh(build: Build) -> bool:
    """Sampled drafts take part in choosing the text, so nothing of an earlier request may reach the drafter."""
    path = model(build, "qwen35", "target", MTP)
    for flags in (["--spec-type", "draft-mtp"], drafter(build)):
        with _serving(build, path, *flags, "--spec-draft-sampling", "probabilistic", env=UNPACED) as running:
            replies = []
            for seed in range(6):
                replies.append(_sampled(running, [text(2, 9)]))
                running.complete(text(20, seed), 5, temperature=seed % 2, seed=seed)
            if replies != [replies[0]] * 6 or not running.rejections:
                return False
    return True


def mtp_depth(build: Build, *arguments: object, **env: str) -> int:
    """The depth that the server drafts at. With SPY_BACKEND, its arguments take the CPU for that backend."""
    path = model(build, "qwen35", "target", MTP)
    with _serving(build, path, "--spec-type", "draft-mtp", *arguments, env=env) as running:
        running.complete(_PROMPT, 20)
        return max((offered for _, offered in running.rounds), default=0)


CHECKS: dict[str, Callable[[Build], bool]] = {
    "target-window": _target_window,
    "drafter-window": _drafter_window,
    "drafter-checkpoint": _drafter_checkpoint,
    "ngram-window": _ngram_window,
    "replay-default": _replay_default,
    "draft-pace": _draft_pace,
    "ngram-map": _ngram_map,
    "refused-rewind": _refused_rewind,
    "start-up-line": _start_up_line,
    "draft-context-end": _context_end,
    "draft-sampler-state": _sampler_state,
    "draft-backend-seed": _backend_seed,
    "draft-backend-probs": _backend_probs,
    "draft-head-fresh": _head_fresh,
    "mtp-depth": lambda build: (mtp_depth(build, SPY_BACKEND="CUDA"), mtp_depth(build)) == (2, 3),
}
