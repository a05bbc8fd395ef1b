"""What a sequence is made of: tokens and input vectors, each with its position and the adapter that it ran under."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from llamaroll.checks.scenario import steps
from llamaroll.models import lora
from llamaroll.native.batch import Row
from llamaroll.native.context import Context
from llamaroll.native.model import Model


class Input(NamedTuple):
    token: int
    """A token, or the number of an input vector."""
    position: int
    vector: bool = False
    y: int = 0
    x: int = 0
    """On an M-RoPE model, all vectors of an image have one position, and `y` and `x` place them inside it."""
    adapter: int = 0
    """The strength of the LoRA adapter, in percent."""

    @property
    def next_position(self) -> int:
        """Where the input after this one goes. As in libmtmd, an image takes as many positions as its longer side."""
        return self.position + max(self.y, self.x) + 1


Tokens = tuple[Input, ...]


def plain(tokens: Sequence[int]) -> Tokens:
    """Text at the start of a sequence."""
    return tuple(Input(token, position) for position, token in enumerate(tokens))


def of_chunk(model: Model, chunk: steps.Chunk, *, before: Tokens, text: int, position: int, adapter: int) -> Tokens:
    """The inputs of a chunk that starts at `position`, in a sequence that holds `before`."""
    tokens = [steps.token(text, len(before) + i, model.vocabulary) for i in range(chunk.count)]
    if chunk.width and model.has_mrope:
        first = 0
        if chunk.more and before and before[-1].vector and before[-1].next_position == position:
            position, first = before[-1].position, (before[-1].y + 1) * chunk.width
        places = (divmod(first + i, chunk.width) for i in range(chunk.count))
        return tuple(Input(token, position, True, y, x, adapter) for token, (y, x) in zip(tokens, places, strict=True))
    gap = chunk.gap or steps.Gap(0)
    return tuple(
        Input(token, position + i + gap.size * (i >= gap.after), chunk.vectors, 0, 0, adapter)
        for i, token in enumerate(tokens)
    )


@functools.lru_cache(maxsize=1024)
def _vector(number: int, width: int) -> NDArray[np.float32]:
    """Random numbers from -16 to 16, about the size of the tiny Gemma's scaled token embeddings.

    Beside smaller ones, the F16 table of its GELU would round more than a calibration on text allows for.
    """
    return np.array([(steps.token(number, i, 1025) - 512) / 32 for i in range(width)], np.float32)


def rows(model: Model, seqs: Sequence[int], tokens: Tokens) -> list[Row]:
    """The batch rows that give `tokens` to the sequences `seqs`."""
    return [
        (
            seqs,
            (position, position + y, position + x, 0)[: 4 if model.has_mrope else 1],
            _vector(token, model.input_width),
            True,
        )
        if vector
        else (seqs, (position,), token, True)
        for token, position, vector, y, x, _ in tokens
    ]


def set_adapter(context: Context, percent: int) -> None:
    context.set_adapter(lora.adapter(context.model.path) if percent else None, percent / 100)
