"""Finds the fixes that the newest base lacks, and what each needs besides that base."""

import re
from collections.abc import Sequence
from dataclasses import dataclass

from llamaroll._errors import LlamarollError, unknown
from llamaroll._process import CommandError
from llamaroll.checks.server import catalogue
from llamaroll.checks.upstream import cases
from llamaroll.checks.upstream.cases import Case
from llamaroll.source import bases, recipe, series
from llamaroll.source.git import Repo
from llamaroll.source.patch import Patch
from llamaroll.source.recipe import Recipe

GROUP = "fixes"


@dataclass(frozen=True)
class Fix:
    patch: Patch
    needs: tuple[Patch, ...]
    """The patches that must be applied first, in their order."""
    test: Case | None

    @property
    def name(self) -> str:
        return self.patch.name

    @property
    def no_test(self) -> str | None:
        """The reason why it has no test, if it has none."""
        if self.test:
            return None
        if enabled := self.patch.trailer("Enables"):
            return f"it only prepares for {enabled[0]}"
        if set(self.patch.trailer("Proved-By")) & catalogue.CHECKS.keys():
            return "it is proved on llama-server, which this harness does not run"
        return "none has been written that shows its bug on the models that upstream generates"


def files(*patches: Patch) -> list[str]:
    """Returns the paths that the patches change."""
    return [path for patch in patches for path in re.findall(r"^diff --git a/(\S+)", patch.diff, re.MULTILINE)]


def newest() -> Recipe:
    """Returns the newest base with its whole series."""
    return recipe.of_series(max(bases.pinned(), key=lambda version: [int(n) for n in re.findall(r"\d+", version)]))


def find(full: Recipe, names: Sequence[str]) -> list[Fix]:
    """Returns the named fixes, or without names all of them."""
    loaded = series.load()
    known = {patch.name: patch for patch in full.patches if loaded.group_of(patch.name) == GROUP}
    for name in names:
        if name in loaded.patches and name not in known:
            raise LlamarollError(f"{name} is not a fix to {full.base.version}. `llamaroll patches` lists those.")
        if name not in known:
            raise unknown("fix", name, known)
    repo, commit = full.pristine()
    found = []
    with repo.scratch_index() as git:
        git("read-tree", commit)
        for name in dict.fromkeys(names) or known:
            patch = known[name]
            needs = _needs(git, full.patches[: full.patches.index(patch)], patch)
            found.append(Fix(patch, needs, cases.of(name)))
    return found


def _needs(git: Repo, earlier: Sequence[Patch], patch: Patch) -> tuple[Patch, ...]:
    """Returns the earlier patches that this one names in `Needs:` or does not apply without, and what those need.

    The index of `git` holds the base.
    """

    def suffice(some: list[Patch]) -> bool:
        absent = {other.name for other in earlier if other not in some}
        if any(absent.intersection(each.trailer("Needs")) for each in (*some, patch)):
            return False
        try:
            git("apply", "--cached", "--check", stdin="".join(each.diff for each in (*some, patch)))
        except CommandError:
            return False
        return True

    if suffice([]):
        return ()
    needed = list(earlier)
    for other in reversed(earlier):
        if suffice(rest := [each for each in needed if each is not other]):
            needed = rest
    return tuple(needed)
