"""What a model, its contexts and its prompt cache share."""

import functools
import weakref
from dataclasses import replace
from typing import Literal

from llamaroll._errors import LlamarollError, VocabularyError
from llamaroll.native import context as native_context
from llamaroll.native.common import CommonError, Templates
from llamaroll.native.model import Model
from llamaroll.native.mtp import ContextWithHead
from llamaroll.native.vocabulary import Vocabulary
from llamaroll.runtime.memory import checkpoints
from llamaroll.runtime.memory.engine import Engine, Guard
from llamaroll.runtime.memory.origin import Origin

DEFAULT_LENGTH = 4096
"""A context that may grow starts with room for this many tokens in each sequence."""
DEFAULT_WINDOW = 8
MAX_SEQUENCES = 256
"""This is llama.cpp's limit."""
_MIN_CELLS, _MAX_CELLS = 256, 2**30


class Weights:
    """The weights are freed when nothing refers to this object any more."""

    def __init__(self, native: Model, threads: int, *, on_cpu: bool, mtp: int, same_bits: bool | None) -> None:
        self.native, self.vocabulary, self.origin = native, Vocabulary(native), Origin(native)
        self.trained_length = native.trained_length or DEFAULT_LENGTH
        self.mtp = mtp
        """How many tokens the model's MTP head drafts in a round, or 0 if contexts have no head."""
        self._threads, self._on_cpu, self._same_bits = threads, on_cpu, same_bits
        weakref.finalize(self, native.close).atexit = False

    @functools.cached_property
    def templates(self) -> Templates:
        if not ((source := self.vocabulary.chat_template()) and self.vocabulary.has_text):
            raise VocabularyError("this model has no chat template. Write the prompt yourself, and call generate.")
        try:
            return Templates(self.native, source)
        except CommonError as error:
            raise VocabularyError(f"llama.cpp cannot read this model's chat template ({error}).") from None

    @functools.cached_property
    def same_bits(self) -> bool:
        """Whether a context with the usual attention cache has the same bits."""
        settings = native_context.Settings(window=0, sequences=1, flash=True, flash_kernel="AUTO")
        with (
            self.native.in_use(),
            native_context.Context(self.native, replace(settings, same_bits=self._same_bits)) as context,
        ):
            return context.same_bits

    def engine(
        self,
        guard: Guard,
        *,
        length: int | None,
        window: int = DEFAULT_WINDOW,
        sequences: int | None = 1,
        mode: Literal["replay", "snapshots"] | None = None,
        budget: int = checkpoints.BUDGET,
        precise: bool = False,
        unified: bool = False,
        spare: int = 0,
    ) -> Engine:
        """Without a `length` or `sequences`, those grow on demand. The length stops at the model's trained one.

        With `spare`, the sequences are forks of one prompt. Their cache has room for one of them, and that many cells.
        """
        unified = unified or spare > 0
        with self.native.in_use():
            replay = mode == "replay" or (mode is None and (self._on_cpu or self.native.replay_is_free))
        settings = native_context.Settings(
            window=window + (replay and window > 0),  # the logits after a rewind come from one token further back
            replay=replay,
            ubatch=512,
            flash=not precise,
            unified=unified,
            # Stock's flash attention on a CPU reads a shared prefix again for each token. Matrix products read it once.
            flash_kernel="DISABLED" if unified and self._on_cpu and not precise and not self.same_bits else "AUTO",
            same_bits=precise or None if self._same_bits is None else self._same_bits,
            threads=self._threads,
        )
        model, mtp = self.native, 0 if spare else self.mtp

        def make(cells: int, count: int) -> native_context.Context:
            each = -(-(cells + spare) // count) if spare else max(cells, _MIN_CELLS)
            # Only a unified cache can read the states of a context with another number of sequences.
            sized = replace(settings, length=each, sequences=count, unified=unified or count > counts[0])
            return ContextWithHead(model, sized, mtp) if mtp else native_context.Context(model, sized)

        limit = length or min(self.trained_length, _MAX_CELLS // (sequences or 1))
        cells, ends = length or min(limit, max(DEFAULT_LENGTH - spare, _MIN_CELLS)), self.vocabulary.ends
        counts = range(sequences or 1, (sequences or min(MAX_SEQUENCES, _MAX_CELLS // limit)) + 1)
        with model.in_use():
            model.require_own_devices()
            engine = Engine(make, guard, cells=cells, length=limit, sequences=counts, budget=budget, ends=ends)
            if not (model.generates and engine.native.has_memory):
                engine.native.close()
                raise LlamarollError("this model does not generate text token by token. Load a causal language model.")
        return engine

    def close(self) -> None:
        self.native.close()
