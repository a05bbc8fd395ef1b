"""Commands that drive a library: check, fuzz and repro."""

import json
import os
import re
import secrets
import shlex
import shutil
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll._progress import progress
from llamaroll.cli.common import FILE, OUTPUT, Choice, chooses_library, json_option, program

if TYPE_CHECKING:
    from llamaroll.build.result import Build
    from llamaroll.checks.driver.suite import Model

_FOLDER_OUT = click.Path(file_okay=False, path_type=Path)
model_option = click.option("--model", type=FILE, multiple=True, help="A GGUF of your own, instead of the test models.")
_mode_option = click.option(
    "--mode",
    type=click.Choice(["snapshots", "replay"], case_sensitive=False),
    help="One way of rolling back.  [default: both]",
)


def arch_option(default: str = "all") -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    about = f"A test model's architecture.  [default: {default}]"
    return click.option("--arch", metavar="NAME", multiple=True, help=about)


def _split(values: tuple[str, ...]) -> list[str]:
    is_file = os.path.isfile  # Path.is_file raises for a list that is longer than a file name may be
    return [part for value in values for part in ([value] if is_file(value) else value.split(",")) if part]


def prepare(choice: Choice, arch: tuple[str, ...], model: tuple[Path, ...]) -> "tuple[Build, list[Model]]":
    """Returns the build and the models. Names and files are validated first, since a build takes minutes."""
    from llamaroll.checks.driver import suite
    from llamaroll.models import header, tiny

    architectures = tiny.named(_split(arch))
    for path in model:
        header.architecture_of(path)
    build = choice.build()
    return build, suite.models(build, architectures, model, choice.layers, kv_offload=not choice.no_kv_offload)


def _shard(_: click.Context, __: click.Parameter, value: str | None) -> slice:
    found = re.fullmatch(r"(\d+)/(\d+)", value or "1/1")
    if not found or not 1 <= int(found[1]) <= int(found[2]):
        raise click.BadParameter("write I/N, with I from 1 to N")
    return slice(int(found[1]) - 1, None, int(found[2]))


@click.command()
@chooses_library(foreign=True)
@arch_option()
@model_option
@_mode_option
@click.option("--scenario", metavar="NAME|FILE", multiple=True, help="A built-in scenario, or a file.  [default: all]")
@click.option("--shard", metavar="I/N", callback=_shard, help="Check only the Ith of N shares of the scenarios.")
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
    grid: bool,
    as_json: bool,
    junit: Path | None,
    html: Path | None,
    markdown: Path | None,
) -> int:
    """Build, then run the rollback scenarios on every architecture."""
    from llamaroll.checks.driver import suite
    from llamaroll.checks.scenario import parse
    from llamaroll.report import files, terminal
    from llamaroll.report.summary import Summary

    scenarios = parse.find(_split(scenario))[shard]
    if mode:
        wanted = mode == "replay"
        scenarios = [each.in_mode(replay=wanted) for each in scenarios if each.settings.get("replay", wanted) == wanted]
    build, chosen = prepare(choice, arch, model)
    chosen = [tested for tested in chosen if any(each.applies_to(tested.architecture) for each in scenarios)]
    if not chosen:
        raise LlamarollError("none of these scenarios is for these models. Change --arch, --scenario or --shard.")
    with progress("Checking") as report:
        results = suite.check(build, chosen, scenarios, report)
    summary = Summary(results, [program(), "check", *choice.words()])
    click.echo(files.as_json(summary) if as_json else "\n".join(terminal.check(summary, grid=grid)))
    for path, render in ((junit, files.as_junit), (html, files.as_html), (markdown, files.as_markdown)):
        if path:
            _files.write(path, render(summary))
    return results.exit_status


