import html.parser
import shlex
from dataclasses import replace

import junitparser
import pytest
import support

from llamaroll.checks.driver import suite
from llamaroll.checks.oracle.verdict import Outcome, Verdict
from llamaroll.checks.scenario import parse
from llamaroll.harness import tested
from llamaroll.models import tiny
from llamaroll.models.architectures import KEYS
from llamaroll.native.context import Settings
from llamaroll.report import terminal
from llamaroll.report.summary import Summary

NAME = "<img src=x onerror=alert(1)> é\x1b[31m.gguf"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every report of one failing check."""
    folder = tmp_path_factory.mktemp("reports")
    tiny.write(folder / NAME, "qwen35", "0.3.38")
    models = ("--arch", "mamba,kimi-k3", "--model", folder / NAME)
    outputs = [word for kind in ("junit", "html", "markdown") for word in (f"--{kind}", folder / kind)]
    done = support.llamaroll(
        "check", "--stock", "--grid", *models, "--scenario", "isolation,fork-pending", *outputs, status=1
    )
    (folder / "terminal").write_text(done.stdout)
    return folder


def test_the_terminal_report_reads_without_colour(folder):
    text = (folder / "terminal").read_text()
    assert "\x1b" not in text
    assert [line.split()[1:] for line in text.splitlines() if line.startswith(("mamba ", "kimi-k3 "))] == [
        ["-", "-"],
        [".", "W"],
    ]
    assert "steps: decode 0:9; decode 0:5; rewind 0 3; fork 0 1" in text


@pytest.mark.slow
def test_the_whole_matrix_fits_100_columns_and_its_commands_run_again():
    lines = support.llamaroll("check", "--stock", "--grid", "--arch", "nemotron_h_moe", status=1).stdout.splitlines()
    assert max(len(line) for line in lines if "again: " not in line) <= 100
    assert all(any(name in line for line in lines) for name in parse.built_in())
    command = shlex.split(next(line for line in lines if "again: " in line))[2:]
    assert "The contract does not hold" in support.llamaroll(*command, status=1).stdout


def test_junit(folder):
    xml = junitparser.JUnitXml.fromfile(str(folder / "junit"))
    assert (xml.tests, xml.failures, xml.skipped, xml.errors) == (6, 2, 2, 0)


@pytest.mark.parametrize("kind", ["html", "markdown"])
def test_names_stay_text_and_nothing_is_fetched(folder, kind):
    tags, text = [], []
    parser = html.parser.HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append((tag, dict(attributes)))
    parser.handle_data = text.append
    parser.feed((folder / kind).read_text())
    assert not {"img", "script", "link"} & {tag for tag, _ in tags}
    assert all(attributes.get("href", "#").startswith("#") for _, attributes in tags)
    assert "<img src=x onerror=alert(1)> é" in "".join(text)


def test_a_step_that_never_ran_is_pointed_out(tmp_path):
    (tmp_path / "mine.txt").write_text("decode 0:3\nrewind 0 7")
    notes = support.report("check", "--arch", "qwen35", "--scenario", tmp_path / "mine.txt")["notes"]
    assert notes == ["mine: step 2, `rewind 0 7`, never ran: it was impossible, or outside the contract"]


@pytest.mark.slow
def test_each_model_gets_one_line_and_each_failure_its_command():
    arguments = "check", "--stock", "--arch", "mamba,kimi-k3", "--scenario", "isolation,fork-pending"
    lines = support.llamaroll(*arguments, status=1).stdout.splitlines()
    assert [" ".join(line.split()) for line in lines[1:3]] == [
        "mamba ok checkpoints only 2 no rollback",
        "kimi-k3 FAILED snapshots 1 exact, 1 wrong",
    ]
    assert "  again: llamaroll check --stock --arch kimi-k3 --scenario fork-pending" in lines


def test_a_passing_check_of_every_architecture_fits_45_lines(patched):
    scenarios = list(parse.built_in().values())
    [row] = suite.check(patched, tested.models(patched, ["jamba"]), parse.find(["isolation"])).rows
    passes = [Verdict.EXACT, Verdict.NO_REPLAY, Verdict.NO_ROLLBACK]
    cells = {each.name: suite.Cell([Outcome(passes[i % 3], Settings())]) for i, each in enumerate(scenarios)}
    for change in ({"cells": cells}, {"cells": {}, "facts": None, "not_checked": "it does not load " * 9}):
        rows = [replace(row, model=replace(row.model, name=name), **change) for name in KEYS]
        lines = "\n".join(terminal.check(Summary(suite.Results(patched, scenarios, rows), []))).splitlines()
        assert [line.split()[0] for line in lines[1 : len(KEYS) + 1]] == list(KEYS)
        assert len(lines) <= 45
        assert max(map(len, lines)) <= 100
