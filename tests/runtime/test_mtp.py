import logging
import re

import numpy as np
import pytest
import support

import llamaroll
from llamaroll.harness import server_models
from llamaroll.native.mtp import ContextWithHead

PROMPT = [*range(10, 40)]
OPTIONS = {"draft": "mtp", "depth": 3, "max_tokens": 30, "logit_bias": {2: -100}}


@pytest.fixture
def model(load, server_build):
    return load("qwen35", text=True, mtp_depth=3, **server_models.MTP)


def sequence_of(context, tokens):
    sequence = context.sequence()
    sequence.extend(tokens)
    return sequence


def test_the_head_changes_no_token(model, load):
    plain = sequence_of(load("qwen35", text=True, **server_models.MTP).context(precise=True), PROMPT)
    root = sequence_of(model.context(sequences=3, precise=True), PROMPT)
    replies = [root.fork().generate(temperature=1, seed=1, **OPTIONS | more) for more in ({}, {"depth": None})]
    llamaroll.Batch(replies).read()
    expected = plain.generate(temperature=1, seed=1, **OPTIONS | {"draft": None}).read()
    assert [each.text for each in replies] == [expected] * 2
    assert replies[0].statistics.drafted > 60


@pytest.mark.parametrize("unified", [False, True])
@pytest.mark.parametrize("origin", ["fork", "file"])
def test_after_any_acceptance_the_head_drafts_what_a_fresh_one_does(model, monkeypatch, tmp_path, origin, unified):
    """A random head is almost never right, so a hook makes the target agree with all but every fifth token."""
    drafts, draft = {}, ContextWithHead.draft

    def noting(self, seq, position, token):
        drafts[position + 1] = draft(self, seq, position, token)
        return drafts[position + 1]

    def agree(tokens, logits):
        start = max(drafts, default=0)
        if len(tokens) % 5 and len(tokens) - start < 3:
            logits[drafts[start][len(tokens) - start]] = np.float32(50)

    context = model.context(sequences=3, precise=True, unified=unified)
    (source := sequence_of(context, PROMPT)).save(tmp_path / "saved")
    sequence = source.fork() if origin == "fork" else context.load(tmp_path / "saved")
    monkeypatch.setattr(ContextWithHead, "draft", noting)
    (reply := sequence.generate(logits_hook=agree, **OPTIONS)).read()
    assert reply.statistics.drafted > reply.statistics.accepted > 10
    for length, drafted in drafts.items():
        with sequence_of(context, sequence.tokens[: length - 1]) as fresh:
            assert drafted == draft(
                context._engine.native, fresh._inner.state().slot.id, length - 1, sequence.tokens[length - 1]
            )


@pytest.mark.parametrize("unified", [False, True])
def test_the_heads_cache_is_about_as_large_as_the_targets(model, caplog, unified):
    """In a unified cache each sequence's length is the whole cache's, so it must not be counted for each of them."""
    model.context(length=256, unified=unified)  # The first context may open another, to ask about the same bits.
    caplog.clear()
    with caplog.at_level(logging.DEBUG, "llamaroll.llama"):
        model.context(sequences=8, length=1024, unified=unified)
    target, head = map(int, re.findall(r": n_ctx += (\d+)", caplog.text))
    assert target == 8 * 1024 and target + 8 * 3 <= head <= target + 8 * 256  # llama.cpp pads each sequence to 256.


def test_a_head_that_is_missing(load):
    with pytest.raises(llamaroll.ArgumentError, match="no MTP head"):
        load("qwen35", mtp_depth=3)
    with pytest.raises(llamaroll.ArgumentError, match="mtp_depth=3"):
        load("qwen35").generate([1], draft="mtp")


@pytest.mark.slow
def test_the_command_drafts_with_the_head(model):
    assert support.report("generate", model.path, "abc", "-n", 9, "--draft", "mtp", "--depth", 2)["statistics"][
        "drafted"
    ]
