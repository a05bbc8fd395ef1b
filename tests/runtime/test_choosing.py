"""The options that change which token is chosen, and log-probabilities."""

import json
import re
import shutil
from collections import Counter
from unittest.mock import Mock

import numpy as np
import pytest

import llamaroll
from llamaroll.build.result import Build
from llamaroll.native import common_build

PROMPT = [*range(10, 40)]
SCHEMA = {
    "type": "object",
    "properties": {
        "name": {"type": "string", "minLength": 1, "maxLength": 8},
        "age": {"type": "integer", "minimum": 0, "maximum": 120},
        "pets": {"type": "array", "items": {"enum": ["cat", "dog"]}, "maxItems": 2},
    },
    "required": ["name", "age", "pets"],
    "additionalProperties": False,
}


def assert_fits(text):
    found = json.loads(text)
    assert list(found) == ["name", "age", "pets"]
    assert 1 <= len(found["name"]) <= 8
    assert found["age"] in range(121)
    assert len(found["pets"]) <= 2
    assert set(found["pets"]) <= {"cat", "dog"}


def generate(model, **options):
    sequence = model.context(length=512, precise=True).sequence()
    sequence.extend(PROMPT)
    reply = sequence.generate(**{"max_tokens": 40} | options)
    reply.read()
    return reply


def knowing(reply):
    """Returns a drafter that knows the reply, and gets every fifth token wrong."""
    guesses = [token if i % 5 else 7 for i, token in enumerate(PROMPT + reply.tokens)]
    return Mock(spec=["draft"], draft=lambda tokens, count: guesses[len(tokens) :][:count])


def log_softmax(logits):
    return logits - np.logaddexp.reduce(logits.astype(np.float64))


def test_penalties_follow_their_formula(load):
    model, seen = load("qwen35"), []
    options = {"repeat_penalty": 1.3, "frequency_penalty": 0.2, "presence_penalty": 0.1, "penalty_window": 35}
    reply = generate(model, logits_hook=lambda _, logits: seen.append(logits.copy()), **options)
    expected = model.context(precise=True).sequence().extend(tokens := PROMPT + reply.tokens[:-1])
    for token, count in Counter(tokens[-35:]).items():
        expected[token] = expected[token] * (1.3 if expected[token] <= 0 else 1 / 1.3) - 0.2 * count - 0.1
    assert seen[-1] == pytest.approx(expected, abs=1e-3)
    drafted = generate(model, draft=knowing(reply), depth=4, **options)
    assert (drafted.tokens, drafted.statistics.accepted > 20) == (reply.tokens, True)


def test_a_bias_forces_or_forbids_a_token(load):
    model = load("qwen35")
    usual = set(generate(model).tokens)
    assert not usual & set(generate(model, logit_bias=dict.fromkeys(usual, -np.inf)).tokens)
    assert set(generate(model, logit_bias={9: 100}, temperature=1).tokens) == {9}


def test_a_hook_may_decode_in_the_same_context(load):
    model = load("qwen35")
    plain, context = generate(model), model.context(sequences=2, precise=True)
    sequence, other = context.sequence(), context.sequence()
    sequence.extend(PROMPT)

    def hook(tokens, logits):
        other.score([1, 2, 3, 4, 5]) if len(other) else other.extend([1])

    reply = sequence.generate(max_tokens=40, logits_hook=hook, draft=knowing(plain), depth=3)
    reply.read()
    assert reply.tokens == plain.tokens
    with pytest.raises(llamaroll.ConcurrentUseError, match="callback"):
        sequence.generate(logits_hook=lambda *_: sequence.extend([1])).read()


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots", "deepseek4", "deepseek4:snapshots"])
def test_scores_are_the_logprobs_of_generating_and_leave_the_sequence_alone(load, architecture):
    model = load(architecture)
    reply = generate(model, max_tokens=150, temperature=2, top_k=5, seed=1, logprobs=3)
    sequence = model.context(precise=True).sequence()
    sequence.extend(PROMPT[:-1])
    before = log_softmax(sequence.extend(PROMPT[-1:]))  # a single token gets no checkpoint
    scores = sequence.score(reply.tokens, top=3)
    assert [each.token for each in scores] == [each.token for each in reply.logprobs] == reply.tokens
    assert [each.logprob for each in scores] == pytest.approx([each.logprob for each in reply.logprobs], abs=1e-3)
    assert list(scores[0].top) == np.argsort(-before)[:3].tolist()
    assert list(scores[0].top.values()) == pytest.approx(np.sort(-before)[:3] * -1, abs=1e-5)
    assert (sequence.tokens, sequence.rewind(0).decoded, sequence.score([])) == (PROMPT, 0, [])
    after = log_softmax(sequence.extend(reply.tokens[:-1]))
    assert after[reply.tokens[-1]] == pytest.approx(scores[-1].logprob, abs=1e-3)


