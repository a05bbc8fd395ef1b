"""Carries patches to a tree that they were not written for, by three-way merge. It needs no work tree."""

import functools
import re
import tempfile
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path

from llamaroll._process import CommandError
from llamaroll.source import apply, bases, series, store
from llamaroll.source.apply import Applied
from llamaroll.source.git import Repo
from llamaroll.source.patch import Patch


def needs(patch: Patch, every: Iterable[Patch]) -> list[str]:
    """Returns the patches that this one names as needed, and those that say that they prepare for it."""
    return patch.trailer("Needs") + [each.name for each in every if patch.name in each.trailer("Enables")]


def _without_tests(patch: Patch) -> Patch:
    """Upstream's tests change most between releases, and a fix is right without them."""
    parts = re.split(r"^(?=diff --git )", patch.diff, flags=re.MULTILINE)
    return replace(patch, diff="".join(part for part in parts if not part.startswith("diff --git a/tests/")))


class Merger:
    """A patch has a variant for each of its bases, and the first that fits a tree is used."""

    def __init__(self, repo: Repo, versions: Iterable[str] | None = None) -> None:
        self._repo, self._series = repo, series.load()
        self._versions = list(versions or dict.fromkeys([bases.get().version, *bases.pinned()]))
        self._commits = functools.cache(self._commits_of)

    def _commits_of(self, version: str) -> tuple[Repo, dict[str, str]]:
        """Returns a base's store, and the commit of each patch there."""
        source = store.of_base(bases.get(version))
        applied = apply.apply(source, store.PRISTINE, self._series.for_base(version))
        commits = source("rev-list", "--reverse", f"{store.PRISTINE}..{applied.commit}").split()
        return source, dict(zip((patch.name for patch in applied.patches), commits, strict=True))

    def carry(self, commit: str, patches: Iterable[Patch], *, absent: Mapping[str, str] = {}) -> Applied:
        """Commits what fits. A patch whose change the tree has already is neither applied nor a conflict.

        A patch fails with any that it needs, unless that was never offered and is not `absent`.
        """
        applied, conflicts = [], dict(absent)
        for patch in patches:
            if missing := [name for name in needs(patch, self._series.patches.values()) if name in conflicts]:
                conflicts[patch.name] = f"it needs {missing[0]}"
            elif isinstance(fitted := self._fitted(commit, patch), str):
                conflicts[patch.name] = fitted
            elif fitted.diff:
                commit = apply.apply(self._repo, commit, [fitted]).require_all().commit
                applied.append(fitted)
        return Applied(commit, applied, {name: why for name, why in conflicts.items() if name not in absent})

    def _fitted(self, commit: str, patch: Patch) -> Patch | str:
        """Returns the patch with a diff that applies to the commit, or else the files that conflict."""
        versions = [version for version in self._versions if version in patch.bases]
        for variant in (_without_tests(self._series.get(patch.name, version)) for version in versions):
            if not apply.apply(self._repo, commit, [variant]).conflicts:
                return variant
        conflicts = []
        for version in versions:
            with self._repo.scratch_index() as git:
                git("read-tree", commit)
                if not (files := self._merge_into(git, commit, version, patch.name)):
                    return replace(patch, diff=git.raw("diff-index", "--cached", "--patch", "--binary", commit))
            conflicts.append(files)
        return min((", ".join(files) for files in conflicts), key=len, default="it is for no base")

    def _merge_into(self, git: Repo, commit: str, version: str, name: str) -> list[str]:
        """Merges each file of a patch into the index, and returns those that conflict."""
        source, commits = self._commits(version)
        if name not in commits:
            return [f"base {version} itself"]
        conflicts, ours = [], commits[name]
        for file in source("diff-tree", "-r", "--name-only", "--no-commit-id", ours, "--", ":!tests/").splitlines():
            texts = _text(git, commit, file), _text(source, f"{ours}^", file), _text(source, ours, file)
            if (merged := _merged(git, *texts)) is None:
                conflicts.append(file)
            else:
                mode = (git("ls-files", "--stage", "--", file) or "100644").split()[0]
                git(
                    "update-index",
                    "--add",
                    "--cacheinfo",
                    mode,
                    git("hash-object", "-w", "--stdin", stdin=merged),
                    file,
                )
        return conflicts


def _text(repo: Repo, commit: str, file: str) -> str:
    """A file that does not exist is empty."""
    return repo.raw("cat-file", "blob", f"{commit}:{file}") if repo.ask("rev-parse", f"{commit}:{file}") else ""


def _merged(git: Repo, theirs: str, before: str, after: str) -> str | None:
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(i)) for i in range(3)]
        for path, text in zip(paths, (theirs, before, after), strict=True):
            path.write_bytes(text.encode(errors="surrogateescape"))
        try:
            return git.raw("merge-file", "--stdout", "--quiet", *paths)
        except CommandError:
            return None
