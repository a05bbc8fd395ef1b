"""The repro command."""

import shutil
from dataclasses import replace
from pathlib import Path

import click

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll.build.choice import Choice
from llamaroll.checks.driver import jobs, suite
from llamaroll.checks.repro import trial
from llamaroll.checks.repro.program import ADAPTER, needs_adapter, require_writable
from llamaroll.checks.repro.program import program as c_program
from llamaroll.checks.scenario import parse
from llamaroll.cli.common import NEW_FOLDER, chooses_library
from llamaroll.cli.tested_options import arch_option, model_option, prepare
from llamaroll.harness import lab, pool, tested
from llamaroll.harness.site import Site
from llamaroll.models import lora
from llamaroll.report import summary


@click.command()
@click.argument("scenario", metavar="FILE")
@chooses_library(foreign=True)
@arch_option()
@model_option
@click.option("-o", "--out", type=NEW_FOLDER, default="repro", show_default=True)
def repro(choice: Choice, scenario: str, arch: tuple[str, ...], model: tuple[Path, ...], out: Path) -> int:
    """Write a scenario as a C program and its model, for a bug report.

    The scenario is run first, to find a model and settings that fail. That is on stock, unless another library is
    chosen or the scenario needs replay mode.
    The program is then run too. The exit status is 1 if only one of the two fails.
    """
    script = parse.find([scenario])[0]
    require_writable(script)
    if (out / "repro.c").exists():
        raise LlamarollError(f"{out / 'repro.c'} exists. Remove it, or choose another --out.")
    plain = Choice(base=choice.base, sdist=choice.sdist, quick_build=choice.quick_build)
    on_stock = choice == plain and not (script.settings.get("replay") or script.replays_later)
    build, chosen = prepare(replace(choice, stock=True) if on_stock else choice, arch, model)
    rows = [row for row in suite.check(build, chosen, [script]).rows if row.cells and row.facts]
    if not rows:
        raise LlamarollError(f"{script.name} is for none of these models. Change --arch.")
    row = max(rows, key=lambda row: (row.cells[script.name].verdict.failed, row.model.name == "qwen35"))
    outcome = row.cells[script.name].worst
    if not outcome.verdict.failed:
        click.echo(f"{script.name} does not fail on {build.title}; writing it all the same.", err=True)

    def measure(worker: pool.Worker, one: tested.TestedModel) -> tuple[lab.Subject, float]:
        subject = one.open(worker)
        assert not isinstance(subject, str)
        return subject, worker.call(jobs.tolerance, subject, outcome.settings)

    patience = tested.limits(chosen)[1]
    [(subject, tolerance)] = pool.spread(build, measure, [row.model], patience=patience)
    source, site = subject.path, Site.of(build, subject.placement, row.facts.devices if row.facts else ())
    title = summary.printable(site.after(build.title))
    name = str(source) if row.model.file else f"{row.model.name}.gguf"
    if not row.model.file:
        with _files.staged(out / name) as partial:
            shutil.copyfile(source, partial)
    if needs_adapter(script):
        with _files.staged(out / ADAPTER) as partial:
            shutil.copyfile(lora.adapter(source), partial)
    header = "".join(
        path.read_text(errors="replace") for folder in build.include_dirs for path in folder.glob("llama.h")
    )
    _files.write(out / "repro.c", c_program(script, outcome, tolerance=tolerance, model=name, site=site, header=header))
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
