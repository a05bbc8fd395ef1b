"""Works out which checks a change can affect. docs/development.md describes the rules."""

import shutil
import tempfile
from dataclasses import dataclass
from pathlib import Path

from llamaroll._process import run
from llamaroll.checks.proof.prover import backend_of
from llamaroll.source import bases, series
from llamaroll.source.patch import Patch
from llamaroll.source.series import Series

_PROOF_TRAILERS = ("Proved-By", "Proved-On", "Enables", "Lowers", "Raises", "Needs", "Caught-By", "Backend")
_SCENARIOS = "llamaroll/checks/scenario/suite/"


@dataclass(frozen=True)
class Step:
    words: tuple[str, ...]
    """The arguments of `llamaroll`. A step without any runs the default tests."""
    why: str
    backend: str | None = None
    """The backend that a proof needs. Such a step is only listed, since this machine may not have the device."""


def default_revision(root: Path) -> str:
    """Returns HEAD if there are uncommitted changes, and else the commit before it."""
    return "HEAD" if changed_files(root, "HEAD") else "HEAD^"


def changed_files(root: Path, revision: str) -> set[str]:
    changed = run("git", "diff", "--name-only", "--relative", "--no-renames", "-z", revision, "--", cwd=root)
    new = run("git", "ls-files", "--others", "--exclude-standard", "-z", cwd=root)
    return {name for name in (changed + new).split("\0") if name and not name.startswith("vendor/")}


def plan(root: Path, revision: str) -> list[Step]:
    """Returns the steps for the changes since a revision."""
    files, new, default = changed_files(root, revision), series.load(), bases.get().version
    others = {name for name in files if not name.startswith(("patches/", "docs/")) and not name.endswith(".md")}
    scenarios = {Path(name).stem for name in others if name.startswith(_SCENARIOS)}
    steps = []
    with tempfile.TemporaryDirectory() as folder:
        old = _series_at(root, revision, files, Path(folder) / "patches")
        for base in sorted(bases.pinned(), key=lambda version: version != default):
            check = "patches/bases.json" in files or (base == default and bool(others))
            steps += _steps_on(base, old, new, scenarios, check=check)
    if code := sorted(name for name in others if not name.startswith(_SCENARIOS)):
        steps.append(Step((), f"{code[0]} has changed"))
    return steps


def _series_at(root: Path, revision: str, changed: set[str], folder: Path) -> Series:
    """Writes patches/ as it was at a revision into `folder`, and reads it without judging it."""
    shutil.copytree(root / "patches", folder)
    existed = run("git", "ls-tree", "-r", "--name-only", "-z", revision, "patches", cwd=root).split("\0")
    for name in (name for name in changed if name.startswith("patches/")):
        (path := folder.parent / name).unlink(missing_ok=True)
        if name in existed:
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(run("git", "show", f"{revision}:./{name}", cwd=root).encode(errors="surrogateescape"))
    return series.read(folder) if (folder / "series").exists() else Series(folder, {}, {}, {})


def _substance(entry: Patch | None) -> object:
    """Returns the parts of a patch that can change its proof. Its reason is not among them."""
    return entry and (entry.diff, [entry.trailer(key) for key in _PROOF_TRAILERS])


def _steps_on(base: str, old: Series, new: Series, scenarios: set[str], *, check: bool) -> list[Step]:
    before, after = ({entry.name: entry for entry in each.for_base(base) + each.faults(base)} for each in (old, new))
    touched = [name for name in after | before if _substance(before.get(name)) != _substance(after.get(name))]
    steps = []
    if check or [entry.diff for entry in old.for_base(base)] != [entry.diff for entry in new.for_base(base)]:
        steps.append(Step(("check", "--thorough", "--base", base), "the whole check"))
        steps.append(Step(("fuzz", "--base", base, "--seconds", "20"), "a short fuzz"))
    reasons = {name: "it has changed" for name in touched if name in after}
    for name, entry in after.items():
        if needed := [other for other in entry.trailer("Needs") + entry.trailer("Enables") if other in touched]:
            reasons.setdefault(name, f"it names {needed[0]}")
        elif used := scenarios.intersection(entry.trailer("Proved-By") + entry.trailer("Caught-By")):
            reasons.setdefault(name, f"its scenario {min(used)} has changed")
    for name, why in reasons.items():
        backend = backend_of(after[name], after)
        steps.append(Step(("prove", name, "--base", base, *(("--backend", backend) if backend else ())), why, backend))
    return steps
