"""Merges two changed copies of a text."""

import difflib
import re
import tempfile
from pathlib import Path

from llamaroll._process import CommandError
from llamaroll.source.git import Repo

_MOST_WORDS = 4000
"""A longer conflict is a rewrite. Comparing its words would be slow, and would find matches by chance."""
_WORD = re.compile(r"\w+|\n|[^\S\n]+|[^\w\s]")

_Edit = tuple[int, int, list[str]]


def by_lines(git: Repo, theirs: str, before: str, after: str) -> str | None:
    """Merges as git does, or returns None if there is a conflict."""
    with tempfile.TemporaryDirectory() as folder:
        paths = [Path(folder, str(i)) for i in range(3)]
        for path, text in zip(paths, (theirs, before, after), strict=True):
            path.write_bytes(text.encode(errors="surrogateescape"))
        try:
            return git.raw("merge-file", "--stdout", "--quiet", *paths)
        except CommandError:
            return None


def diff(git: Repo, file: str, before: str, after: str) -> str:
    """Returns the part of a patch that gives an existing file another text."""
    blobs = (git("hash-object", "-w", "--stdin", stdin=text) for text in (before, after))
    _, mark, hunks = git.raw("diff", *blobs).partition("\n@@")
    return f"diff --git a/{file} b/{file}\n--- a/{file}\n+++ b/{file}{mark}{hunks}" if hunks else ""


def by_words(theirs: str, before: str, after: str) -> str | None:
    """Also merges changes that touch each other or share a line, as long as no word is changed on both sides."""
    old, *sides = (text.splitlines(keepends=True) for text in (before, theirs, after))
    edits = [_edits(old, side) for side in sides]
    merged, done = [], 0
    for start, end in _regions(sorted(edits[0] + edits[1])):
        mine = [[(i - start, j - start, new) for i, j, new in side if start <= i and j <= end] for side in edits]
        base, *texts = ("".join(_edited(old[start:end], each)) for each in ([], *mine))
        if (text := texts[0] if texts[1] in (base, texts[0]) else _merged_words(base, *texts)) is None:
            return None
        merged += [*old[done:start], text]
        done = end
    return "".join(merged + old[done:])


def _merged_words(before: str, theirs: str, after: str) -> str | None:
    if theirs == before:
        return after
    old, *sides = map(_WORD.findall, (before, theirs, after))
    if max(map(len, (old, *sides))) > _MOST_WORDS:
        return None
    first, second = (_edits(old, side, junk=False) for side in sides)
    for i, j, new in first:
        for k, m, other in second:
            # Two insertions at one place can follow each other if they are whole lines.
            clash = i == j == k == m and not ("\n" in new and "\n" in other)
            if clash or (i < m and k < j):
                return None
    return "".join(_edited(old, sorted(first + second, key=lambda edit: edit[:2])))


def _edits(old: list[str], new: list[str], *, junk: bool = True) -> list[_Edit]:
    changes = difflib.SequenceMatcher(None, old, new, autojunk=junk).get_opcodes()
    return [(i, j, new[k:m]) for kind, i, j, k, m in changes if kind != "equal"]


def _regions(edits: list[_Edit]) -> list[tuple[int, int]]:
    """Returns the ranges that the sorted edits cover, joined where they touch."""
    found: list[tuple[int, int]] = []
    for start, end, _ in edits:
        if found and start <= found[-1][1]:
            found[-1] = found[-1][0], max(end, found[-1][1])
        else:
            found.append((start, end))
    return found


def _edited(old: list[str], edits: list[_Edit]) -> list[str]:
    result, done = [], 0
    for start, end, new in edits:
        result += old[done:start] + new
        done = end
    return result + old[done:]
