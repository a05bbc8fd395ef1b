import ctypes
import functools
import gc
import itertools
import re
import runpy
import sys
from collections import Counter
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import support

import llamaroll
from llamaroll.harness import server_models
from llamaroll.native.pace import Pace
from llamaroll.runtime.generate import drafting
from llamaroll.runtime.generate.random_draw import RandomDraw
from llamaroll.runtime.generate.text import Text

PROMPT = [*range(10, 40)]
TEMPLATE = "{% for m in messages %}{{ m.role }}:{{ m.content }}{{ eos_token }}{% endfor %}assistant:"


def paced(model, *, token, checkpoint=0.15, **options):
    pace = Pace(model, **options)
    pace.record.cost_token, pace.record.cost_checkpoint = token, checkpoint
    return pace


class Oracle:
    """Knows the text, and gets every fourth token wrong."""

    def __init__(self, text):
        self.text = text

    def draft(self, tokens, count):
        return [(token + (i % 4 == 0)) % 128 for i, token in enumerate(self.text)][len(tokens) :][:count]


class Witness:
    """Knows the text, and drafts it with mistakes at uneven distances. It remembers what it offered at each length."""

    def __init__(self, text):
        self.offers = {}
        self.guesses = [(token + (i % 11 in (0, 3, 4))) % 128 for i, token in enumerate(text)]

    def draft(self, tokens, count):
        self.offers[len(tokens)] = self.guesses[len(tokens) :][:count]
        return self.offers[len(tokens)]

    def rounds(self):
        """Returns how many tokens were accepted and offered in each round, judging by where the next round began."""
        return [(end - start - 1, len(self.offers[start])) for start, end in itertools.pairwise(self.offers)]


def generate(model, mode=None, **options):
    with model.context(mode=mode, length=256, precise=True) as context:
        sequence = context.sequence()
        sequence.extend(PROMPT)
        reply = sequence.generate(max_tokens=60, **options)
        reply.read()
        assert sequence.tokens == PROMPT + reply.tokens
        return reply


@pytest.mark.parametrize("options", [{}, {"temperature": 1, "seed": 3}], ids=["greedy", "sampled"])
@pytest.mark.parametrize("depth", [None, 3, 12])
@pytest.mark.parametrize(
    ("architecture", "mode"),
    [
        ("qwen35", None),
        ("mamba2", "snapshots"),
        ("deepseek4", None),
        ("deepseek4", "snapshots"),
        ("rwkv7", None),
        ("rwkv7", "snapshots"),
        ("gemma3", None),
    ],
)
def test_drafts_never_change_the_tokens(load, monkeypatch, architecture, mode, depth, options):
    # Drafts cost next to nothing, so that the automatic depth stays high although this drafter is often wrong.
    monkeypatch.setattr(drafting, "_UNKNOWN_COST", 0)
    monkeypatch.setattr(drafting, "Pace", functools.partial(paced, token=0, checkpoint=0))
    model = load(architecture)
    plain = generate(model, **options)
    drafter = Witness(PROMPT + plain.tokens)
    reply = generate(model, mode, draft=drafter, depth=depth, **options)
    assert (reply.tokens, reply.finish) == (plain.tokens, "max_tokens")
    counts = reply.statistics
    assert sum(accepted for accepted, _ in drafter.rounds()) > 25
    assert sum(0 < accepted < offered for accepted, offered in drafter.rounds()) >= 4
    assert sum(accepted == 0 for accepted, _ in drafter.rounds()) >= 4
    assert counts.drafted > counts.accepted > 30
    assert counts.rewinds.total() >= 8
    if depth:
        free = architecture == "gemma3" or (depth == 3 and (architecture, mode) != ("rwkv7", "snapshots"))
        assert counts.rewinds.keys() == {"window"} if free else "start" not in counts.rewinds
        assert counts.decoded_again <= (0 if free else 60)


