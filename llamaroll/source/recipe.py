"""A recipe says what to build: a base or a user's folder, and the patches on top of it."""

import logging
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

from llamaroll import _files, _places
from llamaroll._errors import LlamarollError, unknown
from llamaroll.source import apply, bases, leaving, merge, patch, series, store, vendor
from llamaroll.source.bases import Base
from llamaroll.source.git import Repo, Tree
from llamaroll.source.patch import Patch

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Recipe:
    base: Base
    patches: tuple[Patch, ...] = ()
    sdist: Path | None = None
    folder: Path | None = None
    """A user's tree that takes the place of the base's."""
    edits: Tree | None = None
    """The finished tree, if vendor/llama.cpp has edits. `patches` then only records what went into it."""

    @property
    def name(self) -> str:
        return f"folder-{_files.digest(self.folder)[:8]}" if self.folder else self.base.version

    def pristine(self) -> tuple[Repo, str]:
        if self.folder:
            return store.of_folder(self.folder)
        return store.of_base(self.base, self.sdist), store.PRISTINE

    def describe(self) -> dict[str, object]:
        """Returns what a build's manifest records about the source. For a base, this needs no download."""
        return {
            "base": None if self.folder else self.base.version,
            "commit": store.commit_of_folder(self.folder) if self.folder else self.base.commit,
            "source": self.pristine()[1] if self.folder else self.base.sha256,
            "patches": [{"name": entry.name, "sha256": entry.sha256} for entry in self.patches],
            "provides": [feature for entry in self.patches for feature in entry.trailer("Provides")],
            "edits": self.edits.id if self.edits else None,
        }

    def tree(self) -> Tree:
        if self.edits:
            return self.edits
        repo, commit = self.pristine()
        applied = apply.apply(repo, commit, self.patches)
        for entry in self.patches:
            if where := applied.conflicts.get(entry.name):
                log.info("  %s: conflicting (%s)", entry.name, where)
            else:
                log.debug("  %s: applied", entry.name)
        return Tree(repo, repo.tree(applied.require_all().commit))

    def without(self, names: Collection[str]) -> "Recipe":
        """Leaves out these patches, and those that need them or that change what they wrote."""
        for name in names:
            if name not in (known := [entry.name for entry in self.patches]):
                raise unknown("patch of this build,", name, known)
        if self.edits:
            return self._edited_without(self.edits, names)
        return replace(self, patches=tuple(leaving.without(*self.pristine(), self.patches, names)))

    def _edited_without(self, edits: Tree, names: Collection[str]) -> "Recipe":
        """Applies the edited tree's other commits to the base again, and then its uncommitted edits."""
        git, advice = edits.repo, "or pass --no-edits to build from patches/"
        commits = [entry for entry in self.patches if entry.diff]
        whole = apply.apply(git, vendor.BASE_TAG, commits)
        if whole.conflicts:
            raise LlamarollError(f"the commits in {git.work_tree} are not a straight line. Rebase them, {advice}.")
        uncommitted = Patch("uncommitted", "Edits\n", git.raw("diff-tree", "-p", "--binary", whole.commit, edits.id))
        rest = apply.apply(
            git, vendor.BASE_TAG, leaving.without(git, git("rev-parse", vendor.BASE_TAG), commits, names)
        )
        result = apply.apply(git, rest.commit, [uncommitted] if uncommitted.diff else [])
        if where := result.conflicts.get(uncommitted.name):
            raise LlamarollError(
                f"the uncommitted edits in {git.work_tree} depend on a patch that is left out ({where}). "
                f"Commit them, so that they are left out with it, {advice}."
            )
        return replace(self, patches=tuple(rest.patches), edits=Tree(git, git.tree(result.commit)))

    def plus(self, patches: Sequence[Patch]) -> "Recipe":
        """Adds patches on top of the others, and on top of any edits."""
        if edits := self.edits:
            git = edits.repo
            applied = apply.apply(git, git("commit-tree", edits.id, "-m", "Edits"), patches)
            for name, where in applied.conflicts.items():
                raise apply.ConflictError(
                    f"patch {name} conflicts with {git.work_tree} as it stands: {where}. Mend it, or pass --no-edits."
                )
            edits = Tree(git, git.tree(applied.commit))
        return replace(self, patches=(*self.patches, *patches), edits=edits)


