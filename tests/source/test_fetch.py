import resource
import socket
import tarfile

import pytest
import support
import toy

from llamaroll.source import download


def test_the_tree_comes_from_pips_index_whole(project):
    assert project.values() == {5: 105, 30: 130}
    assert "src/hidden.c" in support.git(project.vendor, "ls-files")
    assert support.git(project.vendor, "log", "--format=%s").split("\n")[:2] == ["second", "first"]


def test_pips_files_are_read_and_the_environment_wins(tmp_path, monkeypatch):
    config = tmp_path / "pip.conf"
    config.write_text("[global]\nindex-url = file:///a\ncert = /a.pem\n[install]\nindex_url = file:///b\n")
    monkeypatch.setenv("PIP_CONFIG_FILE", str(config))
    monkeypatch.setenv("PIP_CERT", "/b.pem")
    monkeypatch.delenv("PIP_INDEX_URL", raising=False)
    assert (download.pip_settings()["index-url"], download.pip_settings()["cert"]) == ("file:///b", "/b.pem")


def test_pips_certificate_setting_is_used(project):
    assert "certificates" in project.error("build", env={"PIP_CERT": str(project.root / "none.pem")})


def test_without_a_network_an_sdist_serves(project):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        project.env["PIP_INDEX_URL"] = f"http://127.0.0.1:{closed.getsockname()[1]}/simple"
        assert "--sdist FILE" in project.error("build")
        assert project.values("--sdist", project.sdist) == {5: 105, 30: 130}


def test_a_wrong_hash_is_refused_and_nothing_is_kept(project):
    project.release("1.0", {toy.MAIN: "tampered"})
    assert "not the pinned" in project.error("build")
    assert "sha256" in project.error("build", "--sdist", project.sdist)
    assert not list((project.cache / "sources").iterdir())
    assert not project.vendor.exists()


@pytest.mark.parametrize("name", ["x/vendor/llama.cpp/../../../../escaped", "/escaped", "x/vendor/llama.cpp/a\nb"])
def test_a_member_cannot_leave_the_tree(project, name):
    project.pin({"1.0": project.release("1.0", members=[tarfile.TarInfo(name)]), "0.9": project.sdist})
    assert "unsafe name" in project.error("build")
    assert not list(project.root.parent.rglob("escaped"))


def test_links_and_git_folders_in_an_sdist_are_left_out(project):
    link = tarfile.TarInfo("x/vendor/llama.cpp/link")
    link.type, link.linkname = tarfile.SYMTYPE, str(project.root)
    hook = tarfile.TarInfo("x/vendor/llama.cpp/.git/hooks/post-checkout")
    project.pin({"1.0": project.release("1.0", members=[link, hook]), "0.9": project.sdist})
    project.run("source")
    assert not (project.vendor / "link").is_symlink()
    assert not (project.vendor / ".git/hooks/post-checkout").exists()


def test_a_truncated_sdist_is_named(project):
    project.sdist.write_bytes(project.sdist.read_bytes()[:300])
    assert "not a whole sdist" in project.error("rebase", "--base", "0.9", "--onto", "2.0", "--sdist", project.sdist)


def test_a_full_disk_loses_nothing(project):
    line = project.error("build", preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100)))
    assert "disk is full" in line
    assert project.values() == {5: 105, 30: 130}