@pytest.mark.parametrize("architecture", ["qwen35", "deepseek4", "deepseek4:snapshots", "rwkv7:snapshots", "llama"])
def test_a_draft_model_keeps_its_own_state_right(load, architecture):
    target, twin = load("qwen35"), load(architecture)
    plain, reply = generate(target), generate(target, draft=llamaroll.DraftModel(twin), depth=4)
    assert reply.tokens == plain.tokens
    assert reply.statistics.accepted > 40 if architecture == "qwen35" else reply.statistics.drafted > 100
    assert twin._cache._lanes[0].sequence.decoded < len(PROMPT) + 60 * 6
    fresh = llamaroll.DraftModel(load(architecture))
    assert llamaroll.DraftModel(twin).draft(PROMPT + plain.tokens, 4) == fresh.draft(PROMPT + plain.tokens, 4)


@pytest.mark.parametrize("kind", [llamaroll.PromptLookup, llamaroll.DraftModel])
def test_built_in_drafters_follow_a_text_that_goes_back(load, kind):
    """They are given only what has changed, and must draft as if they had been given all the tokens."""
    model, agreed = load("qwen35", text=True), []
    (sequence := model.context().sequence()).extend(PROMPT)

    class Compared(kind):
        def draft(self, tokens, count):
            drafted = super().draft(tokens, count)
            agreed.append((list(tokens), drafted) == (sequence.tokens, fresh.draft(sequence.tokens, count)))
            return drafted

    compared, fresh = (
        each(load("mamba2", text=True)) if kind is llamaroll.DraftModel else each() for each in (Compared, kind)
    )
    options = {"temperature": 1, "seed": 1, "max_tokens": 40, "logit_bias": {10: 20, 11: 20, 12: 20}}
    reject = Mock(side_effect=itertools.cycle([0] * 6 + [3]))
    sequence.generate(draft=compared, depth=2, reject=reject, **options).read()
    assert len(agreed) > 20 and all(agreed)


def test_a_drafter_of_another_vocabulary_is_refused(load):
    target = load("qwen35", text=True)
    renamed = {"tokenizer.ggml.tokens": ["<unk>", "<s>", "</s>", "<0x0A>", *(f"t{i}" for i in range(124))]}
    for other in (load("llama"), load("llama", text=True, **renamed)):
        with pytest.raises(llamaroll.VocabularyError):
            target.generate("a", draft=llamaroll.DraftModel(other))
    with pytest.raises(llamaroll.TokenError):
        generate(target, draft=type("Wild", (), {"draft": lambda *_: [999]})(), depth=1)


def chi_square_of_drafted_tokens(model):
    """Over the token after a fixed prefix, which the drafter always guesses to be the likeliest."""
    sequence = model.context(length=256, precise=True).sequence()
    sequence.extend(PROMPT)
    start, options = sequence.logits.argmax(), {"temperature": 1.5, "top_k": 4}
    logits = sequence.extend([start]).astype(np.float64)
    top = np.argsort(logits)[-4:]
    chances = np.exp(logits[top] / 1.5) / np.exp(logits[top] / 1.5).sum()
    guesser, seen = type("Guesser", (), {"draft": lambda *_: [top[-1]]})(), Counter()
    for seed in range(1200):
        sequence.move_to(PROMPT)
        reply = sequence.generate(draft=guesser, depth=1, max_tokens=3, seed=seed, **options)
        reply.read()
        seen.update(reply.tokens[1:2] if reply.tokens[0] == start else [])
    expected = chances * seen.total()
    assert seen.total() > 250
    return sum((seen[token] - count) ** 2 / count for token, count in zip(top, expected, strict=True))


def test_sampling_with_drafts_keeps_the_distribution(load, monkeypatch):
    limit = 16.3  # 3 degrees of freedom, one in a thousand
    assert chi_square_of_drafted_tokens(load("qwen35")) < limit

    def second_chance(*arguments):
        tokens = list(honest(*arguments))
        return tokens if len(tokens) > 1 or not arguments[1] else honest(*arguments)

    honest = drafting.accept
    monkeypatch.setattr(drafting, "accept", second_chance)
    assert chi_square_of_drafted_tokens(load("qwen35")) > limit


