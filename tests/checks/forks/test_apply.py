"""`llamaroll apply` on the toy. Its scenarios are played by the values of the toy's lines, which are really built."""

import ctypes
import json

import click
import pytest
import support
import toy
from click.testing import CliRunner

from llamaroll._errors import LlamarollError
from llamaroll.checks.forks import baseline
from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.cli import apply

FIXES = {
    "near": (5, {"line_5": 105}, "Proved-By: fork-pending"),
    "present": (10, {"line_10": 110}, "Proved-By: fork-range"),
    "clashing": (15, {"line_15": 115}, "Proved-By: drop-all"),
    "useless": (20, {"line_20": 999}, "Proved-By: aborted"),
    "helper": (25, {"line_25": 125}, "Enables: needy"),
    "needy": (30, {"line_30": 130}, "Proved-By: moved-cell"),
    "broken": (34, {"line_34": "missing"}, "Proved-By: small-batch"),
    "served": (38, {"line_38": 138}, "Proved-By: deferred-task"),
}
"""A fix's scenario passes if its line returns 100 more than its number."""


@pytest.fixture
def fork(project, monkeypatch):
    """A user's repository. It has changed a line near one fix and the very line of another, and has a third."""
    for name, value in project.env.items():
        monkeypatch.setenv(name, value)
    for path in project.patches.glob("*.patch"):
        path.unlink()
    (project.patches / "series").write_text("# group: fixes\n")
    for name, (_, values, trailer) in FIXES.items():
        project.add(name, toy.mail(name, toy.diff(toy.changed(), toy.changed(**values)), f"Bases: 1.0\n{trailer}"))

    def verdicts(build, *_):
        library = ctypes.CDLL(str(build.library()))
        passes = {trailer.split()[1]: getattr(library, f"line_{i}")() == 100 + i for i, _, trailer in FIXES.values()}
        passes |= {"isolation": library.line_0() == 0}
        return {
            (name, "toy"): Verdict("exact" if ok else "wrong")
            for name, ok in passes.items()
            if name not in ("needy", "deferred-task")
        }

    monkeypatch.setattr(apply.suite, "check", verdicts)
    monkeypatch.setattr(apply.tested, "models", lambda *_: [])
    monkeypatch.setattr(baseline, "of", lambda found: found)
    folder = project.root / "their fork"
    for name, text in (toy.FILES | {toy.MAIN: toy.changed(line_3=3000, line_10=110, line_15=215)}).items():
        if name != ".git":
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_text(text)
    for command in ("init -q", "commit -qm start --allow-empty", "add -f .", "commit -qm theirs"):
        support.git(folder, *command.split())
    return folder


def run(*words):
    done = CliRunner().invoke(apply.apply, [*map(str, words), "--json"], standalone_mode=False, catch_exceptions=False)
    report = json.loads(done.stdout)
    return done.return_value, report, {each["name"]: each for each in report["fixes"]}


def state(folder):
    commands = ("status --porcelain=2 --branch", "diff", "diff --cached", "for-each-ref")
    return [support.contents(folder), *(support.git(folder, *command.split()) for command in commands)]


def test_each_fix_gets_its_fate_and_only_a_branch_is_added(fork):
    (fork / "staged").write_text("mine")
    support.git(fork, "add", "staged")
    (fork / toy.MAIN).write_text("half-finished work")
    before = state(fork)
    status, report, fates = run(fork)
    assert {name: fate["status"] for name, fate in fates.items()} == {
        "near": "mends",
        "present": "not_needed",
        "clashing": "conflicting",
        "useless": "no_help",
        "helper": "taken",
        "needy": "mends",
        "broken": "conflicting",
        "served": "not_tried",
    }
    assert fates["clashing"]["detail"] == "src/llama.c; mend it by drop-all"
    assert "does not compile" in fates["broken"]["detail"]
    assert (status, report["failing_before"], report["failing_after"]) == (0, 5, 3)
    assert support.git(fork, "log", "--format=%s", "HEAD..llamaroll-fixes").split() == ["needy", "helper", "near"]
    wanted = toy.changed(line_3=3000, line_5=105, line_10=110, line_15=215, line_25=125, line_30=130)
    assert support.git(fork, "show", f"llamaroll-fixes:{toy.MAIN}") == wanted
    with pytest.raises(LlamarollError, match="already"):
        run(fork)
    support.git(fork, "branch", "-qD", "llamaroll-fixes")
    assert state(fork) == before


def test_a_fix_that_makes_a_cell_worse_is_an_error(fork, project):
    harmful = toy.diff(toy.changed(), toy.changed(line_0=1, line_20=120))
    (project.patches / "useless.patch").write_text(toy.mail("useless", harmful, "Bases: 1.0\nProved-By: aborted"))
    before = state(fork)
    status, report, fates = run(fork, "--dry-run")
    assert (status, fates["useless"]["status"], fates["near"]["status"]) == (1, "harmful", "mends")
    assert "isolation on toy was exact" in fates["useless"]["detail"]
    assert (report["branch"], state(fork)) == (None, before)


def test_a_shallow_clone_with_a_detached_head_gets_its_branch(fork, project):
    support.git(project.root, "clone", "-q", "--depth=1", fork.as_uri(), clone := project.root / "clone")
    support.git(clone, "checkout", "-q", "--detach")
    before = state(clone)
    assert run(clone, "--branch", "mine/fixes")[1]["branch"] == "mine/fixes"
    assert state(clone)[:-1] == before[:-1]
    support.git(clone, "fsck", "--strict")
    support.git(clone, "merge", "-q", "--ff-only", "mine/fixes")


def test_an_interrupt_leaves_nothing(fork, monkeypatch):
    def interrupted(repo, *arguments, **options):
        applied = real(repo, *arguments, **options)
        if repo.work_tree == fork:  # The commits have been written, and the branch has not.
            raise KeyboardInterrupt
        return applied

    before, real = state(fork), apply.applying.apply
    monkeypatch.setattr(apply.applying, "apply", interrupted)
    with pytest.raises(click.Abort):
        run(fork)
    assert state(fork) == before


def test_a_whole_group_is_taken_even_where_it_does_not_help(fork, monkeypatch):
    monkeypatch.setattr(apply.Choice, "options", lambda choice, programs, real=apply.Choice.options: real(choice))
    fates = run(fork, "--group", "fixes")[2]
    assert [fates[name]["status"] for name in ("useless", "served", "near")] == ["taken", "taken", "mends"]


def test_a_build_of_somebodys_tree_takes_what_fits_and_lists_the_rest(fork, project):
    (project.patches / "series").write_text("near\npresent\nclashing\n")
    for name in FIXES.keys() - {"near", "present", "clashing"}:
        (project.patches / f"{name}.patch").unlink()
    assert "clashing (src/llama.c)" in project.run("build", "--source", fork, "--base", "1.0").stderr
    assert project.values("--source", fork, "--base", "1.0") == {3: 3000, 5: 105, 10: 110, 15: 215}


def test_misuse(fork, project):
    assert "no git repository" in project.error("apply", project.index)
    assert "name of a branch" in project.error("apply", fork, "--branch", "a..b")
    assert "Did you mean fixes?" in project.error("apply", fork, "--group", "fix")
