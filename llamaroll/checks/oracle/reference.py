"""The right answer, from a context that decodes a sequence's tokens alone, and how near to it counts as exact."""

import itertools
from dataclasses import dataclass, replace

import numpy as np
from numpy.typing import NDArray

from llamaroll.checks.oracle import inputs
from llamaroll.checks.oracle.inputs import Tokens
from llamaroll.checks.oracle.phase import STRIDE
from llamaroll.checks.scenario.steps import token
from llamaroll.native.context import Context, Logits, Settings
from llamaroll.native.model import Model

State = NDArray[np.float32]

_LEAST_TOLERANCE = {"F32": 1e-4, "F16": 4e-3, "Q8_0": 3e-2}
"""By the type of the cache. F32 rounding is about 1e-6. The others allow four steps of their type: 1e-3 and 8e-3."""
_NOISE_MARGIN = 3
"""The tolerance over the noise. A run compares thousands of rows, and the noise is the worst of only a hundred."""
_MOST_LOCAL_NOISE = 10
"""Batch shapes that disagree by more than this many tolerances show a bug, and not rounding."""
_TEXTS_FOR_RARE_NOISE = 64
_CACHE_BYTES = 256 << 20
_CACHE_ENTRIES = 512


def distance(values: NDArray[np.float32], reference: NDArray[np.float32]) -> NDArray[np.float64]:
    """Relative L2 of each row, about its mean. A row with a NaN or an infinity is infinitely far from everything.

    An offset of all logits means nothing, and on a real model it is most of their norm, and of their noise.
    """
    with np.errstate(all="ignore"):
        error, signal = np.std([values - reference, reference], axis=-1)
        return np.where(np.isfinite(far := error / signal), far, np.inf).astype(np.float64)


