"""What a model, its contexts and its prompt cache share."""

import functools
import threading
import weakref
from pathlib import Path
from typing import Literal

from llamaroll._errors import LlamarollError, VocabularyError
from llamaroll.native import context as native_context
from llamaroll.native.common import CommonError, Templates
from llamaroll.native.model import Model
from llamaroll.native.mtp import ContextWithHead
from llamaroll.native.vocabulary import Vocabulary
from llamaroll.runtime.memory import checkpoints, saved_file
from llamaroll.runtime.memory.engine import Engine, Guard

DEFAULT_LENGTH = 4096
DEFAULT_WINDOW = 8
_MIN_CELLS = 256


class Weights:
    """The weights are freed when nothing refers to this object any more."""

    def __init__(self, native: Model, path: Path, threads: int, *, on_cpu: bool, mtp: int) -> None:
        self.native, self.vocabulary, self.fingerprint = native, Vocabulary(native), saved_file.fingerprint(path)
        self.trained_length = native.trained_length or DEFAULT_LENGTH
        self.mtp = mtp
        """How many tokens the model's MTP head drafts in a round, or 0 if contexts have no head."""
        self._threads, self._on_cpu = threads, on_cpu
        self._engines: weakref.WeakSet[Engine] = weakref.WeakSet()
        self._lock = threading.RLock()
        weakref.finalize(self, native.close).atexit = False

    @functools.cached_property
    def templates(self) -> Templates:
        if not ((source := self.vocabulary.chat_template()) and self.vocabulary.has_text):
            raise VocabularyError("this model has no chat template. Write the prompt yourself, and call generate.")
        try:
            return Templates(self.native, source)
        except CommonError as error:
            raise VocabularyError(f"llama.cpp cannot read this model's chat template ({error}).") from None

    def engine(
        self,
        guard: Guard,
        *,
        length: int,
        window: int = DEFAULT_WINDOW,
        sequences: int = 1,
        mode: Literal["replay", "snapshots"] | None = None,
        budget: int = checkpoints.BUDGET,
        precise: bool = False,
        unified: bool = False,
    ) -> Engine:
        replay = mode == "replay" or (mode is None and self._on_cpu)
        settings = native_context.Settings(
            window=window + (replay and window > 0),  # the logits after a rewind come from one token further back
            replay=replay,
            sequences=sequences,
            length=max(length, _MIN_CELLS),
            ubatch=512,
            flash=not precise,
            unified=unified,
            # A CPU's flash attention reads a shared prefix again for each token. Matrix products read it once.
            flash_kernel="DISABLED" if unified and self._on_cpu else "AUTO",
            threads=self._threads,
        )
        with self._lock:
            native = (
                ContextWithHead(self.native, settings, self.mtp)
                if self.mtp
                else native_context.Context(self.native, settings)
            )
            if not (self.native.generates and native.has_memory):
                native.close()
                raise LlamarollError("this model does not generate text token by token. Load a causal language model.")
            engine = Engine(native, guard, length=length, sequences=sequences, budget=budget, ends=self.vocabulary.ends)
            self._engines.add(engine)
        return engine

    def close(self) -> None:
        with self._lock:
            for engine in list(self._engines):
                with engine.guard.exclusive():
                    engine.native.close()
            self.native.close()
