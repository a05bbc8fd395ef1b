"""A context: sequences, and the calls that decode, rewind, fork, save and restore them."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
from numpy.typing import NDArray

from llamaroll.native.batch import Row, process
from llamaroll.native.library import Handle, LackError, NativeError, RefusedError
from llamaroll.native.model import Model
from llamaroll.native.tensors import StateTensors

Logits = NDArray[np.float32]
ALL = -1
"""The sequence id that stands for every sequence."""
_KEEP_MASKED = 1 << 15
"""A flag of saves that the patch shift-unshare adds outside llama.h. A library without the patch ignores it."""


class AbortedError(NativeError):
    """The abort callback stopped a decode."""


class FullError(NativeError):
    """llama.cpp could not place a batch in its memory, which is full unless the message gives another cause."""


@dataclass(frozen=True, kw_only=True)
class Settings:
    window: int = 4
    replay: bool = False
    """Ask for replay mode. A library or a model without it falls back to snapshot mode."""
    portable: bool = False
    """Run replay mode without its CPU kernels, as the other backends do."""
    sequences: int = 4
    length: int = 256
    """Attention cells per sequence."""
    batch: int = 512
    ubatch: int = 32
    unified: bool = False
    swa_full: bool = True
    flash: bool = False
    """Use an F16 cache and flash attention, as users do. An F32 cache without it rounds far less."""
    flash_kernel: Literal["ENABLED", "AUTO", "DISABLED"] = "ENABLED"
    """With `flash`, AUTO lets llama.cpp choose flash attention or not, and DISABLED keeps only the F16 cache."""
    quantized: bool = False
    """Use a Q8_0 cache. That needs flash attention, so it overrides `flash`."""
    same_bits: bool | None = None
    """Ask for the same bits in any batch, or for stock's arithmetic. With None, llama.cpp chooses."""
    threads: int = 1
    dirty: int | None = None
    """The byte that the recurrent cache is filled with before the first decode."""


