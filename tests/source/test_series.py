import codecs
import re
import shutil

import pytest
import support
import toy

from llamaroll.checks.scenario import parse
from llamaroll.checks.server import catalogue
from llamaroll.source import apply, bases, recipe, series
from llamaroll.source.patch import read


def test_a_build_counts_its_patches_and_lists_them_on_request(project):
    log = project.run("build").stderr
    assert "1.0, 2 patches," in log
    assert "first" not in log
    assert "  first: applied\n  older: applied\n" in project.run("-v", "build", "--base", "0.9").stderr
    assert project.values("--base", "0.9") == {5: 105, 20: 120}
    assert project.values("--stock") == {}


def test_a_conflict_names_file_and_hunk(project):
    project.add("third", toy.mail("third", toy.diff(toy.changed(), toy.changed(line_15=0, line_32=0))))
    assert "third conflicts: src/llama.c, hunk 2 at line 30" in project.error("build")
    assert re.search(r"3 patches.*\n  third: conflicting \(", project.run("build", status=2).stderr)
    assert project.values("--without", "third") == {5: 105, 30: 130}


def test_without_takes_the_dependants_along(project):
    project.add("beside", toy.mail("x", toy.diff(toy.changed(line_5=105), toy.changed(line_5=105, line_6=106))))
    project.add(
        "on-top", toy.mail("z", toy.diff(toy.changed(line_5=105, line_6=106), toy.changed(line_5=7, line_6=106)))
    )
    project.add("needy", toy.mail("y", toy.diff(toy.changed(), toy.changed(line_15=115)), "Bases: 1.0\nNeeds: first"))
    assert project.values() == {5: 7, 6: 106, 15: 115, 30: 130}
    assert project.values("--without", "first") == {6: 106, 30: 130}
    assert "Did you mean first?" in project.error("build", "--without", "frist")


@pytest.mark.parametrize(
    ("file", "text", "words"),
    [
        ("stray.patch", "", "not in the series file"),
        ("series", "first\nsecond\nolder\nghost\n", "line 4: there is no ghost.patch"),
        ("series", "first\nsecond\nolder\nfirst\n", "line 4: first is listed twice"),
        ("series", "# group: a\nfirst\n# group: a\nsecond\nolder\n", "line 3: the group a is listed twice"),
        ("series", "# format: 3\n", "too new"),
        ("0.9/second.patch", "", "not among its Bases"),
        ("first.patch", toy.mail("first", "", "Bases: 7.7"), "unknown base"),
        ("first.patch", toy.mail("first", "", "Needs:"), "no Bases trailer"),
    ],
)
def test_the_series_is_checked_against_its_folder(project, file, text, words):
    (project.patches / file).parent.mkdir(exist_ok=True)
    (project.patches / file).write_text(text)
    assert words in project.error("build")


PLAIN = toy.diff(toy.changed(), toy.changed(line_15=115))
MAIL = toy.mail("mine", f" {toy.MAIN} | 2 +-\n\n{PLAIN}-- \n2.39.5\n\n")


@pytest.mark.parametrize(
    "data",
    [
        PLAIN.encode(),
        PLAIN.partition("\n")[2].rstrip("\n").encode(),
        codecs.BOM_UTF8 + MAIL.replace("\n", "\r\n").encode(),
        PLAIN.replace("\n", "\r\n").encode("utf-16"),
        (toy.mail("1", PLAIN.replace("115", "7")) + toy.mail("2", PLAIN.replace("n 15;", "n 7;"))).encode(),
    ],
    ids=["git diff", "plain diff", "mail with a BOM and CRLF", "UTF-16", "pull request"],
)
def test_a_users_patch_applies_however_it_was_saved(project, data):
    (project.root / "mine.patch").write_bytes(data)
    assert project.values("--patch", project.root / "mine.patch") == {5: 105, 15: 115, 30: 130}


def test_a_file_without_a_diff_is_no_patch(project):
    (project.root / "page.patch").write_text("<html>Not found</html>")
    assert "holds no diff" in project.error("build", "--patch", project.root / "page.patch")


