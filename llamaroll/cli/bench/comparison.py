"""bench --against-stock, --checkpoint-cost and --end-to-end. Each chooses rivals, and rows to compare them on."""

import importlib.util
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import click

from llamaroll._errors import LlamarollError
from llamaroll._progress import progress
from llamaroll.bench import measure
from llamaroll.bench.comparison import python, rows
from llamaroll.bench.comparison.figure import Figure
from llamaroll.bench.comparison.rivals import Rival, counted
from llamaroll.build.options import TOOLS
from llamaroll.cli import advice
from llamaroll.cli.bench import shared
from llamaroll.cli.common import one_of, show
from llamaroll.harness import server_models
from llamaroll.harness.llama_server import NO_REPLAY, REPLAY
from llamaroll.models import sized, smollm
from llamaroll.report import comparison as page

_LIMITS = {"memory": 3.0, "regenerate": 1.0, "chat": 1.0, "time": 1.02, "drafts": 1.0, "stops": 1.0}
"""The rows of --against-stock, and how many times stock's figure ours may be."""
_MODELS = {"hybrid": "talking-large", "attention": "smollm2"}
_SHAPE = "qwen3.5-0.8b"
_HYBRIDS = ("talking-hybrid", "talking-large")
_TEXTS = {"drafter": "free prose", "copy": "copy and edit", "prose": "free prose"}
_SERVERS, _LIBRARIES = ("stock", "ours", "replay", "no-replay"), ("python", "binding")


def _run(chosen: Mapping[tuple[str, str], Iterable[Figure]]) -> page.Found:
    """The keys are a model and a row. A row starts its servers only when its figures are asked for."""
    found = []
    with progress("Rows") as advance:
        for done, ((model, row), figures) in enumerate(chosen.items(), 1):
            found += [(model, row, figure) for figure in figures]
            advance(done, len(chosen))
    return found


@click.command()
@shared.flag("--against-stock", "compare our server with stock's, under default flags and those of `serve`")
@click.option("--row", "names", type=one_of(*_LIMITS), multiple=True, help="For --against-stock.  [default: all]")
@click.option("--kind", type=one_of(*_MODELS), multiple=True, help="Of model, for --against-stock.  [default: both]")
@shared.draft_option
@shared.seconds_option
def against_stock(run: shared.Run, names: Sequence[str], kind: Sequence[str], draft: int | None) -> int:
    chosen, choice, seconds = dict.fromkeys(names or _LIMITS).keys(), run.choice, run.seconds_or(8)
    if draft and "drafts" not in chosen:
        raise LlamarollError("--draft belongs to --row drafts. Add it, or leave --draft out.")
    if run.seconds is not None and not {"time", "drafts"} & chosen:
        raise LlamarollError("--seconds belongs to --row time and --row drafts. Add one, or leave --seconds out.")
    if sys.platform != "linux" and {"memory", "stops"} & chosen:
        raise LlamarollError("memory and stops can be counted on Linux only. Choose the other rows with --row.")
    machine = measure.hardware(run.threads)
    if chosen != {"stops"}:
        stock, ours = shared.both(choice, TOOLS)
        machine = shared.machine(choice, ours, run.threads)
    if "stops" in chosen:
        remote = shared.for_counting(replace(choice, backend="rpc"), ("llama-server",))

    def figures(kind: str, row: str) -> Iterator[Figure]:
        if row == "stops":
            return rows.stops({"stock": Rival(remote[0]), "ours": Rival(remote[1])}, hybrid=kind == "hybrid")
        path = smollm.cached(_MODELS[kind], quantized=True)
        flags = ("-m", path, "-t", run.threads, *((*rows.LOOKUP, draft or 32) if row == "drafts" else ()))
        rivals = {"stock": Rival(stock, flags), "ours": Rival(ours, flags)}
        if row == "drafts":
            replies = (rows.reply(rivals, f"{task}, n-gram drafts", task, seconds) for task in rows.PROMPTS)
            return itertools.chain(*replies)
        if served := advice.drafts(choice, ours, path, {}).flags:
            rivals["serve"] = Rival(ours, (*flags, *served))
        return rows.time(rivals, seconds) if row == "time" else counted(rivals, *rows.COUNTS[row])

    def limited(kind: str, row: str) -> Iterator[Figure]:
        yield from (each if each.is_floor else replace(each, limit=_LIMITS[row]) for each in figures(kind, row))

    found = _run({job: limited(*job) for job in itertools.product(kind or _MODELS, chosen)})
    fails = any(figure.fails for _, _, figure in found)
    entries = [page.against_stock(*each) for each in found if not each[-1].is_floor]
    lines = [f"{machine}. Default flags, and those of `serve`; less is better.", *page.table(found)]
    show({"hardware": machine, "passed": not fails, "figures": entries}, lines, as_json=run.as_json)
    return int(fails)