class Context(Handle):
    def __init__(self, model: Model, settings: Settings, *, watch: bool = False) -> None:
        """With `watch`, or on a dirty cache, `tensors` holds the recurrent cache."""
        self._library = library = model.library
        self._c, self._ffi = c, _ = library.c, library.ffi
        self.model = model
        self.tensors = StateTensors(library)
        params = c.llama_context_default_params()
        params.n_ctx = settings.length * settings.sequences
        params.n_batch, params.n_ubatch = settings.batch, settings.ubatch
        params.n_seq_max = settings.sequences
        params.n_threads = params.n_threads_batch = settings.threads
        params.no_perf, params.offload_kqv = False, model.placement.kv_offload
        params.swa_full = settings.swa_full
        if hasattr(params, "kv_unified"):
            params.kv_unified = settings.unified
        elif settings.sequences > 1 and not settings.unified:
            raise LackError("this llama.cpp has only a unified cache")
        flash = settings.flash or settings.quantized
        cache_type = c.GGML_TYPE_Q8_0 if settings.quantized else c.GGML_TYPE_F16 if flash else c.GGML_TYPE_F32
        params.type_k = params.type_v = cache_type
        if hasattr(params, "flash_attn"):  # An older library has only this switch.
            params.flash_attn = flash
        else:
            kernel = settings.flash_kernel if settings.flash else "ENABLED" if flash else "DISABLED"
            params.flash_attn_type = getattr(c, f"LLAMA_FLASH_ATTN_TYPE_{kernel}")
        if has_window := hasattr(params, "n_rs_seq"):
            params.n_rs_seq = settings.window
        if watch := watch or (settings.dirty is not None and model.recurrent):
            self.tensors.attach(params)
        library.first_error = ""
        if has_modes := library.has("llama_init_from_model_rs"):
            mode = c.LLAMA_RS_MODE_REPLAY if settings.replay else c.LLAMA_RS_MODE_SNAPSHOTS
            if settings.replay and settings.portable:
                mode = getattr(c, "LLAMA_RS_MODE_REPLAY_PORTABLE", mode)
            pointer = c.llama_init_from_model_rs(model.pointer, params, mode)
        else:
            pointer = c.llama_init_from_model(model.pointer, params)
        if not pointer:
            raise library.failure("llama.cpp cannot make the context")
        super().__init__(pointer)
        model.contexts.append(self)
        self.window: int = c.llama_n_rs_seq(pointer) if has_window else 0
        """The window that was granted. An architecture without rollback gets 0."""
        self.replay: bool = has_modes and c.llama_get_rs_mode(pointer) >= c.LLAMA_RS_MODE_REPLAY
        if (has_switch := library.has("llama_set_same_bits")) and settings.same_bits is not None:
            c.llama_set_same_bits(pointer, settings.same_bits)
        self.same_bits: bool = has_switch and c.llama_get_same_bits(pointer)
        cause = library.has("llama_get_same_bits_cause") and c.llama_get_same_bits_cause(pointer)
        self.same_bits_cause: str | None = library.ffi.string(cause).decode() if cause else None
        """Why the same bits are off, if they are and the library can tell."""
        self.batch: int = c.llama_n_batch(pointer)
        self._sequences = settings.sequences
        self.has_memory = bool(self._memory)
        if watch:
            self._find_tensors(settings.dirty)

    def _find_tensors(self, dirty: int | None) -> None:
        self.tensors.find(lambda: self.decode({0: [0]}))
        self.clear()
        if dirty is not None:
            if not self.tensors.names:
                raise LackError("the recurrent cache's tensors were not found, so it cannot be made dirty")
            self.tensors.fill(dirty)

    def close(self) -> None:
        with self.model.freeing:
            super().close()

    def _free(self, pointer: Any) -> None:
        self.model.contexts.remove(self)
        self._c.llama_free(pointer)

    @property
    def _memory(self) -> Any:
        return self._c.llama_get_memory(self.pointer)

    def _checked(self, seq: int) -> int:
        if not 0 <= seq < self._sequences:
            raise ValueError(f"sequence {seq} is outside 0 to {self._sequences - 1}")
        return seq

    def length(self, seq: int) -> int:
        """The position of a sequence's next token."""
        return int(self._c.llama_memory_seq_pos_max(self._memory, self._checked(seq))) + 1

    def reach(self, seq: int) -> int | None:
        """How many tokens a sequence can take back now, if the library can tell."""
        if not self._library.has("llama_memory_seq_n_rewind"):
            return None
        return int(self._c.llama_memory_seq_n_rewind(self._memory, self._checked(seq)))

    @property
    def recurrent_bytes(self) -> int | None:
        """The size of the recurrent memory for all sequences, if the library can tell."""
        return self._c.llama_memory_rs_size(self._memory) if self._library.has("llama_memory_rs_size") else None

    @property
    def long_rope(self) -> bool:
        """Whether the context is so long that its model gets other RoPE factors, as Phi-3 does."""
        return bool(after := self.model.long_rope_after) and self._c.llama_n_ctx_seq(self.pointer) > after

    @property
    def seconds_decoding(self) -> float:
        counters = self._c.llama_perf_context(self.pointer)
        return float(counters.t_p_eval_ms + counters.t_eval_ms) / 1000

    @property
    def graphs_reused(self) -> int:
        return int(self._c.llama_perf_context(self.pointer).n_reused)

    def decode(self, tokens: Mapping[int, Sequence[int]]) -> dict[int, Logits]:
        """Append tokens to sequences in one batch. Returns the caller's own copy of each token's logits."""
        return {seq: view.copy() for seq, view in self.submit(tokens).items()}

    def decode_rows(self, rows: Sequence[Row], *, abort_after: int | None = None) -> Logits:
        """Decode any batch, and return a copy of its logits. `abort_after` stops it after that many graph nodes."""
        if abort_after is None:
            return self._process(rows).copy()
        nodes = itertools.count()
        with self._aborting(lambda: next(nodes) >= abort_after):
            return self._process(rows).copy()

    def set_embeddings(self, wanted: bool) -> None:
        """Make the following decodes put out an embedding for each token, or stop them."""
        self._c.llama_set_embeddings(self.pointer, wanted)

    def embeddings(self, count: int) -> NDArray[np.float32]:
        """A copy of the embeddings of the last batch, which had `count` rows."""
        size = self._c.llama_model_n_embd_out(self.model.pointer) * np.dtype(np.float32).itemsize
        rows = [self._c.llama_get_embeddings_ith(self.pointer, i) for i in range(count)]
        if not all(rows):
            raise self._library.failure("the decode left no embeddings")
        return np.array([np.frombuffer(self._ffi.buffer(row, size), np.float32) for row in rows])

    def set_adapter(self, path: Path | None, scale: float) -> None:
        """Run the following decodes with this LoRA adapter alone, or with none."""
        adapters = [self.model.adapter(path)] if path else []
        if self._c.llama_set_adapters_lora(self.pointer, adapters, len(adapters), [scale]):
            raise self._library.failure("the adapter was not applied")

    def interruptible(self) -> AbstractContextManager[None]:
        """Let Ctrl-C, or any signal handler that raises, abort the decodes inside. Each node then calls Python."""
        return self._aborting(lambda: bool(self._library.deferred))

    @contextmanager
    def _aborting(self, when: Callable[[], bool]) -> Iterator[None]:
        callback = self._ffi.callback("ggml_abort_callback", lambda _: when(), True, self._library.defer)
        try:
            self._c.llama_set_abort_callback(self.pointer, callback, self._ffi.NULL)
            yield
        finally:
            self._c.llama_set_abort_callback(self.pointer, self._ffi.NULL, self._ffi.NULL)

    def submit(self, tokens: Mapping[int, Sequence[int]], *, outputs: int | None = None) -> dict[int, Logits]:
        """Decode, and return the logits of each sequence's last `outputs` tokens. The next call overwrites them."""
        counts = {seq: len(new) if outputs is None else min(outputs, len(new)) for seq, new in tokens.items()}
        rows = [
            ((seq,), (start + i,), token, i >= len(new) - counts[seq])
            for seq, new in tokens.items()
            for start in [self.length(seq)]
            for i, token in enumerate(new)
        ]
        logits = self._process(rows)
        ends = itertools.accumulate(counts.values())
        return {seq: logits[end - count : end] for (seq, count), end in zip(counts.items(), ends, strict=True)}

    def _process(self, rows: Sequence[Row]) -> Logits:
        """Decode, and return a view of the logits of the rows that asked for them."""
        if not 0 < len(rows) <= self.batch:
            raise ValueError(f"a batch takes 1 to {self.batch} tokens, not {len(rows)}")
        self._library.first_error = ""
        status = process(self._library, self.pointer, rows)
        self._library.raise_deferred()
        if status == 1:
            # A full cache gives the same status as a refusal, but logs nothing, or only that it failed to prepare.
            if (reason := self._library.first_error) and "failed to prepare" not in reason:
                raise FullError(f"llama.cpp refused the batch ({reason})")
            raise FullError("the attention cache has no room for the batch")
        if status == 2:
            raise AbortedError("the decode was aborted")
        if status:
            raise self._library.failure(f"the decode failed with status {status}")
        size = sum(row[-1] for row in rows) * self.model.vocabulary * np.dtype(np.float32).itemsize
        flat = np.frombuffer(self._ffi.buffer(self._c.llama_get_logits(self.pointer), size), np.float32)
        return flat.reshape(-1, self.model.vocabulary)

    def truncate(self, seq: int, *, length: int) -> None:
        """Keep the first `length` tokens of a sequence, or of ALL."""
        if not self._c.llama_memory_seq_rm(self._memory, seq if seq == ALL else self._checked(seq), length or -1, -1):
            raise RefusedError(f"sequence {seq} cannot go back to {length} tokens")

    def remove(self, seq: int, *, start: int, stop: int) -> None:
        """Remove the positions from `start` up to, but not including, `stop`."""
        if not self._c.llama_memory_seq_rm(self._memory, self._checked(seq), start, stop):
            raise RefusedError(f"sequence {seq} cannot give up positions {start} to {stop}")

    def shift(self, seq: int, *, start: int, by: int) -> None:
        """Add `by` to the positions from `start` on."""
        self._c.llama_memory_seq_add(self._memory, self._checked(seq), start, -1, by)

    def divide(self, seq: int, *, start: int, by: int) -> None:
        """Divide the positions from `start` on."""
        self._c.llama_memory_seq_div(self._memory, self._checked(seq), start, -1, by)

    def fork(self, *, source: int, destination: int, length: int | None = None) -> None:
        """Copy a sequence, or its first `length` tokens. C reports no failure, so read the new length back."""
        span = (-1, -1) if length is None else (0, length)
        self._c.llama_memory_seq_cp(self._memory, self._checked(source), self._checked(destination), *span)

    def keep(self, seq: int) -> None:
        self._c.llama_memory_seq_keep(self._memory, self._checked(seq))

    def clear(self, *, data: bool = True) -> None:
        self._c.llama_memory_clear(self._memory, data)

    def _flags(self, partial: bool, device: bool) -> int:
        flags = self._c.LLAMA_STATE_SEQ_FLAGS_PARTIAL_ONLY if partial else 0
        return int(flags | (self._c.LLAMA_STATE_SEQ_FLAGS_ON_DEVICE if device else 0))

    def state_size(self, seq: int) -> int:
        """The bytes that `save` would give for a sequence."""
        return int(self._c.llama_state_seq_get_size_ext(self.pointer, self._checked(seq), 0))

    def save(self, seq: int, *, partial: bool = False, device: bool = False, masked: bool = False) -> bytes:
        """The state of a sequence, or of ALL. `masked` asks for the cells behind a sliding window too."""
        c, context = self._c, self.pointer
        if seq == ALL:
            data = np.empty(c.llama_state_get_size(context), np.uint8)
            size = c.llama_state_get_data(context, self._ffi.from_buffer("uint8_t[]", data), len(data))
        else:
            which = self._checked(seq), self._flags(partial, device) | _KEEP_MASKED * masked
            data = np.empty(c.llama_state_seq_get_size_ext(context, *which), np.uint8)
            size = c.llama_state_seq_get_data_ext(context, self._ffi.from_buffer("uint8_t[]", data), len(data), *which)
        if not size:
            raise self._library.failure("the save failed")
        return data[:size].tobytes()

    def restore(self, seq: int, data: bytes, *, partial: bool = False, device: bool = False) -> None:
        c, context, source = self._c, self.pointer, self._ffi.from_buffer("uint8_t[]", data)
        self._library.first_error = ""
        if seq == ALL:
            size = c.llama_state_set_data(context, source, len(data))
        else:
            which = self._checked(seq), self._flags(partial, device)
            size = c.llama_state_seq_set_data_ext(context, source, len(data), *which)
        if not size:
            raise self._library.failure("the restore failed")

    def save_file(self, seq: int, path: Path) -> None:
        no_tokens = self._ffi.new("llama_token[1]"), 0
        if seq == ALL:
            saved = self._c.llama_state_save_file(self.pointer, bytes(path), *no_tokens)
        else:
            saved = self._c.llama_state_seq_save_file(self.pointer, bytes(path), self._checked(seq), *no_tokens)
        if not saved:
            raise self._library.failure(f"the save to {path} failed")

    def restore_file(self, seq: int, path: Path) -> None:
        no_tokens = self._ffi.new("llama_token[1]"), 0, self._ffi.new("size_t *")
        self._library.first_error = ""
        if seq == ALL:
            loaded = self._c.llama_state_load_file(self.pointer, bytes(path), *no_tokens)
        else:
            loaded = self._c.llama_state_seq_load_file(self.pointer, bytes(path), self._checked(seq), *no_tokens)
        if not loaded:
            raise self._library.failure("the restore failed")
