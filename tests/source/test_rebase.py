import shutil

import pytest
import support
import toy

from llamaroll.source import bases, rebase


@pytest.fixture
def upgrade(project):
    """Release 2.0 has `second`, a change near `first`, and its own idea of line 15."""
    project.add("third", toy.mail("third", toy.diff(toy.changed(), toy.changed(line_15=115))))
    project.add("fourth", toy.mail("fourth", toy.diff(toy.changed(), toy.changed(line_22=122))))
    project.release("2.0", {toy.MAIN: toy.changed(line_3=3000, line_15=215, line_30=130)})
    project.run("source")
    return project


def test_each_patch_gets_a_fate_and_giving_up_restores_everything(upgrade):
    before = support.contents(upgrade.patches.parent)
    out = upgrade.run("rebase", "--onto", "latest", status=1).stdout
    assert out.splitlines()[:4] == [
        "first: merged",
        "second: now upstream",
        "third: conflicting (src/llama.c)",
        "fourth: clean",
    ]
    assert "--continue" in out
    assert "rebase in progress" in support.git(upgrade.vendor.with_name("rebase"), "status")
    assert "under way" in upgrade.error("rebase", "--onto", "2.0")
    assert "stopped at third" in upgrade.run("rebase", "--continue", status=1).stdout
    upgrade.run("rebase", "--abort")
    assert support.contents(upgrade.patches.parent) == before
    assert "no rebase" in upgrade.error("rebase", "--abort")


def test_nothing_is_pinned_unless_the_checks_pass(upgrade):
    before = support.contents(upgrade.patches)
    upgrade.run("rebase", "--onto", "2.0", status=1)
    upgrade.run("rebase", "--skip", status=2)  # the toy builds, but it is no libllama
    assert support.contents(upgrade.patches) == before


def test_pinning_writes_the_new_series_and_keeps_the_old(upgrade, monkeypatch):
    for name, value in upgrade.env.items():
        monkeypatch.setenv(name, value)
    rebase.start(base=None, onto="2.0")
    folder = rebase.current().folder
    support.git(folder, "checkout", "--theirs", toy.MAIN)
    (folder / toy.MAIN).write_text(toy.changed(line_3=3000, line_5=105, line_15=315, line_30=130))
    support.git(folder, "add", toy.MAIN)
    rebase.resume(skip=False)
    assert rebase.pin()
    assert list(bases.pinned()) == ["1.0", "0.9", "2.0"]
    assert upgrade.values("--base", "2.0") == {3: 3000, 5: 105, 15: 315, 22: 122, 30: 130}
    assert upgrade.build("--base", "2.0")["patches"] == ["first", "third", "fourth"]
    assert upgrade.values() == {5: 105, 15: 115, 22: 122, 30: 130}


def test_a_checkout_can_be_the_target(upgrade):
    theirs = shutil.copytree(upgrade.vendor, upgrade.root / "theirs")
    upgrade.edit(115, 215, folder=theirs)
    out = upgrade.run("rebase", "--onto", theirs, status=1).stdout
    assert "first: now upstream" in out
    assert "third: conflicting" in out


@pytest.mark.slow
def test_the_old_series_onto_the_default_base(tmp_path):
    shutil.copytree(support.ROOT / "patches", tmp_path / "patches")
    env = {"LLAMAROLL_HOME": str(tmp_path)}
    support.llamaroll("source", "--base", "0.3.35", env=env)
    before = support.contents(tmp_path)
    out = support.llamaroll("rebase", "--base", "0.3.35", "--onto", "0.3.38", env=env, status=1).stdout
    assert "kimi-k3-rollback: conflicting" in out or "kimi-k3-rollback: now upstream" in out
    support.llamaroll("rebase", "--abort", env=env)
    assert support.contents(tmp_path) == before
    shutil.rmtree(tmp_path / "vendor")


def test_the_fixes_can_be_carried_without_later_groups(upgrade):
    (upgrade.patches / "series").write_text("# group: fixes\nfirst\nfourth\n# group: more\nsecond\nolder\nthird\n")
    out = upgrade.run("rebase", "--onto", "2.0", "--up-to", "fixes", status=2).stdout
    assert out.splitlines()[:2] == ["first: merged", "fourth: clean"]
    assert "third" not in out
