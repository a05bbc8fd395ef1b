"""bench --reuse and bench --trace."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import click

from llamaroll._errors import LlamarollError, unknown
from llamaroll._progress import progress
from llamaroll.bench.reuse import counting, replaying, trace
from llamaroll.bench.reuse.counting import Row
from llamaroll.bench.reuse.workloads import WORKLOADS
from llamaroll.build.options import TOOLS
from llamaroll.cli.bench import shared
from llamaroll.cli.common import FILE, show
from llamaroll.report import speed


@click.command()
@click.option("--reuse", is_flag=True, help="Instead, count the prompt tokens that the servers decode again.")
@click.option("--workload", metavar="NAME", multiple=True, help="For --reuse.  [default: all]")
@click.option(
    "--trace", "files", type=FILE, multiple=True, help="Instead, or after --reuse, count them on an agent's trace."
)
@click.option("--interrupted", is_flag=True, help="For --trace: restart the server, or share the requests between two.")
@click.option(
    "--seed", type=click.IntRange(0), default=0, show_default=True, help="For the texts of --reuse and --trace."
)
def program(
    run: shared.Run, reuse: bool, workload: Sequence[str], files: Sequence[Path], interrupted: bool, seed: int
) -> None:
    if workload and not reuse:
        raise LlamarollError("--workload belongs to --reuse, not to --trace. Leave it out.")
    if interrupted and reuse:
        raise LlamarollError("--interrupted belongs to --trace, not to --reuse. Leave one out.")
    names = list(dict.fromkeys(map(str.lower, workload or WORKLOADS))) if reuse else []
    if strange := [name for name in names if name not in WORKLOADS]:
        raise unknown("workload", strange[0], WORKLOADS)
    traces = [trace.read(path) for path in dict.fromkeys(files)]
    ways = (counting.interrupted_ways if interrupted else counting.ways)(*shared.for_counting(run.choice, TOOLS))
    report: dict[str, object] = {"seed": seed}
    tables = []
    if names:
        rows = []
        with progress("Workloads") as advance:
            for row in counting.count(ways, names, seed=seed, threads=run.threads):
                rows.append(row)
                advance(len(rows), len(names))
        report |= {"workloads": _entries(rows, "workload"), "totals": _totals(rows)}
        tables.append("\n".join(speed.reuse(rows)))
        tables += [
            f"In {row.workload}, all agents had finished after {row.seconds[counting.OURS]:.1f} seconds on our server, "
            f"and after {row.seconds['stock']:.1f} on stock's."
            for row in rows
            if row.seconds
        ]
    if traces:
        with progress("Requests") as advance:
            rows = replaying.count(ways, traces, seed=seed, threads=run.threads, advance=advance)
        report |= {"traces": _entries(rows, "trace"), "trace_totals": _totals(rows)}
        tables.append("\n".join(speed.reuse(rows, "trace")))
        if written := [ratio for row in rows for ratio in row.written.values()]:
            tables.append(
                f"The disk cache wrote {min(written):.2f} to {max(written):.2f} times what a trace's cells and one "
                "state for each turn hold."
            )
    show(report, ["\n\n".join(tables)], as_json=run.as_json)


def _entries(rows: Sequence[Row], kind: str) -> list[dict[str, object]]:
    return [
        {
            kind: row.workload,
            "prompt_tokens": row.prompt_tokens,
            "decoded": row.decoded,
            "written": row.written,
            "seconds": row.seconds,
            "again": {way: row.again(way) for way in row.decoded},
            "ratio": {way: total.ratio for way, total in counting.totals([row]).items()},
        }
        for row in rows
    ]


def _totals(rows: Sequence[Row]) -> dict[str, object]:
    return {way: asdict(total) for way, total in counting.totals(rows).items()}
