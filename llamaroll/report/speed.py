"""A benchmark as a table, and as a plot."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from llamaroll import _files
from llamaroll._errors import LlamarollError
from llamaroll.bench.advice import Advice
from llamaroll.bench.measure import Line
from llamaroll.bench.reuse.counting import CONTROL, OUR_CONTROL, OURS, REPLAY, Row, totals
from llamaroll.bench.work import WAYS
from llamaroll.report.summary import printable

_MIB = 1 << 20
_COLOURS = dict(zip(WAYS, ("#777777", "#d55e00", "#e69f00", "#0072b2", "#56b4e9", "#009e73"), strict=True))


def _ways(lines: Sequence[Line]) -> list[str]:
    return [way for way in WAYS if any(way in line.figures for line in lines)]


def table(lines: Sequence[Line]) -> Iterator[str]:
    ways = _ways(lines)
    width = max(24, *(len(str(line.work)) for line in lines))
    yield "time: the floor in ms, the others over it (quartiles); recurrent memory in MiB (over the floor's)"
    yield f"{'':{width}}{'floor':>7}" + "".join(f"{way:>17}" for way in ways[1:])
    for line in lines:
        found = [line.figures.get(way) for way in ways[1:]]
        cells = [f"{f.ratio:.2f} ({f.quartiles[0]:.2f}-{f.quartiles[1]:.2f})" if f else "-" for f in found]
        floor = line.figures["floor"]
        yield f"{line.work!s:{width}}{1e3 * floor.seconds:7.1f}" + "".join(f" {cell:>16}" for cell in cells)
        if line.work.kind in ("round", "token") and (least := floor.recurrent_bytes):
            sizes = [f"{f.recurrent_bytes / _MIB:.1f} ({f.recurrent_bytes / least:.2f})" if f else "-" for f in found]
            yield f"{'  MiB':{width}}{least / _MIB:7.1f}" + "".join(f" {size:>16}" for size in sizes)


def reuse(rows: Sequence[Row], kind: str = "workload") -> Iterator[str]:
    total = totals(rows)
    twins = {OUR_CONTROL: CONTROL, REPLAY: OURS}
    same = [
        way for way, twin in twins.items() if all(row.decoded.get(way) == row.decoded.get(twin, []) for row in rows)
    ]
    ways = [way for way in total if way not in (CONTROL, *same)]
    width = max(22, *(len(printable(row.workload)) + 1 for row in rows))

    def line(title: str, control: object, cells: Iterable[str]) -> str:
        return f"{printable(title):{width}}{control:>8}" + "".join(f"{cell:>20}" for cell in cells)

    yield "prompt tokens decoded; in brackets, those decoded again (beyond the attention control's on stock)"
    yield line(kind, CONTROL, ways)
    for row in rows:
        cells = [f"{sum(row.decoded[way])} ({row.again(way)})" for way in ways]
        yield line(row.workload, sum(row.decoded[CONTROL]), cells)
    yield line("total", total[CONTROL].decoded, (f"{total[way].decoded} ({total[way].again})" for way in ways))
    yield line("over the control", "", (f"{total[way].ratio:.3f}" for way in ways))
    if any(row.again(way) < 0 for row in rows for way in ways):
        yield line("  without gains", "", (f"{total[way].ratio_without_gains:.3f}" for way in ways))
    if OUR_CONTROL in same:
        yield "The control decodes the same tokens on our server as on stock's, in every request."
    else:
        yield line("over our control", "", (f"{total[way].ratio_to_our_control:.3f}" for way in ways))
    if REPLAY in same:
        yield "Ours decodes the same tokens with --gdn-replay as by default, in every request."


def advice(best: Advice, acceptance: float) -> str:
    if not best.way:
        return f"At an acceptance of {acceptance:g}, no draft pays on this machine: decode plainly."
    gain = f"expect {best.speedup:.2f} times plain decoding"
    return f"At an acceptance of {acceptance:g}, {gain} with:\n  llama-server {best.flags}"


def plotter(path: Path) -> Any:
    """Fails before any measuring, if it is going to."""
    try:
        from matplotlib.figure import Figure
    except ImportError:
        raise LlamarollError("--plot needs the `plot` extra. Install llamaroll again with [plot].") from None
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise LlamarollError(f"cannot draw {path.name}. Name a .png, .svg or .pdf file.")
    return Figure


def plot(path: Path, models: Mapping[str, Sequence[Line]], hardware: str) -> None:
    figure = plotter(path)(figsize=(9, 3.4 * len(models)), layout="constrained")
    figure.suptitle(hardware, fontsize=9)
    for (time, memory), (name, lines) in zip(
        figure.subplots(len(models), 2, squeeze=False), models.items(), strict=True
    ):
        rounds = [line for line in lines if line.work.kind == "round" and line.work.sequences == 1]
        for way in _ways(rounds):
            windows, found = zip(
                *[(line.work.window, line.figures[way]) for line in rounds if way in line.figures], strict=True
            )
            style = {"color": _COLOURS[way], "marker": "o", "markersize": 4, "label": way}
            time.plot(windows, [each.ratio for each in found], **style)
            time.fill_between(
                windows,
                *zip(*[each.quartiles for each in found], strict=True),
                color=_COLOURS[way],
                alpha=0.15,
                linewidth=0,
            )
            memory.plot(windows, [each.recurrent_bytes / _MIB for each in found], **style)
        time.set(title=f"{name}: time of a round", xlabel="window (tokens)", ylabel="over the floor")
        memory.set(title="recurrent memory", xlabel="window (tokens)", ylabel="MiB", ylim=(0, None))
        memory.legend(frameon=False)
    with _files.staged(path) as partial:
        figure.savefig(partial, format=path.suffix[1:].lower())
