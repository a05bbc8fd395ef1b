import itertools
import tracemalloc
from functools import partial

import gguf
import pytest
import support

from llamaroll.bench import advice, measure
from llamaroll.bench.arm import Arm
from llamaroll.bench.measure import Figure, Line
from llamaroll.bench.work import Work, named
from llamaroll.harness.lab import Subject
from llamaroll.models import sized, tiny, writer
from llamaroll.native.context import Context
from llamaroll.native.model import Model, tensors_wanted
from llamaroll.native.quantize import quantize

QUICK = ("--seconds", 0, "--window", 3, "--sweep", 1, "--threads", 1)


@pytest.mark.slow
def test_every_way_is_measured_and_drawn(tmp_path, stock):
    found = support.report("bench", "--model", support.tiny_model("qwen35"), *QUICK, "--plot", tmp_path / "plot.svg")
    [lines] = found["models"].values()
    assert [tuple(line["work"].values())[:3] for line in lines] == [
        ("round", 1, 1),
        ("round", 3, 1),
        ("round", 3, 4),
        ("token", 3, 1),
        ("prefill", 3, 1),
    ]
    size = {way: figure["recurrent_bytes"] for way, figure in lines[1]["figures"].items()}
    assert size["floor"] < size["replay"] < size["checkpoints"] < size["snapshots"] == 4 * size["floor"]
    assert lines[1]["figures"]["floor"]["ratio"] == 1
    assert found["advice"].keys() == {"way", "depth", "speedup", "flags"}
    assert "recurrent memory" in (tmp_path / "plot.svg").read_text()


@pytest.mark.slow
def test_a_way_that_the_model_lacks_is_left_out(stock):
    text = support.llamaroll("bench", "--model", support.tiny_model("mamba"), *QUICK).stdout
    assert "replay" in text
    assert "snapshots" not in text
    assert "simulated" in text
    assert max(map(len, text.splitlines())) <= 100


def test_a_round_is_measured_against_the_floor(stock, patched):
    subject, ways = Subject(support.tiny_model("qwen35")), ["floor", "snapshots", "replay"]
    [line] = measure.measure(stock, patched, subject, [Work("round", 3)], ways, seconds=0)
    floor, snapshots, replay = (line.figures[way] for way in ways)
    assert (line.turns, floor.ratio) == (5, 1)
    assert floor.recurrent_bytes < replay.recurrent_bytes < snapshots.recurrent_bytes


def test_the_ways_keep_the_same_tokens(open_model):
    work, ends = Work("round", 7), []
    for way in ("checkpoints", "snapshots", "replay", "portable"):
        with Context(open_model("qwen35"), work.settings(way, 1)) as context:
            arm = Arm(context, way, work)
            for _ in range(3):
                arm.part()
            ends.append((context.length(0), int(context.decode({0: [1]})[0].argmax())))
    assert ends == [(work.prompt + 4 + 2 * (3 + 4), ends[0][1])] * 4


def test_turns_are_paired_and_each_goes_first():
    clock = itertools.count(1)
    times = measure.paired(dict.fromkeys("abc", lambda: next(clock)), seconds=0)
    turns = list(zip(*times.values(), strict=True))
    assert [max(turn) - min(turn) for turn in turns] == [2] * 5
    assert {turn.index(min(turn)) for turn in turns} == {0, 1, 2}


