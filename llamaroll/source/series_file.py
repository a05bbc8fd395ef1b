"""Rewrites the series file after an export, and keeps its comments and its group headings."""

from difflib import SequenceMatcher
from pathlib import Path

from llamaroll.source import series
from llamaroll.source.series import Series


def rewritten(old: Series, kept: list[str], paths: dict[str, Path]) -> str:
    """Returns the new text. `paths` has the exported base's patches in order, and `kept` are the old ones that remain.

    A comment stays with the patch or the heading that follows it.
    """
    text = (old.folder / "series").read_bytes().decode()
    order = _merge_order(kept, names := list(paths))
    if order == list(old.patches):
        return text
    lines = text.removeprefix("\ufeff").splitlines()
    header = lines.pop(0) if lines and lines[0].startswith("# format") else f"# format: {series.FORMAT}"
    blocks: dict[str, list[str]] = {}
    sections = [[header]]
    section_of: dict[str, int] = {}
    pending: list[str] = []
    for line in lines:
        pending.append(line)
        if series.group_on(line):
            sections.append(pending)
            pending = []
        elif name := series.name_of(series.path_on(line)):
            blocks[name], section_of[name], pending = pending, len(sections) - 1, []
    section_of |= _place(names, section_of)
    for name in order:
        sections[section_of[name]] += blocks.get(name) or [paths[name].relative_to(old.folder).as_posix()]
    return "\n".join([*(line for section in sections for line in section), *pending]) + "\n"


def _merge_order(old: list[str], names: list[str]) -> list[str]:
    """Returns `names` in their order, with each of the other old patches after the one that it followed."""
    order = list(names)
    for i, name in enumerate(old):
        if name not in names:
            order.insert(order.index(old[i - 1]) + 1 if i else 0, name)
    return order


def _place(names: list[str], old: dict[str, int]) -> dict[str, int]:
    """Gives each name a section. A patch that is new or has moved joins the section of the patch before it."""
    matches = SequenceMatcher(None, list(old), names, autojunk=False).get_matching_blocks()
    unmoved = {name for _, start, size in matches for name in names[start : start + size]}
    placed, current = {}, min(old.values(), default=0)
    for i, name in enumerate(names):
        following = next((old[later] for later in names[i:] if later in unmoved), max(old.values(), default=0))
        if current <= old.get(name, -1) <= following:  # Its old section still fits its neighbours.
            current = old[name]
        placed[name] = current
    return placed
