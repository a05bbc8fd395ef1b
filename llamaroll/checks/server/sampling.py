"""Checks of llama-server's sampling on the host."""

import re
from collections.abc import Callable

from llamaroll.build.result import Build
from llamaroll.checks.server.client import FIRST_WORD, text
from llamaroll.harness import llama_server
from llamaroll.harness.server_models import model

SAMPLERS: dict[str, dict[str, object]] = {
    "usual": {},
    "temperature": {"samplers": ["temperature"]},
    "dynamic-temperature": {"dynatemp_range": 0.5},
    "top-k": {"top_k": 5, "top_p": 1, "min_p": 0},
    "top-p": {"top_k": 0, "top_p": 0.6, "min_p": 0},
    "min-p": {"top_k": 0, "top_p": 1, "min_p": 0.3},
    "typical": {"typical_p": 0.6},
    "top-n-sigma": {"top_n_sigma": 1},
    "infill": {"samplers": ["top_k", "infill", "temperature"]},
    "bias": {"logit_bias": [[FIRST_WORD, 3], [FIRST_WORD + 1, False]]},
    "penalties": {"repeat_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5, "repeat_last_n": 16},
    "dry": {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_penalty_last_n": 64},
    "xtc": {"xtc_probability": 0.5, "xtc_threshold": 0.02},
    "mirostat": {"mirostat": 1},
    "mirostat-2": {"mirostat": 2},
    "adaptive-p": {"samplers": ["min_p", "adaptive_p"], "adaptive_target": 0.3},
    "grammar": {"grammar": "root ::= [a-m] [n-z] [A-Z0-9]+ root", "ignore_eos": False},
    "lazy-grammar": {
        "grammar": "root ::= [A-Z] [g-z] [!-/]+ root",
        "ignore_eos": False,
        "grammar_lazy": True,
        "grammar_triggers": [{"type": 2, "value": "[A-Z]"}],
    },
    "reasoning-budget": {
        "reasoning_budget_tokens": 3,
        "reasoning_budget_start_tag": "<s>",
        "reasoning_budget_end_tag": "<unk>",
        "reasoning_budget_message": "enough",
        "logit_bias": [[1, 4]],
    },
}
"""The fields of a request for each sampler that llama-server has, set so that it changes a tiny model's text."""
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
