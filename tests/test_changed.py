"""What `scripts/test --changed` selects, on the toy project."""

import importlib

import pytest
import support
import toy

from llamaroll.checks.server import catalogue

SCRIPT = support.ROOT / "scripts/run_changed.py"
WHOLE = ["check --thorough --base 1.0", "fuzz --base 1.0 --seconds 20"]


@pytest.fixture
def script(monkeypatch):
    monkeypatch.syspath_prepend(SCRIPT.parent)
    return importlib.import_module(SCRIPT.stem)


@pytest.fixture
def home(project, monkeypatch):
    """The toy's checkout, in git. `served` needs `second`, and `far` needs only `served`."""
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    for name, line, trailers in (
        ("served", 12, f"Needs: second\nProved-By: {next(iter(catalogue.CHECKS))}"),
        ("far", 37, "Needs: served\nProved-By: isolation"),
    ):
        diff = toy.diff(toy.changed(), toy.changed(**{f"line_{line}": 100 + line}))
        project.add(name, toy.mail(name, diff, f"Bases: 1.0\n{trailers}"))
    for command in (["init", "-q"], ["add", "."], ["commit", "-qm", "start"]):
        support.git(project.patches.parent, *command)
    return project.patches.parent


def edit(path, old, new):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(path.read_text().replace(old, new) if old else new)


def planned(script, home):
    return [" ".join(step.words) for step in script.changes.plan(home, "HEAD")]


OLDER = [step.replace("1.0", "0.9") for step in WHOLE]
VARIANT = toy.mail("first", toy.diff(toy.changed(), toy.changed(line_5=205)))
FAULT = toy.mail("bad", toy.diff(toy.changed(), toy.changed(line_0=1)), "Bases: 1.0\nCaught-By: isolation")


@pytest.mark.parametrize(
    ("file", "old", "new", "steps"),
    [
        ("patches/second.patch", "130", "230", [*WHOLE, "prove second --base 1.0", "prove served --base 1.0"]),
        ("patches/first.patch", "105", "205", [*WHOLE, "prove first --base 1.0", *OLDER, "prove first --base 0.9"]),
        ("patches/0.9/first.patch", "", VARIANT, [*OLDER, "prove first --base 0.9"]),
        ("patches/far.patch", "isolation", "drop-all", ["prove far --base 1.0"]),
        ("patches/far.patch", "Needs:", "Backend: vulkan\nNeeds:", ["prove far --base 1.0 --backend vulkan"]),
        ("patches/faults/bad.patch", "", FAULT, ["prove bad --base 1.0"]),
        ("patches/series", "served.patch\nfar.patch", "far.patch\nserved.patch", WHOLE),
        ("patches/second.patch", "A reason.", "A better reason.", []),
        ("patches/series", "second", "# group: more\nsecond", []),
        ("docs/patches.md", "", "Text.", []),
        ("llamaroll/checks/scenario/suite/isolation.txt", "", "decode 0:1", [*WHOLE, "prove far --base 1.0"]),
        ("llamaroll/runtime/memory/engine.py", "", "pass", [*WHOLE, ""]),
    ],
)
def test_what_a_change_selects(script, home, file, old, new, steps):
    edit(home / file, old, new)
    assert planned(script, home) == steps


def test_a_removed_patch_selects_those_that_needed_it(script, home):
    (home / "patches/second.patch").unlink()
    edit(home / "patches/series", "second.patch\n", "")
    assert planned(script, home) == [*WHOLE, "prove served --base 1.0"]


@pytest.mark.slow
def test_the_command_takes_the_last_commit_when_nothing_is_uncommitted(project, home):
    edit(home / "patches/served.patch", "112", "212")
    support.git(home, "commit", "-qam", "change")
    text = support.python(SCRIPT, "--changed", "--dry-run").stdout
    assert "prove served --base 1.0  # it has changed" in text
    assert "prove far --base 1.0  # it names served" in text
    assert "bad revision" in support.python(SCRIPT, "--changed", "nowhere", status=2).stderr
    project.run("source")
    project.edit(15, 115)
    assert "export" in support.python(SCRIPT, "--changed", status=2).stderr


@pytest.mark.parametrize(("fails", "status"), [("", 0), ("a", 1)])
def test_every_step_runs_but_those_for_another_backend(script, capsys, fails, status):
    def execute(step):
        done.append(step.words[0])
        return int(step.words[0] == fails)

    done, steps = [], [script.Step((name,), "", "cuda" if name == "b" else None) for name in "abc"]
    assert (script.run(steps, execute), done) == (status, ["a", "c"])
    assert "NOT PROVED HERE, since it needs --backend cuda" in capsys.readouterr().out