@pytest.mark.parametrize(
    ("options", "chances"),
    [
        ({}, [0.1, 0.4, 0.2, 0.3]),
        ({"temperature": 0.5}, [1 / 30, 16 / 30, 4 / 30, 9 / 30]),
        ({"temperature": 1e-320}, [0, 1, 0, 0]),
        ({"top_k": 2}, [0, 4 / 7, 0, 3 / 7]),
        ({"top_p": 0.75}, [0, 4 / 9, 2 / 9, 3 / 9]),
        ({"top_p": 0}, [0, 1, 0, 0]),
        ({"min_p": 0.6}, [0, 4 / 7, 0, 3 / 7]),
    ],
)
def test_the_sampler(options, chances):
    sampler = RandomDraw(**{"temperature": 1, "top_k": 0, "top_p": 1, "min_p": 0, "seed": 1} | options)
    seen = np.bincount([sampler(np.log(np.float32([0.1, 0.4, 0.2, 0.3]))) for _ in range(3000)], minlength=4)
    assert seen / 3000 == pytest.approx(chances, abs=0.03)
    assert list(seen > 0) == [chance > 0 for chance in chances]


@pytest.mark.parametrize(
    ("chance", "per_token", "drafting", "depths"), [(0.95, 0.1, 0, {6, 7, 8}), (0.1, 0.3, 0, {0}), (0.95, 0.1, 1, {0})]
)
def test_the_depth_follows_acceptance_and_costs(open_model, chance, per_token, drafting, depths):
    pacer = paced(open_model("llama"), token=per_token, drafting=drafting, window=8)
    rng, chosen = np.random.default_rng(1), []
    for _ in range(300):
        chosen.append(depth := pacer.depth(8))
        offered = depth or 1
        pacer.judged(min(offered, rng.geometric(1 - chance) - 1), offered)
    assert Counter(chosen).most_common(1)[0][0] in depths


@pytest.mark.parametrize(("cost", "rounds"), [(0, 1), (0.02, 2), (0.1, 10), (0.5, 50)])
def test_a_drafter_that_does_not_pay_is_probed_with_a_hundredth_of_the_time(load, monkeypatch, cost, rounds):
    """A probe asks for one token, decodes nothing, and tells the pace whether that token was right."""
    judged = []
    monkeypatch.setattr(drafting, "_UNKNOWN_COST", cost)
    monkeypatch.setattr(Pace, "depth", lambda *_: 0)
    monkeypatch.setattr(Pace, "judged", lambda _, *outcome: judged.append(outcome))
    drafter = Mock(draft=Mock(side_effect=itertools.cycle([[10], [11]])))
    reply = load("qwen35").generate(PROMPT, draft=drafter, max_tokens=201, logit_bias={10: 100})
    reply.read()
    probes = [outcome for outcome in judged if outcome[1]]
    assert len(probes) == drafter.draft.call_count == pytest.approx(200 / rounds, abs=1)
    assert probes[:4] == [(1, 1), (0, 1), (1, 1), (0, 1)]
    assert ({call.args[1] for call in drafter.draft.call_args_list}, reply.statistics.drafted) == ({1}, 0)


