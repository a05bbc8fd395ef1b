"""Checks of what llama-server chooses on a GPU. An RPC server with the traits of a card stands in for one."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

from llamaroll.build.result import Build
from llamaroll.checks.server.answers import LOOKUP
from llamaroll.checks.server.client import drafter, text
from llamaroll.checks.server.probabilities import distance
from llamaroll.harness import llama_server, rpc
from llamaroll.harness.llama_server import Server
from llamaroll.harness.server_models import MTP, model

NEW_CUDA = {"SPY_BACKEND": "CUDA", "SPY_FAST_FORMATS": "f32 f16 q4_0"}
"""A card whose kernel for a few tokens serves the formats of the test models."""
OTHER_FORMATS = NEW_CUDA | {"SPY_FAST_FORMATS": "q4_K"}
VULKAN = {"SPY_CARD": "no fusion"}
METAL = {"SPY_CARD": "no op, no fusion"}
HEAD = ("--spec-type", "draft-mtp")
_PROMPT = text(30, 1)


@contextmanager
def serving(build: Build, card: Mapping[str, str], target: Path, *arguments: object) -> Iterator[Server]:
    """Runs a server with all layers on the card. `card` has the variables of spy.c."""
    spy = llama_server.spy(build)
    near = {name: value for name, value in card.items() if name != "SPY_CARD"}
    with (
        rpc.Server(build, env=spy | {"SPY_CARD": card.get("SPY_CARD", "")}) as device,
        llama_server.serving(
            build, "-m", target, "-t", 1, "--rpc", device.endpoint, *arguments, env=spy | near
        ) as running,
    ):
        yield running


def mode(build: Build, card: Mapping[str, str], *arguments: object) -> tuple[str, int]:
    """The target's way of taking tokens back, and its window."""
    path = model(build, "qwen35", "target", MTP if HEAD[1] in arguments else None)
    with serving(build, card, path, *arguments) as running:
        found = running.http.get("/props").json()["rollback"]
        return found["mode"], found["window"]


def depth(build: Build, card: Mapping[str, str], *arguments: object, architecture: str = "qwen35") -> int:
    """The longest draft that an MTP head makes for one client."""
    with serving(build, card, model(build, architecture, "target", MTP), *HEAD, *arguments) as running:
        running.complete(_PROMPT, 20)
        return max(offered for _, offered in running.rounds)


def _replay_default(build: Build) -> bool:
    """The more that replay costs on a card, the more a drafter has to save for it to be chosen."""
    return (
        mode(build, NEW_CUDA) == ("replay", 4)
        and mode(build, VULKAN)[0] == mode(build, METAL, *LOOKUP)[0] == "checkpoints"
        and mode(build, VULKAN, *LOOKUP) == ("replay", 16)
        and mode(build, METAL, *drafter(build)) == ("replay", 4)
    )


def _trial(build: Build) -> bool:
    """One card accepts the op, and computes nothing for it."""
    found = []
    for card in ({}, {"SPY_CARD": "idle op"}):
        with serving(build, card, model(build, "qwen35", "target"), "--gdn-replay", *llama_server.EXACT) as running:
            found.append((running.complete(_PROMPT, 20)["tokens"], "gives other results" in running.log))
    return found == [(found[0][0], False), (found[0][0], True)]


def _same_draft_bits(build: Build) -> bool:
    """Drafts turn it on, and then change no probability. A card that rounds otherwise is not trusted."""
    path, found = model(build, "qwen35", "target", MTP, q4_0=True), []
    for card, flags in ((NEW_CUDA, ["--same-bits"]), (NEW_CUDA, HEAD), (NEW_CUDA | {"SPY_CARD": "other bits"}, HEAD)):
        with serving(build, card, path, "-fa", "on", *flags) as running:
            reply = running.complete(text(240, 1), 40, n_probs=3)["completion_probabilities"]
            found.append((running.http.get("/props").json().get("same_draft_bits"), reply))
    (asked, plain), (unasked, drafted), (deaf, rounded) = found
    return (asked, unasked, deaf) == (True, True, False) and plain == drafted != rounded


def _cpu_experts(build: Build) -> bool:
    """Experts that stay on the CPU get our products, whose last bits are not stock's. The card's products stay."""
    path = model(build, "qwen35moe", "target", q4_0=True)

    def gap(*flags: str) -> float:
        found = []
        for arithmetic in ([], ["--no-same-bits"]):
            with serving(build, NEW_CUDA, path, *flags, *arithmetic) as running:
                found += running.complete(_PROMPT, 1, n_probs=3)["completion_probabilities"]
        return distance(*found)

    return gap() == 0 < gap("--cpu-moe") < 0.05


def _depth(build: Build) -> bool:
    found = depth(build, OTHER_FORMATS), depth(build, NEW_CUDA, architecture="qwen35moe"), depth(build, NEW_CUDA)
    return found == (2, 3, 5)


CHECKS: dict[str, Callable[[Build], bool]] = {
    "replay-trial": _trial,
    "replay-default-gpu": _replay_default,
    "same-draft-bits": _same_draft_bits,
    "cpu-experts": _cpu_experts,
    "mtp-depth-formats": _depth,
}
