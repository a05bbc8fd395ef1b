"""The report of `doctor`. The terminal gets it in parts, each as soon as it is known."""

import json
import shlex
from collections.abc import Iterator
from pathlib import Path

from llamaroll.build.choice import Choice
from llamaroll.checks.driver.diagnosis import Mode
from llamaroll.checks.oracle.verdict import Verdict
from llamaroll.checks.scenario.format import Scenario
from llamaroll.report import files, terminal
from llamaroll.report.summary import Summary, printable, selector, tally

FORMAT = 1
_ABOUT = {
    "replay": "goes back freely, up to {window} tokens",
    "snapshots": "goes back once, up to {window} tokens, inside the last batch",
    "checkpoints": "restores a copy of the state, and decodes again; each copy takes as much again",
    "attention": "has no recurrent state, so it needs no window",
}


def server_command(program: str, choice: Choice, model: Path, flags: list[str]) -> str:
    """Returns the command that serves a model with the chosen library. A library built elsewhere has its own server."""
    run = [] if choice.lib else [program, "run", *choice.without_offload().words(), "--"]
    layers = [] if choice == choice.without_offload() else choice.placement.flags()
    return shlex.join([*run, "llama-server", "-m", str(model), *layers, *flags])


def memory(modes: list[Mode]) -> Iterator[str]:
    if any(mode.size for mode in modes):
        yield "Recurrent memory for each sequence:"
    for mode in modes:
        size = f"{mode.size / 2**20:10,.2f} MiB" if mode.size else ""
        yield f"  {mode.name:11}{size}  {_ABOUT[mode.name].format(window=mode.window)}"


def verdict(summary: Summary) -> Iterator[str]:
    yield from terminal.troubles(summary)
    yield ""
    for text in (*summary.notes_on_own_files, f"Core scenarios on this model. {summary.conclusion}"):
        yield from terminal.wrapped(text)


def _failures(stock: Summary) -> list[tuple[Scenario, Verdict]]:
    cells = stock.results.rows[0].cells
    ran = [(each, cells[each.name].verdict) for each in stock.results.scenarios if each.name in cells]
    return [(scenario, verdict) for scenario, verdict in ran if verdict.failed]


def _stock_command(stock: Summary) -> str:
    return shlex.join([*stock.command, *selector(stock.results.rows[0].model)])


def stock_bugs(stock: Summary | str) -> Iterator[str]:
    """Describes what fails on stock. A string is the reason why stock was not checked."""
    yield ""
    if isinstance(stock, str):
        yield from terminal.wrapped(printable(f"Stock was not checked: {stock}"))
        return
    [row], failures = stock.results.rows, _failures(stock)
    yield f"Stock llama.cpp fails {len(failures)} of {len(row.cells)} scenarios on a tiny {row.model.name} model."
    for kind in reversed(tally(verdict for _, verdict in failures)):
        names = ", ".join(scenario.name for scenario, verdict in failures if verdict is kind)
        yield from terminal.wrapped(f"{kind}: {names}", "  ")
    if row.facts and row.facts.recurrent and not row.facts.window:
        yield "  It has no rollback for this architecture."
    yield printable(f"  details: {_stock_command(stock)}")


def as_json(
    paths: list[Path],
    modes: list[Mode],
    core: Summary,
    stock: Summary | str,
    command: str | None,
    option: tuple[str, ...],
    cause: str | None,
) -> str:
    checked = json.loads(files.as_json(core))
    on_stock: dict[str, object] = {"not_checked": stock, "failures": [], "command": None}
    if isinstance(stock, Summary):
        failures = [{"scenario": each.name, "about": each.about, "verdict": kind} for each, kind in _failures(stock)]
        on_stock = {"not_checked": None, "failures": failures, "command": _stock_command(stock)}
    report = {
        "format": FORMAT,
        "model": str(paths[0]),
        "files": len(paths),
        "architecture": core.results.rows[0].model.architecture,
        "modes": [{"mode": mode.name, "window": mode.window, "bytes": mode.size} for mode in modes],
        **{name: checked[name] for name in ("holds", "build", "results", "notes")},
        "stock": on_stock,
        "server_command": command,
        "drafts_option": shlex.join(option) if command and option else None,
        "same_bits_off_since": cause,
    }
    return json.dumps(report, indent=2)
