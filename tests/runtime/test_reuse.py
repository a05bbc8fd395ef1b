"""What is decoded again, and what is kept, when a program goes back to where it has been."""

import itertools
import logging
import tracemalloc

import pytest

import llamaroll
from llamaroll.checks.oracle.reference import distance
from llamaroll.native.context import Context

TEXT = [5 + (i * i + 3 * i) % 120 for i in range(5000)]
OTHER = [7, *TEXT[::-1]]
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}assistant:"


def finished(reply):
    reply.read()
    return reply


def assert_exact(model, sequence):
    with model.context(window=0, length=len(sequence), precise=True) as fresh:
        assert distance(sequence.logits, fresh.sequence().extend(sequence.tokens)) < 1e-4


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots", "llama"])
def test_a_chat_is_remembered_across_another(load, architecture):
    model = load(architecture, text=True, **{"tokenizer.chat_template": TEMPLATE})
    first, _, again = (
        finished(model.chat([{"role": "user", "content": content}], max_tokens=20))
        for content in ("abc" * 300, "short", "abc" * 300)
    )
    assert first.statistics.prompt_decoded > 900
    assert again.statistics.prompt_decoded <= 1
    assert again.tokens == first.tokens


def test_a_context_that_grows_keeps_its_prefix_and_its_open_stream(load):
    model = load("qwen35", text=True, context_length=8192)
    alone = finished(model.generate(TEXT[:3900], max_tokens=10))
    stream = model.generate(TEXT[:3900], max_tokens=10)
    next(stream)
    assert finished(model.generate(TEXT[:4200], max_tokens=5)).statistics.prompt_decoded == 300
    assert stream.read() == alone.text


def test_an_idle_context_grows_in_place(load):
    model = load("mamba2", context_length=8192, text=True)
    model.generate(TEXT[:3900], max_tokens=10).read()
    assert finished(model.generate(TEXT[:4200], max_tokens=5)).statistics.prompt_decoded == 300


def test_streams_that_take_turns_decode_each_token_once(load, decoded):
    model = load("qwen35", text=True)
    streams = [model.generate(prompt[:300], max_tokens=20) for prompt in (TEXT, OTHER)]
    list(itertools.zip_longest(*streams))
    assert [len(each.tokens) for each in streams] == [20, 20]
    assert sum(decoded) == 2 * (300 + 19)


def test_more_streams_than_lanes_are_right_and_report_what_they_decode(load, decoded):
    model, prompts = load("qwen35", text=True), [[10 + i, *TEXT[:20]] for i in range(6)]
    streams = [model.generate(prompt, max_tokens=8) for prompt in prompts]
    list(itertools.zip_longest(*streams))
    reported = sum(each.statistics.prompt_decoded + each.statistics.decoded_again for each in streams)
    assert reported <= sum(decoded) <= reported + 6 * 8
    assert [each.tokens for each in streams] == [finished(model.generate(p, max_tokens=8)).tokens for p in prompts]


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots"])
def test_questions_after_one_document_pay_for_it_once(load, architecture):
    model = load(architecture)
    replies = [finished(model.generate([*TEXT[:700], *[first] * 200], max_tokens=3)) for first in (1, 2, 3, 4)]
    assert [each.statistics.prompt_decoded for each in replies[2:]] == [200, 200]


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots"])
def test_a_long_reply_is_cheap_to_shorten(load, architecture):
    model = load(architecture)
    sequence = model.context(precise=True).sequence()
    sequence.extend(TEXT[:10])
    sequence.generate(max_tokens=900).read()
    assert sequence.rewind(12).decoded <= 64
    assert_exact(model, sequence)


def test_a_rewind_that_decoded_again_leaves_a_checkpoint_but_cannot_fail_over_it(load, monkeypatch):
    sequence = load("rwkv7:snapshots").context().sequence()
    sequence.extend(TEXT[:30])
    with monkeypatch.context() as patch:
        patch.setattr(Context, "save", lambda *_, **__: pytest.fail("an error here would leave the tokens changed"))
        assert sequence.rewind(10).decoded == 20
    sequence.extend([1])
    assert sequence.rewind(1) == llamaroll.Rewind("checkpoint", 0)


