"""Many continuations of one prompt, in one call."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

import llamaroll
from llamaroll.models.architectures import KEYS
from llamaroll.runtime.generate import scoring

PROMPT = [5 + (i * i + 3 * i) % 120 for i in range(70)]
rng = random.Random(1)
MANY = [rng.choices([7, 8, 9], k=rng.randint(0, 7)) for _ in range(60)] + [[7, 8, *PROMPT * 2]]


def one_by_one(model, prompt, continuations, top=0):
    context = model.context(length=512)
    (sequence := context.sequence()).extend(prompt)
    return [sequence.score(each, top=top) for each in continuations], context.same_bits


@pytest.mark.parametrize(
    ("architecture", "walkers"),
    [
        *(("qwen35", count) for count in (1, 3)),
        ("llama", 3),
        *(pytest.param(each, 31, marks=[pytest.mark.slow] * (each not in ("qwen35", "rwkv7"))) for each in KEYS),
    ],
)
def test_scores_equal_those_one_by_one_and_no_prefix_is_decoded_twice(
    load, decoded, monkeypatch, architecture, walkers
):
    monkeypatch.setattr(scoring, "_MOST_WALKERS", walkers)
    model = load(architecture)
    found = model.score(PROMPT, MANY, top=2)
    prefixes = {tuple(each[:length]) for each in MANY for length in range(1, len(each))}
    assert sum(decoded) == len(PROMPT) + len(prefixes)
    assert len(decoded) < len(prefixes) / (2 if walkers > 3 else 1)
    expected, same_bits = one_by_one(model, PROMPT, MANY, top=2)
    assert [[each.token for each in row] for row in found] == MANY
    flat = [[each.logprob for row in rows for each in row] for rows in (found, expected)]
    assert found == expected if same_bits else flat[0] == pytest.approx(flat[1], abs=0.05)


def test_the_next_prompt_reuses_the_last_and_an_error_spoils_nothing(load, decoded, monkeypatch):
    model = load("qwen35")
    model.score(PROMPT, [[1, 2]])
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(scoring._Node, "read", lambda node, *_: 1 / (node.depth < 72))
        model.score(PROMPT, MANY)
    decoded.clear()
    found = model.score([*PROMPT, 3, 4], [[1, 2], [2, 1]])
    assert sum(decoded) == 4
    expected, _ = one_by_one(model, [*PROMPT, 3, 4], [[1, 2], [2, 1]])
    assert found[1][1].logprob == pytest.approx(expected[1][1].logprob, abs=1e-2)


@pytest.mark.parametrize("prompt", ["Answer: ", "a b " * 100 + "Answer: "], ids=["short", "long"])
def test_texts_are_tokenized_with_the_prompt_and_scored_from_one_place(chatting, prompt):
    model = chatting(words=["\u2581y", "\u2581ye", "\u2581yes"])
    found = model.score(prompt, ["yes", "no"])
    assert [[model.detokenize([each.token]) for each in row] for row in found] == [[" yes"], [" ", "n", "o"]]
    assert found == model.score(model.tokenize(prompt[:-1]), [[each.token for each in row] for row in found])


def test_threads_take_turns(load):
    model = load("qwen35")
    prompts = [PROMPT[i:] for i in range(4)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(lambda prompt: model.score(prompt, MANY[:5])[1][0].logprob, prompts))
    assert found == pytest.approx([one_by_one(model, each, MANY[1:2])[0][0][0].logprob for each in prompts], abs=1e-2)


@pytest.mark.parametrize(
    ("prompt", "continuations", "error"),
    [
        ([], [[1]], llamaroll.ArgumentError),
        ([1], "text", llamaroll.ArgumentError),
        ([1], ["text"], llamaroll.ArgumentError),
        ([1], [1, 2], llamaroll.TokenError),
        ([1], [[128]], llamaroll.TokenError),
        ([1], [[1] * 100_000], llamaroll.ContextFullError),
    ],
)
def test_misuse_is_refused(load, prompt, continuations, error):
    with pytest.raises(error):
        load("qwen35").score(prompt, continuations)


def test_a_closed_model_scores_nothing(load):
    (model := load("qwen35")).score([1], [[2, 3]])
    assert model.score([1], []) == []
    model.close()
    with pytest.raises(llamaroll.ClosedError):
        model.score([1], [[2, 3]])
