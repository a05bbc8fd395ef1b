"""The fuzz command."""

import shlex
from dataclasses import replace
from pathlib import Path

import click

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll._progress import progress
from llamaroll.build.choice import Choice
from llamaroll.checks.fuzz import campaign as fuzzing
from llamaroll.checks.fuzz.walk import windows_named
from llamaroll.cli.common import chooses_library, json_option, program, show
from llamaroll.cli.tested_options import (
    arch_option,
    findings_option,
    mode_option,
    model_option,
    out_option,
    prepare,
    seed_option,
    split,
)
from llamaroll.harness.site import Site
from llamaroll.report import summary, terminal


@click.command()
@chooses_library(foreign=True)
@arch_option()
@model_option
@mode_option
@seed_option
@click.option("--seconds", type=click.FloatRange(0, min_open=True), help="[default: 60, unless --steps is given]")
@click.option("--steps", type=click.IntRange(1), help="Stop after this many steps.")
@click.option("--window", metavar="K|wide", multiple=True, help="Use only this window, or only windows above 16.")
@click.option("--damaged", type=click.IntRange(1), help="Restore this many damaged states, instead of walking.")
@findings_option
@out_option
@json_option
def fuzz(
    choice: Choice,
    arch: tuple[str, ...],
    model: tuple[Path, ...],
    mode: str | None,
    seed: int,
    seconds: float | None,
    steps: int | None,
    window: tuple[str, ...],
    damaged: int | None,
    findings: int,
    out: Path,
    as_json: bool,
) -> int:
    """Walk at random through decodes, rewinds, forks, saves and aborts. Failures are shrunk and saved."""
    windows = windows_named(split(window))
    build, chosen = prepare(choice, arch, model)
    site = Site.find(build, choice.placement)
    title = summary.printable(site.after(build.title))
    click.echo(f"Fuzzing {title} with --seed {seed}", err=True)
    reports = []

    def save(finding: fuzzing.Finding) -> None:
        path = out / f"{finding.scenario.name}.txt"
        about = finding.scenario.about.replace(build.title, title, 1)
        _files.write(path, str(replace(finding.scenario, about=about)))
        words = [program(), "check", *choice.words(), *summary.selector(finding.model), "--scenario", str(path)]
        report = {
            "model": finding.model.name,
            "verdict": finding.outcome.verdict,
            "detail": summary.explain(finding.scenario, finding.outcome),
            "steps": list(map(str, finding.scenario.steps)),
            "file": str(path),
            "command": shlex.join(words),
        }
        reports.append(report)
        text = f"{report['model']}: {report['detail']}\n  steps: {summary.script(finding.scenario)}"
        click.echo(f"{text}\n  again: {report['command']}", err=as_json)

    with progress("Fuzzing") as bar:
        campaign = fuzzing.fuzz(
            build,
            chosen,
            seed=seed,
            seconds=seconds or (None if steps or damaged else 60),
            steps=steps,
            damaged=damaged,
            most_findings=findings,
            replay=None if mode is None else mode == "replay",
            windows=windows,
            on_finding=save,
            progress=lambda share: bar(int(100 * share), 100),
        )
    counts = {"reached": campaign.reached, "steps_by_model": campaign.steps_by_model}
    facts = {"seed": seed, "seconds": campaign.seconds, "not_checked": campaign.not_checked}
    lines = [*terminal.campaign(campaign), f"Failures found: {len(reports)}"]
    show({**facts, **counts, "placement": site.as_json(), "findings": reports}, lines, as_json=as_json)
    if not reports and not damaged and not campaign.reached["rewinds accepted"] + campaign.reached["rewinds refused"]:
        raise LlamarollError("the run reached no rewind, so it shows nothing. Give it more --seconds or --steps.")
    return int(bool(reports))
