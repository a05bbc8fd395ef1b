"""Tells the user what a program is waiting for."""

import functools
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

_SECONDS_BETWEEN_LINES = 20


def announce(text: str) -> None:
    """Says why there will be a wait. A log would not do, since a program that calls `load` seldom shows one."""
    print(text, file=sys.stderr, flush=True)


@contextmanager
def progress(title: str) -> Iterator[Callable[[int, int], None]]:
    """Yields a function that reports progress. A terminal shows a bar, and a file gets a line now and then.

    Both tell the time that is left.
    """
    with ExitStack() as stack:
        shown = time.monotonic()
        first: tuple[int, float] | None = None  # The first step includes the set-up, so the pace is taken after it.

        @functools.cache
        def bar() -> Any:
            import rich.console
            import rich.progress

            made = rich.progress.Progress(console=rich.console.Console(stderr=True), transient=True)
            made.add_task(title)
            return stack.enter_context(made)

        def report(done: int, total: int) -> None:
            nonlocal shown, first
            first = first or ((done, time.monotonic()) if done else None)
            if on_terminal:
                bar().update(0, completed=done, total=total)
            elif time.monotonic() - shown > _SECONDS_BETWEEN_LINES:
                shown = time.monotonic()
                left = ""
                if first and first[0] < done < total:
                    left = f", about {(shown - first[1]) * (total - done) / (done - first[0]):.0f} s left"
                print(f"{title}: {done} of {total}{left}", file=sys.stderr)

        on_terminal = sys.stderr.isatty()
        yield report