@pytest.mark.parametrize(
    ("acceptance", "flags", "speedup"),
    [
        (0.1, "", 1),
        (0.5, "--no-gdn-replay --spec-draft-n-max 1", 1.5 / 1.3),
        (0.9, "--gdn-replay --spec-draft-n-max 3", 3.439 / 2.1),
    ],
)
def test_advice(acceptance, flags, speedup):
    def line(kind, window, floor, **ratios):
        figures = {
            way: Figure(floor * ratio, ratio, (ratio, ratio), 0) for way, ratio in {"floor": 1, **ratios}.items()
        }
        return Line(Work(kind, window), 5, figures)

    lines = [
        line("token", 3, 1),
        line("round", 1, 1.2, snapshots=1, replay=1.1),
        line("round", 3, 2, snapshots=1.2, replay=0.9),
    ]
    best = advice.advise(lines, acceptance=acceptance, draft_cost=0.1)
    assert (best.flags, best.speedup) == (flags, pytest.approx(speedup))


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--shape", "qwen"], "unknown shape"),
        (["--plot", "plot.doc"], ".svg"),
        (["--stock"], "no replay mode"),
        (["--work", "tokens"], "unknown work"),
        (["--work", "rewind:8"], "from 1 to 7"),
        (["--work", "round:"], "after its colon"),
        (["--work", "round", "--draft", "8"], "does not fit"),
        (["--task", "copy"], "belongs to --end-to-end"),
        (["--end-to-end", "--task", "drafter", "--program", "python"], "only the servers"),
        (["--draft", "3"], "belongs to --work"),
        (["--reuse", "--quant", "q8_0"], "belongs to the rounds"),
        (["--acceptance", "0.5"], "is for the advice"),
    ],
)
def test_misuse(stock, arguments, words):
    assert words in support.error("bench", *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", sized.REAL)
@pytest.mark.parametrize("quant", ["Q4_0", "Q4_K_M"])
def test_a_real_shape_gives_finite_logits(library, name, quant):
    with (
        Model(library, measure.shaped(library.build, name, quant)) as shaped,
        Context(shaped, Work("round", 3).settings("replay", 2)) as context,
    ):
        assert context.replay
        assert 0 < context.decode({0: range(4)})[0].std() < 100


def test_a_round_with_checkpoints_allocates_no_copy_of_the_state(open_model):
    work = Work("round", 7)
    with Context(open_model("mamba2"), work.settings("checkpoints", 1)) as context:
        arm = Arm(context, "checkpoints", work)
        arm.part()
        tracemalloc.start()
        try:
            arm.part()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < arm.saved_bytes == len(context.save(0, partial=True))


def test_a_turn_is_the_mean_of_its_parts_and_the_parts_alternate():
    clock = itertools.count(1)
    times = measure.paired(dict.fromkeys("ab", lambda: next(clock)), seconds=0, parts=2)
    assert [a + b for a, b in zip(times["a"], times["b"], strict=True)] == [13, 21, 29, 37, 45], (
        "the first turn only warms up"
    )
    assert max(abs(a - b) for a, b in zip(times["a"], times["b"], strict=True)) <= 1


def test_names_select_work():
    assert [str(work) for work in named(["Rewind", "round:4", "verify", "token", "rewind:16"], [256], 3)] == [
        *(f"rewind of {depth}, K=256" for depth in (1, 16, 128, 256)),
        "round of 4, K=256, 4 sequences",
        "verifying 4, K=256",
        "plain token, K=256",
    ]


def timed_calls(model, work, way, turns, monkeypatch):
    """For each run of the work in the timed parts: the length and the reach before it, and the length after it."""
    with Context(model, work.settings(way, 1)) as context:
        arm, seen = Arm(context, way, work), []
        run = arm._run

        def spy():
            before = context.length(0), context.reach(0)
            run()
            seen.append((*before, context.length(0)))

        monkeypatch.setattr(arm, "_run", spy)
        return [call for _ in range(turns * work.parts) if arm.part() for call in seen[-work.repeats :]]


def test_plain_tokens_are_timed_with_a_full_replay_log_at_the_floors_positions(open_model, monkeypatch):
    work = Work("token", 40)
    floor, replay = (timed_calls(open_model("qwen35"), work, way, 7, monkeypatch) for way in ("floor", "replay"))
    assert [call[::2] for call in floor] == [call[::2] for call in replay]
    assert min(reach for _, reach, _ in replay) >= 40
    starts = [start for start, _, _ in replay]
    assert starts.count(starts[0]) == 2, "the context was to fill up once"
    for turn in range(0, 7 * 32, 32):
        assert starts[turn : turn + 32] == list(range(starts[turn], starts[turn] + 32))


@pytest.mark.parametrize("depth", [1, 16, 40])
def test_a_rewind_is_timed_with_one_token_at_the_floors_position(open_model, monkeypatch, depth):
    work = Work("rewind", 40, tokens=depth)
    floor, replay = (timed_calls(open_model("qwen35"), work, way, 70, monkeypatch) for way in ("floor", "replay"))
    assert [end for *_, end in floor] == [end for *_, end in replay]
    assert {start - end for start, _, end in replay} == {depth - 1}
    assert min(reach for _, reach, _ in replay) >= 40
    assert len({start % 16 for start, _, _ in replay[:16]}) == 16


@pytest.mark.slow
def test_only_the_chosen_work_and_ways_are_timed(stock):
    chosen = "--work", "rewind:20", "--work", "verify", "--way", "off", "--way", "snapshots", "--window", 20
    found = support.report("bench", "--model", support.tiny_model("qwen35"), "--seconds", 0, "--threads", 1, *chosen)
    [lines] = found["models"].values()
    assert [(line["work"]["kind"], line["work"]["tokens"], list(line["figures"])) for line in lines] == [
        ("rewind", 20, ["floor", "off"]),
        ("verify", 8, ["floor", "off", "snapshots"]),
    ]


@pytest.mark.parametrize(("quant", "kinds"), [("Q8_0", {"Q8_0"}), ("Q4_K_M", {"Q4_K", "Q6_K", "Q5_0"})])
def test_random_weights_have_the_types_that_the_quantizer_gives(library, tmp_path, quant, kinds):
    changes = {"embedding_length": 256, "feed_forward_length": 256}
    wanted, quantizer = partial(tensors_wanted, library), partial(quantize, library)
    drawn = gguf.GGUFReader(sized.quantized("qwen35", changes, wanted, quant, quantizer)).tensors
    floats = {tensor.name: gguf.quants.dequantize(tensor.data, tensor.tensor_type) for tensor in drawn}
    writer.write(tmp_path / "floats.gguf", "qwen35", tiny.keys_of("qwen35") | changes, floats.items())
    quantizer(tmp_path / "floats.gguf", tmp_path / "real.gguf", quant)
    real = gguf.GGUFReader(tmp_path / "real.gguf").tensors
    assert {tensor.name: tensor.tensor_type for tensor in drawn} == {tensor.name: tensor.tensor_type for tensor in real}
    matrices = [tensor for tensor in drawn if tensor.tensor_type.name != "F32"]
    assert {tensor.tensor_type.name for tensor in matrices} == kinds
    for tensor in matrices:
        assert floats[tensor.name].std() == pytest.approx(int(tensor.shape[0]) ** -0.5, rel=0.1), tensor.name
