import http.server
import os
import resource
import shutil
import socket
import tarfile
import urllib.parse

import pytest
import support
import toy

from llamaroll.source import download
from llamaroll.source.git import Repo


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


@pytest.mark.parametrize(("scheme", "trusted"), [("http://", False), ("http://", True), ("", False)])
def test_pips_proxy_carries_the_download(project, monkeypatch, scheme, trusted):
    class Proxy(http.server.SimpleHTTPRequestHandler):
        def translate_path(self, path):
            return str(project.root) + urllib.parse.urlsplit(path).path

    with socket.socket() as closed, support.serving(Proxy) as proxy:
        closed.bind(("127.0.0.1", 0))
        index = f"127.0.0.1:{closed.getsockname()[1]}"
        settings = {"PIP_INDEX_URL": f"http://{index}/index", "PIP_PROXY": scheme + proxy}
        for name, value in (project.env | settings | {"PIP_TRUSTED_HOST": index * trusted}).items():
            monkeypatch.setenv(name, value)
        download.fetch("1.0", project.root / "fetched")
    assert (project.root / "fetched").read_bytes() == project.sdist.read_bytes()


def test_an_old_git_does_not_read_the_users_settings(tmp_path, monkeypatch):
    """The wrapper hides the variables that git has known only since 2.31 and 2.32."""
    (tmp_path / "git").write_text(
        f'#!/bin/sh\nunset GIT_CONFIG_GLOBAL GIT_CONFIG_COUNT\nexec {shutil.which("git")} "$@"'
    )
    (tmp_path / "git").chmod(0o755)
    (tmp_path / "xdg/git").mkdir(parents=True)
    for name in (".gitconfig", "xdg/git/config"):
        (tmp_path / name).write_text("[core]\nautocrlf = true\n")
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("XDG_CONFIG_HOME", str(tmp_path / "xdg"))
    repo = Repo(tmp_path / "store")
    repo("init", "--bare")
    assert (repo.ask("config", "core.autocrlf"), repo.ask("config", "gc.auto")) == (None, "0")
