"""Checks of llama-server's sampling on the host."""

import re
from collections.abc import Callable

from llamaroll.build.result import Build
from llamaroll.checks.server.client import text
from llamaroll.harness import llama_server
from llamaroll.harness.server_models import model

_VOCABULARY = 5000


def _shortlist(build: Build) -> bool:
    """The usual samplers see few of the candidates, and choose what they would have chosen from all."""
    path, replies, most = model(build, "llama", "target", {"vocab_size": _VOCABULARY}), [], []
    usual = {"temperature": 1, "seed": 1, "n_probs": 40, "post_sampling_probs": True, "presence_penalty": 1.5}
    # A bias of 0 changes nothing, but so many of them rule a shortlist out.
    for biases in ([], [[token, 0] for token in range(10, 110)]):
        with llama_server.serving(
            build, "-m", path, "-t", 1, env=llama_server.spy(build) | {"SPY_SAMPLER": "1"}
        ) as running:
            replies.append(running.complete(text(9, 1), 50, logit_bias=biases, **usual)["completion_probabilities"])
            most.append(max(map(int, re.findall(r"spy: (\d+) candidates", running.log))))
    return replies[0] == replies[1] and 4 * most[0] < most[1] == _VOCABULARY


CHECKS: dict[str, Callable[[Build], bool]] = {"sampling-shortlist": _shortlist}
