"""bench --end-to-end."""

import json
from dataclasses import asdict

import click

from llamaroll._errors import LlamarollError
from llamaroll.bench import serving
from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS
from llamaroll.cli.bench import shared
from llamaroll.report import speed


@click.command()
@click.option(
    "--end-to-end",
    is_flag=True,
    expose_value=False,
    help="Instead, time the servers and the Python API on a talking hybrid.",
)
@click.option(
    "--hybrid",
    type=click.Choice(["talking-hybrid", "talking-large"], case_sensitive=False),
    help="For --end-to-end.  [default: talking-hybrid]",
)
@click.option(
    "--task",
    type=click.Choice(["copy", "prose", "drafter"], case_sensitive=False),
    multiple=True,
    help="For --end-to-end.  [default: all]",
)
@click.option(
    "--program",
    "programs",
    type=click.Choice(["stock", "ours", "replay", "no-replay", "python", "binding"], case_sensitive=False),
    multiple=True,
    help="For --end-to-end.  [default: all]",
)
@shared.draft_option
@shared.seconds_option
def program(
    choice: Choice,
    threads: int,
    as_json: bool,
    hybrid: str | None,
    task: tuple[str, ...],
    programs: tuple[str, ...],
    draft: int | None,
    seconds: float | None,
) -> None:
    plan = serving.Plan(threads, 2 if seconds is None else seconds, hybrid or "talking-hybrid", task, programs, draft)
    if set(plan.tasks) == {"drafter"} and not plan.needs_servers:
        raise LlamarollError("only the servers run --task drafter. Add --program replay, or choose another task.")
    stock, patched = shared.both(choice, TOOLS if plan.needs_servers else ())
    machine = shared.machine(choice, patched, plan.threads)
    speeds = [*serving.servers(stock, patched, plan), *serving.python(stock, patched, plan)]
    report = {"format": 1, "hardware": machine, "model": plan.hybrid, "speeds": list(map(asdict, speeds))}
    lines = [f"{machine}. {plan.hybrid}, Q8_0.", *speed.end_to_end(speeds)]
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(lines))
