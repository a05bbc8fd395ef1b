import shutil

import pytest
import support
import toy


def test_edits_are_built_and_never_overwritten(project):
    project.run("build")
    project.edit(15, 115)
    (project.vendor / "notes.txt").write_text("mine")
    project.add("third", toy.mail("third", toy.diff(toy.changed(), toy.changed(line_22=122))))
    before = support.contents(project.vendor)
    assert project.values() == {5: 105, 15: 115, 30: 130}
    assert project.values("--no-edits") == {5: 105, 22: 122, 30: 130}
    assert project.values("--base", "0.9") == {5: 105, 20: 120}
    assert "has edits" in project.error("source")
    assert support.contents(project.vendor) == before

    branch = project.run("source", "--reset").stdout.split()[5].rstrip(".")
    assert "return 122" in (project.vendor / toy.MAIN).read_text()
    assert support.git(project.vendor, "show", f"{branch}:notes.txt") == "mine"


def test_an_untouched_tree_follows_the_series(project):
    project.run("build")
    project.add("third", toy.mail("third", toy.diff(toy.changed(), toy.changed(line_22=122))))
    project.run("build")
    assert "return 122" in (project.vendor / toy.MAIN).read_text()


def test_a_new_tree_is_older_than_its_index_and_shows_an_edit_at_once(project):
    project.run("source")
    main = project.vendor / toy.MAIN
    assert int(main.stat().st_mtime) < int((project.vendor / ".git/index").stat().st_mtime) - 1
    main.write_text(main.read_text().replace("return 15", "return 16"))
    assert "not committed" in project.error("export")


def test_a_folder_that_is_not_ours_is_left_alone(project):
    project.vendor.mkdir(parents=True)
    (project.vendor / "mine").write_text("mine")
    assert project.values() == {5: 105, 30: 130}
    assert "not made by llamaroll" in project.error("source")
    assert support.contents(project.vendor) == {"mine": b"mine"}


def test_a_new_commit_becomes_a_patch(project):
    project.run("source")
    project.edit(15, 115)
    assert "not committed" in project.error("export")
    support.git(project.vendor, "commit", "-qam", "toy : mend line 15\n\nIt was wrong.")
    project.run("export")
    assert (
        "It was wrong.\n\nUpstream-Status: Pending\nBases: 1.0\n---\n"
        in (project.patches / "toy-mend-line-15.patch").read_text()
    )
    shutil.rmtree(project.vendor)
    assert project.values() == {5: 105, 15: 115, 30: 130}


@pytest.mark.parametrize(("edited", "other", "kept"), [("1.0", "0.9", {20: 120}), ("0.9", "1.0", {30: 130})])
def test_a_shared_patch_changes_for_one_base_only(project, edited, other, kept):
    project.run("source", "--base", edited)
    support.git(project.vendor, "reset", "-q", "--hard", "HEAD^")
    project.edit(105, 205)
    support.git(project.vendor, "commit", "-qa", "--amend", "--no-edit")
    project.run("export")
    assert project.values("--base", edited, "--no-edits") == {5: 205}
    assert project.values("--base", other) == {5: 105} | kept


def test_export_does_not_undo_newer_patches(project):
    project.run("source")
    project.edit(15, 115, commit="mine")
    project.add("third", toy.mail("third", toy.diff(toy.changed(), toy.changed(line_22=122))))
    assert "would undo" in project.error("export")


@pytest.mark.parametrize("base", ["0.3.38", pytest.param("0.3.35", marks=pytest.mark.slow)])
def test_exporting_our_untouched_tree_changes_no_byte(tmp_path, base):
    copy = shutil.copytree(support.ROOT / "patches", tmp_path / "patches")
    env = {"LLAMAROLL_HOME": str(tmp_path)}
    support.llamaroll("source", "--base", base, env=env)
    assert "up to date" in support.llamaroll("export", env=env).stdout
    assert support.contents(copy) == support.contents(support.ROOT / "patches")
    shutil.rmtree(tmp_path / "vendor")


@pytest.mark.parametrize("commit", [None, pytest.param("mine", marks=pytest.mark.slow)])
def test_edits_are_built_with_patch_and_without(project, commit):
    project.run("source")
    project.edit(15, 115, commit=commit)
    (mine := project.root / "mine.patch").write_text(toy.diff(toy.changed(), toy.changed(line_22=122)))
    assert project.values("--patch", mine) == {5: 105, 15: 115, 22: 122, 30: 130}
    assert project.values("--without", "first", "--patch", mine) == {15: 115, 22: 122, 30: 130}
    assert project.values("--without", "first", "--no-edits") == {30: 130}


@pytest.mark.slow
def test_edits_that_need_a_patch_are_not_dropped_with_it(project):
    project.run("source")
    project.edit(105, 205)
    assert "uncommitted edits" in project.error("build", "--without", "first")
    support.git(project.vendor, "commit", "-qam", "mine")
    assert "Also leaving out what depends on that: mine" in project.run("build", "--without", "first").stderr


GROUPED = "# format: 1\n\n# group: fixes\nfirst.patch\n\n# More.\n# group: extras\nolder.patch\nsecond.patch\n"


@pytest.mark.parametrize(
    ("commits", "fixes", "extras"),
    [
        pytest.param("new first second", "new first", "older second", marks=pytest.mark.slow),
        ("first new second", "first new", "older second"),
        pytest.param("first second new", "first", "older second new", marks=pytest.mark.slow),
        pytest.param("new second", "new first", "older second", marks=pytest.mark.slow),
        pytest.param("first", "first", "older", marks=pytest.mark.slow),
    ],
)
def test_a_new_patch_joins_the_group_in_which_it_stands(project, commits, fixes, extras):
    (project.patches / "series").write_text(GROUPED)
    project.run("source")
    project.edit(15, 115, commit="new")
    ids = dict(zip(("new", "second", "first"), support.git(project.vendor, "rev-list", "base..").split(), strict=True))
    support.git(project.vendor, "reset", "-q", "--hard", "base")
    support.git(project.vendor, "cherry-pick", *(ids[name] for name in commits.split()))
    project.run("export")
    found = [part.replace(".patch", "").split() for part in (project.patches / "series").read_text().split("# More.")]
    assert [sorted(found[0][6:]), found[1][3:]] == [sorted(fixes.split()), extras.split()]
    assert found[0][:6] + found[1][:3] == ["#", "format:", "1", "#", "group:", "fixes", "#", "group:", "extras"]
