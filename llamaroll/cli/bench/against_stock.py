"""bench --against-stock."""

import json
import sys
from collections.abc import Sequence
from dataclasses import replace

import click

from llamaroll._errors import LlamarollError
from llamaroll._progress import progress
from llamaroll.bench import measure
from llamaroll.bench.against_stock import stops, talking
from llamaroll.bench.against_stock.figure import Figure
from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS
from llamaroll.build.result import Build
from llamaroll.cli import advice
from llamaroll.cli.bench import shared
from llamaroll.models import smollm
from llamaroll.report import against_stock

_SECONDS, _DRAFT = 8, 32


def _served(choice: Choice, build: Build, model: str) -> tuple[str, ...]:
    return advice.drafts(choice, build, smollm.cached(model, quantized=True), {}).flags


@click.command()
@click.option(
    "--against-stock",
    is_flag=True,
    expose_value=False,
    help="Instead, compare our server with stock's, under default flags and those of `serve`.",
)
@click.option(
    "--row",
    "rows",
    type=click.Choice(["memory", "regenerate", "chat", "time", "drafts", "stops"], case_sensitive=False),
    multiple=True,
    help="For --against-stock.  [default: all]",
)
@click.option(
    "--kind",
    "kinds",
    type=click.Choice(["hybrid", "attention"], case_sensitive=False),
    multiple=True,
    help="Of model, for --against-stock.  [default: both]",
)
@shared.draft_option
@shared.seconds_option
def program(
    choice: Choice,
    threads: int,
    as_json: bool,
    rows: Sequence[str],
    kinds: Sequence[str],
    draft: int | None,
    seconds: float | None,
) -> int:
    rows, kinds = list(dict.fromkeys(rows or (*talking.ROWS, "stops"))), list(dict.fromkeys(kinds or talking.MODELS))
    if draft and "drafts" not in rows:
        raise LlamarollError("--draft belongs to --row drafts. Add it, or leave --draft out.")
    if seconds is not None and not {"time", "drafts"} & set(rows):
        raise LlamarollError("--seconds belongs to --row time and --row drafts. Add one, or leave --seconds out.")
    if sys.platform != "linux" and {"memory", "stops"} & set(rows):
        raise LlamarollError("memory and stops can be counted on Linux only. Choose the other rows with --row.")
    machine = measure.hardware(threads)
    if rows != ["stops"]:
        builds = shared.both(choice, TOOLS)
        machine = shared.machine(choice, builds[1], threads)
    if "stops" in rows:
        remote = shared.for_counting(replace(choice, backend="rpc"), ("llama-server",))
    seconds = _SECONDS if seconds is None else seconds
    jobs = [(kind, row) for kind in kinds for row in rows]
    found: list[tuple[str, str, Figure]] = []
    with progress("Rows") as advance:
        for done, (kind, row) in enumerate(jobs, 1):
            if row == "stops":
                figures = stops.measure(*remote, hybrid=kind == "hybrid")
            else:
                model = talking.MODELS[kind]
                pair = talking.Pair(
                    *builds, model, threads, seconds, draft or _DRAFT, _served(choice, builds[1], model)
                )
                figures = talking.ROWS[row](pair)
            found += [(kind, row, figure) for figure in figures]
            advance(done, len(jobs))
    fails = any(figure.fails for _, _, figure in found)
    report = {"format": 1, "hardware": machine, "passed": not fails, "figures": against_stock.entries(found)}
    lines = [f"{machine}. Default flags, and those of `serve`; less is better.", *against_stock.table(found)]
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(lines))
    return int(fails)
