"""Which tokens a slot holds while it generates past the end of its context."""

from collections.abc import Mapping, Sequence
from typing import Any


def contexts(body: Mapping[str, Any], reply: Sequence[int], size: int | None) -> list[list[int]]:
    """For each token of the reply, the tokens that it was predicted from.

    `size` is the context of a slot, or None if the server does not shift. A slot that has only one free place left
    keeps the first `n_keep` tokens, and drops the next `n_discard`, or else half of the rest.
    """
    held, found = body["prompt"], []
    for token in reply:
        found.append(held)
        if size is not None and len(held) + 1 >= size:
            asked = body.get("n_keep", 0)
            kept = min(size - 4, 1 + (len(body["prompt"]) if asked < 0 else asked))  # one more, for a BOS token
            rest = len(held) - kept
            held = held[:kept] + held[kept + min(body.get("n_discard") or rest // 2, rest - 1) :]
        held = [*held, token]
    return found


def places(contexts: Sequence[list[int]]) -> list[int]:
    """The places of the tokens that were the first after a shift."""
    return [place for place in range(1, len(contexts)) if len(contexts[place]) <= len(contexts[place - 1])]
