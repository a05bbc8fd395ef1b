"""The bench command."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import click

from llamaroll._errors import LlamarollError, unknown
from llamaroll._progress import progress
from llamaroll.build.options import TOOLS
from llamaroll.build.workshop import cores
from llamaroll.cli.common import FILE, OUTPUT, Choice, chooses_library, json_option

_WINDOW = click.IntRange(1, 255)


@click.command()
@chooses_library(foreign=False)
@click.option("--model", type=FILE, help="A GGUF of your own. The report then ends in advice.")
@click.option(
    "--shape", metavar="NAME", multiple=True, help="qwen3.5-0.8b, mamba2-hybrid or kda-hybrid.  [default: all]"
)
@click.option("--window", type=_WINDOW, default=7, show_default=True, help="For all that is measured.")
@click.option(
    "--sweep",
    type=_WINDOW,
    multiple=True,
    default=(1, 2, 3, 15, 31),
    show_default=True,
    help="More windows, for a round of one sequence.",
)
@click.option("--portable", is_flag=True, help="Also time replay without its CPU kernels.")
@click.option("--threads", type=click.IntRange(1), help="[default: all cores]")
@click.option("--seconds", type=click.FloatRange(0), default=2.0, show_default=True, help="For each figure.")
@click.option(
    "--acceptance",
    type=click.FloatRange(0, 1),
    default=0.7,
    show_default=True,
    help="Of a draft token, for the advice.",
)
@click.option(
    "--draft-cost",
    type=click.FloatRange(0),
    default=0.1,
    show_default=True,
    help="Of a draft token, in plain tokens, for the advice.",
)
@click.option("--end-to-end", is_flag=True, help="Instead, time the servers and the Python API on the talking hybrid.")
@click.option("--plot", type=OUTPUT, help="Draw round time and memory against the window.")
@json_option
def bench(
    choice: Choice,
    model: Path | None,
    shape: tuple[str, ...],
    window: int,
    sweep: tuple[int, ...],
    portable: bool,
    threads: int | None,
    seconds: float,
    acceptance: float,
    draft_cost: float,
    end_to_end: bool,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Time speculative rounds with checkpoints, snapshots and replay, against stock with rollback off."""
    from llamaroll.bench import advice, arm, measure, serving
    from llamaroll.checks.driver.lab import Subject
    from llamaroll.models import header, sized
    from llamaroll.report import speed, summary

    if end_to_end and (model or shape or plot):
        raise LlamarollError("--end-to-end has its own models, and no plot. Leave out --model, --shape and --plot.")
    if model and shape:
        raise LlamarollError("--model and --shape both choose the model. Pass one of them.")
    names = [model.name] if model else list(dict.fromkeys(map(str.lower, shape or sized.REAL)))
    if model:
        header.architecture_of(model)
    elif strange := [name for name in names if name not in sized.REAL]:
        raise unknown("shape", strange[0], sized.REAL)
    if plot:
        speed.plotter(plot)
    programs = TOOLS if end_to_end else ()
    patched = choice.build(programs)
    if "replay-mode" not in patched.patches:
        raise LlamarollError(f"{patched.title} has no replay mode to measure. Use the default base with its patches.")
    stock = replace(choice, stock=True, patch=(), without=()).build(programs)
    threads = threads or cores()
    ways, works = arm.WAYS if portable else arm.WAYS[:-1], measure.standard(window, sweep)
    machine = measure.hardware(threads) + f", {choice.backend}" * bool(choice.layers)
    say = (lambda text: None) if as_json else click.echo
    if end_to_end:
        speeds = [*serving.servers(stock, patched, threads=threads, seconds=seconds)]
        speeds += serving.python(stock, patched, threads=threads, seconds=seconds)
        report = {"format": 1, "hardware": machine, "speeds": list(map(asdict, speeds))}
        click.echo(json.dumps(report, indent=2) if as_json else "\n".join([machine, *speed.end_to_end(speeds)]))
        return
    say(f"{machine}. Acceptance is simulated: each round keeps half of its draft.")
    found: dict[str, list[measure.Line]] = {}
    for name in names:
        subject = Subject(model.resolve() if model else measure.shaped(patched, name), choice.layers, threads)
        lines = found[name] = []
        with progress(summary.printable(name)) as advance:
            for line in measure.measure(stock, patched, subject, works, ways, seconds=seconds):
                lines.append(line)
                advance(len(lines), len(works))
        say("\n".join(["", summary.printable(name) + ", random Q4_0 weights" * (not model), *speed.table(lines)]))
    result: dict[str, Any] = {"format": 1, "hardware": machine, "acceptance": "simulated", "advice": None}
    result["models"] = {name: list(map(asdict, lines)) for name, lines in found.items()}
    if model:
        best = advice.advise(found[model.name], acceptance=acceptance, draft_cost=draft_cost)
        result["advice"] = asdict(best)
        say(f"\n{speed.advice(best, acceptance)}")
    if as_json:
        click.echo(json.dumps(result, indent=2))
    if plot:
        speed.plot(plot, found, machine)


COMMANDS = (bench,)
