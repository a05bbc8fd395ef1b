"""Reports for a terminal. They fit in 100 columns, and need no colour, since colour only repeats what letters say."""

import textwrap
from collections.abc import Iterator, Mapping, Sequence

import click

from llamaroll.bench.counting import Counts
from llamaroll.checks.driver.suite import Results, Row
from llamaroll.checks.fuzz.campaign import Campaign
from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.checks.proof.prover import Proof
from llamaroll.report.summary import LEGEND, SYMBOLS, Summary, printable, script, tally

WIDTH = 100
_COLOURS = {".": "green", "?": "yellow", "R": "red", "W": "red", "C": "red"}
_LONGEST_LABEL = 30


def wrapped(text: str, indent: str = "") -> Iterator[str]:
    yield from textwrap.wrap(
        text, WIDTH, initial_indent=indent, subsequent_indent=indent + "    ", break_on_hyphens=False
    )


def _shortened(text: str, width: int) -> str:
    return text if len(text) <= width else text[: width - 3] + "..."


def _matrix(rows: Sequence[tuple[str, Sequence[str]]], columns: Sequence[str]) -> Iterator[str]:
    """Lay out a table of symbols. Each column has a number, written downwards, and a key below the table names them."""
    labels = [_shortened(label, _LONGEST_LABEL) for label, _ in rows]
    margin = max(map(len, labels), default=0) + 1
    per_block = (WIDTH - margin) // 2
    for start in range(0, len(columns), per_block):
        block = range(start, min(start + per_block, len(columns)))
        numbers = [str(i + 1).rjust(len(str(block.stop))) for i in block]
        for digits in zip(*numbers, strict=True):
            yield " " * margin + "".join(f" {digit}" for digit in digits)
        for label, (_, symbols) in zip(labels, rows, strict=True):
            yield label.ljust(margin) + "".join(f" {click.style(symbols[i], _COLOURS.get(symbols[i]))}" for i in block)
        yield ""
    entries = [f"{i:>2} {name}"[: WIDTH - 2] for i, name in enumerate(columns, 1)]
    size = max(map(len, entries), default=0) + 2
    lines = -(-len(entries) // (WIDTH // size))
    for line in range(lines):
        yield "".join(entry.ljust(size) for entry in entries[line::lines]).rstrip()


def _model_lines(rows: Sequence[Row]) -> Iterator[str]:
    """Give each model one line, with its result, its ways of rolling back, and the counts of its verdicts."""
    labels = [_shortened(printable(row.model.name), _LONGEST_LABEL) for row in rows]
    margin = max(map(len, labels), default=0) + 2
    for label, row in zip(labels, rows, strict=True):
        if row.not_checked:
            yield _shortened(f"{label:{margin}}not checked: {printable(row.not_checked)}", WIDTH)
            continue
        counts = tally(cell.verdict for cell in row.cells.values())
        word, colour = ("unclear", "yellow") if Verdict.INCONCLUSIVE in counts else ("ok", "green")
        if any(verdict.failed for verdict in counts):
            word, colour = "FAILED", "red"
        numbers = ", ".join(f"{count} {verdict}" for verdict, count in counts.items())
        yield f"{label:{margin}}{click.style(word.ljust(8), colour)}{_modes(row):19}{numbers}"


def _modes(row: Row) -> str:
    if not (facts := row.facts):
        return ""
    modes = ["replay"] * facts.replay + ["snapshots"] * bool(facts.window)
    return ", ".join(modes) or ("checkpoints only" if facts.recurrent else "attention")


def _grid(results: Results) -> Iterator[str]:
    names = [scenario.name for scenario in results.scenarios]
    rows = [
        (printable(row.model.name), [SYMBOLS[row.cells[name].verdict] if name in row.cells else " " for name in names])
        for row in results.rows
        if not row.not_checked
    ]
    yield from _matrix(rows, list(map(printable, names)))
    yield ""
    yield from wrapped(LEGEND)


def troubles(summary: Summary) -> Iterator[str]:
    for trouble in summary.troubles:
        yield ""
        yield from wrapped(printable(f"{trouble.scenario.name}: {trouble.scenario.about}".rstrip(": ")))
        yield from wrapped(f"steps: {script(trouble.scenario)}", "  ")
        for name, what in trouble.models:
            yield from wrapped(f"{name}: {what}", "  ")
        for fix in trouble.fixes:
            yield from wrapped(f"fix: {fix}", "  ")
        yield f"  again: {trouble.command}"


def check(summary: Summary, *, grid: bool = False) -> Iterator[str]:
    yield from wrapped(summary.title)
    yield from _grid(summary.results) if grid else _model_lines(summary.results.rows)
    yield from troubles(summary)
    yield ""
    for note in summary.notes if grid else summary.notes_on_own_files:
        yield from wrapped(note)
    yield from wrapped(summary.conclusion)


def proofs(patches: Sequence[Proof], faults: Sequence[Proof]) -> Iterator[str]:
    symbols = {str(verdict): symbol for verdict, symbol in SYMBOLS.items()} | {"more": "+", "fewer": "<"}
    every = [proof for proof in (*patches, *faults) if not proof.needs_backend]
    names = sorted({name for proof in every for name in proof.architectures})
    rows = [(proof.name, [symbols.get(proof.architectures.get(name, ""), " ") for name in names]) for proof in every]
    if rows:
        yield "What each architecture comes to without the patch, or with the fault:"
        yield from _matrix(rows, names)
        yield ""
        yield from wrapped(LEGEND.replace(str(Verdict.EXACT), "unchanged") + "   + a higher count   < a lower count")
        yield ""
    for group, yes, no in ((patches, "proved", "NOT PROVED"), (faults, "caught", "NOT CAUGHT")):
        for proof in group:
            also = f" (left out with it: {', '.join(proof.dependants)})" if proof.dependants else ""
            if proof.needs_backend:
                yield from wrapped(f"{proof.name}: not {yes} here: {proof.reason}")
            else:
                yield from wrapped(f"{yes if proof.holds else no} {proof.name}: {proof.reason}{also}")


def campaign(found: Campaign) -> Iterator[str]:
    reached, models = found.reached, len(found.steps_by_model)
    extent = f"{reached['steps']:,} steps in {reached['walks']:,} walks on {models} model{'s' * (models != 1)}"
    yield f"Seed {found.seed}: {extent}, {found.seconds:.0f} s"
    for what, count in sorted(reached.items()):
        if what not in ("steps", "walks"):
            yield f"{count:>12,} {what}"
    for name, reason in found.not_checked.items():
        yield from wrapped(printable(f"{name} was not checked: {reason}"))


def counts(models: Mapping[str, Mapping[str, Counts]], window: int) -> Iterator[str]:
    yield f"A round of {window + 1} tokens. Launches and state moves are for each recurrent layer."
    yield f"{'model':24}{'way':10}{'launches':>9}{'moves':>7}{'whole graph':>13}{'splits':>8}{'RPC bytes':>12}"
    for name, ways in models.items():
        for way, each in ways.items():
            sent = "-" if each.rpc_bytes is None else f"{each.rpc_bytes:,.0f}"
            numbers = f"{each.launches:9.1f}{each.moves:7.1f}{each.graph_launches:13.1f}{each.splits:8}{sent:>12}"
            yield f"{_shortened(printable(name), 23):24}{way:10}{numbers}"
