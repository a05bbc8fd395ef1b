"""Manages vendor/llama.cpp, which holds the patched tree as an ordinary git repository with a commit for each patch.

It follows patches/ for as long as nobody has changed it. Compiling never writes into it.
"""

import os
import shutil
import time
from dataclasses import dataclass
from pathlib import Path

from llamaroll import _files, _places
from llamaroll._errors import LlamarollError
from llamaroll._progress import announce
from llamaroll.source import apply, store
from llamaroll.source.bases import Base
from llamaroll.source.git import Repo, Tree
from llamaroll.source.patch import Patch

BRANCH = "patched"
BASE_TAG = "refs/tags/base"
_PLACED = "refs/llamaroll/placed"
"""This ref marks the commit at which the tree last agreed with patches/."""


def _fingerprint(base: Base, patches: list[Patch]) -> str:
    return _files.digest([base.sha256, [(patch.name, patch.sha256) for patch in patches]])


@dataclass(frozen=True)
class Vendor:
    folder: Path

    @property
    def git(self) -> Repo:
        return Repo.at(self.folder)

    @property
    def base(self) -> str | None:
        """The version of the base that is checked out, or None if llamaroll did not make this folder."""
        return self.git.ask("config", "llamaroll.base") if self.git.git_dir.is_dir() else None

    def follows(self, base: Base, patches: list[Patch]) -> bool:
        return self.git.ask("config", "llamaroll.series") == _fingerprint(base, patches)

    def busy(self) -> bool:
        """Returns whether git is in the middle of a rebase, a merge or the like."""
        marks = ("rebase-merge", "rebase-apply", "MERGE_HEAD", "CHERRY_PICK_HEAD", "BISECT_LOG")
        return any((self.git.git_dir / mark).exists() for mark in marks)

    def uncommitted(self) -> bool:
        return bool(self.git("--no-optional-locks", "status", "--porcelain", "--untracked-files=normal"))

    def edited(self) -> bool:
        commits = self.git.ask("rev-parse", "HEAD", BRANCH, _PLACED)
        return commits is None or len(set(commits.split())) > 1 or self.busy() or self.uncommitted()

    def snapshot(self) -> Tree:
        """Returns the files as they stand, as a git tree. The user's index is not touched."""
        with self.git.scratch_index() as git:
            assert git.index
            shutil.copy2(git.git_dir / "index", git.index)
            git("add", "--all")
            return Tree(self.git, git("write-tree"))

    def commits(self) -> list[tuple[str, Patch]]:
        """Returns the commits on top of the base, each with its patch."""
        commits = self.git("rev-list", "--reverse", f"{BASE_TAG}..HEAD").split()
        return [(commit, apply.patch_of(self.git, commit)) for commit in commits]

    def mark(self, base: Base, patches: list[Patch]) -> None:
        """Records that HEAD is the result of applying `patches` to `base`."""
        self.git("update-ref", f"refs/heads/{BRANCH}", "HEAD")
        self.git("update-ref", _PLACED, "HEAD")
        self.git("config", "llamaroll.base", base.version)
        self.git("config", "llamaroll.series", _fingerprint(base, patches))

    def place(self, base: Base, patches: list[Patch], sdist: Path | None = None) -> None:
        """Checks out `patches` on `base`. The caller must hold the lock, and must have saved any edits."""
        pristine = store.of_base(base, sdist)
        if not self.folder.exists():
            announce(f"Writing the patched tree to {self.folder}")
            with _files.staged(self.folder) as partial:
                partial.mkdir()
                Repo.at(partial)("init", "--quiet", "--template=")
                Vendor(partial).place(base, patches)
                Vendor(partial)._backdate()
            return
        commit = apply.apply(self.git, self.take_base(pristine), patches).require_all().commit
        self._placing.touch()
        self.git("update-ref", BASE_TAG, pristine("rev-parse", store.PRISTINE))
        self.git("checkout", "--quiet", "--no-overwrite-ignore", "-B", BRANCH, commit)
        self.mark(base, patches)
        self._placing.unlink()

    def _backdate(self) -> None:
        """Makes the files older than the index. Otherwise git would read them all again at every status."""
        earlier = time.time() - 2
        for name in filter(None, self.git.raw("ls-files", "-z").split("\0")):
            os.utime(self.folder / name, (earlier, earlier), follow_symlinks=False)
        self.git("update-index", "--refresh")

    def take_base(self, pristine: Repo) -> str:
        """Copies a store's tree into this repository, which must outlive the cache, and returns its commit."""
        commit = pristine("rev-parse", store.PRISTINE)
        if self.git.ask("cat-file", "-e", f"{commit}^{{tree}}") is None:
            packs = sorted((pristine.git_dir / "objects/pack").glob("pack-*"), key=lambda path: path.suffix == ".idx")
            for pack in packs:  # Copying a pack is ten times faster than fetching its objects.
                with _files.staged(self.git.git_dir / "objects/pack" / pack.name) as partial:
                    shutil.copyfile(pack, partial)
            self.git("fetch", "--quiet", pristine.git_dir, store.PRISTINE)
        return commit

    @property
    def _placing(self) -> Path:
        return self.git.git_dir / "llamaroll-placing"

    @property
    def interrupted(self) -> bool:
        """Whether a checkout was killed, so that the files are neither one series nor the other."""
        return self._placing.exists()

    def set_aside(self) -> str:
        """Puts all edits on a new branch, cleans the work tree, and returns the branch's name."""
        if self.interrupted:
            (self.git.git_dir / "index.lock").unlink(missing_ok=True)
        parents = dict.fromkeys(filter(None, (self.git.ask("rev-parse", "--verify", r) for r in ("HEAD", BRANCH))))
        commit, tree = self.git("rev-parse", "HEAD"), self.snapshot().id
        if tree != self.git.tree("HEAD") or len(parents) > 1:
            commit = self.git("commit-tree", tree, "-m", "Uncommitted edits", *(f"-p{parent}" for parent in parents))
        branch = f"saved-{commit[:8]}"
        self.git("update-ref", f"refs/heads/{branch}", commit)
        self.git("add", "--all")
        self.git("reset", "--quiet", "--hard")
        return branch


def find() -> Vendor | None:
    """Returns the checkout's vendor tree, whether or not it exists yet. An installed package has none."""
    checkout = _places.checkout()
    return Vendor(checkout / "vendor" / "llama.cpp") if checkout else None


def require() -> Vendor:
    vendor = find()
    if vendor is None:
        raise LlamarollError("this needs a checkout of llamaroll. Run it in one, or name one in LLAMAROLL_HOME.")
    if vendor.folder.exists() and vendor.base is None:
        raise LlamarollError(f"{vendor.folder} was not made by llamaroll. Move it away, and run again.")
    return vendor
