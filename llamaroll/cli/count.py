"""The count command."""

from dataclasses import asdict
from pathlib import Path

import click

from llamaroll._errors import LlamarollError
from llamaroll.bench import counting
from llamaroll.build.choice import Choice
from llamaroll.cli.common import chooses_library, json_option, show
from llamaroll.cli.tested_options import arch_option, model_option, prepare
from llamaroll.harness.site import Site
from llamaroll.report import terminal
from llamaroll.report.summary import printable

_ONE_OF_EACH_RECURRENCE = ("qwen35", "kimi-linear", "nemotron_h")
"""These have a delta-net, KDA and Mamba-2."""
_WIDEST_WINDOW = 14
"""Beyond this, a round's outputs are as large as a Mamba state, and would be counted as one."""


@click.command()
@chooses_library(foreign=True)
@arch_option(default=",".join(_ONE_OF_EACH_RECURRENCE))
@model_option
@click.option(
    "--window", type=click.IntRange(1, _WIDEST_WINDOW), default=7, show_default=True, help="The tokens in a draft."
)
@json_option
def count(choice: Choice, arch: tuple[str, ...], model: tuple[Path, ...], window: int, as_json: bool) -> None:
    """Count a speculative round's launches, state moves, graph splits and RPC bytes, in each way of rolling back."""
    build, chosen = prepare(choice, arch or (() if model else _ONE_OF_EACH_RECURRENCE), model)
    site = Site.find(build, choice.placement)
    if not (found := dict(counting.count(build, chosen, window))):
        raise LlamarollError("none of these models is recurrent. Change --arch or --model.")
    models = {name: {way: asdict(counts) for way, counts in ways.items()} for name, ways in found.items()}
    report = {"placement": site.as_json(), "window": window, "models": models}
    lines = [*terminal.wrapped(printable(site.after(build.title))), *terminal.counts(found, window)]
    show(report, lines, as_json=as_json)
