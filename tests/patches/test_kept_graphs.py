"""A context keeps a graph for each small shape of batch. That must change nothing but the time."""

import random

import numpy as np
import pytest

from llamaroll.checks.server.answers import EVERY_TOKEN, LOOKUP, UNPACED
from llamaroll.harness import llama_server, server_models
from llamaroll.native.context import Context, Settings


def rounds(model, replay):
    """Sequences come and go, with drafts of any width, and now and then a long prompt that enlarges no buffer."""
    chance, found = random.Random(1), []
    with Context(model, Settings(window=7, replay=replay, sequences=3, length=1024, ubatch=128)) as context:
        for step in range(120):
            width = 100 if step % 50 == 49 else chance.randint(1, 4)
            active = sorted(chance.sample(range(3), chance.choice([1, 1, 1, 2])))
            logits = context.decode({seq: chance.choices(range(model.vocabulary), k=width) for seq in active})
            found += logits.values()
            if width < 100:
                context.truncate(active[0], length=context.length(active[0]) - chance.randrange(width))
        return np.concatenate(found), context.graphs_reused


@pytest.mark.parametrize(
    ("name", "replay"), [("qwen35", True), ("qwen35", False), ("nemotron_h", True), ("llama", False)]
)
def test_a_kept_graph_gives_the_bits_of_a_new_one(open_model, monkeypatch, name, replay):
    model = open_model(name)
    kept, reused = rounds(model, replay)
    monkeypatch.setenv("LLAMA_GRAPH_REUSE_DISABLE", "1")
    new, none = rounds(model, replay)
    assert np.array_equal(kept, new)
    assert (reused > 40, none) == (True, 0)


@pytest.mark.parametrize("name", ["qwen35", "llama"])
def test_samplers_on_the_device_choose_the_same_tokens_in_kept_graphs(server_build, name):
    """One request has three prompts for two slots, so that they come and go at the same rounds in every run."""
    path, found = server_models.model(server_build, name, "target"), []
    flags = ("-m", path, "-t", 1, "-np", 2, "-bs", *LOOKUP, "--spec-ngram-simple-size-m", 6, "--gdn-replay")
    prompts = [EVERY_TOKEN[start:] for start in (0, 30, 70)]
    for env in ({}, {"LLAMA_GRAPH_REUSE_DISABLE": "1"}):
        with llama_server.serving(server_build, *flags, env=env | UNPACED) as running:
            found.append([each["tokens"] for each in running.complete(prompts, 60, seed=1, temperature=0.5, top_k=3)])
            assert len({offered for _, offered in running.rounds}) > 1
    assert found[0] == found[1]