@click.command()
@chooses_library(foreign=True)
@arch_option()
@model_option
@_mode_option
@click.option("--seed", type=click.IntRange(0), help="[default: a new one]")
@click.option("--seconds", type=click.FloatRange(0, min_open=True), help="[default: 60, unless --steps is given]")
@click.option("--steps", type=click.IntRange(1), help="Stop after this many steps.")
@click.option("--window", metavar="K|wide", multiple=True, help="Use only this window, or only windows above 16.")
@click.option("--damaged", type=click.IntRange(1), help="Restore this many damaged states, instead of walking.")
@click.option("--findings", type=click.IntRange(1), default=5, show_default=True, help="Stop after this many failures.")
@click.option(
    "-o", "--out", type=_FOLDER_OUT, default="llamaroll-findings", show_default=True, help="For the failures."
)
@json_option
def fuzz(
    choice: Choice,
    arch: tuple[str, ...],
    model: tuple[Path, ...],
    mode: str | None,
    seed: int | None,
    seconds: float | None,
    steps: int | None,
    window: tuple[str, ...],
    damaged: int | None,
    findings: int,
    out: Path,
    as_json: bool,
) -> int:
    """Walk at random through decodes, rewinds, forks, saves and aborts. Failures are shrunk and saved."""
    from llamaroll.checks.driver.placement import Placement
    from llamaroll.checks.fuzz import campaign as fuzzing
    from llamaroll.checks.fuzz.walk import windows_named
    from llamaroll.report import summary, terminal

    windows = windows_named(_split(window))
    build, chosen = prepare(choice, arch, model)
    seed = secrets.randbelow(1_000_000) if seed is None else seed
    placement = Placement.find(build, chosen[0].subjects[0])
    title = summary.printable(placement.after(build.title))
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
    if as_json:
        counts = {"reached": campaign.reached, "steps_by_model": campaign.steps_by_model}
        facts = {"format": 1, "seed": seed, "seconds": campaign.seconds, "not_checked": campaign.not_checked}
        click.echo(json.dumps({**facts, **counts, "placement": asdict(placement), "findings": reports}, indent=2))
    else:
        click.echo("\n".join([*terminal.campaign(campaign), f"Failures found: {len(reports)}"]))
    if not reports and not damaged and not campaign.reached["rewinds accepted"] + campaign.reached["rewinds refused"]:
        raise LlamarollError("the run reached no rewind, so it shows nothing. Give it more --seconds or --steps.")
    return int(bool(reports))


@click.command()
@click.argument("scenario", metavar="FILE")
@chooses_library(foreign=True)
@arch_option()
@model_option
@click.option("-o", "--out", type=_FOLDER_OUT, default="repro", show_default=True)
def repro(choice: Choice, scenario: str, arch: tuple[str, ...], model: tuple[Path, ...], out: Path) -> int:
    """Write a scenario as a C program and its model, for a bug report.

    The scenario is run first, to find a model and settings that fail. That is on stock, unless another library is
    chosen or the scenario needs replay mode.
    The program is then run too. The exit status is 1 if only one of the two fails.
    """
    from llamaroll.checks.driver import lab, pool, suite
    from llamaroll.checks.driver.placement import Placement
    from llamaroll.checks.repro import trial
    from llamaroll.checks.repro.program import ADAPTER, needs_adapter, require_writable
    from llamaroll.checks.repro.program import program as c_program
    from llamaroll.checks.scenario import parse
    from llamaroll.models import lora
    from llamaroll.report import summary

    script = parse.find([scenario])[0]
    require_writable(script)
    if (out / "repro.c").exists():
        raise LlamarollError(f"{out / 'repro.c'} exists. Remove it, or choose another --out.")
    plain = Choice(base=choice.base, sdist=choice.sdist)
    on_stock = choice == plain and not (script.settings.get("replay") or script.replays_later)
    build, chosen = prepare(Choice(choice.base, True, choice.sdist) if on_stock else choice, arch, model)
    rows = [row for row in suite.check(build, chosen, [script]).rows if row.cells and row.facts]
    if not rows:
        raise LlamarollError(f"{script.name} is for none of these models. Change --arch.")
    row = max(rows, key=lambda row: (row.cells[script.name].verdict.failed, row.model.name == "qwen35"))
    outcome = row.cells[script.name].worst
    if not outcome.verdict.failed:
        click.echo(f"{script.name} does not fail on {build.title}; writing it all the same.", err=True)

    def measure(worker: pool.Worker, tested: suite.Model) -> tuple[lab.Subject, float]:
        subject = tested.open(worker)
        assert not isinstance(subject, str)
        return subject, worker.call(lab.tolerance, subject, outcome.settings)

    patience = suite.limits(chosen)[1]
    [(subject, tolerance)] = pool.spread(build, measure, [row.model], patience=patience)
    source, placement = subject.path, Placement.of(build, subject, row.facts.devices if row.facts else ())
    title = summary.printable(placement.after(build.title))
    name = str(source) if row.model.file else f"{row.model.name}.gguf"
    if not row.model.file:
        with _files.staged(out / name) as partial:
            shutil.copyfile(source, partial)
    if needs_adapter(script):
        with _files.staged(out / ADAPTER) as partial:
            shutil.copyfile(lora.adapter(source), partial)
    _files.write(out / "repro.c", c_program(script, outcome, tolerance=tolerance, model=name, placement=placement))
    click.echo(f"Wrote {out / 'repro.c'}, for {out / name}. Its first lines say how to run it.")
    failure = trial.failure(out / "repro.c", out / name, build, patience)
    if outcome.verdict.failed and failure:
        click.echo(f"It reproduces the failure on {title}: {failure}")
    elif outcome.verdict.failed:
        click.echo(
            f"It does not reproduce the failure: the program passes on {title}, where the scenario is "
            f"{summary.explain(script, outcome)}. The program looks only at logits, lengths and return values."
        )
    elif failure:
        click.echo(f"The program fails on {title}, although the scenario passes: {failure}")
    return int(outcome.verdict.failed != bool(failure))


COMMANDS = (check, fuzz, repro)