@pytest.mark.parametrize("drafter", ["lookup", "model"])
def test_the_batches_of_a_seed_follow_neither_the_clock_nor_earlier_generations(load, monkeypatch, drafter):
    """A batch's size rounds its logits, so only equal batches make sure of an equal text."""
    rng, runs = np.random.default_rng(1), set()
    monkeypatch.setattr("time.perf_counter", itertools.accumulate(rng.lognormal(0, 2, 10_000)).__next__)
    draft = llamaroll.PromptLookup() if drafter == "lookup" else llamaroll.DraftModel(load("llama"))
    sequence, bias = load("qwen35").context().sequence(), {10: 20, 11: 17}
    sequence.extend(PROMPT)
    for _ in range(5):
        sequence.move_to(PROMPT)
        reply = sequence.generate(draft=draft, temperature=1, seed=1, max_tokens=60, logit_bias=bias)
        reply.read()
        runs.add((*reply.tokens, reply.statistics.drafted, reply.statistics.accepted))
    assert len(runs) == 1 and (reply.statistics.accepted > 10 or drafter == "model")


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 1, 2], [3, 4, 5]),
        ([1, 2, 3, 9, 2, 3, 8, 1, 2, 3], [9, 2, 3]),
        ([7, 7, 7], [7, 7, 7]),
        ([1, 2, 3], []),
        ([256, 256, 0, 9, 1, 1], []),
        ([1], []),
    ],
)
def test_prompt_lookup(tokens, draft):
    assert llamaroll.PromptLookup().draft(tokens, 3) == draft


@pytest.mark.parametrize(
    ("stop", "text"), [((), "añb€ab!"), ("ab", "añb€"), (["b€x", "!?"], "añb€ab!"), (["€a", "ñb€"], "a")]
)
def test_text_comes_in_whole_characters_and_ends_before_a_stop(stop, text):
    stream, pieces = Text([stop] if isinstance(stop, str) else stop), []
    for byte in itertools.takewhile(lambda _: not stream.stopped_by, "añb€ab!".encode()):
        stream.write(bytes([byte])), stream.settle()
        pieces.append(stream.show(final=bool(stream.stopped_by)))
    assert "".join(pieces) + stream.show(final=True) == text


@pytest.mark.parametrize("limits", [{}, {"top_k": 40}, {"top_p": 0.9}, {"min_p": 0.05}, {"top_p": 0.95, "min_p": 0.01}])
def test_a_draw_from_a_large_vocabulary_follows_the_formula(limits):
    limits, rng = {"top_k": 0, "top_p": 1, "min_p": 0} | limits, np.random.default_rng(1)
    logits = rng.normal(10, 3, 5001).astype(np.float32)
    logits[:300] = logits[-300:] = logits[rng.integers(5001, size=500)] = -np.inf
    weights = np.exp((logits.astype(np.float64) - logits.max()) / 0.8)
    ordered = np.sort(weights)[::-1][: limits["top_k"] or None]
    last = ordered.cumsum().searchsorted(limits["top_p"] * ordered.sum()) if limits["top_p"] < 1 else -1
    sums = np.where(weights >= max(ordered[last], limits["min_p"]), weights, 0).cumsum()
    draw = RandomDraw(temperature=0.8, seed=0, **limits)
    for point in (0, *rng.random(100)):
        draw._random = Mock(random=Mock(return_value=point))
        assert draw(logits) == sums.searchsorted(point * sums[-1], side="right")
    draw._random = Mock(random=lambda: np.nextafter(1, 0))
    assert weights[draw(logits)] > 0


def test_ways_of_ending(load):
    model = load("qwen35", text=True)
    plain = generate(model)
    assert plain.text == model.detokenize(plain.tokens)
    assert len(plain.tokens) > 12
    stop = model.detokenize(plain.tokens[9:11])
    stopped = generate(model, stop=stop, draft=Oracle(PROMPT + plain.tokens), depth=8)
    assert (stopped.finish, stopped.text) == ("stop", plain.text.partition(stop)[0])
    sequence = model.context(length=33).sequence()
    sequence.extend(PROMPT)
    full, none = sequence.generate(), model.generate("a", max_tokens=0)
    full.read(), none.read()
    assert (full.finish, len(sequence), none.finish, none.tokens) == ("full", 33, "max_tokens", [])
    ended = model.generate("a", temperature=5, seed=1, max_tokens=2000)
    ended.read()
    assert ended.finish == "end"


