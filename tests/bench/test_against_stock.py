"""Our server against stock's, under default flags."""

import json

import pytest
import support
from click.testing import CliRunner

from llamaroll.bench.against_stock import talking
from llamaroll.bench.against_stock.figure import Figure
from llamaroll.cli.bench import bench, shared
from llamaroll.report import against_stock


@pytest.mark.parametrize(
    ("figure", "ratio", "status", "ending"),
    [
        (Figure("at the limit", "MiB", 60, 180, 3), 3, 0, "3.00"),
        (Figure("beyond it", "MiB", 60, 240, 3), 4, 1, "OVER"),
        (Figure("none in either", "stops", 0, 0), 1, 0, "1.00"),
        (Figure("none in stock", "stops", 0, 1), None, 1, "OVER"),
        (Figure("a time", "ms/token", 10, 20, 1.02, (1.9, 2.1)), 2, 0, "over"),
    ],
)
def test_only_a_count_over_its_limit_fails(monkeypatch, figure, ratio, status, ending):
    monkeypatch.setattr(shared, "both", lambda *_: (None, None))
    monkeypatch.setattr(shared, "machine", lambda *_: "a machine")
    monkeypatch.setattr("llamaroll.cli.bench.against_stock._served", lambda *_: ())
    monkeypatch.setitem(talking.ROWS, "chat", lambda pair: [figure])
    words = ["--against-stock", "--row", "chat", "--kind", "hybrid", "--json"]
    done = CliRunner().invoke(bench, words, standalone_mode=False)
    found = json.loads(done.stdout)
    assert (done.return_value, found["passed"], found["figures"][0]["ratio"]) == (status, not status, ratio)
    assert list(against_stock.table([("hybrid", "chat", figure)]))[1].endswith(ending)


@pytest.mark.slow
def test_no_count_is_worse_than_its_limit(stock_server_build, server_build):
    rows = ("--row", "memory", "--row", "regenerate", "--row", "chat", "--row", "stops")
    found = support.report("bench", "--against-stock", *rows, "--quick-build")
    stock = {(each["kind"], each["name"]): each["stock"] for each in found["figures"]}
    assert found["passed"]
    held = ("memory growth", "peak memory", "regenerate, --cache-ram 16", "regenerate in a chat", "the whole chat")
    assert {("hybrid", f"serve: {name}") for name in held} <= stock.keys()
    assert stock["hybrid", "memory growth"] > 2 * 19, "stock keeps two checkpoints"
    assert [stock[kind, "regenerate, --cache-ram 16"] for kind in talking.MODELS] == [4, 1]
    assert [stock[kind, "stops in a long chat"] for kind in talking.MODELS] == [3, 0]


@pytest.mark.slow
def test_the_times_come_from_pairs(stock_server_build, server_build):
    chosen = ("--row", "time", "--row", "drafts", "--kind", "attention", "--seconds", 0, "--threads", 1)
    found = support.report("bench", "--against-stock", *chosen, "--quick-build")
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
