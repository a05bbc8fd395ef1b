"""What llama-server chooses on a GPU, and its sampling on the host."""

import shutil

import gguf
import numpy as np
import pytest

from llamaroll.checks.server import catalogue, gpus, sampling
from llamaroll.checks.server.answers import LOOKUP
from llamaroll.checks.server.client import text
from llamaroll.checks.server.gpus import HEAD, METAL, NEW_CUDA, OTHER_FORMATS, VULKAN
from llamaroll.harness import llama_server, server_models


@pytest.mark.parametrize("name", [*gpus.CHECKS, *sampling.CHECKS])
def test_the_proofs_hold(server_build, name):
    assert catalogue.verdict(server_build, name) == "exact"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("card", "without", "head", "ngram", "model"),
    [
        (NEW_CUDA, ("replay", 4), ("replay", 5), ("replay", 16), ("replay", 4)),
        (OTHER_FORMATS, ("replay", 4), ("replay", 4), ("replay", 16), ("replay", 4)),
        (VULKAN, ("checkpoints", 0), ("snapshots", 3), ("replay", 16), ("replay", 4)),
        (METAL, ("checkpoints", 0), ("snapshots", 3), ("checkpoints", 0), ("replay", 4)),
    ],
    ids=["CUDA", "CUDA with other formats", "Vulkan", "Metal"],
)
def test_the_mode_for_each_card_and_drafter(server_build, card, without, head, ngram, model):
    drafters = ((), HEAD, LOOKUP, gpus.drafter(server_build))
    assert [gpus.mode(server_build, card, *flags) for flags in drafters] == [without, head, ngram, model]


@pytest.mark.slow
def test_the_users_choices_win_on_a_gpu(server_build):
    assert gpus.mode(server_build, NEW_CUDA, "--no-gdn-replay")[0] == "checkpoints"
    assert gpus.mode(server_build, NEW_CUDA, *LOOKUP, "--rs-window", 2) == ("replay", 2)
    assert gpus.depth(server_build, NEW_CUDA, "--spec-draft-n-max", 4) == 4
    assert gpus.depth(server_build, NEW_CUDA, "-ngl", 2) == gpus.depth(server_build, NEW_CUDA, "--no-gdn-replay") == 3


@pytest.mark.slow
@pytest.mark.parametrize("flags", [("-ngl", 2), ("-nkvo",)], ids=str)
def test_states_on_the_cpu_get_the_cpus_window(server_build, flags):
    assert gpus.mode(server_build, NEW_CUDA, *LOOKUP, *flags) == ("replay", 4)


@pytest.mark.slow
@pytest.mark.parametrize(("flags", "granted"), [(("-bs",), True), (("-ctk", "q8_0", "-ctv", "q8_0"), False)], ids=str)
def test_the_same_draft_bits_with_other_settings(server_build, flags, granted):
    path = server_models.model(server_build, "qwen35", "target", server_models.MTP, q4_0=True)
    with gpus.serving(server_build, NEW_CUDA, path, *HEAD, "-fa", "on", *flags) as running:
        assert running.http.get("/props").json()["same_draft_bits"] is granted


@pytest.mark.parametrize("same_logits", [False, True], ids=["random logits", "many ties"])
def test_a_shortlist_changes_no_token_and_no_probability(server_build, tmp_path, same_logits):
    """So many biases of 0 rule a shortlist out."""
    path = shutil.copy(server_models.model(server_build, "llama", "target", {"vocab_size": 5000}), tmp_path)
    if same_logits:
        [output] = [each.data for each in gguf.GGUFReader(path, "r+").tensors if each.name == "output.weight"]
        output[:] = output[np.arange(5000) % 70]
    grammar = "root ::= [w0-9]+"
    requests = [
        {},
        {"temperature": 0},
        {"top_k": 1},
        {"top_k": 128, "top_p": 1, "min_p": 0},
        {"top_k": 129},
        {"top_k": 5, "presence_penalty": 9, "repeat_last_n": 30},
        {"top_k": 5, "repeat_penalty": 3, "frequency_penalty": 1},
        {"top_k": 5, "presence_penalty": -3},
        {"top_k": 5, "repeat_penalty": 0.2},
        {"top_k": 3, "logit_bias": [[4000, 50], [4500, 49.5], [200, False]]},
        {"dry_multiplier": 2, "dry_allowed_length": 1, "top_k": 2},
        {"xtc_probability": 1, "xtc_threshold": 0.01},
        {"top_n_sigma": 1},
        {"samplers": ["temperature", "top_p", "top_k"]},
        {"mirostat": 2},
        {"grammar": grammar, "top_k": 2, "ignore_eos": False},
    ]
    usual = {"temperature": 1, "seed": 1, "n_probs": 9, "post_sampling_probs": True, "cache_prompt": False}
    with llama_server.serving(server_build, "-m", path, "-t", 1) as running:
        for request in requests:
            biases = request.get("logit_bias", [])
            short, full = (
                running.complete(text(9, 1), 30, **usual | request | {"logit_bias": each})["completion_probabilities"]
                for each in (biases, biases + [[token, 0] for token in range(10, 110)])
            )
            assert short == full, request
