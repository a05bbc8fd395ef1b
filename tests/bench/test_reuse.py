"""The count of tokens decoded again."""

import itertools

import pytest
import support

from llamaroll.bench.reuse import counting
from llamaroll.bench.reuse.counting import CONTROL, OUR_CONTROL, Row, Total, Way
from llamaroll.bench.reuse.workloads import WORKLOADS
from llamaroll.report import speed


def row(name, control, our_control, ours):
    return Row(name, [1000] * len(control), {CONTROL: control, OUR_CONTROL: our_control, "ours": ours})


def test_a_gain_in_one_workload_does_not_hide_a_loss_in_another():
    rows = [row("loss", [90, 10], [90, 10], [90, 60]), row("gain", [100], [60], [70])]
    assert counting.totals(rows)["ours"] == Total(220, 20, 1.1, 1.25, 220 / 160)
    *_, ratio, without_gains, over_ours = (line.split() for line in speed.reuse(rows))
    assert (ratio[-1], without_gains[-1], over_ours[-1]) == ("1.100", "1.250", "1.375")


@pytest.mark.parametrize(("our_control", "same"), [([90, 10], True), ([10, 90], False)])
def test_the_controls_are_the_same_only_if_every_request_is(our_control, same):
    text = "\n".join(speed.reuse([row("chat", [90, 10], our_control, [90, 60])]))
    assert ("the same tokens" in text, "our control" in text) == (same, not same)


@pytest.mark.parametrize(("replay", "columns"), [([90, 60], 1), ([60, 90], 2)])
def test_replay_has_a_column_only_where_it_is_not_the_default(replay, columns):
    found = row("chat", [90, 10], [90, 10], [90, 60])
    found.decoded["ours, replay"] = replay
    assert list(speed.reuse([found]))[1].count("ours") == columns


@pytest.mark.slow
def test_a_hybrid_without_checkpoints_decodes_the_whole_document_again(server_build):
    ways = {
        CONTROL: Way(server_build, hybrid=False),
        "none": Way(server_build, hybrid=True, flags=("--ctx-checkpoints", "0")),
    }
    [found] = counting.count(ways, ["short-questions"])
    assert found.decoded["none"] == found.prompt_tokens
    assert found.decoded[CONTROL][0] == found.prompt_tokens[0] > 3000
    assert max(found.decoded[CONTROL][1:]) < 50


@pytest.mark.slow
def test_the_client_sends_back_the_very_tokens_that_the_server_generated(server_build):
    """Otherwise the control would decode the replies again too, and hide what a hybrid loses."""
    cut, cancelled = counting.count({CONTROL: Way(server_build, hybrid=False)}, ["cut-reply", "cancelled-stream"])
    assert cut.decoded[CONTROL][1:] == [1, 1, 1]
    assert cancelled.decoded[CONTROL][1::2] == [1, 1]


def test_every_workload_is_documented():
    page = (support.ROOT / "docs/bench.md").read_text()
    assert [name for name in WORKLOADS if f"`{name}`" not in page] == []


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--reuse", "--workload", "clocks"], "unknown workload"),
        (["--reuse", "--checkpoint-cost"], "separate benchmarks"),
        (["--seed", "0"], "belongs to --reuse or --trace"),
        (["--reuse", "--seconds", "1"], "not to --reuse"),
        (["--trace", __file__, "--workload", "clock"], "not to --trace"),
        (["--trace", __file__, "--end-to-end"], "separate benchmarks"),
    ],
)
def test_misuse(arguments, words):
    assert words in support.error("bench", *arguments)


@pytest.mark.slow
def test_a_hybrid_decodes_at_most_a_tenth_more_than_the_control(stock_server_build, server_build):
    found = support.report("bench", "--reuse", "--seed", 1)
    decoded = {workload["workload"]: workload["decoded"] for workload in found["workloads"]}
    assert (found["format"], list(decoded)) == (1, list(WORKLOADS))
    shared = [name for name, ways in decoded.items() if ways[OUR_CONTROL] != ways[CONTROL]]
    assert shared == ["parallel-agents", "agents-together"]
    for name, way in itertools.product(shared, (OUR_CONTROL, "ours")):
        assert sum(decoded[name][way]) < sum(decoded[name][CONTROL]) / 2
    others = [ways for name, ways in decoded.items() if name != "agents-together"]
    assert sum(sum(ways["stock"]) for ways in others) > 1.5 * sum(sum(ways[CONTROL]) for ways in others)
    assert found["totals"]["ours"]["ratio_without_gains"] <= 1.08
    for way in ("ours", "ours, replay", "ours, no replay"):
        assert found["totals"][way]["ratio_without_gains"] <= 1.10
        for name in ("short-questions", "long-questions", "shared-system-prompt", "clock", "infill"):
            again = [own - control for own, control in zip(decoded[name][way], decoded[name][CONTROL], strict=True)]
            assert max(again[2:]) <= 8, (way, name)
    assert decoded["cut-reply"]["ours, replay"][1:3] == [1, 1]
