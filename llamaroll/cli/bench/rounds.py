"""bench without another benchmark's flag: the ways of rolling back, against stock with rollback off."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import Any

import click

from llamaroll._errors import LlamarollError, unknown
from llamaroll._progress import progress
from llamaroll.bench import advice, measure
from llamaroll.bench.work import WAYS, named, standard
from llamaroll.cli.bench import shared
from llamaroll.cli.common import FILE, OUTPUT, one_of
from llamaroll.harness.lab import Subject
from llamaroll.models import header, sized
from llamaroll.report import speed, summary

_SWEEP = (1, 2, 3, 15, 31)


@click.command()
@click.option("--model", type=FILE, help="A GGUF of your own. The report then ends in advice.")
@click.option("--shape", metavar="NAME", multiple=True, help=f"One of {', '.join(sized.REAL)}.  [default: all]")
@click.option("--quant", type=one_of(*sized.QUANTS), help="Of a shape's weights.  [default: Q4_0]")
@click.option("--q8-cache", is_flag=True, help="Give attention a Q8_0 cache.")
@click.option(
    "--work",
    metavar="NAME[:N]",
    multiple=True,
    help="Time only this: round[:SEQUENCES], token[:SEQUENCES], after[:TOKENS], verify[:TOKENS], rewind[:DEPTH] "
    "or prefill[:TOKENS].",
)
@click.option(
    "--way",
    type=one_of(*WAYS[1:]),
    multiple=True,
    help="Time only this way beside the floor.  [default: checkpoints, snapshots, replay]",
)
@shared.draft_option
@click.option("--window", type=shared.WINDOW, default=7, show_default=True, help="For all that is measured.")
@click.option(
    "--sweep",
    type=shared.WINDOW,
    multiple=True,
    help=f"More windows, for --work or else a round.  [default without --work: {', '.join(map(str, _SWEEP))}]",
)
@click.option("--portable", is_flag=True, help="Also time replay without its CPU kernels.")
@shared.seconds_option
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
@click.option("--plot", type=OUTPUT, help="Draw round time and memory against the window.")
def program(
    run: shared.Run,
    model: Path | None,
    shape: tuple[str, ...],
    quant: str | None,
    q8_cache: bool,
    work: tuple[str, ...],
    way: tuple[str, ...],
    draft: int | None,
    window: int,
    sweep: tuple[int, ...],
    portable: bool,
    acceptance: float,
    draft_cost: float,
    plot: Path | None,
) -> None:
    choice, threads, as_json, seconds = run.choice, run.threads, run.as_json, run.seconds_or(2)
    if draft and not work:
        raise LlamarollError("--draft belongs to --work. Add it, or leave --draft out.")
    if (work or not model) and (
        unused := [flag for flag in shared.given() if flag in ("--acceptance", "--draft-cost")]
    ):
        raise LlamarollError(f"{unused[0]} is for the advice, which needs --model and no --work. Leave it out.")
    if model and shape:
        raise LlamarollError("--model and --shape both choose the model. Pass one of them.")
    if model and quant:
        raise LlamarollError("--quant is for the random weights of a --shape. Leave it out, or leave out --model.")
    if plot and work:
        raise LlamarollError("--plot draws the standard rounds. Leave it out, or leave out --work.")
    works = named(work, (window, *sweep), draft) if work else standard(window, sweep or _SWEEP)
    ways = list(dict.fromkeys(["floor", *(way or ("checkpoints", "snapshots", "replay")), *["portable"] * portable]))
    quant = None if model else quant or "Q4_0"
    names = [model.name] if model else list(dict.fromkeys(map(str.lower, shape or sized.REAL)))
    if model:
        header.architecture_of(model)
    elif strange := [name for name in names if name not in sized.REAL]:
        raise unknown("shape", strange[0], sized.REAL)
    if plot:
        speed.plotter(plot)
    stock, patched = shared.both(choice, ())
    machine = shared.machine(choice, patched, threads)
    say = (lambda text: None) if as_json else click.echo
    say(f"{machine}. Acceptance is simulated: each round keeps half of its draft.")
    found: dict[str, list[measure.Line]] = {}
    for name in names:
        path = header.files_of(model)[0] if model else measure.shaped(patched, name, str(quant))
        subject = Subject(path, choice.placement, threads, q8_cache=q8_cache)
        lines = found[name] = []
        with progress(summary.printable(name)) as advance:
            for line in measure.measure(stock, patched, subject, works, ways, seconds=seconds):
                lines.append(line)
                advance(len(lines), len(works))
        say("\n".join(["", summary.printable(name) + f", random {quant} weights" * (not model), *speed.table(lines)]))
    result: dict[str, Any] = {"format": 1, "hardware": machine, "acceptance": "simulated", "advice": None}
    result |= {"quant": quant, "q8_cache": q8_cache}
    result["models"] = {name: list(map(asdict, lines)) for name, lines in found.items()}
    if model and not work:
        best = advice.advise(found[model.name], acceptance=acceptance, draft_cost=draft_cost)
        result["advice"] = asdict(best)
        say(f"\n{speed.advice(best, acceptance)}")
    if as_json:
        click.echo(json.dumps(result, indent=2))
    if plot:
        speed.plot(plot, found, machine)
