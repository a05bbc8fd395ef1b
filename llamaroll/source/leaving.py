"""Takes patches out of a series. A later patch goes with them only if it needs one, or changes what one wrote."""

import functools
from collections.abc import Collection, Sequence
from dataclasses import replace

from llamaroll.source import apply, patch, three_way
from llamaroll.source.git import Repo
from llamaroll.source.patch import Patch


@functools.lru_cache(1)
def _commits(repo: Repo, commit: str, patches: tuple[Patch, ...]) -> dict[str, str]:
    return apply.apply(repo, commit, patches).commits


_text = functools.lru_cache(1024)(Repo.text)


def without(repo: Repo, commit: str, patches: Sequence[Patch], names: Collection[str]) -> list[Patch]:
    """Returns the other patches, with diffs that fit what is left. One that conflicts in any case stays as it is."""
    commits, gone, kept = _commits(repo, commit, tuple(patches)), set(names), []
    texts: dict[str, str] = {}
    """The files that now differ from those of the whole series."""
    for entry in patches:
        as_git = (
            entry
            if entry.diff.startswith("diff --git") or entry.name not in commits
            else apply.patch_of(repo, commits[entry.name])
        )
        parts = patch.parts(as_git.diff) if entry.name in commits else {}
        before, after = (f"{commits.get(entry.name)}{suffix}" for suffix in ("^", ""))
        merged = {}
        if not gone.intersection([entry.name, *entry.trailer("Needs")]):
            for file in parts.keys() & texts.keys():
                sides = texts[file], _text(repo, before, file), _text(repo, after, file)
                merged[file] = texts[file] and (three_way.by_lines(repo, *sides) or three_way.by_words(*sides) or "")
            if all(merged.values()):
                parts |= {file: three_way.diff(repo, file, texts[file], text) for file, text in merged.items()}
                kept.append(replace(entry, diff="".join(parts.values())) if merged else entry)
                texts |= merged
                continue
        gone.add(entry.name)
        texts = {file: _text(repo, before, file) for file in parts} | texts
    return kept
