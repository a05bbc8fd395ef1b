"""The check command."""

import re
from dataclasses import asdict
from pathlib import Path

import click

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll._progress import progress
from llamaroll.build.choice import Choice
from llamaroll.checks.driver import suite
from llamaroll.checks.forks import baseline
from llamaroll.checks.scenario import parse
from llamaroll.cli.common import FILE, OUTPUT, chooses_library, json_option, program
from llamaroll.cli.tested_options import arch_option, mode_option, model_option, prepare, split
from llamaroll.report import changes, files, terminal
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
@click.option("--baseline", "known", type=FILE, help="Fail only for what is worse than in this file.")
@click.option("--write-baseline", type=OUTPUT, help="Record the verdicts in this file.")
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
    known: Path | None,
    write_baseline: Path | None,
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
    if mode and (known or write_baseline):
        raise LlamarollError("a baseline holds the verdicts of both modes together. Leave out --mode.")
    before = baseline.read(known) if known else None
    # A run of some of the cells leaves the verdicts of the others in the file.
    kept = baseline.read(write_baseline) if write_baseline and write_baseline.is_file() else {}
    build, chosen = prepare(choice, arch, model)
    chosen = [one for one in chosen if any(each.applies_to(one.architecture) for each in scenarios)]
    if not chosen:
        raise LlamarollError("none of these scenarios is for these models. Change --arch, --scenario or --shard.")
    with progress("Checking") as report:
        results = suite.check(build, chosen, scenarios, report, thorough=thorough or bool(known or write_baseline))
    summary = Summary(results, [program(), "check", *choice.words()])
    if write_baseline:
        baseline.write(write_baseline, kept | baseline.of(results))
    if before is not None and not before.keys() & baseline.of(results).keys():
        raise LlamarollError(f"{known} has none of this run's cells. Record them with --write-baseline.")
    changed = None if before is None else baseline.compare(before, baseline.of(results))
    if changed is None:
        click.echo(files.as_json(summary) if as_json else "\n".join(terminal.check(summary, grid=grid)))
    else:
        text = "\n".join(changes.as_text(summary, changed))
        click.echo(files.as_json(summary, baseline=asdict(changed)) if as_json else text)
    for path, render in ((junit, files.as_junit), (html, files.as_html)):
        if path:
            _files.write(path, render(summary))
    if markdown:
        _files.write(markdown, files.as_markdown(summary) if changed is None else changes.as_markdown(summary, changed))
    if changed is None:
        return 0 if write_baseline else results.exit_status
    return int(bool(changed.worse))
