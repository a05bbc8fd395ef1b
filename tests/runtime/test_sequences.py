import copy
import gc
import hashlib
import os
import random
import signal
import struct
import threading
import time
from dataclasses import dataclass, field

import numpy as np
import pytest
import support

import llamaroll
from llamaroll.checks.oracle.reference import distance
from llamaroll.models.architectures import KEYS, RECURRENT
from llamaroll.native.context import Context, Settings

TEXT = [5 + (i * i + 3 * i) % 120 for i in range(3000)]


def assert_exact(model, sequence):
    with model.context(window=0, length=len(sequence), precise=True) as fresh:
        assert distance(sequence.logits, fresh.sequence().extend(sequence.tokens)) < 1e-4


WINDOW = 4


@dataclass
class Life:
    """The tokens that a sequence must hold, and how cheaply it must be able to take them back."""

    architecture: str
    mode: str
    tokens: list = field(default_factory=list)
    floor: int = 0
    """Going back to this length or a greater one must be free."""
    checkpoints: list = field(default_factory=list)

    def extended(self, new, again=0):
        """`again` counts the old tokens that were decoded again in the same batch."""
        self.tokens += new
        if len(new) > 1 and self.architecture in RECURRENT:
            self.checkpoints.append(len(self.tokens))
        if self.architecture == "llama":
            self.floor = 0
        elif self.mode == "replay":
            self.floor = max(self.floor, len(self.tokens) - WINDOW)
        else:
            has_snapshots = self.mode == "snapshots" and again + len(new) <= WINDOW
            self.floor = len(self.tokens) - (len(new) - 1 if has_snapshots else 0)

    def forked(self):
        if self.mode == "snapshots":
            self.floor = len(self.tokens)
        return copy.deepcopy(self)

    def went_back(self, kept, rewind):
        """Checks that the way back to `kept` tokens was the cheapest one, and that it was reported truly."""
        self.checkpoints = [length for length in self.checkpoints if length <= kept]
        if kept >= self.floor:
            assert rewind.how == "window"
        elif self.architecture in RECURRENT and 0 < kept < len(self.tokens) - WINDOW - 1:
            assert rewind.how != "window"
        assert rewind.decoded in {"window": [0], "checkpoint": range(kept), "start": [kept]}[rewind.how]
        assert rewind.decoded <= kept - max(self.checkpoints, default=0)
        free = rewind.how == "window" and (self.mode == "replay" or self.architecture == "llama")
        self.floor = min(self.floor, kept) if free else kept
        del self.tokens[kept:]


