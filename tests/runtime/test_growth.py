"""Contexts grow with their sequences, and the cost of a token does not."""

import itertools
import tracemalloc
from unittest.mock import Mock

import pytest

import llamaroll
from llamaroll.checks.oracle.reference import distance
from llamaroll.harness import server_models
from llamaroll.models.architectures import KEYS
from llamaroll.native.context import Context
from llamaroll.native.library import NativeError
from llamaroll.runtime.api.generation import Reader
from llamaroll.runtime.generate import loop
from llamaroll.runtime.memory import weights

TEXT = [5 + (i * i + 3 * i) % 120 for i in range(5014)]
SAMPLED = {"temperature": 1, "seed": 1, "max_tokens": 40, "logit_bias": {2: -100}}


@pytest.fixture
def sizes(monkeypatch):
    """The cells for each sequence of every context that llama.cpp makes. Default contexts start at 512."""
    made, init = [], Context.__init__
    monkeypatch.setattr(weights, "DEFAULT_LENGTH", 512)
    monkeypatch.setattr(Context, "__init__", lambda self, model, s: made.append(s.length) or init(self, model, s))
    return made


def test_a_long_saved_sequence_loads_into_a_default_context(load, tmp_path, decoded):
    model = load("qwen35", text=True, context_length=8192)
    (sequence := model.context(length=5100).sequence()).extend(TEXT)
    sequence.save(tmp_path / "saved")
    context = model.context()
    assert context.length == 8192
    assert distance(context.load(tmp_path / "saved").extend([7]), sequence.extend([7])) < 1e-4
    assert sum(decoded) == 5014 + 2
    with pytest.raises(llamaroll.ContextFullError):
        model.context(length=5000).load(tmp_path / "saved")


def test_a_conversation_outgrows_a_default_context_and_loads_into_another(chatting, tmp_path, sizes):
    model = chatting()
    chat = llamaroll.Conversation(model.context())
    for _ in range(3):
        (reply := chat.reply("a" * 400, max_tokens=3)).read()
        assert reply.statistics.prompt_decoded < 500
    chat.save(tmp_path / "saved")
    (again := llamaroll.Conversation.load(model.context(), tmp_path / "saved").regenerate(max_tokens=3)).read()
    assert (again.tokens, again.statistics.prompt_decoded, sizes) == (reply.tokens, 0, [512, 1024, 2048, 512, 2048])


@pytest.mark.parametrize(
    ("architecture", "unified"),
    [
        *((each, False) for each in ("qwen35", "mamba2:snapshots", "deepseek4", "gemma3")),
        *(pytest.param(each, True, marks=[pytest.mark.slow] * (each != "qwen35")) for each in KEYS),
    ],
)
def test_growing_loses_nothing_and_decodes_nothing(load, sizes, decoded, architecture, unified):
    model = load(architecture)

    def live(length):
        decoded.clear()
        context = model.context(sequences=3, length=length, precise=True, unified=unified)
        (pinned := context.sequence()).extend(TEXT[:100])
        pinned.pin(), pinned.extend(TEXT[:390])
        streaming, long = pinned.fork(), pinned.fork()
        stream = streaming.generate(draft=Mock(draft=lambda *_: [1, 2, 3]), depth=3, **SAMPLED)
        for _ in range(3):
            loop.do_round([stream._job])
        long.rewind(1)
        scores = long.score(TEXT[:30])
        stream.read(), long.extend(TEXT[:530])
        long.generate(draft=Mock(draft=lambda *_: [1, 2, 3]), depth=3, **SAMPLED).read()
        rewinds = pinned.rewind(390), long.rewind(2), long.rewind(1000)
        logits = [each.extend([7]) for each in (pinned, streaming, long)]
        return (streaming.tokens, long.tokens, rewinds), logits, [each.logprob for each in scores], sum(decoded)

    grown, fixed = live(None), live(2048)
    assert sizes == [512, 1024, 2048, 2048]
    assert grown[0] == fixed[0] and grown[2] == pytest.approx(fixed[2], abs=1e-4)
    assert max(map(distance, grown[1], fixed[1])) < 1e-4 and grown[3] <= fixed[3]


@pytest.mark.parametrize(
    ("architecture", "unified"),
    [
        ("mamba2:snapshots", False),
        ("qwen35", True),
        *(pytest.param(each, False, marks=[pytest.mark.slow] * (each not in ("qwen35", "gemma3"))) for each in KEYS),
    ],
)
def test_a_default_context_grows_for_forks_and_decodes_nothing_again(load, decoded, architecture, unified):
    model = load(architecture)

    def live(sequences):
        decoded.clear()
        (first := model.context(sequences=sequences, length=256, precise=True, unified=unified).sequence()).extend(
            TEXT[:60]
        )
        forks = [first]
        for token in range(5):
            forks.append(forks[-1].fork())
            forks[-1].extend([token, token])
        forks[1].rewind(30)
        return [each.extend([7]) for each in forks], sum(decoded)

    (grown, cost), (fixed, least) = live(None), live(6)
    assert max(map(distance, grown, fixed)) < 1e-4
    assert (cost == least) is not architecture.startswith("deepseek4")


