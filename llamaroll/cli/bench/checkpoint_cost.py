"""bench --checkpoint-cost."""

import json
from dataclasses import asdict

import click

from llamaroll.bench.reuse import cost
from llamaroll.build.choice import Choice
from llamaroll.build.options import TOOLS
from llamaroll.cli.bench import shared
from llamaroll.report import speed


@click.command()
@click.option(
    "--checkpoint-cost", is_flag=True, expose_value=False, help="Instead, time the server with checkpoints and without."
)
@shared.seconds_option
def program(choice: Choice, threads: int, as_json: bool, seconds: float | None) -> None:
    seconds = 40 if seconds is None else seconds
    build = choice.build(TOOLS)
    costs = list(cost.measure(build, cost.model(build), threads=threads, seconds=seconds))
    machine = shared.machine(choice, build, threads)
    report = {"format": 1, "hardware": machine, "shape": cost.SHAPE, "costs": list(map(asdict, costs))}
    lines = [f"{machine}. {cost.SHAPE}, random Q4_0 weights.", *speed.checkpoint_cost(costs)]
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(lines))