def test_a_schema_holds_with_and_without_drafts(chatting):
    model = chatting()
    for seed in range(10):
        options = {"schema": SCHEMA, "temperature": 1, "seed": seed, "max_tokens": 400}
        plain = generate(model, **options)
        assert plain.finish == "end"
        assert_fits(plain.text)
        drafted = generate(model, draft=knowing(plain), depth=4, **options)
        assert (drafted.text, drafted.statistics.accepted > 10) == (plain.text, True)


def test_a_grammar(chatting):
    reply = generate(chatting(), grammar='root ::= "é" [a-c]{5} "<|sep|>"', temperature=1, seed=1)
    assert re.fullmatch(r"é[a-c]{5}<\|sep\|>", reply.text)


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"schema": {"properties": {"age": {"type": "years"}}}}, "schema .*properties/age"),
        ({"schema": {"$ref": "#/nowhere"}}, "schema .*nowhere"),
        ({"schema": "{}"}, "schema is a str"),
        ({"schema": {"enum": {1}}}, "schema cannot be written"),
        ({"grammar": "root ::= ("}, "grammar is not"),
        ({"grammar": 'start ::= "a"'}, "grammar is not"),
        ({"grammar": 'root ::= "a"', "schema": {}}, "only one"),
        ({"grammar": 'root ::= "a"', "logit_bias": dict.fromkeys(range(1, 360), -np.inf)}, "every token"),
        ({"logit_bias": {"5": 1}}, "logit_bias"),
        ({"logit_bias": {5: np.inf}}, "logit_bias"),
        ({"logit_bias": {5000: 1}}, "outside the vocabulary"),
        ({"repeat_penalty": 0}, "repeat_penalty"),
        ({"logprobs": True}, "logprobs"),
        ({"logits_hook": lambda _, logits: logits[:3]}, "logits_hook"),
        ({"logits_hook": lambda _, logits: logits * np.nan}, "logits_hook"),
    ],
)
def test_a_bad_option_is_named_and_changes_nothing(chatting, options, words):
    sequence = chatting().context(length=64).sequence()
    sequence.extend(PROMPT)
    with pytest.raises(llamaroll.ArgumentError, match=words):
        sequence.generate(**options).read()
    assert sequence.tokens == PROMPT


@pytest.mark.slow
def test_libllama_common_is_compiled_only_if_no_build_of_the_same_tree_has_it(
    patched, stock, server_build, monkeypatch, tmp_path
):
    # The cache may serve `patched` with a build that has more than libllama.
    extras = shutil.ignore_patterns("libllama-common*", "bin", "python")
    bare = Build.at(shutil.copytree(patched.folder, tmp_path / "bare", symlinks=True, ignore=extras))
    monkeypatch.setattr(common_build, "compile_", compile_ := Mock(return_value=server_build))
    monkeypatch.setattr(common_build.builder, "cached", lambda: [stock, server_build])
    assert common_build.prepare(bare)[0].parent == server_build.lib_dir
    compile_.assert_not_called()
    monkeypatch.setattr(common_build.builder, "cached", lambda: [stock])
    common_build.prepare(bare)
    assert compile_.call_args.args[1].programs == ("llama-common",)


@pytest.mark.slow
@pytest.mark.parametrize("drafts", [False, True])
def test_constrained_replies_of_the_talking_hybrid(library, server_build, talking, drafts):
    with llamaroll.load(talking("talking-hybrid", quantized=True), threads=1) as model:
        example = json.dumps({"name": "Ann", "age": 31, "pets": ["cat", "dog"]})
        chat = llamaroll.Conversation(model.context(), [f"Invent a person like {example}."])
        options, accepted = {"draft": llamaroll.PromptLookup(), "depth": 3} if drafts else {}, 0
        for seed in range(100):
            reply = (chat.regenerate if seed else chat.reply)(schema=SCHEMA, temperature=0.8, seed=seed, **options)
            assert_fits(reply.read())
            accepted += reply.statistics.accepted
        assert bool(accepted) == drafts
