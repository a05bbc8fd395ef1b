import html.parser
import shlex

import junitparser
import pytest
import support

from llamaroll.checks.scenario import parse
from llamaroll.models import tiny

NAME = "<img src=x onerror=alert(1)> é\x1b[31m.gguf"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Every report of one failing check."""
    folder = tmp_path_factory.mktemp("reports")
    tiny.write(folder / NAME, "qwen35", "0.3.38")
    models = ("--arch", "mamba,kimi-k3", "--model", folder / NAME)
    outputs = [word for kind in ("junit", "html", "markdown") for word in (f"--{kind}", folder / kind)]
    done = support.llamaroll("check", "--stock", *models, "--scenario", "isolation,fork-pending", *outputs, status=1)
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
    lines = support.llamaroll("check", "--stock", "--arch", "nemotron_h_moe", status=1).stdout.splitlines()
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
