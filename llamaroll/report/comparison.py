"""The comparison of servers as a table, and as the JSON of each flag that chooses its rows."""

import statistics
from collections.abc import Iterator, Sequence

from llamaroll.bench.comparison.figure import Figure
from llamaroll.bench.pairing import ratio

Found = Sequence[tuple[str, str, Figure]]
"""The model, the row, and one of its figures."""
_DECIMALS = {"MiB": 1, "ms/token": 2}


def _line(each: Figure) -> str:
    over_floor, quartiles = "" if each.is_floor else "-" if each.ratio is None else f"{each.ratio:.3f}", ""
    if each.tokens and not each.is_floor:
        middle, (low, high) = ratio(each.own, each.floor)
        quartiles = f"{middle:.3f} ({low:.2f}-{high:.2f})"
    notes = {
        "limit {:.2f}" + (" OVER" if each.fails else " over" * each.over): each.limit,
        "{:.2f} times stock's speed": each.over_stock,
        "{:.0%} of drafts rejected": each.rejected,
        "{:.1%} outside llama.cpp's decoding": each.in_python,
    }
    said = ", ".join(text.format(number) for text, number in notes.items() if number is not None)
    value = f"{each.value:8.{_DECIMALS.get(each.unit, 0)}f}"
    return f"  {each.rival:32}{value}{over_floor:>8}{quartiles:>20}  {said}".rstrip()


def table(found: Found) -> Iterator[str]:
    for model in dict.fromkeys(model for model, _, _ in found):
        yield f"\n{model:42}{'ratio':>8}{'median (quartiles)':>20}"
        for each in (figure for own, _, figure in found if own == model):
            if each.is_floor:
                yield f"{each.name} ({each.unit})"
            yield _line(each)
    limited = [each for _, _, each in found if each.limit]
    if counts := [each.over for each in limited if not each.tokens]:
        yield f"\nCounts over their limit: {sum(counts)} of {len(counts)}."
    if times := [each.over for each in limited if each.tokens]:
        yield f"\nTimes over their limit: {sum(times)} of {len(times)}. They do not set the exit status."


def against_stock(kind: str, row: str, each: Figure) -> dict[str, object]:
    return {
        "kind": kind,
        "row": row,
        "name": each.name if each.rival == "ours" else f"{each.rival}: {each.name}",
        "unit": each.unit,
        "stock": statistics.median(each.floor),
        "ours": each.value,
        "limit": each.limit,
        "quartiles": ratio(each.own, each.floor)[1] if each.tokens else None,
        "ratio": each.ratio,
        "timed": bool(each.tokens),
        "over": each.over,
    }


def cost(each: Figure) -> dict[str, object]:
    sizes = {"work": each.name, "tokens": each.tokens, "turns": len(each.own)}
    middle, quartiles = ratio(each.own, each.floor)
    ratios = {"ratio": middle, "quartiles": quartiles, "ratio_of_sums": each.ratio}
    return {**sizes, "tokens_per_second": 1000 / statistics.median(each.floor), **ratios}


def speed(each: Figure) -> dict[str, object]:
    rate = {"text": each.name, "way": each.rival, "tokens_per_second": 1000 / statistics.median(each.own)}
    middle, quartiles = ratio(each.floor, each.own)
    ratios = {"over_plain": middle, "quartiles": quartiles, "over_stock": each.over_stock}
    return {**rate, **ratios, "rejected": each.rejected, "in_python": each.in_python}
