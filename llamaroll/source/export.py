"""Writes the commits of a patched tree back to patches/."""

import re
from dataclasses import replace
from pathlib import Path

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll.source import apply, bases, series, series_file, vendor
from llamaroll.source.patch import Patch
from llamaroll.source.series import Series
from llamaroll.source.vendor import Vendor


def export() -> list[Path]:
    """Exports vendor/llama.cpp, and returns the files that changed."""
    tree = vendor.require()
    if not tree.folder.exists():
        raise LlamarollError(f"there is no {tree.folder} yet. Run `llamaroll source` first.")
    with _files.locked(tree.folder):
        base = bases.get(tree.base)
        if tree.busy() or tree.uncommitted():
            raise LlamarollError(f"{tree.folder} has work that is not committed. Commit it, then export again.")
        if not tree.follows(base, series.load().for_base(base.version)):
            raise LlamarollError(
                f"patches/ has changed since {tree.folder} was made, and exporting would undo that. "
                "Run `llamaroll source --reset`, then cherry-pick your commits from the branch that it names."
            )
        changed = write_series(tree, base.version)
        tree.mark(base, series.load().for_base(base.version))
    return changed


def write_series(tree: Vendor, base: str) -> list[Path]:
    """Makes the tree's commits the series of `base`, and leaves the other bases' code as it is."""
    old = series.load()
    if tree.git("rev-list", "--merges", f"{vendor.BASE_TAG}..HEAD"):
        raise LlamarollError(f"{tree.folder} has a merge commit. Rebase it into a straight line, then export again.")
    files: dict[Path, str | None] = {}
    names: list[str] = []
    for commit, new in tree.commits():
        if new.name in names or not new.diff or not re.fullmatch(r"\w[\w.+-]*", new.name):
            raise LlamarollError(
                f"commit {commit[:8]} ({new.name}) is empty, or its name is taken or no file name. "
                f"Drop it, or give it its own `{apply.NAME_TRAILER}:` trailer."
            )
        names.append(new.name)
        if new.name in old.patches:
            # Line numbers drift as other patches change. A patch that still gives the commit keeps its text.
            known = old.get(new.name, base).with_trailer("Needs", None)
            if tree.git.tree(apply.apply(tree.git, f"{commit}^", [known]).commit) == tree.git.tree(commit):
                new = replace(new, diff=known.diff)
        files |= _files_for(old, new, base)
    for entry in old.for_base(base):
        if entry.name not in names:
            others = [version for version in entry.bases if version != base]
            main = old.patches[entry.name].with_trailer("Bases", others).render() if others else None
            files |= {old.folder / f"{entry.name}.patch": main, old.variant_path(entry.name, base): None}
    kept = [name for name in old.patches if files.get(old.folder / f"{name}.patch", "") is not None]
    files[old.folder / "series"] = series_file.rewritten(old, kept, names)
    return [path for path, text in files.items() if _update(path, text)]


def _files_for(old: Series, new: Patch, base: str) -> dict[Path, str | None]:
    main, variant = old.folder / f"{new.name}.patch", old.variant_path(new.name, base)
    known = old.patches.get(new.name)
    versions = list(dict.fromkeys([*(known.bases if known else []), base]))
    if not new.trailer("Upstream-Status"):
        new = new.with_trailer("Upstream-Status", ["Pending"])
    new = new.with_trailer("Bases", versions)
    sharers = [v for v in versions if v != base and not old.variant_path(new.name, v).exists()]
    if known is None or new.diff == known.diff or not sharers:
        return {main: new.render(), variant: None}
    if base == bases.get().version and not variant.exists():
        # The main file holds the default base's diff. The other bases keep their old diff, as variants.
        return {main: new.render(), **{old.variant_path(new.name, v): _variant(known) for v in sharers}}
    return {main: replace(new, diff=known.diff).render(), variant: _variant(new)}


def _variant(patch: Patch) -> str:
    return replace(
        patch, message=f"{patch.subject}\n\nThe reason and the trailers are in ../{patch.name}.patch.\n"
    ).render()


def _update(path: Path, text: str | None) -> bool:
    before = path.read_bytes().decode(errors="surrogateescape") if path.exists() else None
    if text is None:
        path.unlink(missing_ok=True)
    elif text != before:
        _files.write(path, text)
    return text != before
