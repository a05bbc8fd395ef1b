import itertools
import tracemalloc

import pytest
import support

from llamaroll.bench import advice, measure
from llamaroll.bench.arm import Arm, Work
from llamaroll.bench.measure import Figure, Line
from llamaroll.checks.driver.lab import Subject
from llamaroll.models import sized
from llamaroll.native.context import Context
from llamaroll.native.model import Model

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
                arm.turn()
            ends.append((context.length(0), int(context.decode({0: [1]})[0].argmax())))
    assert ends == [(16 + 4 + 2 * (3 + 4), ends[0][1])] * 4


def test_turns_are_paired_and_each_goes_first():
    clock = itertools.count(1)
    times = measure.paired(dict.fromkeys("abc", lambda: next(clock)), seconds=0)
    turns = list(zip(*times.values(), strict=True))
    assert [max(turn) - min(turn) for turn in turns] == [2] * 5
    assert {turn.index(min(turn)) for turn in turns} == {0, 1, 2}


@pytest.mark.parametrize(
    ("acceptance", "flags", "speedup"),
    [(0.1, "", 1), (0.5, "--spec-draft-n-max 1", 1.5 / 1.3), (0.9, "--gdn-replay --spec-draft-n-max 3", 3.439 / 2.1)],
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
    [(["--shape", "qwen"], "unknown shape"), (["--plot", "plot.doc"], ".svg"), (["--stock"], "no replay mode")],
)
def test_misuse(stock, arguments, words):
    assert words in support.error("bench", *arguments)


@pytest.mark.slow
@pytest.mark.parametrize("name", sized.REAL)
def test_a_real_shape_gives_finite_logits(library, name):
    with (
        Model(library, measure.shaped(library.build, name)) as shaped,
        Context(shaped, Work("round", 3).settings("replay", 2)) as context,
    ):
        assert context.replay
        assert 0 < context.decode({0: range(4)})[0].std() < 100


def test_a_round_with_checkpoints_allocates_no_copy_of_the_state(open_model):
    work = Work("round", 7)
    with Context(open_model("mamba2"), work.settings("checkpoints", 1)) as context:
        arm = Arm(context, "checkpoints", work)
        arm.turn()
        tracemalloc.start()
        try:
            arm.turn()
            peak = tracemalloc.get_traced_memory()[1]
        finally:
            tracemalloc.stop()
        assert peak < arm.saved_bytes == len(context.save(0, partial=True))
