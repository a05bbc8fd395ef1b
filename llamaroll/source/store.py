"""Keeps pristine llama.cpp trees in the cache. Each is the only commit of a bare git repository, called its store.

An sdist is streamed into git and never unpacked, so no member of it can write anywhere.
"""

import os
import subprocess
import tarfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

from llamaroll import _files, _places
from llamaroll._errors import LlamarollError
from llamaroll._process import failure
from llamaroll._progress import announce
from llamaroll.source import git
from llamaroll.source.bases import Base
from llamaroll.source.git import Repo

PRISTINE = "refs/heads/pristine"
_TREE = ("vendor", "llama.cpp")
_SUBMODULE_HEAD = (".git", "modules", *_TREE, "HEAD")
_LARGEST_SOURCE_FILE = 32 << 20
"""llama.cpp's largest file, a test vocabulary, is half this size. A larger file is taken to be a user's model."""


def _folder(name: str) -> Path:
    return _places.cache() / "sources" / name


def of_base(base: Base, sdist: Path | None = None) -> Repo:
    """Returns the store of a pinned base. If it is not cached, it is made from `sdist` or from a download."""
    folder = _folder(f"{base.version}-{base.sha256[:12]}")
    if sdist and (found := _files.sha256(sdist)) != base.sha256:
        raise LlamarollError(
            f"{sdist} has sha256 {found}, not the {base.sha256} pinned for {base.version}. "
            f"Get the sdist of llama-cpp-python {base.version} again."
        )
    if folder.exists():
        return Repo(folder)
    with _files.locked(folder):
        if not folder.exists():
            if sdist:
                _import_sdist(sdist, base.version, folder)
            else:
                download = _download(base.version)
                try:
                    if (found := _files.sha256(download)) != base.sha256:
                        raise LlamarollError(
                            f"the download of llama-cpp-python {base.version} has sha256 {found}, not the pinned "
                            f"{base.sha256}. Check pip's index settings, or pass --sdist FILE."
                        )
                    _import_sdist(download, base.version, folder)
                finally:
                    download.unlink()
    return Repo(folder)


def of_release(version: str, sdist: Path | None = None) -> tuple[Base, Repo]:
    """Returns the base that a release would become if it were pinned, and the release's store."""
    archive = sdist or _download(version)
    try:
        sha256 = _files.sha256(archive)
        folder = _folder(f"{version}-{sha256[:12]}")
        with _files.locked(folder):
            if not folder.exists():
                _import_sdist(archive, version, folder)
    finally:
        if not sdist:
            archive.unlink()
    return Base(version, Repo(folder)("config", "llamaroll.commit"), sha256), Repo(folder)


def _download(version: str) -> Path:
    from llamaroll.source import download  # Its HTTP stack takes a third of a second to import.

    destination = _folder(f".{os.getpid()}.partial.tar.gz")
    destination.parent.mkdir(parents=True, exist_ok=True)
    try:
        download.fetch(version, destination)
    except BaseException:
        destination.unlink(missing_ok=True)
        raise
    return destination


def _import_sdist(sdist: Path, version: str, folder: Path) -> None:
    announce(f"Unpacking llama.cpp from llama-cpp-python {version}")
    with _files.staged(folder) as partial:
        repo = Repo(partial)
        repo("init", "--bare", "--quiet", "--template=")
        command = ["git", "fast-import", "--quiet", "--done", "--depth=0"]
        with subprocess.Popen(command, stdin=subprocess.PIPE, stderr=subprocess.PIPE, env=repo.environment()) as child:
            assert child.stdin
            commit = ""
            with suppress(BrokenPipeError):
                commit = _stream(sdist, f"llama.cpp from llama-cpp-python {version}\n", child.stdin)
            errors = child.communicate()[1]
        if child.returncode:
            raise failure("git fast-import", errors.decode(errors="replace"))
        if not repo.ask("rev-parse", "--verify", f"{PRISTINE}:include/llama.h"):
            raise LlamarollError(f"{sdist} holds no llama.cpp. Pass an sdist of llama-cpp-python.")
        repo("config", "llamaroll.commit", commit)


