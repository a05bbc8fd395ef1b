"""Calls that pass a sequence id to libllama without looking at it, to see what the library does with a bad one."""

from collections.abc import Callable

from llamaroll.native import batch
from llamaroll.native.context import Context


def claims_success(context: Context, call: str, seq: int) -> bool:
    """Make one call on `seq`, and return whether its result says that the sequence exists.

    Where a call takes a second sequence or a saved state, that is sequence 0.
    """
    library, pointer = context.model.library, context.pointer
    c, memory = library.c, library.c.llama_get_memory(pointer)

    def restore() -> object:
        data = context.save(0)
        return c.llama_state_seq_set_data(pointer, library.ffi.from_buffer("uint8_t[]", data), len(data), seq)

    def ask() -> object:
        reach = c.llama_memory_seq_n_rewind(memory, seq) if library.has("llama_memory_seq_n_rewind") else 0
        return (c.llama_memory_seq_pos_min(memory, seq), c.llama_memory_seq_pos_max(memory, seq), reach) != (-1, -1, 0)

    # Removing nothing, or saving an empty sequence, may count as a success. Those results are dropped.
    calls: dict[str, Callable[[], object]] = {
        "ask": ask,
        "decode": lambda: batch.process(library, pointer, [((seq,), (0,), 0, True)]) == 0,
        "restore": restore,
        "rewind": lambda: c.llama_memory_seq_rm(memory, seq, 1, -1) and None,
        "drop": lambda: c.llama_memory_seq_rm(memory, seq, -1, -1) and None,
        "save": lambda: c.llama_state_seq_get_size(pointer, seq) and None,
        "fork-from": lambda: c.llama_memory_seq_cp(memory, seq, 0, -1, -1),
        "fork-to": lambda: c.llama_memory_seq_cp(memory, 0, seq, -1, -1),
        "keep": lambda: c.llama_memory_seq_keep(memory, seq),
        "shift": lambda: c.llama_memory_seq_add(memory, seq, -1, -1, 1),
        "divide": lambda: c.llama_memory_seq_div(memory, seq, -1, -1, 2),
    }
    return bool(calls[call]())
