"""The comparison with stock's server, as a table and as JSON."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict

from llamaroll.bench.against_stock.figure import Figure

Found = Sequence[tuple[str, str, Figure]]
"""The kind of model, the row that was asked for, and one of its figures."""
_DECIMALS = {"MiB": 1, "ms/token": 2}


def entries(found: Found) -> list[dict[str, object]]:
    return [
        {"kind": kind, "row": row} | asdict(each) | {"ratio": each.ratio, "timed": each.timed, "over": each.over}
        for kind, row, each in found
    ]


def table(found: Found) -> Iterator[str]:
    for kind in dict.fromkeys(kind for kind, _, _ in found):
        yield f"\n{kind + ' model':45}{'stock':>9}{'ours':>9}{'ratio':>8}{' (quartiles)':14}{'limit':>6}"
        for each in (figure for own, _, figure in found if own == kind):
            values = "".join(f"{value:9.{_DECIMALS.get(each.unit, 0)}f}" for value in (each.stock, each.ours))
            ratio = "-" if each.ratio is None else f"{each.ratio:.3f}"
            quartiles = f" ({each.quartiles[0]:.2f}-{each.quartiles[1]:.2f})" if each.quartiles else ""
            verdict = "  OVER" if each.fails else "  over" * each.over
            yield f"{each.name:35}{each.unit:10}{values}{ratio:>8}{quartiles:14}{each.limit:6.2f}{verdict}"
    figures = [figure for _, _, figure in found]
    counted, timed = sum(not each.timed for each in figures), sum(each.timed for each in figures)
    yield ""
    if counted:
        yield f"Counts over their limit: {sum(each.fails for each in figures)} of {counted}."
    if timed:
        slower = sum(each.timed and each.over for each in figures)
        yield f"Times over their limit: {slower} of {timed}. They do not set the exit status."
