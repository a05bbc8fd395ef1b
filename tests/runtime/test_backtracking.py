import re

import numpy as np
import pytest

import llamaroll
from llamaroll.checks.oracle.reference import distance

PROMPT = [*range(10, 40)]
FEW = {"logit_bias": dict.fromkeys(range(69, 73), 50) | {2: -np.inf}, "temperature": 3, "max_tokens": 80}
"""The text is made of the letters a to d."""


def generate(model, **options):
    """Checks that the pieces make up the text, and that the sequence is left exact."""
    sequence = model.context(length=256, precise=True).sequence()
    sequence.extend(PROMPT)
    reply = sequence.generate(logprobs=0, **options)
    assert "".join(reply) == reply.text
    assert sequence.tokens == PROMPT + reply.tokens == PROMPT + [each.token for each in reply.logprobs]
    assert distance(sequence.logits, model.context(length=256, precise=True).sequence().extend(sequence.tokens)) < 1e-4
    return reply


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots"])
@pytest.mark.parametrize("seed", range(3))
def test_a_banned_phrase_never_appears_with_or_without_drafts(load, architecture, seed):
    model, ban = load(architecture, text=True), ["ab", "cd", "dda"]
    assert re.search("|".join(ban), generate(model, seed=seed, **FEW).text)
    reply = generate(model, seed=seed, ban=ban, **FEW)
    assert (len(reply.tokens), reply.text) == (80, model.detokenize(reply.tokens))
    assert not re.search("|".join(ban), reply.text)
    drafted = generate(model, seed=seed, ban=ban, draft=llamaroll.PromptLookup(shortest=1), depth=3, **FEW)
    assert not re.search("|".join(ban), drafted.text)
    assert (drafted.tokens, drafted.statistics.accepted > 0) == (reply.tokens, True)


def test_a_ban_goes_back_to_where_the_phrase_began(load):
    model = load("qwen35", text=True)
    plain = generate(model, max_tokens=30)
    reply = generate(model, max_tokens=30, ban=model.detokenize(plain.tokens[3:20]))
    assert (reply.tokens[:3], reply.tokens[3] != plain.tokens[3]) == (plain.tokens[:3], True)


def test_a_callback_rejects_what_was_just_written(load):
    def no_repeats(text):
        return 3 if text[-3:] in text[:-1] and len(text) > 3 else 0

    reply = generate(load("qwen35", text=True), seed=1, reject=no_repeats, **FEW | {"max_tokens": 30})
    assert len({reply.text[i : i + 3] for i in range(28)}) == 28
    assert reply.statistics.rewinds.total() > 0


def test_backtracking_gives_up(load):
    model = load("qwen35", text=True)
    four_letters = dict.fromkeys(set(range(128)) - {69, 70, 71, 72}, -np.inf)
    reply = generate(model, reject=lambda text: int(len(text) > 5), logit_bias=four_letters)
    assert (reply.finish, reply.statistics.rewinds.total() < 400) == ("rejected", True)  # of 4,096 texts
    only_a = dict.fromkeys(set(range(128)) - {69}, -np.inf)
    reply = generate(model, ban="aaa", logit_bias=only_a)
    assert (reply.finish, reply.text) == ("rejected", "")


def test_a_grammar_goes_back_too(chatting):
    grammar = 'root ::= ("é" | "b") ("cat" | "car" | "dog") "."'
    for seed in range(5):
        reply = generate(
            chatting(), grammar=grammar, ban=["at", "ar", "bd"], temperature=9, seed=seed, reject=lambda _: 0
        )
        assert (reply.text, reply.finish) == ("édog.", "end")


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots"])
def test_a_pin_outlasts_the_budget_a_fork_and_a_save(load, architecture, tmp_path):
    model = load(architecture)
    probe = model.context().sequence()
    probe.extend(PROMPT)
    context = model.context(sequences=3, checkpoint_bytes=int(2.5 * probe._inner.state().checkpoints.kept[0].size))
    sequence = context.sequence()
    sequence.extend(PROMPT), sequence.extend([1])
    logits, length = sequence.logits, sequence.pin()
    sequence.extend([2, 3]), sequence.pin(), sequence.extend([4])
    with pytest.raises(llamaroll.ContextFullError, match="pinned"):
        sequence.pin()
    sequence.unpin(length + 2)
    for _ in range(10):
        sequence.extend(PROMPT)
    sequence.save(tmp_path / "saved")
    for each in (sequence.fork(), context.load(tmp_path / "saved"), sequence):
        assert each.rewind(len(each) - length) == llamaroll.Rewind("checkpoint", 0)
        assert np.array_equal(each.logits, logits)


def test_a_pin_outlasts_a_state_that_cannot_be_read(load, tmp_path):
    model = load("qwen35")
    sequence = model.context(length=256).sequence()
    sequence.extend(PROMPT)
    length = sequence.pin()
    sequence.extend(PROMPT), sequence.extend(PROMPT)
    sequence.save(tmp_path / "saved")
    loaded = model.context(length=256, precise=True).load(tmp_path / "saved")
    assert loaded._inner.state().slot.length() == 0
    loaded.extend([1])
    assert loaded.rewind(len(loaded) - length) == llamaroll.Rewind("checkpoint", 0)
