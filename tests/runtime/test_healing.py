"""A text prompt may end inside a word."""

import math
from collections import Counter

import pytest
from scripted import TOOLS

import llamaroll

WORDS = ["py", "pl", "plo", "plot", "pyplot", "\u2581y", "\u2581ye", "\u2581yes"]


@pytest.fixture
def model(chatting):
    return chatting(words=WORDS)


def token(model, word):
    [found] = model.tokenize(word, start=False)
    return found


def only(model, *words):
    return dict.fromkeys(set(range(model.vocabulary_size)) - {token(model, word) for word in words}, -math.inf)


def test_a_reply_finishes_the_last_word_of_a_text_and_not_of_tokens(model):
    pyplot = token(model, "pyplot")
    options = {"logit_bias": {pyplot: 100}, "max_tokens": 2, "logprobs": 0}
    reply = model.generate("import pyp", **options)
    assert (reply.read(), reply.tokens, reply.statistics.tokens) == ("lotpyplot", [pyplot] * 2, 2)
    assert [each.token for each in reply.logprobs] == reply.tokens
    assert model.generate(model.tokenize("import pyp"), **options).read() == "pyplotpyplot"


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots", "llama"])
def test_a_whole_word_gives_the_plain_reply_and_is_decoded_once(chatting, architecture, decoded):
    model = chatting(architecture=architecture, words=WORDS)
    options = {"logit_bias": only(model, *"abc"), "max_tokens": 5, "logprobs": 0}
    (reply := model.generate("import pyp", **options)).read()
    assert sum(decoded) == len(model.tokenize("import pyp")) + 4
    plain = model.generate(model.tokenize("import pyp"), **options)
    assert (reply.text, reply.tokens, reply.finish) == (plain.read(), plain.tokens, "max_tokens")
    assert [each.logprob for each in reply.logprobs] == pytest.approx(
        [each.logprob for each in plain.logprobs], abs=1e-2
    )


def test_the_first_token_has_the_models_odds_among_texts_that_begin_with_the_prompt(model):
    ways = {"lot": ["pyplot"], "l": ["py", "pl"], "lo": ["py", "plo"], "a": ["py", "p", "a"]}
    tokens = [[token(model, word) for word in words] for words in ways.values()]
    odds = [sum(each.logprob for each in way) for way in model.score(model.tokenize("a."), tokens)]
    # The bias makes the four ways equally likely, and leaves the others no chance.
    bias = only(model, "pyplot", "pl", "plo", "a") | {way[-1]: -each for way, each in zip(tokens, odds, strict=True)}
    seen = Counter()
    for seed in range(160):
        (reply := model.generate("a.pyp", logit_bias=bias, temperature=1, seed=seed, max_tokens=1)).read()
        seen[reply.text] += 1
    assert all(22 < seen[text] < 58 for text in ways), seen


def test_a_ban_can_take_the_finished_word_back(model):
    bias = {token(model, "pyplot"): 100, token(model, "x"): 90}
    texts = [model.generate("import pyp", logit_bias=bias, ban=ban, max_tokens=1).read() for ban in ("z", "lot")]
    assert texts == ["lot", "x"]


@pytest.mark.parametrize(
    ("form", "text"), [({"choices": ["yes", "no"]}, "yes"), ({"regex": "[4]2"}, "42"), ({"schema": {"const": 7}}, "7")]
)
def test_a_form_begins_after_the_prompts_last_space(model, form, text):
    reply = model.generate("Answer: ", logit_bias={(yes := token(model, " yes")): 100}, **form)
    assert (reply.read(), reply.tokens == [yes]) == (text, text == "yes")


def test_a_resumed_reply_finishes_its_word(model):
    chat = llamaroll.Conversation(model.context(), ["Hi", {"role": "assistant", "content": "import pyp"}])
    assert chat.resume(logit_bias={token(model, "pyplot"): 100}, max_tokens=1).read() == "lot"
    assert chat.messages[-1]["content"] == "import pyplot"


def test_a_grammar_begins_after_the_prompt_and_may_finish_its_word(model):
    grammar = '# The root.\nroot ::= "lot" | "(" root ")" | "root" [root]'
    reply = model.generate("import pyp", grammar=grammar, logit_bias={(pyplot := token(model, "pyplot")): 100})
    assert (reply.read(), reply.tokens) == ("lot", [pyplot])
    bias = {token(model, "r"): 100, token(model, "t"): 50, pyplot: -100}
    assert model.generate("import pyp", grammar=grammar, logit_bias=bias).read() == "rootr"


def test_a_resumed_reply_with_tools_finishes_its_word(model):
    messages = ["Hi", {"role": "assistant", "content": "import pyp"}]
    assert model.chat(messages, tools=TOOLS, logit_bias={token(model, "pyplot"): 100}, max_tokens=1).read() == "lot"


def test_a_hook_sees_the_whole_prompt(model):
    seen = []
    model.generate("import pyp", logits_hook=lambda tokens, _: seen.append(list(tokens)), max_tokens=1).read()
    assert seen == [model.tokenize("import pyp")]


def test_a_prompt_that_fills_the_context_gets_no_further(chatting):
    model = chatting(words=WORDS, context_length=256)
    reply = model.generate("a" * (256 - len(model.tokenize("pyp"))) + "pyp", logit_bias=only(model, "x"))
    assert (reply.read(), reply.tokens, reply.finish) == ("", [], "full")