def test_somebodys_tree_is_built_and_never_written(project):
    project.run("source", "--base", "0.9")
    theirs = shutil.copytree(project.vendor, project.root / "fork")
    support.git(theirs, "reset", "-q", "--hard", "base")
    project.edit(15, 115, folder=theirs)
    before = {path: path.stat().st_mtime_ns for path in theirs.rglob("*")}
    assert project.values("--source", theirs) == {15: 115}
    assert project.values("--source", theirs, "--base", "1.0") == {5: 105, 15: 115, 30: 130}
    assert {path: path.stat().st_mtime_ns for path in theirs.rglob("*")} == before
    project.edit(115, 116, folder=theirs)
    assert project.values("--source", theirs) == {15: 116}
    assert "no include/llama.h" in project.error("build", "--source", project.index)


def test_our_patches_name_real_checks_and_are_documented():
    ours, scenarios = series.load(), parse.built_in()
    page = "".join(path.read_text() for path in (support.ROOT / "docs").glob("*.md"))
    for patch in ours.patches.values():
        assert patch.trailer("Proved-By") or patch.trailer("Enables") or patch.trailer("Lowers"), patch.name
        assert set(patch.trailer("Proved-By")) <= scenarios.keys() | catalogue.CHECKS.keys(), patch.name
        assert f"`{patch.name}`" in page
        # A public header of stock only gains lines, and none inside a struct.
        for header in re.findall(r"(?ms)^--- a/(?:ggml/)?include/(.*?)(?=^diff |\Z)", patch.diff):
            assert not re.search(r"^-|^\+ {8}\w[\w *]+;", header, re.MULTILINE), patch.name


@pytest.mark.parametrize("base", bases.pinned())
def test_our_series_and_its_faults_apply(base):
    full = recipe.of_series(base)
    repo, pristine = full.pristine()
    patched = apply.apply(repo, pristine, full.patches).require_all().commit
    for fault in series.load().faults(full.base.version):
        planted = apply.apply(repo, patched, [fault])
        assert planted.conflicts == {}
        assert repo.tree(planted.commit) != repo.tree(patched)
        assert set(fault.trailer("Caught-By")) <= parse.built_in().keys() | catalogue.CHECKS.keys(), fault.name


@pytest.mark.slow
def test_a_build_can_stop_after_a_group(project):
    (project.patches / "series").write_text("# group: fixes\nfirst\n#Group:  more things \nsecond\nolder\n")
    assert project.values("--up-to", "fixes") == {5: 105}
    assert project.values("--up-to", "more things") == {5: 105, 30: 130}
    assert "Did you mean fixes?" in project.error("build", "--up-to", "fix")
    project.edit(15, 115)
    assert project.values("--up-to", "fixes") == {5: 105, 15: 115}
    listed = support.report("patches", env=project.env)["patches"]
    assert [entry["group"] for entry in listed] == ["fixes", "more things", "more things"]
    assert re.search(r"fixes:\n  first .*\nmore things:\n  second ", project.run("patches").stdout)


@pytest.mark.parametrize("base", ["0.3.38", pytest.param("0.3.35", marks=pytest.mark.slow)])
def test_our_fixes_apply_alone(base):
    ours, fixes = series.load(), recipe.choose(base=base, up_to="fixes", edits=False)
    assert list(ours.groups) == [
        "fixes",
        "architectures",
        "replay",
        "same-bits",
        "drafts",
        "slot-files",
        "reuse",
        "disk",
        "reports",
        "together",
    ]
    assert [entry.name for entry in fixes.patches] == [n for n in ours.groups["fixes"] if base in ours.patches[n].bases]
    assert {name for entry in fixes.patches for name in entry.trailer("Needs")} <= set(ours.groups["fixes"])
    assert apply.apply(*fixes.pristine(), fixes.patches).conflicts == {}


@pytest.mark.slow
def test_our_fixes_alone_are_never_wrong():
    done = support.verdicts("--up-to", "fixes", "--no-edits", "--mode", "snapshots", "--quick-build")
    assert {"exact"} <= set(done.values()) <= {"exact", "no rollback", "no replay"}


def test_trailing_spaces_above_a_diff_change_nothing(project):
    clean = project.patches / "first.patch"
    head, mark, diff = clean.read_text().partition("diff --git")
    (project.root / "first.patch").write_text(head.replace("\n", " \t\n") + mark + diff)
    assert read(project.root / "first.patch") == read(clean)
