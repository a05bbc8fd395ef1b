"""Hand a batch to libllama, through the newest batch interface that the library has."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from llamaroll.native.library import Library

Row = tuple[Sequence[int], Sequence[int], int | NDArray[np.float32], bool]
"""One entry of a batch: its sequences, its position, its token or input vector, and whether its output is wanted.

A position is one number. On an M-RoPE model, the position of a vector is four numbers.
"""
INVALID = -1
"""llama.cpp's status for a batch that it does not accept."""


def process(library: Library, context: Any, rows: Sequence[Row]) -> int:
    """Decode the rows, and return llama.cpp's status."""
    c, ffi = library.c, library.ffi
    if not library.has("llama_process"):
        return _decode(library, context, rows)
    with ffi.gc(c.llama_batch_ext_init(context), c.llama_batch_ext_free) as batch:
        for seqs, position, content, output in rows:
            if isinstance(content, np.ndarray):
                vector = ffi.from_buffer("float[]", content), 1, len(content)
                i = c.llama_batch_ext_add_embd(batch, seqs[0], vector)
            else:
                i = c.llama_batch_ext_add_token(batch, seqs[0], content)
            if i < 0 or (len(seqs) > 1 and not all(c.llama_batch_ext_add_seq(batch, i, seq) for seq in seqs[1:])):
                return INVALID
            c.llama_batch_ext_set_pos(batch, i, position)
            c.llama_batch_ext_set_output_logits(batch, i, output)
        return int(c.llama_process(context, c.LLAMA_PROCESS_TYPE_DECODE, batch))


def _decode(library: Library, context: Any, rows: Sequence[Row]) -> int:
    """Decode through `llama_batch`, which holds either tokens or vectors, and cannot mix them."""
    c, ffi = library.c, library.ffi
    seqs, positions, contents, outputs = zip(*rows, strict=True)
    vectors = sum(isinstance(content, np.ndarray) for content in contents)
    if 0 < vectors < len(rows):
        return INVALID
    ids = [ffi.new("llama_seq_id[]", each) for each in seqs]
    arrays = {
        "embd" if vectors else "token": (
            ffi.from_buffer("float[]", np.concatenate(contents)) if vectors else ffi.new("llama_token[]", contents)
        ),
        "pos": ffi.new("llama_pos[]", [number for section in zip(*positions, strict=True) for number in section]),
        "n_seq_id": ffi.new("int32_t[]", list(map(len, seqs))),
        "seq_id": ffi.new("llama_seq_id *[]", ids),
        "logits": ffi.new("int8_t[]", outputs),
    }
    batch = ffi.new("struct llama_batch *", {"n_tokens": len(rows), **arrays})
    return int(c.llama_decode(context, batch[0]))