@pytest.mark.parametrize("unified", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["apart", "unified"])
@pytest.mark.parametrize("mode", ["replay", pytest.param("snapshots", marks=pytest.mark.slow)])
@pytest.mark.parametrize("architecture", KEYS)
def test_a_random_life_is_exact(load, tmp_path, architecture, mode, unified):
    model, rng = load(architecture), random.Random(architecture)
    context = model.context(window=WINDOW, sequences=3, length=256, mode=mode, precise=True, unified=unified)
    sequence, life = context.sequence(), Life(architecture, context.mode)
    sequence.extend(TEXT[:3]), life.extended(TEXT[:3])
    life.went_back(1, sequence.rewind(2))  # chance alone seldom gives a rewind that snapshots can serve
    lives = {sequence: life}
    for _ in range(40):
        sequence = rng.choice(list(lives))
        life, new = lives[sequence], rng.choices(range(128), k=rng.choice([1, 1, 3, 12]))
        length = len(life.tokens)
        match rng.choice("eeerrrfms") if length else "e":
            case "e":
                for each in context.extend(dict.fromkeys([sequence, *list(lives)[:1]], new)):
                    lives[each].extended(new)
            case "r":
                count = rng.randint(0, min(length, rng.choice([2, 5, 30])))
                life.went_back(length - count, sequence.rewind(count))
            case "m":
                wanted = life.tokens[: rng.randint(length // 2, length)] + new
                kept = len(os.path.commonprefix([life.tokens, wanted]))  # noqa: RUF071 (these are lists of tokens)
                life.went_back(kept, rewind := sequence.move_to(wanted))
                life.extended(wanted[kept:], rewind.decoded)
            case "f" if len(lives) < 3:
                lives[sequence.fork()] = life.forked()
            case "s" if len(lives) < 3:
                sequence.save(tmp_path / "saved")
                lives[context.load(tmp_path / "saved")] = life.forked()
            case _:
                sequence.close()
                del lives[sequence]
        assert [each.tokens for each in lives] == [each.tokens for each in lives.values()]
        if sequence in lives and len(sequence) and rng.random() < 0.4:
            assert_exact(model, sequence)
    sequence, life = next(iter(lives.items()))
    for new in (TEXT[:2], TEXT[:12]):  # and chance may give no rewind that a checkpoint must serve
        sequence.extend(new), life.extended(new)
    life.went_back(len(life.tokens) - 8, sequence.rewind(8))
    assert_exact(model, sequence)


def test_a_rewind_takes_the_cheapest_way(load):
    model = load("qwen35")
    sequence = model.context(window=4, precise=True).sequence()
    sequence.extend(TEXT[:50])
    for token in TEXT[50:80]:
        sequence.extend([token])
    for count, how, decoded in [(4, "window", 0), (16, "checkpoint", 10), (12, "checkpoint", 0), (8, "start", 40)]:
        assert sequence.rewind(count) == llamaroll.Rewind(how, decoded)
        assert_exact(model, sequence)


@pytest.mark.parametrize(
    ("architecture", "mode"),
    [
        ("qwen35", "replay"),
        ("deepseek4", "replay"),
        ("rwkv7", "replay"),
        ("deepseek4:snapshots", "snapshots"),
        ("rwkv7:snapshots", "checkpoints"),
        ("llama", "attention"),
    ],
)
def test_regenerating_decodes_nothing_again(load, architecture, mode):
    model = load(architecture)
    assert model.context().mode == mode
    first, again = (model.generate(TEXT[:2000], max_tokens=200) for _ in range(2))
    first.read(), again.read()
    assert (first.statistics.prompt_decoded, len(again.tokens)) == (2000, 200)
    assert again.statistics.prompt_decoded == (architecture == "llama")
    assert again.tokens == first.tokens


def test_checkpoints_stay_within_their_budget_and_the_closest_go_first(load):
    model = load("rwkv7:snapshots")
    probe = model.context().sequence()
    probe.extend(TEXT[:2])
    sequence = model.context(
        checkpoint_bytes=3 * probe._inner.state().checkpoints.kept[0].size, precise=True
    ).sequence()
    for count in (40, 2, 2, 30, 2, 20):
        sequence.extend(TEXT[:count])
    assert [each.length for each in sequence._inner.state().checkpoints.kept] == [44, 74, 96]
    assert sequence.rewind(21) == llamaroll.Rewind("checkpoint", 1)
    assert_exact(model, sequence)


def test_logits_are_the_callers_own(load):
    sequence = load("qwen35").context().sequence()
    first = sequence.extend([1, 2])
    kept = first.copy()
    sequence.logits[:] = sequence.extend([3])[:] = 0
    assert np.array_equal(first, kept)
    assert sequence.logits.any()


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda s: s.extend([1, 128]), llamaroll.TokenError),
        (lambda s: s.extend([-1]), llamaroll.TokenError),
        (lambda s: s.extend([2**40]), llamaroll.TokenError),
        (lambda s: s.extend("text"), llamaroll.TokenError),
        (lambda s: s.extend([1.5]), llamaroll.TokenError),
        (lambda s: s.move_to([5, 999]), llamaroll.TokenError),
        (lambda s: s.extend([1] * 11), llamaroll.ContextFullError),
        (lambda s: s.move_to([1] * 21), llamaroll.ContextFullError),
        (lambda s: s.fork(), llamaroll.NoFreeSequenceError),
        (lambda s: s.rewind(11), llamaroll.RewindError),
        (lambda s: s.rewind(-1), llamaroll.ArgumentError),
        (lambda s: s.generate(temperature=float("nan")), llamaroll.ArgumentError),
        (lambda s: s.generate(max_token=3), llamaroll.ArgumentError),
        (lambda s: s.generate(draft="lookup"), llamaroll.ArgumentError),
        (lambda s: s.generate(stop=[""]), llamaroll.ArgumentError),
    ],
)
def test_misuse_leaves_the_sequence_as_it_was(load, call, error):
    sequence = load("qwen35").context(length=20, sequences=1).sequence()
    logits = sequence.extend(TEXT[:10])
    with pytest.raises(error):
        call(sequence)
    assert (sequence.tokens, sequence.logits.tobytes()) == (TEXT[:10], logits.tobytes())


