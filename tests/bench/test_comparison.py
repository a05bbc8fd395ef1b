"""The comparison of servers, and the flags that choose its rows."""

import json

import pytest
import support
from click.testing import CliRunner

from llamaroll.bench.comparison import rivals, rows
from llamaroll.bench.comparison.figure import Figure
from llamaroll.bench.comparison.rivals import Rival
from llamaroll.cli import advice
from llamaroll.cli.bench import bench, shared
from llamaroll.harness import server_models
from llamaroll.models import sized, smollm
from llamaroll.report import comparison as page


def invoke(*words):
    return CliRunner().invoke(bench, list(map(str, words)), standalone_mode=False, catch_exceptions=False)


def report(*words):
    return json.loads(invoke(*words, "--quick-build", "--threads", 1, "--json").stdout)


@pytest.fixture
def tiny_talkers(monkeypatch, server_build):
    """Puts tiny random models in the place of the talking ones, and of the real shape."""

    def cached(name, quantized):
        return server_models.model(server_build, "llama" if name == "smollm2" else "qwen35", name, keys)

    keys = {"vocab_size": 9024, "context_length": 8192}
    monkeypatch.setattr(smollm, "cached", cached)
    monkeypatch.setitem(sized.REAL, "qwen3.5-0.8b", ("qwen35", {"context_length": 8192}))


@pytest.mark.parametrize(
    ("row", "stock", "ours", "ratio", "status", "ending"),
    [
        ("memory", 60, 180, 3, 0, "limit 3.00"),
        ("memory", 60, 240, 4, 1, "limit 3.00 OVER"),
        ("chat", 0, 0, 1, 0, "limit 1.00"),
        ("chat", 0, 1, None, 1, "limit 1.00 OVER"),
        ("time", 10, 20, 2, 0, "limit 1.02 over"),
    ],
)
def test_only_a_count_over_its_limit_fails(monkeypatch, row, stock, ours, ratio, status, ending):
    monkeypatch.setattr(shared, "both", lambda *_: ("stock", "ours"))
    monkeypatch.setattr(shared, "machine", lambda *_: "a machine")
    monkeypatch.setattr(smollm, "cached", lambda *_, quantized: "a model")
    monkeypatch.setattr(advice, "drafts", lambda *_: advice.Drafts())
    turns = {"stock": [stock], "ours": [ours]}
    monkeypatch.setitem(rows.COUNTS, row, (lambda rival: {"a count": turns[rival.build][0]}, "MiB"))
    monkeypatch.setattr(rows, "time", lambda *_: [Figure("a time", "ms/token", name, turns, 128) for name in turns])
    words = ["--against-stock", "--row", row, "--kind", "hybrid"]
    done = invoke(*words, "--json")
    found = json.loads(done.stdout)
    [figure] = found["figures"]
    assert (done.return_value, found["passed"]) == (status, not status)
    assert (figure["stock"], figure["ours"], figure["ratio"]) == (stock, ours, ratio)
    [line] = [line for line in invoke(*words).stdout.splitlines() if line.startswith("  ours")]
    assert line.endswith(ending)


def test_each_flag_reads_the_same_turns_in_its_own_way():
    turns = {"stock, plain": [10, 10, 20], "stock, n-gram": [8, 8, 16], "ours, n-gram, replay": [5, 4, 23]}
    summed, median = (Figure("work", "ms/token", "ours, n-gram, replay", turns, 96, way) for way in (True, False))
    assert [page.against_stock("", "", each)["ours"] for each in (summed, median)] == [8, 5]
    assert page.cost(summed) == {
        "work": "work",
        "tokens": 96,
        "turns": 3,
        "tokens_per_second": 100,
        "ratio": 0.5,
        "quartiles": pytest.approx((0.45, 0.825)),
        "ratio_of_sums": 0.8,
    }
    assert page.speed(median) == {
        "text": "work",
        "way": "ours, n-gram, replay",
        "tokens_per_second": 200,
        "over_plain": 2,
        "quartiles": pytest.approx((1 + 10 / 23, 2.25)),
        "over_stock": 1.6,
        "rejected": None,
        "in_python": None,
    }


def test_every_server_gets_each_turn_and_is_charged_for_its_own(server_build):
    def workload(servers):
        while True:
            seconds, tokens = rivals.turn(servers, [5, 6, 7], 4)
            assert (len(seconds), len(tokens)) == (3, 4)
            yield [0.004, 0.008, 0.002]

    rival = Rival(server_build, ("-m", server_models.model(server_build, "qwen35", "target"), "-t", 1, "-c", 256))
    found = rivals.timed(dict.fromkeys("abc", rival), "work", workload, tokens=4, seconds=0.03, summed=True)
    assert [(each.rival, len(each.own), each.value) for each in found] == [("a", 7, 1), ("b", 7, 2), ("c", 7, 0.5)]


