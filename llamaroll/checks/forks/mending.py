"""Finds the fixes that a tree needs, and keeps those that are shown to help."""

import bisect
import enum
import logging
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from llamaroll._errors import unknown
from llamaroll.build.workshop import BuildError
from llamaroll.checks.forks import baseline
from llamaroll.checks.forks.baseline import Verdicts
from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.checks.scenario import parse
from llamaroll.source import apply, merge, series
from llamaroll.source.apply import Applied
from llamaroll.source.git import Repo
from llamaroll.source.patch import Patch

log = logging.getLogger(__name__)

Check = Callable[[str, Collection[tuple[str, str]] | None], Verdicts]
"""Builds a commit and checks these cells, or all. It raises BuildError if the commit does not compile."""


class Status(enum.StrEnum):
    MENDS = "applied, and shown to mend"
    TAKEN = "applied without being shown to mend"
    NOT_NEEDED = "not needed"
    NOT_TRIED = "not tried, since no scenario that ran shows their bugs"
    NO_HELP = "left out, since they do not help"
    CONFLICTING = "conflicting"
    HARMFUL = "left out, since they make a cell worse"


@dataclass(frozen=True)
class Fate:
    name: str
    status: Status
    detail: str = ""


@dataclass(frozen=True)
class Mended:
    patches: list[Patch]
    """Their diffs apply to the tree as they are."""
    fates: list[Fate]
    failing_before: int
    failing_after: int


def _failing(verdicts: Verdicts) -> set[tuple[str, str]]:
    return {cell for cell, verdict in verdicts.items() if verdict.failed}