@pytest.mark.parametrize(
    "bad",
    [
        {"window": -1},
        {"window": 999},
        {"sequences": 0},
        {"sequences": 257},
        {"length": 0},
        {"length": 2**40},
        {"mode": "fast"},
    ],
)
def test_a_bad_context(load, bad):
    with pytest.raises(llamaroll.ArgumentError, match=next(iter(bad))):
        load("qwen35").context(**bad)


@pytest.mark.parametrize("architecture", ["qwen35", "deepseek4", "deepseek4:snapshots", "mamba"])
@pytest.mark.parametrize(
    "extreme", [{"window": 256}, {"sequences": 256, "length": 1, "window": 1}, {"window": 0, "length": 1}]
)
def test_an_extreme_context(load, architecture, extreme):
    if architecture.startswith("deepseek4") and len(extreme) == 3:
        extreme = extreme | {"sequences": 64}  # its cache is large
    assert np.isfinite(load(architecture).context(**extreme).sequence().extend([1])).all()


def test_what_a_model_lacks_is_an_error(load, tmp_path):
    model = load("qwen35")
    for call in (lambda: model.tokenize("a"), lambda: model.detokenize([1]), lambda: model.chat([{"role": "user"}])):
        with pytest.raises(llamaroll.VocabularyError):
            call()
    with pytest.raises(llamaroll.ArgumentError):
        model.context().sequence().extend([])
    with pytest.raises(llamaroll.LlamarollError, match="cannot read"):
        llamaroll.load(tmp_path / "none.gguf")


def test_a_refused_batch_is_not_taken_for_a_full_cache(open_model):
    with pytest.raises(llamaroll.LlamarollError, match="must start at 0") as refused:
        Context(open_model("deepseek4"), Settings()).decode_rows([((0,), (5,), 1, True)])
    assert "no room" not in str(refused.value)
    with pytest.raises(llamaroll.LlamarollError, match="no room"):
        (context := Context(open_model("qwen35"), Settings())).decode({0: TEXT[:250]}), context.decode({0: TEXT[:9]})


def test_an_offload_that_cannot_be_had(library):
    with pytest.raises(llamaroll.OffloadError):
        llamaroll.load(support.tiny_model("qwen35"), gpu_layers=-1)


@pytest.mark.parametrize("what", range(3))
def test_closed_things(load, what):
    model = load("qwen35", text=True)
    context = model.context(sequences=2)
    sequence = context.sequence()
    sequence.extend([7])
    reply = sequence.generate()
    for _ in range(2):
        [sequence, context, model][what].close()
    calls = [
        lambda: sequence.extend([1]),
        lambda: sequence.logits,
        sequence.fork,
        lambda: sequence.rewind(1),
        reply.read,
    ]
    for call in calls + [context.sequence] * (what > 0) + [model.context, lambda: model.tokenize("a")] * (what > 1):
        with pytest.raises(llamaroll.ClosedError):
            call()


def test_a_dropped_sequence_is_free_again(load):
    sequence = load("qwen35").context(sequences=2).sequence()
    for token in range(5):
        sequence.fork().extend([token])
    assert sequence.tokens == []


def test_a_second_thread_is_turned_away(load):
    model, inside, leave = load("qwen35"), threading.Event(), threading.Event()

    class Slow:
        def draft(self, tokens, count):
            inside.set()
            leave.wait()
            return []

    context = model.context(sequences=2)
    one, other = context.sequence(), context.sequence()
    one.extend([1])
    thread = threading.Thread(target=one.generate(draft=Slow(), depth=1, max_tokens=4).read)
    thread.start()
    inside.wait()
    try:
        for call in (lambda: other.extend([1]), context.close):
            with pytest.raises(llamaroll.ConcurrentUseError):
                call()
    finally:
        leave.set()
        thread.join()
    assert (len(one), len(other)) == (5, 0)


@pytest.mark.parametrize("architecture", ["qwen35", "rwkv7:snapshots", "deepseek4", "deepseek4:snapshots"])
def test_ctrl_c_anywhere_leaves_the_sequence_usable(load, architecture, request):
    callbacks, gc.callbacks[:] = list(gc.callbacks), []  # Python would drop an interrupt that lands in Hypothesis's.
    request.addfinalizer(lambda: gc.callbacks.extend(callbacks))
    model, inside_c = load(architecture), 0
    sequence = model.context(precise=True).sequence()
    sequence.extend(TEXT[:20])
    before = signal.signal(signal.SIGALRM, signal.default_int_handler)
    try:
        for delay in np.geomspace(2e-5, 1e-2, 25):
            gc.collect()  # Python drops an interrupt that lands in a finalizer
            try:
                signal.setitimer(signal.ITIMER_REAL, delay)
                sequence.move_to(TEXT[:15] + TEXT[100:])
                time.sleep(1)
            except KeyboardInterrupt as error:
                inside_c += error.__suppress_context__
            assert sequence.tokens == TEXT[:20]
            assert_exact(model, sequence)
            assert sequence.rewind(0).decoded <= 20
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    assert inside_c, "no decode was stopped in the middle"


