"""Carries patches to a tree that they were not written for, by three-way merge. It needs no work tree."""

import functools
import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path

from llamaroll.source import apply, bases, series, store, three_way
from llamaroll.source.apply import Applied
from llamaroll.source.git import Repo
from llamaroll.source.patch import Patch, parts

NOTE_TRAILER = "Merge-Note"
"""It tells a reviewer where a patch did not merge as git would have merged it."""
_OF_ONE_ARCHITECTURE = re.compile(r"^src/models/|-(dsv4|hybrid-idx)\.")
"""A patch can mend the other architectures without its changes to such a file."""

_Variant = dict[str, tuple[str, str]]
"""The text of each file before and after a patch, on one base."""


@dataclass
class _Attempt:
    merged: dict[str, str] = field(default_factory=dict)
    by_words: list[str] = field(default_factory=list)
    conflicts: list[str] = field(default_factory=list)
    absent: list[str] = field(default_factory=list)
    """The files of architectures that the tree does not have."""
    mixed: bool = False

    @property
    def usable(self) -> bool:
        return bool(self.merged) and all(map(_OF_ONE_ARCHITECTURE.search, self.conflicts))

    def cost(self) -> tuple[int, ...]:
        return not self.usable, len(self.conflicts), len(self.by_words), self.mixed, len(self.absent)


def needs(patch: Patch, every: Iterable[Patch]) -> list[str]:
    """Returns the patches that this one names as needed, and those that say that they prepare for it."""
    return patch.trailer("Needs") + [each.name for each in every if patch.name in each.trailer("Enables")]


def _without_tests(patch: Patch) -> Patch:
    """Upstream's tests change most between releases, and a fix is right without them."""
    return replace(
        patch, diff="".join(part for file, part in parts(patch.diff).items() if not file.startswith("tests/"))
    )


class Merger:
    """A patch has a variant for each of its bases, and each file takes the first that fits."""

    def __init__(self, repo: Repo, versions: Iterable[str] | None = None) -> None:
        self._repo, self._series = repo, series.load()
        self._versions = list(versions or dict.fromkeys([bases.get().version, *bases.pinned()]))
        self._commits = functools.cache(self._commits_of)

    def _commits_of(self, version: str) -> tuple[Repo, dict[str, str]]:
        """Returns a base's store, and the commit of each patch there."""
        source = store.of_base(bases.get(version))
        return source, apply.apply(source, store.PRISTINE, self._series.for_base(version)).commits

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
        variants = [self._changes(version, patch.name) for version in versions]
        attempts = [self._attempt(commit, variant, variants) for variant in variants if variant]
        if not (best := min(attempts, key=_Attempt.cost, default=None)):
            return "it applies to no base"
        if not best.usable:
            return ", ".join(best.conflicts)
        notes = [f"merged word by word in {file}" for file in best.by_words if file in best.merged]
        notes += [f"its part for {file} conflicts, and is left out" for file in best.conflicts]
        noted = patch.with_trailer(NOTE_TRAILER, ["; ".join(notes)]) if notes else patch
        return replace(noted, diff=self._diff(commit, best.merged))

    def _changes(self, version: str, name: str) -> _Variant:
        source, commits = self._commits(version)
        if not (ours := commits.get(name)):
            return {}
        files = source("diff-tree", "-r", "--name-only", "--no-commit-id", ours, "--", ":!tests/").splitlines()
        return {file: (source.text(f"{ours}^", file), source.text(ours, file)) for file in files}

    def _attempt(self, commit: str, variant: _Variant, variants: list[_Variant]) -> _Attempt:
        """A tree may lie between two bases, so a file that `variant` does not fit takes its change from another."""
        attempt = _Attempt()
        for file, change in variant.items():
            theirs = self._repo.text(commit, file)
            changes = [change, *(each[file] for each in variants if each is not variant and file in each)]
            if not theirs and change[0] and _OF_ONE_ARCHITECTURE.search(file):
                attempt.absent.append(file)
            elif text := three_way.by_lines(self._repo, theirs, *change):
                attempt.merged[file] = text
            elif text := next(
                filter(None, (three_way.by_lines(self._repo, theirs, *each) for each in changes[1:])), None
            ):
                attempt.merged[file], attempt.mixed = text, True
            elif theirs and (text := next(filter(None, (three_way.by_words(theirs, *each) for each in changes)), None)):
                attempt.merged[file] = text
                attempt.by_words.append(file)
            else:
                attempt.conflicts.append(file)
        stems = {Path(file).with_suffix("") for file in attempt.conflicts}
        attempt.merged = {
            file: text for file, text in attempt.merged.items() if Path(file).with_suffix("") not in stems
        }
        if not attempt.merged:
            attempt.conflicts += attempt.absent
        return attempt

    def _diff(self, commit: str, texts: Mapping[str, str]) -> str:
        with self._repo.scratch_index() as git:
            git("read-tree", commit)
            for file, text in texts.items():
                mode = (git("ls-files", "--stage", "--", file) or "100644").split()[0]
                git("update-index", "--add", "--cacheinfo", mode, git("hash-object", "-w", "--stdin", stdin=text), file)
            return git.raw("diff-index", "--cached", "--patch", "--binary", commit)