def of_series(base: str | None = None, *, sdist: Path | None = None) -> Recipe:
    """Returns a base with its series as patches/ has it, without any edits."""
    chosen, loaded = bases.get(base), series.load()
    return Recipe(chosen, tuple(loaded.for_base(chosen.version)), sdist)


def choose(
    *,
    base: str | None = None,
    stock: bool = False,
    sdist: Path | None = None,
    folder: Path | None = None,
    patch_files: Sequence[Path] = (),
    without: Sequence[str] = (),
    up_to: str | None = None,
    edits: bool = True,
) -> Recipe:
    """Returns the recipe that the command line's options stand for."""
    recipe = replace(of_series(base, sdist=sdist), folder=folder.resolve() if folder else None)
    if sdist:
        store.of_base(recipe.base, sdist)  # A wrong file is an error even when nothing needs building.
    if stock or (folder and not base):
        recipe = replace(recipe, patches=())
    elif not folder:
        recipe = _through_vendor(recipe, use_edits=edits)
    later = series.load().after(up_to) if up_to else []
    if later and not recipe.edits:  # No patch depends on a later one, so there is nothing to work out.
        recipe = replace(recipe, patches=tuple(entry for entry in recipe.patches if entry.name not in later))
    if unwanted := [*without, *(entry.name for entry in recipe.patches if entry.name in later)]:
        wanted, recipe = recipe.patches, recipe.without(unwanted)
        named = {*unwanted, *(entry.name for entry in recipe.patches)}
        if dependants := [entry.name for entry in wanted if entry.name not in named]:
            log.warning("Also leaving out what depends on that: %s", ", ".join(dependants))
    if folder and recipe.patches:
        recipe = _fitted(recipe)
    for path in patch_files:
        if not (added := [entry for entry in patch.read_all(path) if entry.diff]):
            raise LlamarollError(f"{path} holds no diff. Pass the output of git diff or git format-patch.")
        recipe = recipe.plus(added)
    return recipe


def _fitted(recipe: Recipe) -> Recipe:
    """Returns the recipe with those of its patches that can be merged into its folder, and lists the others."""
    repo, commit = recipe.pristine()
    carried = merge.Merger(repo, [recipe.base.version]).carry(commit, recipe.patches)
    if carried.conflicts:
        log.warning("Leaving out what does not fit %s:", recipe.folder)
    for name, where in carried.conflicts.items():
        log.warning("  %s (%s)", name, where)
    return replace(recipe, patches=tuple(carried.patches))


def _through_vendor(recipe: Recipe, *, use_edits: bool) -> Recipe:
    """Returns the recipe with the edits in vendor/llama.cpp. If that tree has none, it is brought up to date."""
    tree = vendor.find()
    if tree is None:
        return recipe
    base, patches = recipe.base, list(recipe.patches)
    if not _places.cache_is_writable():  # The tree cannot be locked, so it is only read.
        edited = use_edits and tree.base == base.version and tree.edited()
        return _with_edits(recipe, tree) if edited else recipe
    with _files.locked(tree.folder):
        if tree.folder.exists():
            if tree.base != base.version:
                return recipe
            if tree.interrupted:
                log.warning("Finishing an interrupted checkout; what it left is on branch %s", tree.set_aside())
            elif tree.edited():
                return _with_edits(recipe, tree) if use_edits else recipe
            elif tree.follows(base, patches):
                return recipe
        with suppress(apply.ConflictError):  # The build meets the same conflict, and reports on every patch.
            tree.place(base, patches, recipe.sdist)
    return recipe


def _with_edits(recipe: Recipe, tree: vendor.Vendor) -> Recipe:
    log.warning("Using %s as it stands, with its edits (--no-edits uses patches/ instead)", tree.folder)
    if not tree.follows(recipe.base, list(recipe.patches)):
        log.warning("patches/ has changed since that tree was made; `llamaroll source --reset` brings it up to date")
    return replace(recipe, patches=tuple(entry for _, entry in tree.commits()), edits=tree.snapshot())