def test_a_saved_sequence_loads_in_any_context(load, tmp_path):
    model = load("qwen35")
    sequence = model.context(precise=True).sequence()
    sequence.extend(TEXT[:30])
    sequence.save(tmp_path / "é.seq")
    same = model.context(precise=True).load(tmp_path / "é.seq")
    assert same.rewind(3) == llamaroll.Rewind("window", 0)
    other = model.context(mode="snapshots", precise=True).load(str(tmp_path / "é.seq"))
    for each, length in ((same, 27), (other, 30)):
        assert each.tokens == TEXT[:length]
        assert_exact(model, each)
    assert [path.name for path in tmp_path.iterdir()] == ["é.seq"]


@pytest.mark.parametrize(("sequences", "precise"), [(1, False), (2, False), (2, True)])
@pytest.mark.parametrize("unified", [False, True])
def test_a_saved_sequence_moves_between_a_unified_cache_and_another(load, tmp_path, sequences, precise, unified):
    model = load("qwen35")
    one, other = (model.context(sequences=sequences, precise=precise, unified=each) for each in (unified, not unified))
    (sequence := one.sequence()).extend(TEXT[:30])
    sequence.save(tmp_path / "saved")
    assert distance(other.load(tmp_path / "saved").extend([5]), sequence.extend([5])) < 1e-2


def test_a_damaged_or_foreign_file_is_refused(load, tmp_path):
    context, path = load("qwen35").context(), tmp_path / "saved"
    with context.sequence() as sequence:
        sequence.extend(TEXT[:30])
        sequence.save(path)
    with pytest.raises(llamaroll.SavedSequenceError, match="another model"):
        load("qwen35moe").context().load(path)
    data = path.read_bytes()
    flipped = [data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :] for at in (0, 8, 20, 44, 60, 5000, len(data) - 1)]
    for bad in [b"", b"GGUF" * 99, data[:52], data[:-1], data + b"\0", *flipped]:
        path.write_bytes(bad)
        with pytest.raises(llamaroll.SavedSequenceError):
            context.load(path)
    assert context.sequence().tokens == []


def test_format_1_is_read(load, tmp_path):
    """Written here by the documented layout, with a state that no library reads."""
    model = support.tiny_model("qwen35").read_bytes()
    owner = hashlib.sha256(struct.pack("<Q", len(model)) + model).digest()
    body = b"llamaseq" + struct.pack("<I32sQ3i", 1, owner, 3, 7, 8, 9) + b"a state of some other llama.cpp"
    (tmp_path / "saved").write_bytes(body + hashlib.sha256(body).digest())
    sequence = (model := load("qwen35")).context(precise=True).load(tmp_path / "saved")
    assert sequence.tokens == [7, 8, 9]
    assert_exact(model, sequence)


def test_the_state_in_format_1_is_used(load, tmp_path):
    model = load("qwen35")
    sequence = model.context(precise=True).sequence()
    sequence.extend(TEXT[:30])
    head = struct.pack("<8sI32sQ30i", b"llamaseq", 1, model._weights.origin.samples[0], 30, *TEXT[:30])
    body = head + sequence._engine.native.save(0)
    (tmp_path / "saved").write_bytes(body + hashlib.sha256(body).digest())
    loaded = model.context(precise=True).load(tmp_path / "saved")
    assert loaded.rewind(3) == llamaroll.Rewind("window", 0)
    assert_exact(model, loaded)


def test_ctrl_c_between_a_restore_and_its_trim_leaves_no_attention_cells_behind(load, monkeypatch):
    def interrupted(self, *arguments, **options):
        restore(self, *arguments, **options)
        raise KeyboardInterrupt

    model, restore = load("qwen35"), Context.restore
    sequence = model.context(precise=True).sequence()
    sequence.extend(TEXT[:20])
    sequence.extend(TEXT[20:60])
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Context, "restore", interrupted)
        sequence.rewind(40)
    sequence.extend(TEXT[60:62])
    assert sequence.tokens == TEXT[:62]
    assert_exact(model, sequence)
