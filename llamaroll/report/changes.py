"""Reports of what has changed since a baseline, and of what `apply` did to a tree."""

import html
from collections.abc import Iterator
from dataclasses import replace

from llamaroll.checks.forks.baseline import Change, Changes
from llamaroll.checks.forks.mending import Mended, Status
from llamaroll.report import files, terminal
from llamaroll.report.summary import Summary, printable


def _lines(changes: list[Change]) -> Iterator[str]:
    """Gives one line to the models of a scenario that changed alike."""
    alike: dict[str, list[str]] = {}
    for each in changes:
        alike.setdefault(f"{each.scenario}, {f'was {each.before}, ' * bool(each.before)}now {each.now}", []).append(
            each.model
        )
    return (printable(f"{what}: {', '.join(models)}") for what, models in alike.items())


def _parts(changes: Changes) -> list[tuple[str, list[str]]]:
    parts = {"Worse": changes.worse, "Better": changes.better, "Not in the baseline": changes.new}
    return [(title, list(_lines(each))) for title, each in parts.items() if each]


def _conclusion(changes: Changes) -> str:
    counts = f"{len(changes.worse)} cells are worse than in the baseline, and {len(changes.better)} better."
    return counts + " Record that with --write-baseline." * bool((changes.better or changes.new) and not changes.worse)


def _only_worse(summary: Summary, changes: Changes) -> Summary:
    worse = {(each.scenario, each.model) for each in changes.worse}
    rows = [
        replace(row, cells={name: cell for name, cell in row.cells.items() if (name, row.model.name) in worse})
        for row in summary.results.rows
        if any(model == row.model.name for _, model in worse)
    ]
    return replace(summary, results=replace(summary.results, rows=rows))


def as_text(summary: Summary, changes: Changes) -> Iterator[str]:
    worse = _only_worse(summary, changes)
    yield from terminal.wrapped(summary.title)
    for title, lines in _parts(changes):
        yield f"\n{title}:"
        yield from (part for line in lines for part in terminal.wrapped(line, "  "))
    yield from terminal.troubles(worse)
    yield ""
    for text in (*worse.notes, _conclusion(changes)):
        yield from terminal.wrapped(text)


def as_markdown(summary: Summary, changes: Changes) -> str:
    lines = [f"### llamaroll: {html.escape(summary.title)}", "", f"**{_conclusion(changes)}**"]
    for title, entries in _parts(changes):
        lines += ["", f"{title}:", "", *(f"- {files.literal(entry)}" for entry in entries)]
    return "\n".join([*lines, *files.markdown_details(_only_worse(summary, changes))]) + "\n"


def mended(found: Mended) -> Iterator[str]:
    for status in Status:
        if fates := [fate for fate in found.fates if fate.status is status]:
            yield f"{status[0].upper() + status[1:]}:"
            lines = [f"{fate.name}: {fate.detail}" for fate in fates if fate.detail]
            lines += filter(None, [", ".join(fate.name for fate in fates if not fate.detail)])
            yield from (part for line in lines for part in terminal.wrapped(printable(line), "  "))
    yield f"\nFailing cells: {found.failing_before} before, and {found.failing_after} after."