def test_a_saved_sequence_keeps_its_reach(load, tmp_path):
    model = load("qwen35")
    context = model.context(precise=True)
    with context.sequence() as sequence:
        sequence.extend(TEXT[:2000]), sequence.extend(TEXT[:60])
        sequence.save(tmp_path / "saved")
    loaded = context.load(tmp_path / "saved")
    assert loaded.rewind(60) == llamaroll.Rewind("checkpoint", 0)
    assert_exact(model, loaded)
    assert loaded.rewind(100).decoded <= 128
    assert_exact(model, loaded)


def test_a_small_step_copies_no_list_of_tokens(load):
    sequence = load("mamba2").context(length=20_200).sequence()

    def peak():
        tracemalloc.start()
        sequence.extend([1]), sequence.rewind(1)
        try:
            return tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()

    sequence.extend(TEXT[:100])
    short = peak()
    sequence.extend(TEXT * 4)
    peak()  # the list of tokens gets its spare room
    assert peak() < short + 20_000


def test_dropped_contexts_and_models_are_freed(load, monkeypatch, library):
    freed, free = [], Context._free
    monkeypatch.setattr(Context, "_free", lambda *arguments: (freed.append(1), free(*arguments)))
    model = load("qwen35")
    for _ in range(3):
        sequence = model.context().sequence()
        sequence.extend([1, 2])
        sequence.generate(max_tokens=2).read()
    assert len(freed) == 2
    other = llamaroll.load(llamaroll.models.tiny.candidates("qwen35", library.build.base)[0])
    reply = other.generate([1, 2], max_tokens=2)
    del other
    assert len(finished(reply).tokens) == 2
    del reply
    assert len(freed) == 3


def test_a_stream_does_not_undo_a_change_to_its_sequence(load):
    sequence = load("qwen35", text=True).context().sequence()
    sequence.extend(TEXT[:20])
    stream = sequence.generate(max_tokens=30)
    next(stream)
    sequence.extend([1]), sequence.rewind(1)  # a look ahead changes nothing
    next(stream)
    sequence.rewind(5)
    tokens = sequence.tokens
    with pytest.raises(llamaroll.ConcurrentUseError, match="changed"):
        stream.read()
    assert sequence.tokens == tokens


@pytest.mark.parametrize("begun", [False, True])
def test_a_generation_does_not_erase_another_of_its_sequence(load, begun):
    sequence = load("qwen35", text=True).context().sequence()
    sequence.extend(TEXT[:20])
    earlier = sequence.generate(max_tokens=30)
    list(itertools.islice(earlier, begun))
    assert len((later := finished(sequence.generate(max_tokens=10))).tokens) == 10
    for _ in range(2):
        with pytest.raises(llamaroll.ConcurrentUseError, match="changed"):
            next(earlier)
    assert sequence.tokens == TEXT[:20] + earlier.tokens + later.tokens


def test_continuing_from_the_text_before_a_stop(load):
    model, prompt = load("qwen35", text=True), "abc" * 100
    sequence = model.context().sequence()
    sequence.extend(model.tokenize(prompt))
    stop = finished(model.generate(prompt, max_tokens=12)).text[-3:]
    reply = finished(sequence.generate(stop=stop))
    assert reply.finish == "stop"
    assert sequence.move_to(model.tokenize(prompt + reply.text)).decoded == 0
    assert model.detokenize(sequence.tokens).lstrip() == prompt + reply.text


def test_chat_leaves_out_the_control_tokens_that_its_template_writes(load):
    words = ["<unk>", "<s>", "</s>", "<|open|>", "<|sep|>", "<|pad|>", "\u2581", *map(chr, range(33, 127))]
    words += [f"<0x{i:02X}>" for i in range(10, 37)]
    keys = {"tokens": words, "token_type": [2, 3, 3, 3, 3, 3] + [1] * 95 + [6] * 27, "eos_token_id": 2}
    keys = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    model = load("kimi-k3", text=True, **keys, **{"tokenizer.chat_template": "{{ '<|open|>think<|sep|>' }}"})
    replies = [finished(model.chat(["Hi"], temperature=50, seed=seed)) for seed in range(4)]
    tokens, text = [token for each in replies for token in each.tokens], "".join(each.text for each in replies)
    assert {3, 4, 5} <= set(tokens)
    assert [text.count(word) for word in words[3:6]] == [0, 0, 0]


def test_llama_cpp_chooses_whether_to_use_flash_attention(load, caplog):
    with caplog.at_level(logging.INFO, "llamaroll.llama"):
        load("qwen35").context()
    assert any(line.split()[1:] == ["flash_attn", "=", "auto"] for line in caplog.messages)
