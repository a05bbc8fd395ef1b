"""Carries a series to another llama.cpp, in a repository of its own.

Nothing outside that repository changes until `pin`, so deleting the repository undoes everything.
"""

import enum
import json
from dataclasses import asdict, dataclass
from pathlib import Path

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll._process import CommandError
from llamaroll.source import apply, bases, export, recipe, series, store, vendor
from llamaroll.source.bases import Base
from llamaroll.source.git import Repo
from llamaroll.source.recipe import Recipe
from llamaroll.source.vendor import Vendor

_FOLDER = "folder"
"""This stands for the version of a tree that is not a release."""


class Fate(enum.StrEnum):
    CLEAN = "clean"
    MERGED = "merged"
    UPSTREAM = "now upstream"
    CONFLICTING = "conflicting"


@dataclass(frozen=True)
class Forecast:
    name: str
    fate: Fate
    files: list[str]
    """The files that are in conflict."""


def _place() -> Vendor:
    return Vendor(vendor.require().folder.with_name("rebase"))


def current() -> Vendor:
    if not (tree := _place()).folder.exists():
        raise LlamarollError("no rebase is under way. Start one with --onto.")
    return tree


def _new_base(onto: str, sdist: Path | None) -> tuple[Base, Repo]:
    if (folder := Path(onto)).is_dir():
        return Base(_FOLDER, store.commit_of_folder(folder.resolve()), ""), store.of_folder(folder.resolve())[0]
    if onto == "latest":
        from llamaroll.source import download

        onto = download.newest()
    if onto in bases.pinned():
        return bases.get(onto), store.of_base(bases.get(onto), sdist)
    if not onto[:1].isdigit() or not onto.replace(".", "").isalnum():
        raise LlamarollError(f"{onto} is neither a folder nor a version. Pass one such as 0.3.38, or `latest`.")
    return store.of_release(onto, sdist)


def start(*, base: str | None, onto: str, sdist: Path | None = None, up_to: str | None = None) -> list[Forecast]:
    """Tries every patch to forecast its fate, and then rebases as far as the first conflict."""
    place, old = _place(), recipe.of_series(base)
    later = series.load().after(up_to) if up_to else []
    with _files.locked(place.folder):
        if place.folder.exists():
            raise LlamarollError(f"a rebase is under way in {place.folder}. Pass --continue, or --abort to give it up.")
        new, pristine = _new_base(onto, sdist)
        with _files.staged(place.folder) as partial:
            tree = Vendor(partial)
            tree.place(old.base, [patch for patch in old.patches if patch.name not in later])
            git, onto_commit = tree.git, tree.take_base(pristine)
            forecasts = _forecast(tree, onto_commit)
            git("config", "llamaroll.onto", json.dumps(asdict(new)))
            _rebase(tree, "--empty=drop", "--onto", onto_commit, vendor.BASE_TAG, vendor.BRANCH)
            git("update-ref", vendor.BASE_TAG, onto_commit)
    return forecasts


def _forecast(tree: Vendor, onto: str) -> list[Forecast]:
    git, forecasts = tree.git, []
    commits = tree.commits()
    git("checkout", "--quiet", "--detach", onto)
    for commit, patch in commits:
        strict = not apply.apply(git, "HEAD", [patch]).conflicts
        if git.ask("cherry-pick", "--no-commit", commit) is None:
            forecasts.append(Forecast(patch.name, Fate.CONFLICTING, _unmerged(git)))
            git("reset", "--quiet", "--hard")
        elif git("write-tree") == git.tree("HEAD"):
            forecasts.append(Forecast(patch.name, Fate.UPSTREAM, []))
        else:
            forecasts.append(Forecast(patch.name, Fate.CLEAN if strict else Fate.MERGED, []))
            git("commit", "--quiet", "--reuse-message", commit)
    return forecasts


def _unmerged(git: Repo) -> list[str]:
    return git("diff", "--name-only", "--diff-filter=U").splitlines()


def _rebase(tree: Vendor, *arguments: str) -> None:
    try:
        tree.git("rebase", *arguments)
    except CommandError:
        if not _unmerged(tree.git):
            raise


def resume(*, skip: bool) -> None:
    """Continues after a conflict, unless the user has already done so with git."""
    if (tree := current()).busy():
        _rebase(tree, "--skip" if skip else "--continue")


def conflict() -> Forecast | None:
    """Returns the conflict at which the rebase has stopped, if there is one."""
    if not (tree := current()).busy():
        return None
    return Forecast(apply.patch_of(tree.git, "REBASE_HEAD").name, Fate.CONFLICTING, _unmerged(tree.git))


def result() -> Recipe:
    tree = current()
    if tree.uncommitted():
        raise LlamarollError(f"{tree.folder} has work that is not committed. Commit it, then pass --continue.")
    base = Base(**json.loads(tree.git("config", "llamaroll.onto")))
    return Recipe(base, tuple(patch for _, patch in tree.commits()), edits=tree.snapshot())


def pin() -> bool:
    """Pins the result as a base and ends the rebase. Returns False, and does neither, for a folder or a known base."""
    base = result().base
    if base.version == _FOLDER or base.version in bases.pinned():
        return False
    bases.pin(base)
    export.write_series(current(), base.version)
    give_up()
    return True


def give_up() -> None:
    _files.remove(current().folder)
