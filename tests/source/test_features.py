"""Features, whose own source is plain files, and leaving patches out."""

import pytest
import support
import toy

from llamaroll.source import bases, feature, patch, recipe, series

OWN = "src/own.h"


@pytest.fixture
def project(project):
    """Its feature makes line 15 return the number that its own header defines."""
    hooks = toy.diff(toy.changed(), toy.changed(line_15='\n#include "own.h"\n'))
    (project.patches / "extra/cpu/files/src").mkdir(parents=True)
    (project.patches / "extra/cpu/files" / OWN).write_text("115\n")
    (project.patches / "extra/cpu/files/src/.own.h.swp").write_bytes(b"\0")
    project.add("extra/cpu/hooks", toy.mail("extra", hooks, "Bases: 1.0 0.9"))
    return project


def test_a_features_files_go_into_the_tree_and_come_back_from_it(project):
    own, hooks = project.patches / "extra/cpu/files" / OWN, project.patches / "extra/cpu/hooks.patch"
    assert project.values() == {5: 105, 15: 115, 30: 130}
    own.write_text("116\n")
    assert project.values()[15] == 116
    before = hooks.read_text()
    (project.vendor / OWN).write_text("117\n")
    (project.vendor / "src/more.h").write_text("// no end of line")
    support.git(project.vendor, "add", "-A")
    support.git(project.vendor, "commit", "-q", "--amend", "--no-edit")
    project.run("export")
    assert (own.read_text(), own.with_name("more.h").read_text()) == ("117\n", "// no end of line")
    assert "new file" not in before + hooks.read_text()
    assert (project.values()[15], project.values("--base", "0.9")[15]) == (117, 116)
    assert project.values("--without", "extra-cpu") == {5: 105, 30: 130}


@pytest.mark.parametrize("text", ["", "one", "one\n", "\n\n", "+a\r\n@@ -1 +1 @@\n\\ b\n\x0c\udcff\n"])
def test_any_text_survives_the_way_into_a_diff(tmp_path, text):
    (tmp_path / "files").mkdir()
    (tmp_path / "files/a.h").write_bytes(text.encode(errors="surrogateescape"))
    assert feature.created_by(feature.whole("", tmp_path)) == {"a.h": text}


def test_our_hooks_hold_no_file_of_our_own():
    """A feature's files are read in its folder, so no patch makes or changes one. One list is there to be added to."""
    ours = series.load()
    features = [path for path in ours.paths.values() if series.is_feature(path)]
    own = {name for path in features for name in feature.files_in(path.parent)} - {"tools/server/server-hooks-list.h"}
    for path in ours.paths.values():
        diff = patch.read(path).diff
        assert not own & patch.parts(diff).keys(), path
        assert path not in features or not feature.created_by(diff), path
    assert all((ours.folder / path.relative_to(ours.folder).parts[0] / "README.md").exists() for path in features)


@pytest.mark.parametrize("base", [pytest.param(v, marks=[pytest.mark.slow] * (v != "0.3.38")) for v in bases.pinned()])
def test_a_patch_takes_along_only_those_that_need_it(base):
    full = recipe.of_series(base)
    for left_out in full.patches:
        gone = {left_out.name}
        for each in full.patches:
            gone |= {each.name} if gone.intersection(each.trailer("Needs")) else set()
        kept = [each.name for each in full.without([left_out.name]).patches]
        assert kept == [each.name for each in full.patches if each.name not in gone], left_out.name


def test_leaving_a_fix_out_brings_back_its_bug_and_nothing_else():
    """Two later patches rewrite the line that this one mends."""
    full = recipe.of_series()
    whole, less = full.tree(), full.without(["plamo2-state-offset"]).tree()
    without, with_it = whole.repo.raw("diff", "-U0", less.id, whole.id).splitlines()[5:]
    assert without[1:].replace("kv_head * n_seqs * ", "kv_head * ") == with_it[1:] != without[1:]