def test_a_sequence_of_a_context_that_has_grown_loads_into_a_new_one(load, tmp_path, decoded):
    model = load("qwen35")
    (sequence := model.context().sequence()).extend(TEXT[:20])
    sequence.fork().save(tmp_path / "saved")
    assert distance(model.context().load(tmp_path / "saved").extend([7]), sequence.extend([7])) < 1e-4
    assert sum(decoded) == 22


def test_a_callback_may_fork_and_so_grow_its_own_context(load):
    model, forks = load("qwen35"), []
    (plain := model.context().sequence()).extend(TEXT[:20])
    (sequence := model.context().sequence()).extend(TEXT[:20])
    options = SAMPLED | {"max_tokens": 6, "draft": Mock(draft=lambda *_: [1, 2, 3]), "depth": 3}
    reply = sequence.generate(logits_hook=lambda *_: forks.append(sequence.fork()), **options)
    expected = plain.generate(**options)
    reply.read(), expected.read()
    assert (reply.tokens, len(forks)) == (expected.tokens, 6)


def test_a_context_grows_no_further_than_the_trained_length(load, sizes):
    (sequence := load("qwen35", text=True, context_length=600).context().sequence()).extend(TEXT[:590])
    (reply := sequence.generate(**SAMPLED)).read()
    assert (reply.finish, len(sequence), sizes) == ("full", 600, [512, 600])
    with pytest.raises(llamaroll.ContextFullError):
        sequence.extend([1])


def test_a_model_with_long_rope_decodes_again_where_its_factors_change(load, sizes, decoded):
    model = load("llama", text=True, **{"rope.scaling.original_context_length": 512})
    (sequence := model.context(precise=True).sequence()).extend(TEXT[:500])
    sequence.score(TEXT[:20]), sequence.extend(TEXT[:600])
    assert sum(decoded) == 500 + (500 + 19) + 600
    assert distance(sequence.logits, model.context(precise=True).sequence().extend(sequence.tokens)) < 1e-4


def test_a_context_that_cannot_grow_stays_as_it_was(load, sizes, monkeypatch):
    (sequence := load("qwen35").context().sequence()).extend(TEXT[:500])
    monkeypatch.setattr(Context, "__init__", Mock(side_effect=NativeError("out of memory")))
    with pytest.raises(llamaroll.ContextFullError, match="out of memory"):
        sequence.extend(TEXT[:20])
    assert sequence.rewind(2) == llamaroll.Rewind("window", 0) and sequence.tokens == TEXT[:498]


def test_a_context_grows_between_the_heads_draft_and_its_verification(load, server_build, sizes):
    model = load("qwen35", text=True, mtp_depth=3, **server_models.MTP)

    def texts(length):
        (root := model.context(sequences=3, length=length, precise=True).sequence()).extend(TEXT[:480])
        forks = root.fork(), root.fork()
        forks[1].extend(TEXT[:10])
        llamaroll.Batch(replies := [each.generate(draft="mtp", depth=3, **SAMPLED) for each in forks]).read()
        return [(each.text, each.statistics.drafted > 60) for each in replies]

    assert texts(None) == texts(1024) and sizes == [512, 1024, 1024]


def test_a_context_with_a_head_grows_for_a_fork(load, server_build):
    (root := load("qwen35", text=True, mtp_depth=3, **server_models.MTP).context(length=256).sequence()).extend(
        TEXT[:200]
    )
    replies = [root.fork().generate(draft="mtp", depth=3, **SAMPLED) for _ in range(3)]
    llamaroll.Batch(replies).read()
    plain = root.generate(**SAMPLED).read()
    assert [(each.text, each.statistics.drafted > 0) for each in replies] == [(plain, True)] * 3


def peak_of(step):
    """The memory that a step takes, which shows any copy of the text. A median hides lists that get spare room."""
    peaks = []
    for _ in range(9):
        tracemalloc.start()
        step()
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    return sorted(peaks)[4]


def test_collecting_a_piece_copies_no_text():
    reader = Reader(Mock(text=Mock(show=lambda final: "x" * 100), finish=None))
    short = peak_of(reader.collect)
    for _ in range(1000):
        reader.collect()
    assert peak_of(reader.collect) < short + 1000 and reader.text == "x" * 101_800


@pytest.mark.parametrize("drafter", ["none", "lookup", "model"])
def test_a_round_copies_no_list_of_tokens(load, drafter):
    model, small = (load("mamba2", text=True, context_length=32768) for _ in range(2))
    draft = {"none": None, "lookup": llamaroll.PromptLookup(), "model": llamaroll.DraftModel(small)}[drafter]
    peaks = []
    for prompt in (TEXT[:100], TEXT * 2):
        reply = model.generate(prompt, draft=draft, depth=1, **SAMPLED)
        list(itertools.islice(reply, 3))
        peaks.append(peak_of(reply.__next__))
    assert peaks[1] < peaks[0] + 20_000


def test_a_state_with_other_rope_factors_is_decoded_again(load, tmp_path):
    model = load("llama", text=True, **{"rope.scaling.original_context_length": 512})
    (sequence := model.context(length=512).sequence()).extend(TEXT[:100])
    sequence.save(tmp_path / "saved")
    loaded = [model.context(length=length).load(tmp_path / "saved") for length in (512, 1024)]
    assert [each._inner.state().agreed for each in loaded] == [100, 0]
