"""Writes the commits of a patched tree back to patches/."""

import re
from dataclasses import replace
from pathlib import Path

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll.source import apply, bases, feature, series, series_file, vendor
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
    paths: dict[str, Path] = {}
    for commit, new in tree.commits():
        if new.name in paths or not new.diff or not re.fullmatch(r"\w[\w.+-]*", new.name):
            raise LlamarollError(
                f"commit {commit[:8]} ({new.name}) is empty, or its name is taken or no file name. "
                f"Drop it, or give it its own `{apply.NAME_TRAILER}:` trailer."
            )
        paths[new.name] = old.paths.get(new.name) or _folder_after(old, paths) / f"{new.name}.patch"
        if new.name in old.patches:
            # Line numbers drift as other patches change. A patch that still gives the commit keeps its text.
            known = old.get(new.name, base).with_trailer("Needs", None)
            if tree.git.tree(apply.apply(tree.git, f"{commit}^", [known]).commit) == tree.git.tree(commit):
                new = replace(new, diff=known.diff)
        files |= _files_for(old, new.name, paths[new.name], new, base)
    for entry in old.for_base(base):
        if entry.name not in paths:
            files |= _files_for(old, entry.name, old.paths[entry.name], None, base)
    kept = [name for name, path in old.paths.items() if files.get(path, "") is not None]
    files[old.folder / "series"] = series_file.rewritten(old, kept, paths)
    return [path for path, text in files.items() if _update(path, text)]


def _folder_after(old: Series, earlier: dict[str, Path]) -> Path:
    """A new patch joins the folder of the one before it, unless that belongs to a feature or to one base."""
    last = next(reversed(earlier.values()), old.folder / "series")
    return old.folder if series.is_feature(last) or last.parent.name in bases.pinned() else last.parent


def _files_for(old: Series, name: str, main: Path, new: Patch | None, base: str) -> dict[Path, str | None]:
    """Returns the text of each file of a patch, or None for one that is to go. `new` is None if the base drops it."""
    known = old.patches.get(name)
    diffs = {version: old.get(name, version).diff for version in known.bases} if known else {}
    own = feature.files_in(main.parent) if series.is_feature(main) else {}
    files: dict[Path, str | None] = dict.fromkeys([*own.values(), *(old.variant_path(name, v) for v in diffs), main])
    diffs = diffs | {base: new.diff} if new else {version: diff for version, diff in diffs.items() if version != base}
    if not (entry := new or known) or not diffs:
        return files
    if not entry.trailer("Upstream-Status"):
        entry = entry.with_trailer("Upstream-Status", ["Pending"])
    # The main file has the default base's diff. A base whose diff differs from that has a variant.
    main_diff = diffs.get(bases.get().version) or (
        known.diff if known and known.diff in diffs.values() else next(iter(diffs.values()))
    )
    texts = feature.created_by(main_diff) if series.is_feature(main) else {}
    files |= {main.parent / "files" / file: text for file, text in texts.items()}
    for version, diff in diffs.items():
        if diff != main_diff:
            files[old.variant_path(name, version)] = _variant(replace(entry, diff=feature.hooks_of(diff, texts)))
    return files | {
        main: replace(entry.with_trailer("Bases", list(diffs)), diff=feature.hooks_of(main_diff, texts)).render()
    }


def _variant(patch: Patch) -> str:
    return replace(
        patch, message=f"{patch.subject}\n\nThe reason and the trailers are in the patch that the series file names.\n"
    ).render()


def _update(path: Path, text: str | None) -> bool:
    before = path.read_bytes().decode(errors="surrogateescape") if path.exists() else None
    if text is None:
        path.unlink(missing_ok=True)
    elif text != before:
        _files.write(path, text)
    return text != before