def test_two_texts_can_take_turns(load):
    model = load("qwen35", text=True)
    alone = [model.generate(prompt, max_tokens=12).read() for prompt in ("abc", "abd")]
    both = [model.generate(prompt, max_tokens=12) for prompt in ("abc", "abd")]
    list(itertools.zip_longest(*both))
    assert [reply.text for reply in both] == alone


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots"])
def test_editing_the_last_turn_decodes_from_that_turn(load, architecture):
    model = load(architecture, text=True, **{"tokenizer.chat_template": TEMPLATE})
    past = [{"role": "user", "content": "x" * 200}, {"role": "assistant", "content": "y" * 100}]
    for word in ("first", "other"):
        reply = model.chat([*past, {"role": "user", "content": word + "z" * 20}], max_tokens=20)
        reply.read()
    assert reply.statistics.prompt_decoded == len(model.tokenize(f"user:other{'z' * 20}</s>assistant:", start=False))


class MallocInfo(ctypes.Structure):
    _fields_ = [("sizes", ctypes.c_size_t * 10)]


def in_use():
    """Bytes from malloc, and Python's own blocks. Resident memory also moves by megabytes with the heap's layout."""
    gc.collect()
    ask = ctypes.CDLL(None).mallinfo2
    ask.restype = MallocInfo
    sizes = ask().sizes
    return np.array([sizes[4] + sizes[7], sys.getallocatedblocks()])


def test_memory_is_flat(load):
    model = load("qwen35")

    def work(rounds, contexts):
        for _ in range(rounds // 200):
            model.generate(
                PROMPT, max_tokens=201, draft=type("Bad", (), {"draft": lambda *_: [1, 2]})(), depth=2
            ).read()
        for _ in range(contexts):
            with model.context(sequences=2) as context:
                context.sequence().extend(PROMPT)
        return in_use()

    warm = work(1000, 20)
    assert all(work(10_000, 200) - warm < [100_000, 200])


@pytest.mark.slow
def test_memory_is_flat_over_many_conversations(chatting):
    context = chatting().context(sequences=2)
    tools = [{"function": {"name": "look", "parameters": {"properties": {"at": {"type": "string"}}}}}]

    def work(count):
        for i in range(count):
            chat = llamaroll.Conversation(context, tools=tools * (i % 10 == 0))
            chat.reply(f"Question {i}", max_tokens=3).read()
            chat.fork().regenerate(schema={"type": "boolean"}, max_tokens=3).read()
            chat.close()
        return in_use()

    warm = work(100)
    assert all(work(1000) - warm < [100_000, 200])


def test_the_command(load, patched):
    path = server_models.model(patched, "qwen35", "test")
    plain = support.llamaroll("generate", path, "-", "-n", 20, "--threads", 1, input="abc")
    found = support.report("generate", path, "abc", "-n", 20, "--threads", 1, "--draft", path, "--depth", 3)
    assert plain.stdout == found["text"] + "\n"
    assert "llama_context" not in plain.stderr
    assert found["statistics"]["accepted"] > 0
    assert "top_p" in support.error("generate", path, "abc", "--top-p", 2)


@pytest.mark.slow
def test_the_examples_in_the_docs(library, talking, tmp_path, monkeypatch, capsys):
    (tmp_path / "model.gguf").symlink_to(talking("talking-hybrid", quantized=True))
    (tmp_path / "small.gguf").symlink_to(talking("talking-drafter", quantized=True))
    monkeypatch.chdir(tmp_path)
    pages = "".join((support.ROOT / name).read_text() for name in ("README.md", "docs/python.md", "docs/drop-in.md"))
    examples = re.findall(r"^```python\n(.*?)^```", pages, re.MULTILINE | re.DOTALL)
    assert len(examples) >= 4
    for example in examples:
        Path("example.py").write_text(example)
        if "llamaroll.compat" in example:
            assert support.python("example.py").stdout.strip()
        else:
            runpy.run_path("example.py")
            assert capsys.readouterr().out.strip()
