"""The bench command."""

import json
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from llamaroll import _cpus
from llamaroll._errors import LlamarollError, unknown
from llamaroll._progress import progress
from llamaroll.build.options import TOOLS
from llamaroll.cli.common import FILE, OUTPUT, Choice, chooses_library, json_option

if TYPE_CHECKING:
    from llamaroll.bench.serving import Plan

_WINDOW = click.IntRange(1, 256)
_SWEEP = (1, 2, 3, 15, 31)
_ROUNDS = "the rounds"
_TAKES = {
    _ROUNDS: "--model --shape --quant --work --way --draft --window --sweep --portable --seconds --acceptance "
    "--draft-cost --plot",
    "--end-to-end": "--hybrid --task --program --draft --seconds",
    "--reuse": "--workload --seed",
    "--trace": "--seed",
    "--checkpoint-cost": "--seconds",
    "--against-stock": "--row --kind --draft --seconds",
}
"""The options of each benchmark, apart from those that all of them take."""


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
@click.option("--draft", type=_WINDOW, help="The length of a draft, for --work, --end-to-end or --against-stock.")
@click.option("--window", type=_WINDOW, default=7, show_default=True, help="For all that is measured.")
@click.option(
    "--sweep",
    type=_WINDOW,
    multiple=True,
    help=f"More windows, for --work or else a round.  [default without --work: {', '.join(map(str, _SWEEP))}]",
)
@click.option("--portable", is_flag=True, help="Also time replay without its CPU kernels.")
@click.option("--threads", type=click.IntRange(1), help="[default: the physical cores]")
@click.option(
    "--seconds",
    type=click.FloatRange(0),
    help="For each figure.  [default: 2; 40 for --checkpoint-cost, 8 for --against-stock]",
)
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
    type=click.Choice(["stock", "ours", "replay", "no-replay", "python", "binding"], case_sensitive=False),
    multiple=True,
    help="For --end-to-end.  [default: all]",
)
@click.option("--reuse", is_flag=True, help="Instead, count the prompt tokens that the servers decode again.")
@click.option("--workload", metavar="NAME", multiple=True, help="For --reuse.  [default: all]")
@click.option("--trace", type=FILE, multiple=True, help="Instead, or after --reuse, count them on an agent's trace.")
@click.option("--seed", type=click.IntRange(0), help="For the texts of --reuse and --trace.  [default: 0]")
@click.option("--checkpoint-cost", is_flag=True, help="Instead, time the server with checkpoints and without.")
@click.option("--against-stock", is_flag=True, help="Instead, compare our server with stock's, under default flags.")
@click.option(
    "--row",
    type=click.Choice(["memory", "regenerate", "chat", "time", "drafts", "stops"], case_sensitive=False),
    multiple=True,
    help="For --against-stock.  [default: all]",
)
@click.option(
    "--kind",
    type=click.Choice(["hybrid", "attention"], case_sensitive=False),
    multiple=True,
    help="Of model, for --against-stock.  [default: both]",
)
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
    trace: tuple[Path, ...],
    seed: int | None,
    checkpoint_cost: bool,
    against_stock: bool,
    row: tuple[str, ...],
    kind: tuple[str, ...],
    plot: Path | None,
    as_json: bool,
) -> int | None:
    """Time speculative rounds with checkpoints, snapshots and replay, against stock with rollback off."""
    from llamaroll.bench import advice, measure, serving
    from llamaroll.bench.work import named, standard
    from llamaroll.checks.driver.lab import Subject
    from llamaroll.cli import bench_against_stock, bench_builds, bench_reuse
    from llamaroll.models import header, sized
    from llamaroll.report import speed, summary

    chosen = _benchmark()
    if chosen != _ROUNDS and (choice.lib or choice.backend == "rpc" or choice != choice.without_offload()):
        raise LlamarollError(f"{chosen} runs llama-server as it is. Leave out --lib, RPC and the offload options.")
    threads = threads or _cpus.threads()
    if against_stock:
        return bench_against_stock.run(
            choice, row, kind, threads=threads, seconds=seconds, draft=draft, as_json=as_json
        )
    if reuse or trace:
        workloads = workload if reuse else None
        bench_reuse.run(choice, workloads, trace, seed=seed or 0, threads=threads, as_json=as_json)
        return None
    if checkpoint_cost:
        _checkpoint_cost(choice, threads, 40 if seconds is None else seconds, as_json)
        return None
    seconds = 2 if seconds is None else seconds
    if end_to_end:
        plan = serving.Plan(threads, seconds, hybrid or "talking-hybrid", task, program, draft)
        _end_to_end(choice, plan, as_json)
        return None
    if draft and not work:
        raise LlamarollError("--draft belongs to --work. Add it, or leave --draft out.")
    if (work or not model) and (unused := [flag for flag in _given() if flag in ("--acceptance", "--draft-cost")]):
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
    stock, patched = bench_builds.both(choice, ())
    machine = bench_builds.machine(choice, patched, threads)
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
    return None


def _given() -> list[str]:
    """The options that the user typed."""
    context = click.get_current_context()
    sources = {each.opts[0]: context.get_parameter_source(str(each.name)) for each in context.command.params}
    return [flag for flag, source in sources.items() if source is ParameterSource.COMMANDLINE]


def _benchmark() -> str:
    """Returns the benchmark that the options choose, and refuses any option that it would ignore."""
    given = _given()
    chosen = [name for name in _TAKES if name in given] or [_ROUNDS]
    if len(chosen) > 1 and chosen != ["--reuse", "--trace"]:
        raise LlamarollError(f"{chosen[0]} and {chosen[-1]} are separate benchmarks. Pass one of them.")
    for flag in given:
        owners = [name for name, flags in _TAKES.items() if flag in flags.split()]
        if owners and not set(owners) & set(chosen):
            raise LlamarollError(f"{flag} belongs to {' or '.join(owners)}, not to {chosen[0]}. Leave it out.")
    return chosen[0]


def _end_to_end(choice: Choice, plan: "Plan", as_json: bool) -> None:
    from llamaroll.bench import serving
    from llamaroll.cli import bench_builds
    from llamaroll.report import speed

    if set(plan.tasks) == {"drafter"} and not plan.needs_servers:
        raise LlamarollError("only the servers run --task drafter. Add --program replay, or choose another task.")
    stock, patched = bench_builds.both(choice, TOOLS if plan.needs_servers else ())
    machine = bench_builds.machine(choice, patched, plan.threads)
    speeds = [*serving.servers(stock, patched, plan), *serving.python(stock, patched, plan)]
    report = {"format": 1, "hardware": machine, "model": plan.hybrid, "speeds": list(map(asdict, speeds))}
    lines = [f"{machine}. {plan.hybrid}, Q8_0.", *speed.end_to_end(speeds)]
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(lines))


def _checkpoint_cost(choice: Choice, threads: int, seconds: float, as_json: bool) -> None:
    from llamaroll.bench.reuse import cost
    from llamaroll.cli import bench_builds
    from llamaroll.report import speed

    build = choice.build(TOOLS)
    costs = list(cost.measure(build, cost.model(build), threads=threads, seconds=seconds))
    machine = bench_builds.machine(choice, build, threads)
    report = {"format": 1, "hardware": machine, "shape": cost.SHAPE, "costs": list(map(asdict, costs))}
    lines = [f"{machine}. {cost.SHAPE}, random Q4_0 weights.", *speed.checkpoint_cost(costs)]
    click.echo(json.dumps(report, indent=2) if as_json else "\n".join(lines))


COMMANDS = (bench,)
