"""The bench command."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from llamaroll import _cpus
from llamaroll._errors import LlamarollError, unknown
from llamaroll._progress import progress
from llamaroll.build.options import TOOLS, quick
from llamaroll.build.result import Build
from llamaroll.cli.common import FILE, OUTPUT, Choice, chooses_library, json_option

if TYPE_CHECKING:
    from llamaroll.bench.serving import Plan

_WINDOW = click.IntRange(1, 256)
_SWEEP = (1, 2, 3, 15, 31)


@click.command()
@chooses_library(foreign=True)
@click.option("--model", type=FILE, help="A GGUF of your own. The report then ends in advice.")
@click.option(
    "--shape", metavar="NAME", multiple=True, help="qwen3.5-0.8b, mamba2-hybrid or kda-hybrid.  [default: all]"
)
@click.option(
    "--quant",
    type=click.Choice(["Q4_0", "Q8_0", "Q4_K_M"], case_sensitive=False),
    help="The format of a shape's weights.  [default: Q4_0]",
)
@click.option(
    "--work",
    metavar="NAME[:N]",
    multiple=True,
    help="Time only this: round[:SEQUENCES], token[:SEQUENCES], verify[:TOKENS], rewind[:DEPTH] or prefill[:TOKENS].",
)
@click.option(
    "--way",
    type=click.Choice(["checkpoints", "snapshots", "replay", "portable", "off"], case_sensitive=False),
    multiple=True,
    help="Time only this way beside the floor.  [default: checkpoints, snapshots, replay]",
)
@click.option("--draft", type=_WINDOW, help="The length of a draft, for --work or --end-to-end.")
@click.option("--window", type=_WINDOW, default=7, show_default=True, help="For all that is measured.")
@click.option(
    "--sweep",
    type=_WINDOW,
    multiple=True,
    help=f"More windows, for --work or else a round.  [default without --work: {', '.join(map(str, _SWEEP))}]",
)
@click.option("--portable", is_flag=True, help="Also time replay without its CPU kernels.")
@click.option("--threads", type=click.IntRange(1), help="[default: the physical cores]")
@click.option("--seconds", type=click.FloatRange(0), help="For each figure.  [default: 2, or 40 for --checkpoint-cost]")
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
@click.option("--end-to-end", is_flag=True, help="Instead, time the servers and the Python API on a talking hybrid.")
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
    type=click.Choice(["stock", "ours", "replay", "python", "binding"], case_sensitive=False),
    multiple=True,
    help="For --end-to-end.  [default: all]",
)
@click.option("--reuse", is_flag=True, help="Instead, count the prompt tokens that the servers decode again.")
@click.option("--workload", metavar="NAME", multiple=True, help="For --reuse.  [default: all]")
@click.option("--seed", type=click.IntRange(0), help="For the texts of --reuse, and their lengths.  [default: 0]")
@click.option("--checkpoint-cost", is_flag=True, help="Instead, time the server with checkpoints and without.")
@click.option("--plot", type=OUTPUT, help="Draw round time and memory against the window.")
@json_option
def bench(
    choice: Choice,
    model: Path | None,
    shape: tuple[str, ...],
    quant: str | None,
    work: tuple[str, ...],
    way: tuple[str, ...],
    draft: int | None,
    window: int,
    sweep: tuple[int, ...],
    portable: bool,
    threads: int | None,
    seconds: float | None,
    acceptance: float,
    draft_cost: float,
    end_to_end: bool,
    hybrid: str | None,
    task: tuple[str, ...],
    program: tuple[str, ...],
    reuse: bool,
    workload: tuple[str, ...],
    seed: int | None,
    checkpoint_cost: bool,
    plot: Path | None,
    as_json: bool,
) -> None:
    """Time speculative rounds with checkpoints, snapshots and replay, against stock with rollback off."""
    from llamaroll.bench import advice, measure, serving
    from llamaroll.bench.work import named, standard
    from llamaroll.checks.driver.lab import Subject
    from llamaroll.models import header, sized
    from llamaroll.report import speed, summary

    others = {"--end-to-end": end_to_end, "--reuse": reuse, "--checkpoint-cost": checkpoint_cost}
    chosen = [flag for flag, given in others.items() if given]
    if len(chosen) > 1:
        raise LlamarollError(f"{chosen[0]} and {chosen[1]} are separate benchmarks. Pass one of them.")
    if chosen and (model or shape or plot):
        raise LlamarollError(f"{chosen[0]} has its own models, and no plot. Leave out --model, --shape and --plot.")
    if chosen and (quant or work or way):
        raise LlamarollError(f"{chosen[0]} times no rounds. Leave out --quant, --work and --way.")
    if draft and not (work or end_to_end):
        raise LlamarollError("--draft belongs to --work and --end-to-end. Add one of them, or leave it out.")
    if not end_to_end and (hybrid or task or program):
        raise LlamarollError("--hybrid, --task and --program belong to --end-to-end. Add it, or leave them out.")
    if chosen and (choice.lib or choice.backend == "rpc" or choice != choice.without_offload()):
        raise LlamarollError(f"{chosen[0]} runs llama-server as it is. Leave out --lib, RPC and the offload options.")
    if not reuse and (workload or seed is not None):
        raise LlamarollError("--workload and --seed belong to --reuse. Add it, or leave them out.")
    threads = threads or _cpus.threads()
    if reuse:
        return _reuse(choice, workload, seed or 0, threads, as_json)
    if checkpoint_cost:
        return _checkpoint_cost(choice, threads, 40 if seconds is None else seconds, as_json)
    seconds = 2 if seconds is None else seconds
    if end_to_end:
        plan = serving.Plan(threads, seconds, hybrid or "talking-hybrid", task, program, draft)
        return _end_to_end(choice, plan, as_json)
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
    stock, patched = _builds(choice, ())
    machine = _machine(choice, patched, threads)
    say = (lambda text: None) if as_json else click.echo
    say(f"{machine}. Acceptance is simulated: each round keeps half of its draft.")
    found: dict[str, list[measure.Line]] = {}
    for name in names:
        path = header.files_of(model)[0] if model else measure.shaped(patched, name, str(quant))
        subject = Subject(path, choice.layers, threads, not choice.no_kv_offload)
        lines = found[name] = []
        with progress(summary.printable(name)) as advance:
            for line in measure.measure(stock, patched, subject, works, ways, seconds=seconds):
                lines.append(line)
                advance(len(lines), len(works))
        say("\n".join(["", summary.printable(name) + f", random {quant} weights" * (not model), *speed.table(lines)]))
    result: dict[str, Any] = {"format": 1, "hardware": machine, "acceptance": "simulated", "advice": None}
    result["quant"] = quant
    result["models"] = {name: list(map(asdict, lines)) for name, lines in found.items()}
    if model and not work:
        best = advice.advise(found[model.name], acceptance=acceptance, draft_cost=draft_cost)
        result["advice"] = asdict(best)
        say(f"\n{speed.advice(best, acceptance)}")
    if as_json:
        click.echo(json.dumps(result, indent=2))
    if plot:
        speed.plot(plot, found, machine)


def _machine(choice: Choice, build: Build, threads: int) -> str:
    """Describes where the benchmark runs. Raises an error if the chosen backend has no device."""
    from llamaroll.bench import measure
    from llamaroll.checks.driver.lab import Subject
    from llamaroll.checks.driver.placement import Placement

    placement = Placement.find(build, Subject(Path(), choice.layers, threads, not choice.no_kv_offload))
    return placement.after(measure.hardware(threads)) + "; every way runs on the --lib library" * bool(choice.lib)


def _builds(choice: Choice, programs: tuple[str, ...]) -> tuple[Build, Build]:
    """The stock build and the chosen one."""
    patched = choice.build(programs)
    if choice.lib:
        return patched, patched
    if "replay-mode" not in patched.patches:
        raise LlamarollError(f"{patched.title} has no replay mode to measure. Use the default base with its patches.")
    return replace(choice, stock=True, patch=(), without=()).build(programs), patched


def _end_to_end(choice: Choice, plan: "Plan", as_json: bool) -> None:
    from llamaroll.bench import serving
    from llamaroll.report import speed

    if set(plan.tasks) == {"drafter"} and not plan.needs_servers:
        raise LlamarollError("only the servers run --task drafter. Add --program replay, or choose another task.")
    stock, patched = _builds(choice, TOOLS if plan.needs_servers else ())
    machine = _machine(choice, patched, plan.threads)
    speeds = [*serving.servers(stock, patched, plan), *serving.python(stock, patched, plan)]
    report = {"format": 1, "hardware": machine, "model": plan.hybrid, "speeds": list(map(asdict, speeds))}
    lines = [f"{machine}. {plan.hybrid}, Q8_0.", *speed.end_to_end(speeds)]
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(lines))


def _reuse(choice: Choice, workloads: tuple[str, ...], seed: int, threads: int, as_json: bool) -> None:
    from llamaroll.bench.reuse import counting
    from llamaroll.bench.reuse.workloads import WORKLOADS
    from llamaroll.report import speed

    names = list(dict.fromkeys(map(str.lower, workloads or WORKLOADS)))
    if strange := [name for name in names if name not in WORKLOADS]:
        raise unknown("workload", strange[0], WORKLOADS)
    # A count does not depend on how well the compiler optimises.
    defines = (*(f"{name}={value}" for name, value in quick().items()), *choice.define)
    ways = counting.ways(*_builds(replace(choice, define=defines), TOOLS))
    rows = []
    with progress("Workloads") as advance:
        for row in counting.count(ways, names, seed=seed, threads=threads):
            rows.append(row)
            advance(len(rows), len(names))
    report = {
        "format": 1,
        "seed": seed,
        "workloads": [asdict(row) | {"again": {way: row.again(way) for way in ways}} for row in rows],
        "totals": {way: asdict(total) for way, total in counting.totals(rows).items()},
    }
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(speed.reuse(rows)))


def _checkpoint_cost(choice: Choice, threads: int, seconds: float, as_json: bool) -> None:
    from llamaroll.bench.reuse import cost
    from llamaroll.report import speed

    build = choice.build(TOOLS)
    costs = list(cost.measure(build, cost.model(build), threads=threads, seconds=seconds))
    machine = _machine(choice, build, threads)
    report = {"format": 1, "hardware": machine, "shape": cost.SHAPE, "costs": list(map(asdict, costs))}
    lines = [f"{machine}. {cost.SHAPE}, random Q4_0 weights.", *speed.checkpoint_cost(costs)]
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(lines))


COMMANDS = (bench,)