def state_of(context: Context, seq: int) -> State:
    """A sequence's recurrent state. The few small integers among it read as floats next to zero."""
    data = context.save(seq, partial=True)
    return np.frombuffer(data, np.float32, count=len(data) // 4 - 1, offset=4)  # past the magic number


@dataclass(frozen=True)
class Calibration:
    compared: str
    """What is compared: the `bits` of the logits where they are promised, and otherwise the `logits` within a
    tolerance, or the `state` where rounding would drown a wrong state's effect on them."""
    noise: float
    """The largest distance between runs that differ only in their batches."""
    planted: float
    """The distance that a state from one wrong token makes."""
    tolerance: float

    @property
    def conclusive(self) -> bool:
        return bool(np.isfinite(self.planted)) and self.planted > self.tolerance

    def tolerance_at(self, noise: float | NDArray[np.float64]) -> NDArray[np.float64]:
        """The tolerance for rows or a state whose own noise is known. It never grows to the planted fault's size."""
        wider = np.where(noise < _MOST_LOCAL_NOISE * self.tolerance, _NOISE_MARGIN * noise, 0)
        return np.clip(wider, self.tolerance, np.nextafter(self.planted, 0) if self.conclusive else np.inf)


@dataclass(frozen=True)
class _Answer:
    outputs: Logits
    """The logits of each token, or its embedding."""
    state: State


class Reference:
    def __init__(
        self,
        model: Model,
        *,
        flash: bool,
        threads: int,
        replay_window: int = 0,
        quantized: bool = False,
        same_bits: bool | None = None,
        calibrations: tuple[Calibration, Calibration] | None = None,
    ) -> None:
        """With a `replay_window`, the reference's states are those of replay mode with that window.

        `calibrations` are those of an earlier reference with the same arguments, which saves measuring them again.
        """
        self._model = model
        self._settings = Settings(
            window=replay_window,
            replay=bool(replay_window),
            sequences=1,
            ubatch=128,
            flash=flash,
            quantized=quantized,
            same_bits=same_bits,
            threads=threads,
        )
        self._context: Context | None = None
        self._known: dict[Tokens, _Answer] = {}
        self._known_bytes = 0
        self._adapted = False
        # Calibration may need the states.
        self.compares_states = model.recurrent and model.library.has("LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY")
        self.of_logits, self.calibration = calibrations or self._calibrate()
        self.compares_states = self.calibration.compared == "state"

    def logits_error(self, tokens: Tokens, logits: Logits, *, within: Tokens) -> NDArray[np.float64]:
        """The distance of each wrong row of `logits`, and 0 for each right one.

        The rows belong to the last of `tokens`. The reference decodes `within`, which must start with `tokens`.
        """
        rows = slice(len(tokens) - len(logits), len(tokens))
        return self._row_error(tokens, logits, self._answer(within).outputs[rows], embeddings=False)

    def embeddings_error(self, tokens: Tokens, embeddings: Logits) -> NDArray[np.float64]:
        """As `logits_error`, for embeddings. Logits are a linear map of them, so the same tolerance serves."""
        whole = self._feed(self._cleared(len(tokens)), tokens, self._settings.batch, embeddings=True)
        return self._row_error(tokens, embeddings, whole[-len(embeddings) :], embeddings=True)

    def _row_error(self, tokens: Tokens, outputs: Logits, right: Logits, *, embeddings: bool) -> NDArray[np.float64]:
        """Rows that are too far from `right` get a second opinion, since some texts amplify rounding far more."""
        if self.calibration.compared == "bits":
            far = distance(outputs, right)
            differs = (outputs.view(np.uint32) != right.view(np.uint32)).any(axis=-1) | np.isinf(far)
            return np.where(differs, np.maximum(far, np.finfo(np.float32).tiny), 0)
        if distance(outputs, right).max() <= self.of_logits.tolerance:
            return np.zeros(len(outputs))

        def again(text: Tokens, size: int, settings: Settings) -> Logits:
            return self._fresh(text, size, settings, embeddings=embeddings).outputs[: len(tokens)][-len(outputs) :]

        whole = again(tokens, self._settings.batch, self._settings)
        others = [again(tokens, size, settings) for size, settings in self._small_batches]
        # With one more token, the last one shares its batch, as it may with another sequence.
        one_more = tokens[-1]._replace(position=tokens[-1].next_position, y=0, x=0)
        others.append(again((*tokens, one_more), *self._small_batches[-1]))
        far = distance(outputs, whole)
        return np.where(far > self.of_logits.tolerance_at(_row_noise(whole, others)), far, 0)

    def state_error(self, tokens: Tokens, state: State) -> float:
        """The state's distance if it is wrong after a second opinion, else 0."""
        if _state_distance(state, self._answer(tokens).state) <= self.calibration.tolerance:
            return 0
        whole, others = self._fresh(tokens, self._settings.batch, self._settings), self._in_small_batches(tokens)
        far = _state_distance(state, whole.state)
        return far if far > self.calibration.tolerance_at(_state_noise(whole, others)) else 0

    @property
    def _small_batches(self) -> list[tuple[int, Settings]]:
        """The batch size and the settings of each run that measures noise.

        The second has room to spare. The values of a partly used cache are not contiguous, and Vulkan rounds those to
        F16 in a batch. A saved state that holds attention cells has another size there, and so counts as pure noise.
        """
        return [(1, self._settings), (5, replace(self._settings, sequences=2, length=2 * self._settings.length))]

    def _in_small_batches(self, tokens: Tokens) -> list[_Answer]:
        return [self._fresh(tokens, size, settings) for size, settings in self._small_batches]

    def _answer(self, tokens: Tokens) -> _Answer:
        """Decode in a cleared context, which is three times cheaper than a new one, and remember the result."""
        if tokens not in self._known:
            if self._known_bytes > _CACHE_BYTES or len(self._known) > _CACHE_ENTRIES:
                self._known, self._known_bytes = {}, 0
            answer = self._known[tokens] = self._decode(self._cleared(len(tokens)), tokens, self._settings.batch)
            self._known_bytes += answer.outputs.nbytes + answer.state.nbytes
        return self._known[tokens]

    def _cleared(self, room: int) -> Context:
        if self._context is None or room > self._settings.length:
            if self._context:
                self._context.close()
            self._settings = replace(self._settings, length=max(self._settings.length, room))
            self._context = Context(self._model, self._settings)
        self._context.clear()
        return self._context

    def _fresh(self, tokens: Tokens, size: int, settings: Settings, *, embeddings: bool = False) -> _Answer:
        with Context(self._model, settings) as context:
            return self._decode(context, tokens, size, embeddings=embeddings)

    def _decode(self, context: Context, tokens: Tokens, size: int, *, embeddings: bool = False) -> _Answer:
        outputs = self._feed(context, tokens, size, embeddings=embeddings)
        if self.compares_states and (window := self._settings.window) > STRIDE:
            # In a wide window, only a batch that is longer than the window leaves the anchor at a known place.
            context.clear()
            if early := tokens[: -window - 1]:
                self._feed(context, early, size)
            self._feed(context, tokens[-window - 1 :], window + 1)
        return _Answer(outputs, state_of(context, 0) if self.compares_states else np.empty(0, np.float32))

    def _feed(self, context: Context, tokens: Tokens, size: int, *, embeddings: bool = False) -> Logits:
        """Decode in batches of up to `size`. A batch holds one kind of input, under one adapter."""
        context.set_embeddings(embeddings)
        outputs = []
        for (_, adapter), group in itertools.groupby(tokens, lambda token: (token.vector, token.adapter)):
            self._adapted |= bool(adapter)
            if self._adapted:  # an older library lacks the call, and serves for every scenario without an adapter
                inputs.set_adapter(context, adapter)
            rows = inputs.rows(self._model, (0,), tuple(group))
            for batch in (rows[i : i + size] for i in range(0, len(rows), size)):
                logits = context.decode_rows(batch)
                outputs.append(context.embeddings(len(batch)) if embeddings else logits)
        return np.concatenate(outputs)

    def _text(self, length: int, seq: int = 0) -> Tokens:
        return inputs.plain([token(seq, position, self._model.vocabulary) for position in range(length)])

    def _misspelt(self, tokens: Tokens) -> Tokens:
        other = (tokens[-1].token + self._model.vocabulary // 2) % self._model.vocabulary
        return (*tokens[:-1], tokens[-1]._replace(token=other))

    def _calibrate(self) -> tuple[Calibration, Calibration]:
        """Return the calibration of the logits, and the calibration that a verdict of exact rests on."""
        if self._cleared(0).same_bits:
            self.compares_states = False
            bits = Calibration("bits", 0.0, self.planted(), 0.0)
            return bits, bits
        least = _LEAST_TOLERANCE["Q8_0" if self._settings.quantized else "F16" if self._settings.flash else "F32"]
        tokens = self._text(72 + self._settings.window)  # past 64, where attention and scan kernels change
        whole, others = self._answer(tokens), self._in_small_batches(tokens)
        *_, usual, noise = sorted(map(float, _row_noise(whole.outputs, [each.outputs for each in others])))
        if self._model.narrow and 0 < noise < _LEAST_TOLERANCE["F32"]:
            usual = noise = max(noise, self._rare_noise())
        of_logits = Calibration("logits", noise, self.planted(), max(least, _NOISE_MARGIN * noise))
        if of_logits.conclusive or of_logits.planted <= _LEAST_TOLERANCE["F32"]:
            return of_logits, of_logits
        # One position can amplify rounding tenfold. Leaving it to the second opinion makes the tolerance tighter.
        tighter = replace(of_logits, noise=usual, tolerance=max(least, _NOISE_MARGIN * usual))
        fallback = tighter if noise < _MOST_LOCAL_NOISE * tighter.tolerance and tighter.conclusive else of_logits
        if not self.compares_states:
            return fallback, fallback
        noise = _state_noise(whole, others)
        stored = len(tokens) - self._settings.window  # the tokens in a replay log are not in the state yet
        planted = _state_distance(self._answer(self._misspelt(tokens[:stored]) + tokens[stored:]).state, whole.state)
        of_state = Calibration("state", noise, planted, max(least, _NOISE_MARGIN * noise))
        return (of_logits, of_state) if of_state.conclusive else (fallback, fallback)

    def _rare_noise(self) -> float:
        """The worst noise of many texts, for a small model with narrow weights.

        A last bit can decide how the input of a product is quantized, which moves the logits by about 1e-2. A model of
        a real size does that at nearly every token. A small one does it once in hundreds, so one text may miss it.
        """
        worst = 0.0
        for text in (self._text(72, seq) for seq in range(1, _TEXTS_FOR_RARE_NOISE + 1)):
            whole, *others = (self._feed(self._cleared(len(text)), text, size) for size in (len(text), 1, 5))
            worst = max(worst, float(_row_noise(whole, others).max()))
        return worst

    def planted(self, tensors: str = "") -> float:
        """Plant a fault, and return how far it moves the logits.

        The recurrent tensors whose names contain `tensors` get the state that another last token leaves, while
        attention keeps the right token. In a model without a recurrent state, attention gets the wrong token.
        """
        tokens = self._text(19)
        right, after = tokens[:15], tokens[15:]  # 15 leaves DeepSeek-V4 in the middle of a block
        with Context(self._model, self._settings, watch=True) as context:

            def decode(part: Tokens) -> Logits:
                return context.decode_rows(inputs.rows(self._model, (0,), part))

            decode(self._misspelt(right))
            if self._model.recurrent:
                state = {name: context.tensors.read(name) for name in context.tensors.names if tensors in name}
                context.clear()
                decode(right)
                for name, data in state.items():
                    context.tensors.write(name, data)
            return float(distance(decode(after), self._answer(tokens).outputs[len(right) :]).max())


def _state_distance(state: State, reference: State) -> float:
    return float(distance(state, reference)) if state.shape == reference.shape else np.inf


def _state_noise(whole: _Answer, others: list[_Answer]) -> float:
    return max(_state_distance(other.state, whole.state) for other in others)


def _row_noise(whole: Logits, others: list[Logits]) -> NDArray[np.float64]:
    return np.asarray(np.max([distance(other, whole) for other in others], axis=0))
