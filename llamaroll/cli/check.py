"""The check command."""

import re
from pathlib import Path

import click

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll._progress import progress
from llamaroll.build.choice import Choice
from llamaroll.checks.driver import suite
from llamaroll.checks.scenario import parse
from llamaroll.cli.common import OUTPUT, chooses_library, json_option, program
from llamaroll.cli.tested_options import arch_option, mode_option, model_option, prepare, split
from llamaroll.report import files, terminal
from llamaroll.report.summary import Summary


def _shard(_: click.Context, __: click.Parameter, value: str | None) -> slice:
    found = re.fullmatch(r"(\d+)/(\d+)", value or "1/1")
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise click.BadParameter("write I/N, with I from 1 to N")
    return slice(int(found[1]) - 1, None, int(found[2]))


@click.command()
@chooses_library(foreign=True)
@arch_option()
@model_option
@mode_option
@click.option("--scenario", metavar="NAME|FILE", multiple=True, help="A built-in scenario, or a file.  [default: all]")
@click.option("--shard", metavar="I/N", callback=_shard, help="Check only the Ith of N shares of the scenarios.")
@click.option("--thorough", is_flag=True, help="Run each scenario under all its settings on every model.")
@click.option("--grid", is_flag=True, help="Print the verdict of each scenario on each model.")
@json_option
@click.option("--junit", type=OUTPUT, help="Write JUnit XML.")
@click.option("--html", type=OUTPUT, help="Write one self-contained page.")
@click.option("--markdown", type=OUTPUT, help="Write a summary for a CI job.")
def check(
    choice: Choice,
    arch: tuple[str, ...],
    model: tuple[Path, ...],
    mode: str | None,
    scenario: tuple[str, ...],
    shard: slice,
    thorough: bool,
    grid: bool,
    as_json: bool,
    junit: Path | None,
    html: Path | None,
    markdown: Path | None,
) -> int:
    """Build, then run the rollback scenarios on every architecture."""
    scenarios = parse.find(split(scenario))[shard]
    if mode:
        wanted = mode == "replay"
        scenarios = [each.in_mode(replay=wanted) for each in scenarios if each.settings.get("replay", wanted) == wanted]
    build, chosen = prepare(choice, arch, model)
    chosen = [one for one in chosen if any(each.applies_to(one.architecture) for each in scenarios)]
    if not chosen:
        raise LlamarollError("none of these scenarios is for these models. Change --arch, --scenario or --shard.")
    with progress("Checking") as report:
        results = suite.check(build, chosen, scenarios, report, thorough=thorough)
    summary = Summary(results, [program(), "check", *choice.words()])
    click.echo(files.as_json(summary) if as_json else "\n".join(terminal.check(summary, grid=grid)))
    for path, render in ((junit, files.as_junit), (html, files.as_html), (markdown, files.as_markdown)):
        if path:
            _files.write(path, render(summary))
    return results.exit_status