@pytest.mark.slow
def test_a_timed_reply_continues_a_prompt_that_the_servers_hold(stock_server_build, server_build, monkeypatch):
    def spy(servers, prompt, count):
        replies = [server.complete(prompt, count) for server in servers]
        decoded.append((count, [reply["timings"]["prompt_n"] for reply in replies]))
        return [1, 1], replies[0]["tokens"]

    decoded, flags = [], ("-m", server_models.model(server_build, "qwen35", "target"), "-t", 1, "-c", 1024)
    monkeypatch.setattr(rows, "turn", spy)
    list(rows.reply({"stock": Rival(stock_server_build, flags), "ours": Rival(server_build, flags)}, "", "prose", 0))
    assert [counts for count, counts in decoded[1:] if count > 1] == [[1, 1]] * 5


@pytest.mark.slow
def test_the_cost_of_checkpoints_is_timed_in_pairs(tiny_talkers):
    costs = report("--checkpoint-cost", "--seconds", 0)["costs"]
    assert [(each["work"], each["tokens"], each["turns"]) for each in costs] == [
        ("generation", 128, 5),
        ("prefill", 1100, 5),
    ]
    assert all(each["quartiles"][0] <= each["ratio"] <= each["quartiles"][1] for each in costs)


@pytest.mark.slow
def test_every_server_is_timed_end_to_end(tiny_talkers, stock_server_build):
    programs = [word for name in ("stock", "ours", "replay", "no-replay") for word in ("--program", name)]
    speeds = report("--end-to-end", "--task", "drafter", *programs, "--seconds", 0)["speeds"]
    assert [(each["way"], each["over_stock"] is not None, each["rejected"] is not None) for each in speeds] == [
        ("stock, plain", False, False),
        ("ours, plain", True, False),
        ("stock, hybrid drafter", False, True),
        ("ours, hybrid drafter", True, True),
        ("ours, hybrid drafter, replay", True, True),
        ("ours, hybrid drafter, no replay", True, True),
    ]


@pytest.mark.slow
def test_only_the_chosen_rows_of_the_python_api_are_timed(stock):
    chosen = "--hybrid", "talking-large", "--task", "copy", "--program", "python", "--draft", 16
    found = support.report("bench", "--end-to-end", "--seconds", 0, "--threads", 1, *chosen)
    assert found["model"] == "talking-large"
    assert [(each["text"], each["way"]) for each in found["speeds"]] == [
        ("copy and edit", "Python, plain"),
        ("copy and edit", "Python, prompt lookup"),
    ]


@pytest.mark.slow
def test_the_large_hybrid_copies_so_that_n_gram_drafts_are_accepted(stock_server_build, server_build):
    chosen = "--hybrid", "talking-large", "--task", "copy", "--program", "replay"
    plain, drafted = report("--end-to-end", *chosen, "--seconds", 0)["speeds"]
    assert (plain["way"], plain["over_plain"], plain["rejected"]) == ("stock, plain", 1, None)
    assert drafted["way"] == "ours, n-gram, replay"
    assert drafted["rejected"] < 0.5


@pytest.mark.slow
def test_no_count_is_worse_than_its_limit(stock_server_build, server_build):
    rows = ("--row", "memory", "--row", "regenerate", "--row", "chat", "--row", "stops")
    found = support.report("bench", "--against-stock", *rows, "--quick-build")
    stock = {(each["kind"], each["name"]): each["stock"] for each in found["figures"]}
    assert found["passed"]
    held = ("memory growth", "peak memory", "regenerate, --cache-ram 16", "regenerate in a chat", "the whole chat")
    assert {("hybrid", f"serve: {name}") for name in held} <= stock.keys()
    assert stock["hybrid", "memory growth"] > 2 * 19, "stock keeps two checkpoints"
    assert [stock[kind, "regenerate, --cache-ram 16"] for kind in ("hybrid", "attention")] == [4, 1]
    assert [stock[kind, "stops in a long chat"] for kind in ("hybrid", "attention")] == [3, 0]


@pytest.mark.slow
def test_the_times_come_from_pairs(tiny_talkers, stock_server_build):
    chosen = ("--row", "time", "--row", "drafts", "--kind", "attention", "--seconds", 0)
    found = report("--against-stock", *chosen)
    assert [(each["name"], each["limit"], len(each["quartiles"])) for each in found["figures"]] == [
        ("generation", 1.02, 2),
        ("prefill", 1.02, 2),
        ("copy, n-gram drafts", 1, 2),
        ("prose, n-gram drafts", 1, 2),
    ]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("--against-stock --reuse", "separate benchmarks"),
        ("--against-stock --window 7", "--window belongs to the rounds, not to --against-stock"),
        ("--against-stock --row memory --seconds 1", "belongs to --row time"),
        ("--against-stock --row time --draft 4", "belongs to --row drafts"),
        ("--against-stock --backend rpc", "runs llama-server as it is"),
        ("--row time", "belongs to --against-stock"),
    ],
)
def test_misuse(arguments, words):
    assert words in support.error("bench", *arguments.split())
