"""The right answer, from a context that decodes a sequence's tokens alone, and how near to it counts as exact."""

from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from llamaroll.checks.steps import token
from llamaroll.native.context import Context, Logits, Settings
from llamaroll.native.model import Model

Tokens = tuple[int, ...]

_LEAST_TOLERANCE = {False: 1e-4, True: 4e-3}
"""By `flash`. F32 rounding measures about 1e-6 and faults 1e-2 or more; one step of an F16 is 1e-3."""
_NOISE_MARGIN = 3
"""A run compares thousands of rows, and the noise is the worst of about a hundred."""
_CACHE_BYTES = 64 << 20


def distance(logits: Logits, reference: Logits) -> NDArray[np.float64]:
    """Relative L2 of each row. A row with a NaN or an infinity is infinitely far from everything."""
    with np.errstate(all="ignore"):
        ratio = np.linalg.norm(logits - reference, axis=-1) / np.linalg.norm(reference, axis=-1)
    return np.where(np.isfinite(ratio), ratio, np.inf).astype(np.float64)


@dataclass(frozen=True)
class Calibration:
    noise: float
    """The largest distance between runs that differ only in their batches."""
    planted: float
    """The distance that a state from one wrong token makes."""
    tolerance: float

    @property
    def conclusive(self) -> bool:
        return bool(np.isfinite(self.planted)) and self.planted > self.tolerance


class Reference:
    def __init__(self, model: Model, *, flash: bool, threads: int) -> None:
        self._model = model
        self._settings = Settings(window=0, sequences=1, ubatch=128, flash=flash, threads=threads)
        self._context: Context | None = None
        self._known: dict[Tokens, Logits] = {}
        self._known_bytes = 0
        self.calibration = self._calibrate()

    def logits(self, tokens: Tokens, *, fresh: bool = False) -> Logits:
        """A row for each token. Unless `fresh`, the context is a cleared one, which is three times cheaper."""
        if not fresh and tokens in self._known:
            return self._known[tokens]
        if self._context and (fresh or len(tokens) > self._settings.length):
            self._context.close()
            self._context = None
        if self._context is None:
            self._settings = replace(self._settings, length=max(self._settings.length, len(tokens)))
            self._context = Context(self._model, self._settings)
        self._context.clear()
        logits = _decode(self._context, tokens, self._settings.batch)
        if self._known_bytes > _CACHE_BYTES:
            self._known, self._known_bytes = {}, 0
        self._known[tokens] = logits
        self._known_bytes += logits.nbytes
        return logits

    def _text(self, text: int, length: int) -> Tokens:
        return tuple(token(text, position, self._model.vocabulary) for position in range(length))

    def _calibrate(self) -> Calibration:
        tokens = self._text(0, 72)  # past 64, where attention and scan kernels change
        whole = self.logits(tokens)
        noise = 0.0
        for size in (1, 5):
            with Context(self._model, self._settings) as context:
                noise = max(noise, distance(_decode(context, tokens, size), whole).max())
        tolerance = max(_LEAST_TOLERANCE[self._settings.flash], _NOISE_MARGIN * noise)
        return Calibration(float(noise), self.planted(), float(tolerance))

    def planted(self, tensors: str = "") -> float:
        """Give the recurrent tensors (those whose names hold `tensors`) the state that another last token leaves.

        Attention keeps the right token, so only the recurrent state can show it. Without one, attention gets it.
        """
        tokens = self._text(0, 19)
        right, after = tokens[:15], tokens[15:]  # 15 leaves DeepSeek-V4 in the middle of a block
        wrong = (*right[:-1], (right[-1] + 1) % self._model.vocabulary)
        with Context(self._model, self._settings, watch=True) as context:
            context.decode({0: wrong})
            if self._model.recurrent:
                state = {name: context.tensors.read(name) for name in context.tensors.names if tensors in name}
                context.clear()
                context.decode({0: right})
                for name, data in state.items():
                    context.tensors.write(name, data)
            return float(distance(context.decode({0: after})[0], self.logits(tokens)[len(right) :]).max())


def _decode(context: Context, tokens: Tokens, size: int) -> Logits:
    return np.concatenate([context.decode({0: tokens[i : i + size]})[0] for i in range(0, len(tokens), size)])
