"""A baseline lets a tree with known bugs pass, until something gets worse."""

import shutil

import pytest
import support

from llamaroll._errors import LlamarollError
from llamaroll.build.result import Build
from llamaroll.checks.driver import suite
from llamaroll.checks.forks import baseline
from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.checks.scenario import parse
from llamaroll.harness import tested

CELL = "fork-pending", "qwen35"
STOCK = ("--stock", "--arch", "qwen35,mamba2", "--scenario", "fork-pending,isolation")


@pytest.mark.parametrize(
    ("before", "now", "kind"),
    [
        ("exact", "wrong", "worse"),
        ("exact", "no rollback", "worse"),
        ("refused", "crashed", "worse"),
        ("exact", "not checked", "worse"),
        ("wrong", "not checked", "worse"),
        ("wrong", "inconclusive", "worse"),
        ("wrong", "crashed", None),
        ("not checked", "not checked", None),
        ("wrong", "exact", "better"),
        ("not checked", "wrong", "new"),
        (None, "wrong", "new"),
    ],
)
def test_what_counts_as_a_change(before, now, kind):
    changes = baseline.compare({CELL: Verdict(before)} if before else {}, {CELL: Verdict(now)})
    assert [name for name, found in vars(changes).items() if found] == [kind] * bool(kind)


def test_format_1_reads_however_it_was_saved(tmp_path):
    text = (support.ROOT / "tests/data/baseline-format-1.txt").read_text()
    wanted = {CELL: "wrong", ("isolation", "my model.gguf"): "exact", ("rewind-depths", "mamba"): "no rollback"}
    for data in (text.encode(), text.replace("\n", " \r\n\r\n").replace("wrong", "Wrong").encode("utf-8-sig")):
        (tmp_path / "file").write_bytes(data)
        assert baseline.read(tmp_path / "file") == wanted
    baseline.write(tmp_path / "file", wanted)
    assert (tmp_path / "file").read_text() == text


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("", "holds no verdicts"),
        ("a b exact", "format 1"),
        ("format 2", "Upgrade"),
        ("format 1\n<<<<<<< HEAD", "line 2"),
        ("format 1\na b exact\na b wrong", "two verdicts"),
    ],
)
def test_a_mistake_is_named(tmp_path, text, words):
    (tmp_path / "file").write_text(text)
    with pytest.raises(LlamarollError, match=words):
        baseline.read(tmp_path / "file")


def test_stock_passes_its_own_baseline_and_fails_that_of_the_series(tmp_path):
    known, summary = tmp_path / "known.txt", tmp_path / "summary.md"
    text = support.llamaroll("check", *STOCK, "--write-baseline", known).stdout
    assert "fix: recurrent-fork-pending (" in text
    assert "anyone who forks after a rejected draft" in " ".join(text.split())
    assert "0 cells are worse" in support.llamaroll("check", *STOCK, "--baseline", known).stdout
    better = support.report("check", *STOCK[1:], "--baseline", known)["baseline"]["better"]
    assert {"scenario": "fork-pending", "model": "qwen35", "before": "wrong", "now": "exact"} in better

    support.llamaroll("check", "--arch", "qwen35", "--scenario", "fork-pending", "--write-baseline", known)
    assert len(baseline.read(known)) == 4, "the other cells are kept"
    text = support.llamaroll("check", *STOCK, "--baseline", known, "--markdown", summary, status=1).stdout
    assert "fork-pending, was exact, now wrong: qwen35" in text
    assert "fork-pending" in summary.read_text()
    assert "isolation" not in summary.read_text() + text
    assert "none of this run's cells" in support.error("check", "--arch", "llama", *STOCK[3:], "--baseline", known)


def test_a_scenario_that_needs_what_the_library_lacks_is_not_checked(patched, tmp_path):
    headers = shutil.copytree(patched.include_dirs[0], tmp_path / "include")
    header = headers / "llama.h"
    header.write_text(header.read_text().replace("LLAMA_STATE_SEQ_FLAGS_ON_DEVICE", "LLAMA_SOMETHING_ELSE"))
    build = Build.foreign(patched.lib_dir, [headers])
    results = suite.check(build, tested.models(build, ["qwen35"]), parse.find(["restore-device", "isolation"]))
    cells = results.rows[0].cells
    assert (cells["isolation"].verdict, cells["restore-device"].verdict) == ("exact", "not checked")
    assert "no LLAMA_STATE_SEQ_FLAGS_ON_DEVICE" in cells["restore-device"].worst.detail
    assert results.exit_status == 0