@click.command()
@shared.flag("--checkpoint-cost", "time the server with checkpoints and without")
@shared.seconds_option
def checkpoint_cost(run: shared.Run) -> None:
    build, (architecture, keys) = run.choice.build(TOOLS), sized.REAL[_SHAPE]
    machine = shared.machine(run.choice, build, run.threads)
    flags = ("-m", server_models.model(build, architecture, _SHAPE, keys, q4_0=True), "-t", run.threads)
    rivals = {"no checkpoints": Rival(build, (*flags, "--ctx-checkpoints", 0)), "checkpoints": Rival(build, flags)}
    found = _run({(_SHAPE, "time"): rows.time(rivals, run.seconds_or(40))})
    costs = [page.cost(figure) for _, _, figure in found if not figure.is_floor]
    lines = [f"{machine}. Random Q4_0 weights; less is better.", *page.table(found)]
    show({"hardware": machine, "shape": _SHAPE, "costs": costs}, lines, as_json=run.as_json)


@click.command()
@shared.flag("--end-to-end", "time the servers and the Python API on a talking hybrid")
@click.option("--hybrid", type=one_of(*_HYBRIDS), help=f"For --end-to-end.  [default: {_HYBRIDS[0]}]")
@click.option("--task", "tasks", type=one_of(*_TEXTS), multiple=True, help="For --end-to-end.  [default: all]")
@click.option("--program", type=one_of(*_SERVERS, *_LIBRARIES), multiple=True, help="For --end-to-end.  [default: all]")
@shared.draft_option
@shared.seconds_option
def end_to_end(
    run: shared.Run, hybrid: str | None, tasks: Sequence[str], program: Sequence[str], draft: int | None
) -> None:
    hybrid, programs, seconds = hybrid or _HYBRIDS[0], {*(program or _SERVERS + _LIBRARIES)}, run.seconds_or(2)
    servers = programs.intersection(_SERVERS)
    if set(tasks) == {"drafter"} and not servers:
        raise LlamarollError("only the servers run --task drafter. Add --program replay, or choose another task.")
    stock, ours = shared.both(run.choice, TOOLS if servers else ())
    machine, path = shared.machine(run.choice, ours, run.threads), smollm.cached(hybrid, quantized=True)
    plain = ("-m", path, "-t", run.threads)

    def on_servers(task: str) -> Iterator[Figure]:
        drafts: tuple[object, ...]
        name, drafts = "n-gram", (*plain, *rows.LOOKUP, draft or 8)
        if task == "drafter":
            small = smollm.cached("talking-drafter", quantized=True)
            name, drafts = "hybrid drafter", (*plain, "--spec-type", "draft-simple", "-md", small, "-td", run.threads)
        offered = [
            ("ours", "ours, plain", Rival(ours, plain)),
            ("stock", f"stock, {name}", Rival(stock, drafts)),
            ("ours", f"ours, {name}", Rival(ours, drafts)),
            ("replay", f"ours, {name}, replay", Rival(ours, drafts, REPLAY)),
            ("no-replay", f"ours, {name}, no replay", Rival(ours, drafts, NO_REPLAY)),
        ]
        rivals = {"stock, plain": Rival(stock, plain)} | {way: rival for of, way, rival in offered if of in servers}
        return rows.reply(rivals, _TEXTS[task], "prose" if task == "drafter" else task, seconds)

    def in_python(task: str) -> Iterator[Figure]:
        binding = stock if "binding" in programs and importlib.util.find_spec("llama_cpp") else None
        arguments = (ours, path, _TEXTS[task], rows.PROMPTS[task])
        return python.reply(
            *arguments, threads=run.threads, seconds=seconds, lookup="python" in programs, window=draft, binding=binding
        )

    wanted = [task for task in _TEXTS if task in (tasks or _TEXTS)]
    chosen = {(hybrid, task): on_servers(task) for task in wanted if servers}
    if programs - servers:
        chosen |= {(hybrid, f"{task} in Python"): in_python(task) for task in wanted if task != "drafter"}
    found = _run(chosen)
    speeds = [page.speed(figure) for _, _, figure in found]
    lines = [f"{machine}. Q8_0; less is better.", *page.table(found)]
    show({"hardware": machine, "model": hybrid, "speeds": speeds}, lines, as_json=run.as_json)