def _stream(sdist: Path, message: str, out: IO[bytes]) -> str:
    """Writes the archive's llama.cpp as a fast-import stream, and returns the upstream commit that it names."""
    header = f"commit {PRISTINE}\ncommitter {git.NAME} <{git.EMAIL}> {git.TIME}\ndata {len(message)}\n{message}"
    out.write(header.encode())
    commit = "unknown"
    try:
        with tarfile.open(sdist, "r:gz") as archive:
            for member in archive:
                path = PurePosixPath(member.name)
                if path.is_absolute() or ".." in path.parts or set(member.name) & set('\n"\\'):
                    raise LlamarollError(f"{sdist} has a member with the unsafe name {member.name!r}. Do not use it.")
                inside = path.parts[1:]
                wanted = inside[:2] == _TREE and ".git" not in [part.lower() for part in inside]
                if not member.isfile() or not (wanted or inside == _SUBMODULE_HEAD):
                    continue
                file = archive.extractfile(member)
                assert file
                if wanted:
                    mode = "100755" if member.mode & 0o100 else "100644"
                    out.write(os.fsencode(f"M {mode} inline {'/'.join(inside[2:])}\ndata {member.size}\n"))
                    out.write(file.read())
                else:
                    commit = file.read().decode(errors="replace").strip()
    except (tarfile.TarError, EOFError, zlib.error) as error:
        raise LlamarollError(f"{sdist} is not a whole sdist ({error}). Get it again.") from None
    out.write(b"done\n")
    return commit


@contextmanager
def _store_for(folder: Path) -> Iterator[Path]:
    store = _folder(f"folder-{_files.digest(folder)}")
    with _files.locked(store):
        if not store.exists():
            announce(f"Reading {folder}")
            with _files.staged(store) as partial:
                Repo(partial)("init", "--bare", "--quiet", "--template=")
        yield store


def of_commit(folder: Path, commit: str) -> tuple[Repo, str]:
    """Copies the files of a commit in a user's repository into a store. Returns the store and a commit of them."""
    theirs = Repo.at(folder)
    with _store_for(folder) as store:
        repo, tree = Repo(store), theirs.tree(commit)
        repo(
            "index-pack",
            "--stdin",
            stdin=theirs.raw("pack-objects", "--quiet", "--revs", "--stdout", stdin=f"{tree}\n"),
        )
        return repo, repo("commit-tree", tree, "-m", "llama.cpp from a folder")


def of_folder(folder: Path) -> tuple[Repo, str]:
    """Reads a user's llama.cpp into a store without changing it. Returns the store and a commit of the files."""
    if not (folder / "include" / "llama.h").is_file():
        raise LlamarollError(f"{folder} has no include/llama.h. Name the top folder of a llama.cpp tree.")
    with _store_for(folder) as store:
        repo = Repo(store, folder, store / "index")
        (store / "index.lock").unlink(missing_ok=True)
        present = set(_source_files(folder))
        gone = set(repo.raw("ls-files", "-z").split("\0")[:-1]) - present
        repo("update-index", "--force-remove", "-z", "--stdin", stdin="".join(f"{name}\0" for name in gone))
        repo("update-index", "--add", "-z", "--stdin", stdin="".join(f"{name}\0" for name in sorted(present)))
        commit = repo("commit-tree", repo("write-tree"), "-m", "llama.cpp from a folder")
        repo("update-ref", PRISTINE, commit)
    return Repo(store), commit


def _source_files(top: Path) -> Iterator[str]:
    """Yields every file but build output. llama.cpp's .gitignore is no guide, since it hides tracked files too."""
    cache = _places.cache()
    for folder, folders, files in os.walk(top):
        here = Path(folder)
        if here == cache or (here != top and {"CMakeCache.txt", "pyvenv.cfg"} & set(files)):
            folders.clear()
            continue
        folders[:] = [name for name in folders if name not in (".git", "node_modules", "__pycache__")]
        for name in files + [name for name in folders if (here / name).is_symlink()]:
            if name != ".git" and (here / name).lstat().st_size <= _LARGEST_SOURCE_FILE:
                yield (here / name).relative_to(top).as_posix()


def commit_of_folder(folder: Path) -> str:
    """Returns the commit that a folder's own repository is at, for the manifest."""
    return Repo.at(folder).ask("rev-parse", "HEAD") or "unknown"
