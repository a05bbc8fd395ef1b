"""`reject` and `verify` rule out a text, and the next try follows the model over what is left."""

import itertools
import json
import math
from collections import Counter

import numpy as np
import pydantic
import pytest
from scripted import saying

import llamaroll
from llamaroll.runtime.memory import branches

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


@pytest.mark.parametrize("architecture", ["qwen35", "llama"])
@pytest.mark.parametrize("room", [True, False])
def test_a_try_decodes_only_what_it_shares_with_no_earlier_one(load, decoded, monkeypatch, architecture, room):
    """The tries part at four places, some of them far beyond the window. Without room, only the last try is kept."""
    model, asked = load(architecture, text=True), []
    monkeypatch.setattr(branches, "_COPY_COST", 1e-3)  # A test model's weights are hardly larger than its state.
    monkeypatch.setattr(branches, "_MOST", 64 * room)

    def hook(tokens, logits):
        logits[:], logits[A] = -np.inf, 0
        logits[B] = 0 if len(tokens) - len(PROMPT) in (5, 17, 30, 38) else -np.inf

    (sequence := model.context(length=128, precise=True).sequence()).extend(PROMPT)
    decoded.clear()
    options = {"logits_hook": hook, "max_tokens": 40, "temperature": 1, "seed": 1, "logprobs": 0}
    reply = sequence.generate(verify=lambda text: asked.append(text) or len(asked) == 12, **options)
    assert reply.read() == asked[-1]
    shared = [next(i for i in range(40) if one[i] != other[i]) for one, other in itertools.pairwise(asked)]
    prefixes = {text[:length] for text in asked for length in range(1, 40)}
    assert (sum(decoded), reply.statistics.decoded_again) == (len(prefixes) if room else 12 * 39 - sum(shared), 0)
    (fresh := model.context(length=128, precise=True).sequence()).extend(PROMPT)
    assert reply.logprobs == fresh.score(reply.tokens)
    assert np.array_equal(sequence.logits, fresh.extend(reply.tokens))


def test_a_verified_value_has_the_models_odds_among_those_that_are_left(chatting):
    """The model likes 1 best, and white space as much. Neither may change the odds of 2 against 3."""
    model, seen = chatting(architecture="mamba2"), Counter()
    odds = {model.tokenize(word, start=False)[0]: each for word, each in {"1": 500, "2": 1, "3": 3}.items()}
    schema = {"type": "array", "items": {"enum": [1, 2, 3]}, "minItems": 1, "maxItems": 1}

    def hook(_, logits):
        logits[:], logits[list(odds)] = -30, np.log(list(odds.values()))
        logits[model.tokenize(" \n", start=False)] = np.log(500)

    for seed in range(120):
        asked = []
        options = {"schema": schema, "logits_hook": hook, "temperature": 1, "seed": seed}
        seen[
            model.generate(
                [5], verify=lambda text, asked=asked: asked.append(text) or "1" not in text, **options
            ).read()
        ] += 1
        assert len(asked) <= 2
    assert seen.keys() == {"[2]", "[3]"} and 18 < seen["[2]"] < 43, seen


@pytest.mark.parametrize("temperature", [0, 1])
@pytest.mark.parametrize("space_prefix", [False, True])
def test_other_tokens_for_a_refused_text_use_up_no_tries(chatting, temperature, space_prefix):
    """The model likes every way to spell the first answer better than the second answer."""
    keys = {"tokenizer.ggml.add_space_prefix": space_prefix}
    model, asked = chatting(architecture="mamba2", words=["ab", "abab", "ba", "aba"], **keys), []
    first, second = "ab" * 12, "ab" * 12 + "é"
    bias = {token: -30 for token in range(model.vocabulary_size) if model.detokenize([token]) == "\ufffd"}
    options = {"choices": [first, second], "logit_bias": bias, "temperature": temperature, "seed": 1}
    reply = model.generate([5], verify=lambda text: asked.append(text) or text == second, **options)
    assert (reply.read(), asked) == (second, [first, second])


class NotThirteen(pydantic.BaseModel):
    n: int

    @pydantic.field_validator("n")
    @classmethod
    def is_not_thirteen(cls, n):
        assert n != 13
        return n


def preferring(model, texts):
    """A hook for a model that writes these texts with these odds, after a prompt of one token."""
    paths = {tuple(model.tokenize(text + "<|im_end|>", start=False)): odds for text, odds in texts.items()}

    def hook(tokens, logits):
        shares, count = np.full(len(logits), 1e-12), len(tokens) - 1
        for path, odds in paths.items():
            if path[:count] == tokens[1:]:
                shares[path[count]] += odds
        return np.log(shares)

    return hook


def test_a_validator_rules_out_a_value_and_not_its_first_token(chatting):
    model, seen = chatting(architecture="mamba2"), Counter()
    hook = preferring(model, {'{"n":13}': 90, '{"n":13 }': 50, '{"n":130}': 3, '{"n":14}': 2, '{"n":2}': 1})
    assert model.generate([5], schema=NotThirteen, logits_hook=hook).read_value().n == 130
    for seed in range(120):
        seen[model.generate([5], schema=NotThirteen, logits_hook=hook, temperature=1, seed=seed).read_value().n] += 1
    assert seen.keys() == {130, 14, 2}
    assert sum((seen[n] - expected) ** 2 / expected for n, expected in {130: 60, 14: 40, 2: 20}.items()) < 10, seen


def test_a_repeated_string_gives_way_to_the_next_best(chatting):
    model, schema = chatting(), {"type": "array", "items": {"type": "string"}, "uniqueItems": True}
    hook = preferring(model, {'["Oslo","Oslo"]': 90, '["Oslo","Osaka"]': 3, '["Oslo","Rome"]': 1})
    assert model.generate([5], schema=schema, logits_hook=hook).read_value() == ["Oslo", "Osaka"]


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
