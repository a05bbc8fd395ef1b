"""The errors that the command line turns into one line and exit status 2."""

import difflib
from collections.abc import Iterable


class LlamarollError(Exception):
    """Misuse or a broken environment. The message gives the cause, then the next step."""


def unknown(kind: str, name: str, known: Iterable[str]) -> LlamarollError:
    """The error for a name that is not among `known`, with the nearest one suggested."""
    names = sorted(known)
    nearest = difflib.get_close_matches(name.lower(), names, n=1, cutoff=0.5)
    hint = f"Did you mean {nearest[0]}?" if nearest else f"Choose from: {', '.join(names)}."
    return LlamarollError(f"unknown {kind} {name!r}. {hint}")
