"""Checks of llama-server's sampling, and a request for each of its samplers."""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress

import httpx2

from llamaroll.build.result import Build
from llamaroll.checks.server.client import FIRST_WORD, text
from llamaroll.harness import llama_server
from llamaroll.harness.server_models import model

_GRAMMAR: dict[str, object] = {"grammar": "root ::= [A-Z] [a-z] [!-9]+ root", "ignore_eos": False}
SAMPLERS: dict[str, dict[str, object]] = {
    "usual": {},
    "temperature": {"samplers": ["temperature"]},
    "dynamic-temperature": {"dynatemp_range": 0.5},
    "top-k": {"top_k": 5, "top_p": 1, "min_p": 0},
    "top-p": {"top_k": 0, "top_p": 0.6, "min_p": 0},
    "min-p": {"top_k": 0, "top_p": 1, "min_p": 0.3},
    "typical": {"typical_p": 0.6},
    "top-n-sigma": {"top_n_sigma": 1},
    "infill": {"samplers": ["top_k", "infill", "temperature"], "top_k": 3},
    "bias": {"logit_bias": [[FIRST_WORD, 3], [FIRST_WORD + 1, False]]},
    "penalties": {"repeat_penalty": 1.3, "presence_penalty": 0.5, "frequency_penalty": 0.5, "repeat_last_n": 16},
    "dry": {"dry_multiplier": 2, "dry_allowed_length": 1, "dry_penalty_last_n": 64},
    "xtc": {"xtc_probability": 0.5, "xtc_threshold": 0.02},
    "mirostat": {"mirostat": 1},
    "mirostat-2": {"mirostat": 2},
    "adaptive-p": {"samplers": ["min_p", "adaptive_p"], "adaptive_target": 0.3},
    "grammar": _GRAMMAR,
    "lazy-grammar": _GRAMMAR | {"grammar_lazy": True, "grammar_triggers": [{"type": 2, "value": "[A-Z]"}]},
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


def _serving(build: Build) -> AbstractContextManager[llama_server.Server]:
    return llama_server.serving(build, "-m", model(build, "llama", "target"), "-t", 1, "-np", 3, "--context-shift")


def _beside_backend(build: Build) -> bool:
    """A request that is sampled on the host gets its probabilities while another slot samples on the backend."""
    endless = {"prompt": text(9, 1), "ignore_eos": True, "backend_sampling": True, "stream": True}
    with _serving(build) as running, running.stream("/completion", **endless, id_slot=0) as lines:
        next(lines)
        reply = running.complete(text(9, 2), 5, n_probs=2, id_slot=1)
        return [len(each["top_logprobs"]) for each in reply["completion_probabilities"]] == [2] * 5


def _backend_completions(build: Build) -> bool:
    """Each of several completions is drawn with its own seed, from its first token on."""
    prompt, fields = text(9, 1), {"backend_sampling": True, "samplers": ["temperature"], "temperature": 1}
    with _serving(build) as running:
        alone = [running.complete(prompt, 5, seed=seed, **fields)["tokens"] for seed in (1, 2, 3)]
        return [each["tokens"] for each in running.complete(prompt, 5, seed=1, n_cmpl=3, **fields)] == alone


def _infill_grammar(build: Build) -> bool:
    """No token is likely enough for the infill sampler, which then makes up an end that the grammar forbids."""
    body = {"prompt": text(9, 1), "n_predict": 5, "samplers": ["infill"], "seed": 1} | _GRAMMAR
    with _serving(build) as running, suppress(httpx2.TransportError):
        return running.http.post("/completion", json=body).status_code in (200, 400)
    return False


def _backend_dynatemp(build: Build) -> bool:
    fields = {"temperature": 1, "dynatemp_range": 0.9, "top_p": 0.5}
    with _serving(build) as running:
        host, backend = (
            running.complete(text(9, 1), 40, seed=1, backend_sampling=on, **fields) for on in (False, True)
        )
        return bool(host["tokens"] == backend["tokens"])


CHECKS: dict[str, Callable[[Build], bool]] = {
    "sampling-shortlist": _shortlist,
    "probs-beside-backend": _beside_backend,
    "backend-completions": _backend_completions,
    "backend-dynatemp": _backend_dynatemp,
    "infill-grammar": _infill_grammar,
}
