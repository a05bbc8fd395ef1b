"""`reject` and `verify` rule out a text, and the next try follows the model over what is left."""

import itertools
import json
import math
from collections import Counter

import numpy as np
import pytest
from scripted import saying

import llamaroll

DIGIT = {"properties": {"n": {"type": "integer", "minimum": 1, "maximum": 9}}, "required": ["n"], "type": "object"}
PROMPT = [*range(10, 40)]
A, B, C = 69, 70, 71
ABC = dict.fromkeys(set(range(128)) - {A, B, C}, -math.inf)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1, "seed": 1}, {"temperature": 1, "seed": 2, "top_k": 3}])
@pytest.mark.parametrize("option", ["reject", "verify"])
def test_the_one_good_answer_is_found_although_the_model_dislikes_it(chatting, sampling, option):
    model, asked = chatting(), []
    sevens = [token for token in range(model.vocabulary_size) if model.detokenize([token]) == "7"]
    bias = dict.fromkeys(sevens, -8) | dict.fromkeys(model.tokenize(" \n", start=False), -1)

    def verify(text):
        asked.append(text)
        return json.loads(text)["n"] == 7

    judge = verify if option == "verify" else lambda text: len(text) if text[-1] == "}" and not verify(text) else 0
    reply = model.generate("Hi", schema=DIGIT, logit_bias=bias, **sampling, **{option: judge})
    assert (reply.read_value(), len(set(asked))) == ({"n": 7}, len(asked))


@pytest.mark.parametrize("sampling", [{"temperature": 1}, {"temperature": 2, "top_k": 2}])
def test_the_accepted_text_has_the_models_distribution_over_the_good_ones(load, sampling):
    """Ruling out a token, or only drawing again at the last one, would favour the good texts near the bad ones."""
    odds = {A: [0.7, 0.2, 0.1], B: [0.1, 0.3, 0.6], C: [0.5, 0.1, 0.4], PROMPT[-1]: [0.6, 0.3, 0.1]}
    good, model = {"ab", "bb", "bc", "ca", "cc"}, load("mamba2", text=True)

    def hook(tokens, logits):
        logits[:], logits[A : C + 1] = -np.inf, np.log(odds[tokens[-1]])

    def chance(before, letter):
        weights = np.array(odds[before]) ** (1 / sampling["temperature"])
        weights[weights.argsort()[: -sampling.get("top_k", 3)]] = 0
        return weights["abc".index(letter)] / weights.sum()

    (sequence := model.context(length=64).sequence()).extend(PROMPT)
    seen = Counter()
    for seed in range(400):
        sequence.move_to(PROMPT)
        seen[
            sequence.generate(logits_hook=hook, verify=good.__contains__, max_tokens=2, seed=seed, **sampling).read()
        ] += 1
    expected = {text: chance(PROMPT[-1], text[0]) * chance(A + "abc".index(text[0]), text[1]) for text in good}
    assert seen.keys() == {text for text in good if expected[text]}
    assert sum((seen[text] - (n := 400 * expected[text] / sum(expected.values()))) ** 2 / n for text in seen) < 15


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots"])
@pytest.mark.parametrize("temperature", [0, 1])
def test_each_text_is_tried_once_with_or_without_drafts(load, architecture, temperature):
    model, orders = load(architecture, text=True), []
    for drafts in ({}, {"draft": llamaroll.PromptLookup(shortest=1), "depth": 2}):
        orders.append(asked := [])
        options = {"logit_bias": ABC, "max_tokens": 3, "temperature": temperature, "seed": 1} | drafts
        reply = model.generate([*PROMPT, A, B, C], verify=lambda text, asked=asked: bool(asked.append(text)), **options)
        assert (reply.read(), reply.finish) == ("", "rejected")
        assert sorted(asked) == ["".join(each) for each in itertools.product("abc", repeat=3)]
    assert orders[0] == orders[1]


def test_a_try_decodes_only_what_it_does_not_share_with_the_last(load, decoded):
    """The tries part at four places, some of them far beyond the window."""
    model, asked = load("qwen35", text=True), []

    def hook(tokens, logits):
        logits[:], logits[A] = -np.inf, 0
        logits[B] = 0 if len(tokens) - len(PROMPT) in (5, 17, 30, 38) else -np.inf

    (sequence := model.context(length=128).sequence()).extend(PROMPT)
    decoded.clear()
    options = {"logits_hook": hook, "max_tokens": 40, "temperature": 1, "seed": 1, "logprobs": 0}
    reply = sequence.generate(verify=lambda text: asked.append(text) or len(asked) == 12, **options)
    assert reply.read() == asked[-1]
    shared = [next(i for i in range(40) if one[i] != other[i]) for one, other in itertools.pairwise(asked)]
    assert (sum(decoded), reply.statistics.decoded_again) == (12 * 39 - sum(shared), 0)
    assert reply.logprobs == model.score(PROMPT, [reply.tokens])[0] or not model.context().same_bits


def test_a_reject_that_never_objects_changes_nothing(load):
    model, options = load("qwen35", text=True), {"temperature": 1, "seed": 1, "top_p": 0.9, "max_tokens": 30}
    assert model.generate(PROMPT, reject=lambda _: 0, **options).read() == model.generate(PROMPT, **options).read()


def test_a_verifier_gets_a_chats_answer(chatting):
    model, asked = chatting(), []
    script = saying(model, "Hm.\n</think>\n\nyes", firmly=False)["logits_hook"]

    def hook(tokens, logits):
        script(tokens, logits)
        logits[model.tokenize("n", start=False)] += 990 * (model.detokenize(tokens[-2:]) == "\n\n")

    chat = llamaroll.Conversation(model.context())
    reply = chat.reply(
        "Hi", choices=["yes", "no"], logits_hook=hook, verify=lambda text: asked.append(text) or text == "no"
    )
    assert (reply.read(), reply.reasoning, asked, chat.messages[-1]["content"]) == ("no", "Hm.", ["yes", "no"], "no")


def test_a_verifier_that_raises_is_asked_again_and_none_is_no_verdict(load):
    verdicts = iter([None, True])
    reply = load("qwen35", text=True).generate(PROMPT, logit_bias=ABC, max_tokens=3, verify=lambda _: next(verdicts))
    with pytest.raises(llamaroll.ArgumentError, match="returned None"):
        reply.read()
    assert (len(reply.read()), reply.finish) == (3, "max_tokens")
