"""Writing to a path that a user names, whatever is there already."""

import os
import stat
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import support

from llamaroll import _files


def test_two_threads_write_to_one_path(tmp_path):
    both_inside = threading.Barrier(2, timeout=60)

    def write(data):
        with _files.staged(tmp_path / "file") as partial, partial.open("wb") as file:
            both_inside.wait()
            file.write(data)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(write, [b"a" * 9, b"b" * 5]))
    assert support.contents(tmp_path) in ({"file": b"a" * 9}, {"file": b"b" * 5})


@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_the_mode_is_kept_and_never_wider_meanwhile(tmp_path, mode):
    (path := tmp_path / "file").touch()
    path.chmod(mode)
    with _files.staged(path) as partial:
        partial.write_text("new")
        assert not stat.S_IMODE(partial.stat().st_mode) & ~mode
    assert (stat.S_IMODE(path.stat().st_mode), path.read_text()) == (mode, "new")


@pytest.mark.parametrize("exists", [True, False])
def test_a_symlink_is_kept(tmp_path, exists):
    (tmp_path / "link").symlink_to("real")
    if exists:
        (tmp_path / "real").write_text("old")
    _files.write(tmp_path / "link", "new")
    assert ((tmp_path / "link").is_symlink(), (tmp_path / "real").read_text()) == (True, "new")


@pytest.mark.parametrize("length", [245, 255])
def test_a_long_name(tmp_path, length):
    _files.write(tmp_path / ("x" * length), "new")
    assert support.contents(tmp_path) == {"x" * length: b"new"}


def test_a_failed_write_leaves_the_old_file(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(KeyboardInterrupt), _files.staged(tmp_path / "file") as partial:
        partial.write_text("half")
        raise KeyboardInterrupt
    assert support.contents(tmp_path) == {"file": b"old"}


def test_a_named_pipe_is_written_into(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    with os.fdopen(os.open(path, os.O_RDONLY | os.O_NONBLOCK), "rb") as reader:
        _files.write(path, "new")
        assert (path.is_fifo(), reader.read()) == (True, b"new")


@pytest.mark.parametrize("redirected", [False, True])
def test_a_report_to_standard_output_follows_the_table(patched, tmp_path, redirected):
    (link := tmp_path / "stdout").symlink_to("/dev/fd/1")  # /dev/stdout is such a link, but a bug could replace it
    command = [*support.COMMAND, "check", "--arch", "qwen35", "--scenario", "isolation", "--junit", link]
    with (tmp_path / "out").open("w+") as file:
        done = subprocess.run(command, stdout=file if redirected else subprocess.PIPE, text=True, check=True)
    table, _, report = (done.stdout or (tmp_path / "out").read_text()).partition("<testsuites")
    assert ("The contract holds" in table, "isolation" in report, link.is_symlink()) == (True, True, True)


def test_pruning_knows_leftovers_of_every_release(project, monkeypatch):
    monkeypatch.setenv("LLAMAROLL_CACHE", str(project.cache))
    folder = project.cache / "models"
    program = "import os, sys, pathlib; from llamaroll import _files\n"
    program += "with _files.staged(pathlib.Path(sys.argv[1])) as path: path.touch(); print(os.getpid()); os._exit(0)"
    pid = support.python("-u", "-c", program, folder / "a.gguf").stdout.strip()
    for name in (f".{pid}.partial.b.gguf", f".{pid}.removed"):
        (folder / name).touch()
    with _files.staged(folder / "c.gguf") as ours:
        ours.touch()
        assert "Removed 3 items" in project.run("cache", "--prune").stdout
    assert support.contents(folder) == {"c.gguf": b""}
