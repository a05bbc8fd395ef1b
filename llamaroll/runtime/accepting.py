"""The rule by which a draft is accepted."""

from collections.abc import Callable, Iterator

from llamaroll.native.context import Logits


def accept(rows: Logits, draft: list[int], choose: Callable[[Logits], int | None]) -> Iterator[int | None]:
    """Yield the accepted part of a draft, and one token more. `rows` has the logits for each of those positions.

    Every token is drawn from the target alone, and only when it is asked for. The draft only decides how many rows
    there are to draw from, so it changes neither the distribution nor the random numbers that are used.
    `choose` gives None where no token is allowed.
    """
    for row, guess in zip(rows, [*draft, None], strict=True):
        yield (token := choose(row))
        if token is None or token != guess:
            return