class Mender:
    def __init__(self, repo: Repo, commit: str, check: Check, groups: Sequence[str] = ()) -> None:
        """The patches of `groups` are taken whether the tree needs them or not."""
        self._repo, self._commit, self._check, self._merger = repo, commit, check, merge.Merger(repo)
        loaded = series.load()
        for group in groups:
            if group not in loaded.groups:
                raise unknown("group", group, loaded.groups)
        self._patches = {name: patch for name, patch in loaded.patches.items() if patch.bases}
        self._taken = {name for name in self._patches if loaded.group_of(name) in groups}
        self._fixes = [name for name in self._patches if loaded.group_of(name) == "fixes"]
        self._left_out: dict[str, Fate] = {}
        self._checked: set[tuple[str, str]] = set()

    def mend(self) -> Mended:
        before = self._check(self._commit, None)
        failing = _failing(before)
        self._checked = failing | {cell for cell, verdict in before.items() if verdict is Verdict.EXACT}
        while True:
            applied = self._carry({name for name in self._fixes if self._cells(name, failing)} | self._taken, failing)
            log.info("Trying %d patches", len(applied.patches))
            try:
                after = self._check(applied.commit, None) if applied.patches else before
            except BuildError as error:
                self._leave_out(
                    self._blamed(applied, str(error)), Status.CONFLICTING, f"it does not compile ({error.cause})"
                )
                continue
            if worse := baseline.compare(before, after).worse:
                cell = worse[0].scenario, worse[0].model
                detail = f"{cell[0]} on {cell[1]} was {worse[0].before}, and is then {worse[0].now}"
                self._leave_out(self._first_to_spoil(applied, cell, before), Status.HARMFUL, detail)
                continue
            mended = failing - _failing(after)
            kept = self._with_needs({name for name in self._patches if self._cells(name, mended)} | self._taken)
            if not (idle := [patch.name for patch in applied.patches if patch.name not in kept]):
                fates = [self._fate(name, applied, failing, mended) for name in self._patches]
                return Mended(applied.patches, list(filter(None, fates)), len(failing), len(_failing(after)))
            for name in idle:
                self._leave_out(name, Status.NO_HELP, self._scenarios(name, failing, "{} still fails"))

    def _leave_out(self, name: str, status: Status, detail: str) -> None:
        self._left_out[name] = Fate(name, status, detail)

    def _cells(self, name: str, among: set[tuple[str, str]]) -> set[tuple[str, str]]:
        """Returns the cells that are a patch's to mend."""
        scenarios = self._patches[name].trailer("Proved-By")
        models = self._patches[name].trailer("Proved-On")
        return {cell for cell in among if cell[0] in scenarios and (not models or cell[1] in models)}

    def _scenarios(self, name: str, among: set[tuple[str, str]], sentence: str) -> str:
        names = ", ".join(sorted({scenario for scenario, _ in self._cells(name, among)}))
        return sentence.format(names) if names else ""

    def _with_needs(self, names: set[str]) -> set[str]:
        needed = {each for name in names for each in merge.needs(self._patches[name], self._patches.values())}
        return names if (more := names | (needed & self._patches.keys())) == names else self._with_needs(more)

    def _carry(self, wanted: set[str], failing: set[tuple[str, str]]) -> Applied:
        names = self._with_needs(wanted - self._left_out.keys()) - self._left_out.keys()
        # A needed fix whose own scenarios pass is in the tree already, in some form.
        passing = {name for name in names - self._taken if self._checkable(name) and not self._cells(name, failing)}
        patches = [patch for name, patch in self._patches.items() if name in names - passing]
        return self._merger.carry(self._commit, patches, absent=dict.fromkeys(self._left_out, ""))

    def _checkable(self, name: str) -> bool:
        patch = self._patches[name]
        return not patch.trailer("Backend") and any(
            (parse.BUILT_IN / f"{each}.txt").exists() for each in patch.trailer("Proved-By")
        )

    def _blamed(self, applied: Applied, error: str) -> str:
        """Returns the patch that wrote the line of a compiler's error, or else the last that touches its file."""
        if found := re.search(r"([\w./-]+):(\d+):\d+: ", error):
            line = self._repo.ask("blame", "--porcelain", f"-L{found[2]},+1", applied.commit, "--", found[1]) or ""
            last = self._repo.ask("rev-list", "-1", applied.commit, "--", found[1])
            for commit in filter(None, (line[:40], last)):
                if commit != self._commit:
                    return apply.patch_of(self._repo, commit).name
        return self._bisect(applied, self._compiles)

    def _compiles(self, commit: str) -> bool:
        try:
            self._check(commit, ())
        except BuildError:
            return False
        return True

    def _first_to_spoil(self, applied: Applied, cell: tuple[str, str], before: Verdicts) -> str:
        return self._bisect(
            applied, lambda at: self._compiles(at) and not baseline.compare(before, self._check(at, [cell])).worse
        )

    def _bisect(self, applied: Applied, is_good: Callable[[str], bool]) -> str:
        """Returns the first patch whose commit is not good. The last one's is known not to be."""
        commits = self._repo("rev-list", "--reverse", f"{self._commit}..{applied.commit}").split()
        return applied.patches[bisect.bisect_left(commits[:-1], True, key=lambda commit: not is_good(commit))].name

    def _fate(
        self, name: str, applied: Applied, failing: set[tuple[str, str]], mended: set[tuple[str, str]]
    ) -> Fate | None:
        if patch := next((each for each in applied.patches if each.name == name), None):
            note = patch.line(merge.NOTE_TRAILER)
            if cells := self._cells(name, mended):
                shown = f"{self._scenarios(name, mended, '{}')} ({len(cells)} cells)"
                return Fate(name, Status.MENDS, f"{shown}; {note}" if note else shown)
            return Fate(name, Status.TAKEN, note)
        if name not in self._fixes and name not in self._taken and name not in applied.conflicts:
            return None
        left_out = self._left_out.get(name)
        if left_out and left_out.status is Status.HARMFUL:
            return left_out
        if name not in self._taken and self._checkable(name) and not self._cells(name, failing - mended):
            return Fate(name, Status.NOT_NEEDED if self._cells(name, self._checked) else Status.NOT_TRIED)
        if where := applied.conflicts.get(name) or (
            left_out and left_out.status is Status.CONFLICTING and left_out.detail
        ):
            return Fate(name, Status.CONFLICTING, where + self._scenarios(name, failing - mended, "; mend it by {}"))
        if left_out:
            return left_out
        if self._cells(name, failing - mended):
            return Fate(name, Status.NO_HELP, "the tree has its change already")
        prepares = self._patches[name].trailer("Enables")
        return Fate(name, Status.NOT_NEEDED if prepares or name in self._taken else Status.NOT_TRIED)
